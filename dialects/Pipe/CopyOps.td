#ifndef GEMMC_PIPE_COPY_OPS
#define GEMMC_PIPE_COPY_OPS

include "dialects/Pipe/Base.td"

def Pipe_TensorMapOp : Pipe_Op<"tensor_map", [Pure, Pipe_InKernel, Tile_Declaration]> {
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

def Pipe_CopyOp : Pipe_Op<"copy", [Pipe_InProducer, Tile_ViewAccessOpInterface, AttrSizedOperandSegments]> {
  let summary = "A producer fills one field of a slot from a view";
  let description = [{
    Addresses elements as `tile.load` does, with zeros outside the view.

    - `tma` issues one copy for each box of `map`.
    - `multicast` divides the boxes among the CTAs along cluster axis `axis`, and each sends its own to all.
    - `dsm` divides them likewise, but each CTA loads its own into its own buffer. Once they have landed, the
      producer's forwarder copies them to the others through distributed shared memory.
    - `cp_async` and `staged` spread vectors over the producer's threads. They can gather: an index tile
      has no layout, and each thread computes the elements that it needs.

    ptxas hoists the threads' addresses out of an unrolled loop, and spills them if the producer has few
    registers. With `tied_to_slot` they are computed from the slot, which keeps them in place.

    ```mlir
    pipe.copy multicast %b[%n, %k] along [0, 1] map %map to %w {axis = 0}
        : memref<7168x7168xf8E4M3FN>, !pipe.buffer<256x128xf8E4M3FN, minor 1, swizzle 128>
    ```
  }];
  let arguments = (ins Tile_Transfer:$transfer, Tile_ReadView:$view, Variadic<Tile_Index>:$indices,
                       DenseI64ArrayAttr:$along, Optional<Pipe_TensorMapType>:$map,
                       Pipe_WrittenBuffer:$buffer, OptionalAttr<I64Attr>:$axis,
                       OptionalAttr<Tile_Eviction>:$eviction, UnitAttr:$tied_to_slot);
  let assemblyFormat = [{
    $transfer $view `` custom<Indices>($indices, type($indices)) `along` $along (`map` $map^)? `to` $buffer
    (`evict` $eviction^)? (`tied_to_slot` $tied_to_slot^)? attr-dict `:` type($view) `,` qualified(type($buffer))
  }];
  let extraClassDeclaration = [{
    tile::Access getAccess();
    FieldOp getField();
    bool usesTma() { return tile::usesTma(getTransfer()); }
  }];
  let hasVerifier = 1;
}

def Pipe_ConvertOp : Pipe_Op<"convert", [Pure, Tile_NeedsPlanning]> {
  let summary = "Marks operands of MMAs that the converter is to make";
  let description = [{
    It gives its operands unchanged. They come from loads by steps that serve nothing else. When rings are
    formed, those loads get a ring to the converter, and the results a ring from there to the consumer.

    ```mlir
    %keys = pipe.convert %widened : tensor<32x512xbf16> -> tensor<32x512xbf16>
    ```
  }];
  let arguments = (ins Variadic<Tile_Matrix>:$tiles);
  let results = (outs Variadic<Tile_Matrix>:$converted);
  let assemblyFormat = "$tiles attr-dict `:` type($tiles) `->` type($converted)";
  let hasVerifier = 1;
}

def Pipe_WriteOp : Pipe_Op<"write", [Pipe_InProducer]> {
  let summary = "A converter or a consumer fills a field, or a part of one, from its registers";
  let description = [{
    The parts of one turn must cover the field, and not overlap. Each of `offsets` is a multiple of the
    tile's size.

    ```mlir
    pipe.write %part to %keys[0, 128] : tensor<32x128xbf16>, !pipe.buffer<32x512xbf16, minor 1, swizzle 128>
    ```
  }];
  let arguments = (ins Tile_Tile:$value, Pipe_WrittenBuffer:$buffer, DenseI64ArrayAttr:$offsets);
  let assemblyFormat = "$value `to` $buffer `` $offsets attr-dict `:` type($value) `,` qualified(type($buffer))";
  let extraClassDeclaration = "FieldOp getField();";
  let hasVerifier = 1;
}

def Pipe_ForwardOp : Pipe_Op<"forward", [Pipe_InForwarder]> {
  let summary = "A forwarder passes this CTA's part of a `dsm` copy on to the other CTAs";
  let description = [{
    It first waits for that part to land. The copy that fills the field says which boxes these are.

    ```mlir
    pipe.forward %w : !pipe.buffer<256x128xf8E4M3FN, minor 1, swizzle 128>
    ```
  }];
  let arguments = (ins Pipe_WrittenBuffer:$buffer);
  let assemblyFormat = "$buffer attr-dict `:` qualified(type($buffer))";
  let extraClassDeclaration = "FieldOp getField();";
  let hasVerifier = 1;
}

def Pipe_HoldOp : Pipe_Op<"hold", [Pure, Pipe_InProducer, Tile_Pointwise, AllTypesMatch<["index", "result"]>]> {
  let summary = "A producer keeps an index tile in registers, for the copies that gather by it";
  let description = [{
    The tile varies along one dimension. Each warp holds element `e` in register `e / 32` of lane `e % 32`,
    and a copy fetches it by a shuffle rather than compute it again.

    ```mlir
    %held = pipe.hold %rows : tensor<64x1xi32>
    ```
  }];
  let arguments = (ins StaticShapeTensorOf<[I32]>:$index);
  let results = (outs StaticShapeTensorOf<[I32]>:$result);
  let assemblyFormat = "$index attr-dict `:` type($index)";
}

def Pipe_PrefetchOp : Pipe_MemoryOwnerOp<"prefetch", [Pipe_InProducer, Pipe_NamesProducerOpInterface,
                                                      Pipe_Orders, Tile_ViewAccessOpInterface]> {
  let summary = "A producer asks L2 for what a `pipe.copy` into a buffer of this type would read";
  let description = [{
    L2 is where every SM's writes meet, so this is safe even while the previous kernel writes the view.
    Threads ask, a line each: a prefetch by TMA would keep that engine as busy as the copy itself.
    Each request is a short `cp.async` into a word of shared memory that nothing reads, as PTX's
    `prefetch` gains only half as much.
  }];
  let arguments = (ins Tile_View:$view, Variadic<I32>:$indices, DenseI64ArrayAttr:$along,
                       Pipe_BufferTypeAttr:$buffer, Pipe_Within<0, 7>:$producer, Pipe_Place:$place);
  let assemblyFormat = [{
    $view `[` $indices `]` `along` $along `as` $buffer `producer` $producer attr-dict `:` type($view)
  }];
  let extraClassDeclaration = memoryMethods # "tile::Access getAccess();";
  let hasVerifier = 1;
}

def Pipe_StagingOp : Pipe_MemoryOwnerOp<"staging", [Pipe_Declares]> {
  let summary = "Shared memory through which teams of warps store";
  let description = [{
    Each team of `warps` warps has `buffers` buffers of `bytes` bytes, and uses them in turn.

    ```mlir
    %staging = pipe.staging warps 1 buffers 2 bytes 2048
    ```
  }];
  let arguments = (ins Pipe_Within<1, 16>:$warps, Pipe_Within<1, 8>:$buffers, Pipe_Within<16, 262144>:$bytes,
                       Pipe_Place:$place);
  let results = (outs Pipe_StagingType:$staging);
  let assemblyFormat = "`warps` $warps `buffers` $buffers `bytes` $bytes attr-dict";
}

def Pipe_StagedStoreOp : Pipe_Op<"staged_store", [Tile_StoreOpInterface, AttrSizedOperandSegments,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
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

def Pipe_FlushOp : Pipe_Op<"flush", [Pipe_Orders]> {
  let summary = "Waits until this thread's asynchronous copies are done with shared memory";
  let description = [{
    A CTA's shared memory must outlive the copies that use it, so a role that has any ends with this. In
    the consumer those are TMA stores, and in a producer `cp_async` copies.
  }];
  let assemblyFormat = "attr-dict";
}

def Pipe_ReadOp : Pipe_Op<"read"> {
  let summary = "Reads a tile from shared memory into registers";
  let description = [{
    Element `e` of the result is the buffer's element `(offsets + e) floordiv block`.

    ```mlir
    %s = pipe.read %scales[%c0, %c0] block [128, 1] : !pipe.buffer<2x1xf32, minor 0> -> tensor<256x1xf32>
    ```
  }];
  let arguments = (ins Pipe_ReadBuffer:$buffer, Variadic<I32>:$offsets, DenseI64ArrayAttr:$block);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $buffer `[` $offsets `]` `block` $block attr-dict `:` qualified(type($buffer)) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Pipe_ShareOp : Pipe_MemoryOwnerOp<"share", [Pipe_SyncsConsumer, Pipe_Timed, Pipe_Orders]> {
  let summary = "Puts a tile in shared memory, where every consumer thread and wgmma can read it";
  let description = [{
    All consumer threads meet before and after the write. The buffer holds the tile until its memory is
    written again, by this operation or by another that has the same `place`. A row-major buffer with no
    swizzle may reshape the tile. `fence` makes the tile visible to wgmma. With `counts`, the buffer gets
    the tile's `tile.histogram` instead, which the threads build with atomics.

    ```mlir
    %p = pipe.share %probabilities : tensor<64x64xbf16> -> !pipe.buffer<64x64xbf16, minor 1, swizzle 128>
    ```
  }];
  let arguments = (ins Tile_Tile:$value, UnitAttr:$fence, Pipe_Place:$place, UnitAttr:$counts);
  let results = (outs Res<Pipe_BufferType, "", [MemWrite<Pipe_SharedMemory>]>:$buffer);
  let builders = [OpBuilder<(ins "::mlir::Type":$buffer, "::mlir::Value":$value), [{
    $_state.addOperands(value);
    $_state.addTypes(buffer);
  }]>];
  let assemblyFormat = [{
    (`counts` $counts^)? $value (`fence` $fence^)? attr-dict `:` type($value) `->` qualified(type($buffer))
  }];
  let hasVerifier = 1;
}

#endif
