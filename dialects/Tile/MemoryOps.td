#ifndef GEMMC_TILE_MEMORY_OPS
#define GEMMC_TILE_MEMORY_OPS

include "dialects/Tile/Base.td"

def Tile_DimOp : Tile_Op<"dim", [Pure]> {
  let summary = "A view's size along one dimension";
  let description = [{
    ```mlir
    %m = tile.dim %a, 0 : memref<?x7168xf8E4M3FN>
    ```
  }];
  let arguments = (ins Tile_View:$view, I64Attr:$dim);
  let results = (outs I32:$result);
  let assemblyFormat = "$view `,` $dim attr-dict `:` type($view)";
  let hasFolder = 1;
  let hasVerifier = 1;
}

def Tile_RequireOp : Tile_Op<"require", [HasParent<"::mlir::func::FuncOp">, Tile_Declaration,
                                         MemoryEffects<[MemWrite<Tile_Launch>]>]> {
  let summary = "A condition that the host checks before each launch";
  let description = [{
    The condition is made from sizes and scalar arguments. A call that breaks it is refused with the
    message, after the name of `argument` if there is one.

    ```mlir
    tile.require %same, "must have as many rows as a" for "out"
    ```
  }];
  let arguments = (ins I1:$condition, StrAttr:$message, OptionalAttr<StrAttr>:$argument);
  let assemblyFormat = "$condition `,` $message (`for` $argument^)? attr-dict";
}

def Tile_WorkOp : Tile_Op<"work", [NoTerminator, SingleBlock, RecursiveMemoryEffects,
                                   HasParent<"::mlir::func::FuncOp">, Tile_NeedsPlanning]> {
  let summary = "Independent items of work, spread over the GPU";
  let description = [{
    Runs its body once for each point of a grid, in any order. No item may touch an element that another
    writes, except to store the same value there. A negative count means no work.

    ```mlir
    tile.work (%i, %j) in (%rows, %columns) { ... }
    ```
  }];
  let arguments = (ins Variadic<I32>:$counts);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
}

def Tile_LoadOp : Tile_Op<"load", [Tile_ViewAccessOpInterface]> {
  let summary = "Reads a tile or a scalar from a view";
  let description = [{
    Element `e` of the result is the view's element whose coordinate along each dimension `d` is

        (indices[d] + e[along[d]]) floordiv block[d]

    or zero if that lies outside the view. `along[d]` is the tile dimension that runs along `d`, or -1 for
    none; by default the tile runs along the view's last dimensions. `block` is all ones by default; it
    repeats each stored value over a block, as scales need. An index may be a tile that broadcasts to the
    result, which gathers.

    ```mlir
    %x = tile.load %a[%m, %k] : memref<?x7168xf8E4M3FN> -> tensor<128x128xf8E4M3FN>
    %s = tile.load %b_scale[%n, %step] block [128, 1] : memref<56x56xf32> -> tensor<256x1xf32>
    %end = tile.load %offsets[%group] : memref<?xi32> -> i32
    ```
  }];
  let arguments = (ins Tile_ReadView:$view, Variadic<Tile_Index>:$indices,
                       OptionalAttr<DenseI64ArrayAttr>:$along, OptionalAttr<DenseI64ArrayAttr>:$block,
                       OptionalAttr<Tile_Transfer>:$transfer);
  let results = (outs AnyTypeOf<[Tile_Tile, Tile_Element]>:$result);
  let assemblyFormat = [{
    $view `` custom<Indices>($indices, type($indices))
    (`along` $along^)? (`block` $block^)? (`by` $transfer^)?
    attr-dict `:` type($view) `->` type($result)
  }];
  let extraClassDeclaration = "Access getAccess();";
  let hasVerifier = 1;
}

def Tile_StoreOp : Tile_Op<"store", [Tile_StoreOpInterface, AttrSizedOperandSegments]> {
  let summary = "Writes a tile to a view";
  let description = [{
    Addresses elements as `tile.load` does, so an index tile scatters. Elements outside the view are
    dropped, and so is the whole tile if `when` is false. `until` ends the view early along one of its
    dimensions. Of an item's stores to one element, the later wins.

    ```mlir
    tile.store %d, %out[%m, %n] : tensor<128x256xbf16>, memref<?x7168xbf16>
    tile.store %d, %out[%m, %n] until %end dim 0 : tensor<128x256xbf16>, memref<?x7168xbf16>
    ```
  }];
  let arguments = (ins Tile_Tile:$value, Tile_WrittenView:$view, Variadic<Tile_Index>:$indices,
                       Optional<I1>:$when, OptionalAttr<DenseI64ArrayAttr>:$along, Optional<I32>:$until,
                       OptionalAttr<I64Attr>:$until_dim);
  let assemblyFormat = [{
    $value `,` $view `` custom<Indices>($indices, type($indices)) (`along` $along^)?
    (`until` $until^ `dim` $until_dim)? (`when` $when^)? attr-dict `:` type($value) `,` type($view)
  }];
  let extraClassDeclaration = "Access getAccess();";
  let hasVerifier = 1;
}

def Tile_AtomicOp : Tile_Op<"atomic", [Tile_StoreOpInterface, AttrSizedOperandSegments]> {
  let summary = "Combines a tile with the elements of a view, each in one indivisible step";
  let description = [{
    Addresses and drops elements as `tile.store` does. Any number of items may combine with one element,
    in any order, if they all use one combiner and the kernel neither loads nor stores that element.
    Elements are `f32`, `i32` or `i64`; `sum` also takes `bf16` and `f16`.

    ```mlir
    tile.atomic sum %ones, %counts[%bins : tensor<256xi32>] along [-1] : tensor<256xi32>, memref<64xi32>
    ```
  }];
  let arguments = (ins Tile_Combiner:$combiner, Tile_Tile:$value,
                       Arg<Tile_View, "", [MemRead<Tile_GlobalMemory>, MemWrite<Tile_GlobalMemory>]>:$view,
                       Variadic<Tile_Index>:$indices, Optional<I1>:$when,
                       OptionalAttr<DenseI64ArrayAttr>:$along, Optional<I32>:$until,
                       OptionalAttr<I64Attr>:$until_dim);
  let assemblyFormat = [{
    $combiner $value `,` $view `` custom<Indices>($indices, type($indices)) (`along` $along^)?
    (`until` $until^ `dim` $until_dim)? (`when` $when^)? attr-dict `:` type($value) `,` type($view)
  }];
  let extraClassDeclaration = "Access getAccess();";
  let hasVerifier = 1;
}

#endif
