#ifndef GEMMC_PIPE_COPY_OPS
#define GEMMC_PIPE_COPY_OPS

include "dialects/Pipe/Base.td"

def Pipe_TensorMapOp : Pipe_Op<"tensor_map", [Pure, Pipe_InKernel]> {
  let summary = "A TMA descriptor that the host builds";
  let description = [{
    `order` lists the view's dimensions, the contiguous one first. `box` is the size of one copy along each
    dimension of the view.

    ```mlir
    %map = pipe.tensor_map %a order [1, 0] box [128, 128] swizzle 128 : memref<?x7168xf8E4M3FN>
    ```
  }];
  let arguments = (ins Tile_View:$view, DenseI64ArrayAttr:$order, DenseI64ArrayAttr:$box, I64Attr:$swizzle);
  let results = (outs Pipe_TensorMapType:$map);
  let assemblyFormat = "$view `order` $order `box` $box `swizzle` $swizzle attr-dict `:` type($view)";
  let hasVerifier = 1;
}

def Pipe_CopyOp : Pipe_Op<"copy", [Tile_ViewAccessOpInterface, AttrSizedOperandSegments]> {
  let summary = "A producer fills one field of a slot from a view";
  let description = [{
    Addresses elements as `tile.load` does, with zeros outside the view.

    - `tma` issues one copy for each box of `map`.
    - `multicast` shares the boxes among the CTAs along cluster axis `axis`, and each sends its own to all.
    - `dsm` shares them likewise, but each CTA loads its own into its own buffer. Once they have landed, its
      role's forwarding warp copies them to the others through distributed shared memory.
    - `cp_async` and `staged` spread vectors over the producer's threads. They can gather: an index tile
      has no layout, and each thread computes the elements that it needs.

    ```mlir
    pipe.copy multicast %b[%n, %k] along [0, 1] map %map to %w {axis = 0}
        : memref<7168x7168xf8E4M3FN>, !pipe.buffer<256x128xf8E4M3FN, minor 1, swizzle 128>
    ```
  }];
  let arguments = (ins Tile_Transfer:$transfer, Tile_View:$view, Variadic<Tile_Index>:$indices,
                       DenseI64ArrayAttr:$along, Optional<Pipe_TensorMapType>:$map,
                       Pipe_BufferType:$buffer, OptionalAttr<I64Attr>:$axis,
                       OptionalAttr<Tile_Eviction>:$eviction);
  let assemblyFormat = [{
    $transfer $view `` custom<Indices>($indices, type($indices)) `along` $along (`map` $map^)? `to` $buffer
    (`evict` $eviction^)? attr-dict `:` type($view) `,` qualified(type($buffer))
  }];
  let extraClassDeclaration = [{
    tile::Access getAccess();
    bool usesTma() { return tile::usesTma(getTransfer()); }
  }];
  let hasVerifier = 1;
}

def Pipe_PrefetchOp : Pipe_Op<"prefetch", [Tile_ViewAccessOpInterface]> {
  let summary = "A producer asks L2 for what a `pipe.copy` into a buffer of this type would read";
  let description = [{
    L2 is where every SM's writes meet, so this is safe even while the previous kernel writes the view.
    Threads ask, a line each: a prefetch by TMA would keep that engine as busy as the copy itself.
  }];
  let arguments = (ins Tile_View:$view, Variadic<I32>:$indices, DenseI64ArrayAttr:$along,
                       Pipe_BufferTypeAttr:$buffer, Pipe_Within<0, 7>:$producer);
  let assemblyFormat = [{
    $view `[` $indices `]` `along` $along `as` $buffer `producer` $producer attr-dict `:` type($view)
  }];
  let extraClassDeclaration = "tile::Access getAccess();";
  let hasVerifier = 1;
}

def Pipe_StagingOp : Pipe_Op<"staging", [Pipe_InKernel]> {
  let summary = "Shared memory through which teams of warps store";
  let description = [{
    Each team of `warps` warps has `buffers` buffers of `bytes` bytes, and uses them in turn.

    ```mlir
    %staging = pipe.staging warps 1 buffers 2 bytes 2048
    ```
  }];
  let arguments = (ins Pipe_Within<1, 16>:$warps, Pipe_Within<1, 8>:$buffers, Pipe_Within<16, 262144>:$bytes);
  let results = (outs Pipe_StagingType:$staging);
  let assemblyFormat = "`warps` $warps `buffers` $buffers `bytes` $bytes attr-dict";
}

def Pipe_StagedStoreOp : Pipe_Op<"staged_store", [Tile_StoreOpInterface, AttrSizedOperandSegments]> {
  let summary = "A `tile.store` that passes through shared memory";
  let description = [{
    Each team writes its share of the tile, which is a box, to a buffer of type `share`. It then stores the
    box by TMA if there is a `map`, and otherwise by the widest stores that the view allows. TMA clips only
    at the view's own edge, so a box that reaches `until` goes by those stores too.

    With `adds`, TMA adds the `f32` tile to what the view holds.
  }];
  let arguments = (ins Tile_Tile:$value, Tile_View:$view, Variadic<I32>:$indices, DenseI64ArrayAttr:$along,
                       Pipe_StagingType:$staging, Pipe_BufferTypeAttr:$share,
                       Optional<Pipe_TensorMapType>:$map, Optional<I1>:$when,
                       OptionalAttr<Tile_Eviction>:$eviction, Optional<I32>:$until,
                       OptionalAttr<I64Attr>:$until_dim, UnitAttr:$adds);
  let assemblyFormat = [{
    $value `,` $view `[` $indices `]` `along` $along `through` $staging `as` $share (`map` $map^)?
    (`until` $until^ `dim` $until_dim)? (`when` $when^)? (`evict` $eviction^)? (`adds` $adds^)? attr-dict `:`
    type($value) `,` type($view)
  }];
  let extraClassDeclaration = "tile::Access getAccess();";
  let hasVerifier = 1;
}

def Pipe_ReadOp : Pipe_Op<"read", [MemoryEffects<[MemRead]>]> {
  let summary = "Reads a tile from shared memory into registers";
  let description = [{
    Element `e` of the result is the buffer's element `(offsets + e) floordiv block`.

    ```mlir
    %s = pipe.read %scales[%c0, %c0] block [128, 1] : !pipe.buffer<2x1xf32, minor 0> -> tensor<256x1xf32>
    ```
  }];
  let arguments = (ins Pipe_BufferType:$buffer, Variadic<I32>:$offsets, DenseI64ArrayAttr:$block);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $buffer `[` $offsets `]` `block` $block attr-dict `:` qualified(type($buffer)) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Pipe_ShareOp : Pipe_Op<"share"> {
  let summary = "Puts a tile in shared memory, where every consumer thread and wgmma can read it";
  let description = [{
    All consumer threads meet before and after the write. The buffer is this operation's own, and holds
    the tile until the operation runs again. A row-major buffer with no swizzle may reshape the tile.

    ```mlir
    %p = pipe.share %probabilities : tensor<64x64xbf16> -> !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
    ```
  }];
  let arguments = (ins Tile_Tile:$value);
  let results = (outs Pipe_BufferType:$buffer);
  let assemblyFormat = "$value attr-dict `:` type($value) `->` qualified(type($buffer))";
  let hasVerifier = 1;
}

#endif
