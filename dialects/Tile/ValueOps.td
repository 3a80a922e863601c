#ifndef GEMMC_TILE_VALUE_OPS
#define GEMMC_TILE_VALUE_OPS

include "dialects/Tile/Base.td"

def Tile_DotOp : Tile_Op<"dot", [Pure, Tile_Dot, Tile_NeedsPlanning, AllTypesMatch<["acc", "result"]>]> {
  let summary = "Multiplies two tiles on the tensor cores";
  let description = [{
    `result[m, n] = acc[m, n] + sum over k of lhs[m, k] * rhs[n, k]`. Both operands are FP8, or both have
    the same type, and K spans a multiple of 32 bytes. The tensor core's FP8 sums keep fewer bits than
    FP32; `tile.scaled_dot` adds each block's sum in full precision. Products of `i8` are summed in `i32`,
    which wraps. `f32` is multiplied as TF32: the low 13 bits of each operand are ignored.

    ```mlir
    %d = tile.dot %x, %w, %acc : tensor<128x64xbf16>, tensor<256x64xbf16> -> tensor<128x256xf32>
    ```
  }];
  let arguments = (ins Tile_Matrix:$lhs, Tile_Matrix:$rhs, Tile_SumMatrix:$acc);
  let results = (outs Tile_SumMatrix:$result);
  let assemblyFormat = "$lhs `,` $rhs `,` $acc attr-dict `:` type($lhs) `,` type($rhs) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_ScaledDotOp : Tile_Op<"scaled_dot", [Pure, Tile_Dot, Tile_NeedsPlanning,
                                              AllTypesMatch<["acc", "result"]>]> {
  let summary = "Multiplies two block-scaled tiles";
  let description = [{
    Each operand has a scale for every row and every one of C equal blocks of K:

        result[m, n] = acc[m, n] + sum over c of lhs_scale[m, c] * rhs_scale[n, c] * (block c of lhs . rhs)

    Each block's product is scaled and added in FP32, in order. The operands may have different C if one
    divides the other. A scale shared by many rows comes from `tile.load ... block`.

    With `fast_accum`, the scales must be the same in every iteration of the loop round the dot. The
    tensor cores then keep the running sum, as for `tile.dot`, and the scales are applied after the loop.

    ```mlir
    %d = tile.scaled_dot %x by %sx, %w by %sw, %acc
        : tensor<128x128xf8E4M3FN> by tensor<128x1xf32>, tensor<256x128xf8E4M3FN> by tensor<256x1xf32>
        -> tensor<128x256xf32>
    ```
  }];
  let arguments = (ins Tile_Matrix:$lhs, Tile_F32Matrix:$lhs_scale, Tile_Matrix:$rhs,
                       Tile_F32Matrix:$rhs_scale, Tile_F32Matrix:$acc, UnitAttr:$fast_accum);
  let results = (outs Tile_F32Matrix:$result);
  let assemblyFormat = [{
    (`fast_accum` $fast_accum^)? $lhs `by` $lhs_scale `,` $rhs `by` $rhs_scale `,` $acc attr-dict `:`
    type($lhs) `by` type($lhs_scale) `,` type($rhs) `by` type($rhs_scale) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_DotStartOp : Tile_Op<"dot_start", [Tile_Dot, Tile_NeedsPlanning, Tile_UsesTensorCores]> {
  let summary = "Starts a `tile.dot` and does not wait for it";
  let description = [{
    For overlapping MMAs by hand. `acc` may be absent (zero), a tile, or an MMA in flight to add to.

    ```mlir
    %f = tile.dot_start %x, %w : tensor<64x64xbf16>, tensor<64x64xbf16> -> !tile.in_flight<tensor<64x64xf32>>
    ```
  }];
  let arguments = (ins Tile_Matrix:$lhs, Tile_Matrix:$rhs,
                       Optional<AnyTypeOf<[Tile_SumMatrix, Tile_InFlightType]>>:$acc);
  let results = (outs Tile_InFlightType:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs (`,` $acc^)? attr-dict `:` type($lhs) `,` type($rhs) (`,` type($acc)^)? `->`
    qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Tile_DotAwaitOp : Tile_Op<"dot_await", [Tile_NeedsPlanning, Tile_UsesTensorCores,
    TypesMatchWith<"the operand holds the result", "result", "mma",
                   "::gemmc::tile::InFlightType::get(::llvm::cast<::mlir::RankedTensorType>($_self))">]> {
  let summary = "Waits for a `tile.dot_start`";
  let description = [{
    ```mlir
    %d = tile.dot_await %f : tensor<64x64xf32>
    ```
  }];
  let arguments = (ins Tile_InFlightType:$mma);
  let results = (outs Tile_SumMatrix:$result);
  let assemblyFormat = "$mma attr-dict `:` type($result)";
}

def Tile_UnpackOp : Tile_Op<"unpack", [Pure]> {
  let summary = "Gives the two 4-bit values that each byte holds";
  let description = [{
    The result is twice as long along `dim`, and the low four bits of each byte come first. `e2m1` gives
    `f32`; `i4` and `u4` give `i32`. Where the values go on to a narrower float, they are converted a word
    at a time, and the wide ones never exist.

    ```mlir
    %w = tile.unpack e2m1 %bytes dim 1 : tensor<64x64xi8> -> tensor<64x128xf32>
    ```
  }];
  let arguments = (ins Tile_Packing:$packing, StaticShapeTensorOf<[I8]>:$source, I64Attr:$dim);
  let results = (outs StaticShapeTensorOf<[F32, I32]>:$result);
  let assemblyFormat = "$packing $source `dim` $dim attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_SplatOp : Tile_Op<"splat", [Pure, Tile_Pointwise,
    TypesMatchWith<"the operand is an element", "result", "source",
                   "::llvm::cast<::mlir::ShapedType>($_self).getElementType()">]> {
  let summary = "Fills a tile with one scalar";
  let description = [{
    ```mlir
    %t = tile.splat %alpha : tensor<128x256xf32>
    ```
  }];
  let arguments = (ins Tile_Element:$source);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$source attr-dict `:` type($result)";
  let hasFolder = 1;
}

def Tile_IotaOp : Tile_Op<"iota", [Pure, Tile_Pointwise]> {
  let summary = "Each element's coordinate along one dimension";
  let description = [{
    ```mlir
    %columns = tile.iota 1 : tensor<1x256xi32>
    ```
  }];
  let arguments = (ins I64Attr:$dim);
  let results = (outs StaticShapeTensorOf<[I32]>:$result);
  let assemblyFormat = "$dim attr-dict `:` type($result)";
  let hasVerifier = 1;
}

class Tile_ShapeOp<string mnemonic, list<Trait> traits, dag attributes = (ins), string format = "">
    : Tile_Op<mnemonic, traits # [Pure, SameOperandsAndResultElementType]> {
  let arguments = !con((ins Tile_Tile:$source), attributes);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$source " # format # " attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
  let hasFolder = 1;
}

def Tile_BroadcastOp : Tile_ShapeOp<"broadcast", [Tile_Pointwise, Tile_Rearranges]> {
  let summary = "Repeats a tile along its dimensions of size 1";
  let description = [{
    ```mlir
    %b = tile.broadcast %bias : tensor<1x256xf32> -> tensor<128x256xf32>
    ```
  }];
}

def Tile_ReshapeOp : Tile_ShapeOp<"reshape", [Tile_Pointwise, Tile_Rearranges]> {
  let summary = "Gives a tile another shape, in row-major order";
  let description = [{
    ```mlir
    %blocks = tile.reshape %d : tensor<128x256xf32> -> tensor<128x2x128xf32>
    ```
  }];
}

def Tile_TransposeOp : Tile_ShapeOp<"transpose", [Tile_Pointwise, Tile_Rearranges],
    (ins DenseI64ArrayAttr:$order), "$order"> {
  let summary = "Permutes a tile's dimensions";
  let description = [{
    Dimension `d` of the result is dimension `order[d]` of the source.

    ```mlir
    %t = tile.transpose %w [1, 0] : tensor<64x256xbf16> -> tensor<256x64xbf16>
    ```
  }];
  let hasCanonicalizeMethod = 1;
}

def Tile_SliceOp : Tile_ShapeOp<"slice", [Tile_Pointwise, Tile_Rearranges],
    (ins I64Attr:$dim, I64Attr:$offset), "`dim` $dim `at` $offset"> {
  let summary = "Takes part of a tile along one dimension";
  let description = [{
    ```mlir
    %right = tile.slice %d dim 1 at 128 : tensor<128x256xf32> -> tensor<128x128xf32>
    ```
  }];
}

def Tile_ReduceOp : Tile_ShapeOp<"reduce", [Tile_NeedsPlanning],
    (ins Tile_Combiner:$combiner, I64Attr:$dim), "$combiner `dim` $dim"> {
  let summary = "Combines a tile's elements along one dimension";
  let description = [{
    The dimension stays, with size 1. Elements are `f32` or `i32`; `max` and `min` propagate NaN. The order
    of a sum is fixed for a given schedule.

    ```mlir
    %top = tile.reduce %d max dim 1 : tensor<128x128xf32> -> tensor<128x1xf32>
    ```
  }];
}

def Tile_CumsumOp : Tile_Op<"cumsum", [Pure, Tile_NeedsPlanning, AllTypesMatch<["source", "result"]>]> {
  let summary = "Running sums along one dimension";
  let description = [{
    Each element is included in its own sum. Elements are `f32` or `i32`, and the order of the additions is
    fixed for a given schedule.

    ```mlir
    %ends = tile.cumsum %counts dim 0 : tensor<256xi32>
    ```
  }];
  let arguments = (ins StaticShapeTensorOf<[F32, I32]>:$source, I64Attr:$dim);
  let results = (outs StaticShapeTensorOf<[F32, I32]>:$result);
  let assemblyFormat = "$source `dim` $dim attr-dict `:` type($source)";
  let hasVerifier = 1;
}

def Tile_HistogramOp : Tile_Op<"histogram", [Pure, Tile_NeedsPlanning]> {
  let summary = "Counts how many of a tile's elements are 0, how many are 1, and so on";
  let description = [{
    An element that is negative, or not below the result's size, is not counted.

    ```mlir
    %counts = tile.histogram %digits : tensor<64x128xi32> -> tensor<256xi32>
    ```
  }];
  let arguments = (ins StaticShapeTensorOf<[I32]>:$source);
  let results = (outs RankedTensorOf<[I32], [HasStaticShapePred, HasAnyRankOfPred<[1]>], "vector">:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
}

def Tile_ExtractOp : Tile_Op<"extract", [Pure,
    TypesMatchWith<"the result is an element", "source", "result",
                   "::llvm::cast<::mlir::ShapedType>($_self).getElementType()">]> {
  let summary = "The one element of a tile, as a scalar";
  let description = [{
    Only the consumer knows such a scalar. A load whose indices, loops or branches depend on it is therefore
    made by the consumer's threads, and not fetched ahead by a producer.

    ```mlir
    %total = tile.extract %sum : tensor<1xi32>
    ```
  }];
  let arguments = (ins Tile_Tile:$source);
  let results = (outs Tile_Element:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
  let hasVerifier = 1;
}

def Tile_ConcatOp : Tile_Op<"concat", [Pure, Tile_Rearranges, SameOperandsAndResultElementType]> {
  let summary = "Joins tiles along the one dimension in which they may differ";
  let description = [{
    ```mlir
    %d = tile.concat %left, %right dim 1 : tensor<128x128xf32>, tensor<128x128xf32> -> tensor<128x256xf32>
    ```
  }];
  let arguments = (ins Variadic<Tile_Tile>:$parts, I64Attr:$dim);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$parts `dim` $dim attr-dict `:` type($parts) `->` type($result)";
  let hasVerifier = 1;
  let hasFolder = 1;
}

#endif
