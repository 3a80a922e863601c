#ifndef GEMMC_PIPE_COMPUTE_OPS
#define GEMMC_PIPE_COMPUTE_OPS

include "dialects/Pipe/Base.td"

def Pipe_Words : Tile_MatrixOf<[I32]>;
def Pipe_MmaOperand : Arg<AnyTypeOf<[Pipe_BufferType, Tile_Matrix, Pipe_Words]>, "", [MemRead<Pipe_SharedMemory>]>;

def Pipe_PackOp : Pipe_Op<"pack", [Pure]> {
  let summary = "Packs a matrix into the 32-bit registers from which wgmma reads its 64-row operand";
  let description = [{
    Each word holds neighbouring columns of one row. The words are a tile like any other, so a loop can
    carry them. A 16-bit tile in an accumulator's layout is packed within each thread. An 8-bit one takes
    shuffles among each four lanes.

    ```mlir
    %words = pipe.pack %p : tensor<128x128xbf16> -> tensor<128x64xi32>
    ```
  }];
  let arguments = (ins Tile_Matrix:$source);
  let results = (outs Pipe_Words:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

class Pipe_MmaOp<string mnemonic, list<Trait> traits = []>
    : Pipe_Op<mnemonic, traits # [Pipe_InConsumer, Pipe_Timed, Tile_UsesTensorCores]>;

def Pipe_MmaStartOp : Pipe_MmaOp<"mma.start"> {
  let summary = "Issues one group of wgmmas: a fence, the MMAs and a commit";
  let description = [{
    Multiplies `depth` columns of the two operands, from the given offsets, for as many rows as the result
    needs. `acc` may be absent (zero), a tile, or an MMA in flight, which chains this group onto it. With
    `swap` the second operand is on wgmma's 64-row side. The operands are tiles until rings are formed.
    The MMA borrows its buffers until it is awaited or retired.

    With `lhs_transposed` or `rhs_transposed`, that operand stands for its transpose, to which the offsets apply.

    With `packed`, the 64-row operand is the words of a `pipe.pack` of that type, and wgmma reads all of it
    from registers. The MMA borrows those too, so it must end before its loop makes the words again.

    Such an MMA may keep the sums of `depth` apart in equal `parts`, which then lie side by side along
    wgmma's columns. With `k_groups`, its rows are that many equal groups, each in warpgroups of its own,
    and each group multiplies the next `depth` columns of the operand in shared memory.

    A `replicated` MMA is not shared out among the warpgroups. Each one that runs it gets the whole result.

    MMAs that start from zero and have the same `register_set` run in the same registers, one after another.
    ptxas adds a wait (C7517) if a register that some MMA will use as its accumulator is read while another
    MMA runs. An `isolated` start takes its `acc` through a copy that ptxas cannot remove, and an `isolated`
    await copies its result out, so that nothing else uses those registers.

    ```mlir
    %f = pipe.mma.start %x[0, 0], %w[128, 0] depth 128 : !x, !w -> !tile.in_flight<tensor<128x128xf32>>
    ```
  }];
  let arguments = (ins Pipe_MmaOperand:$lhs, DenseI64ArrayAttr:$lhs_offsets, Pipe_MmaOperand:$rhs,
                       DenseI64ArrayAttr:$rhs_offsets, I64Attr:$depth,
                       Optional<AnyTypeOf<[Tile_SumMatrix, Tile_InFlightType]>>:$acc, UnitAttr:$swap,
                       OptionalAttr<Pipe_Within<0, 255>>:$register_set, UnitAttr:$isolated,
                       OptionalAttr<TypeAttr>:$packed, DefaultValuedAttr<Pipe_Within<1, 32>, "1">:$parts,
                       DefaultValuedAttr<Pipe_Within<1, 4>, "1">:$k_groups, UnitAttr:$lhs_transposed,
                       UnitAttr:$rhs_transposed, UnitAttr:$replicated);
  let results = (outs Tile_InFlightType:$result);
  let assemblyFormat = [{
    $lhs `` $lhs_offsets `,` $rhs `` $rhs_offsets (`,` $acc^)? `depth` $depth (`swap` $swap^)?
    (`packed` $packed^)? attr-dict `:` type($lhs) `,` type($rhs) (`,` type($acc)^)? `->` qualified(type($result))
  }];
  let extraClassDeclaration = [{
    /// How the warpgroups of its role cover it; nothing if they cannot.
    std::optional<MmaTiling> getTiling();
    /// The operand on wgmma's 64-row side, and the other.
    ::mlir::OpOperand &getRowOperand() { return getSwap() ? getRhsMutable() : getLhsMutable(); }
    ::mlir::OpOperand &getColumnOperand() { return getSwap() ? getLhsMutable() : getRhsMutable(); }
    bool isTransposed(::mlir::OpOperand &operand) {
      return &operand == &getLhsMutable() ? getLhsTransposed() : getRhsTransposed();
    }
    /// The type of `operand` as a matrix of rows by K.
    ::mlir::Type getMatrixType(::mlir::OpOperand &operand);
    /// Whether wgmma reads `operand` from registers.
    bool readsRegisters(::mlir::OpOperand &operand) { return getPacked() && &operand == &getRowOperand(); }
  }];
  let hasVerifier = 1;
}

def Pipe_MmaAwaitOp : Pipe_MmaOp<"mma.await", [TypesMatchWith<"the operand holds the result", "result",
    "mma", "::gemmc::tile::InFlightType::get(::llvm::cast<::mlir::RankedTensorType>($_self))">]> {
  let summary = "Waits for an MMA and gives its result";
  let description = [{
    `pending` is the number of newer groups that may keep running.

    ```mlir
    %part = pipe.mma.await %f : tensor<128x128xf32>
    ```
  }];
  let arguments = (ins Tile_InFlightType:$mma, OptionalAttr<Pipe_Within<0, 7>>:$pending, UnitAttr:$isolated);
  let results = (outs Tile_SumMatrix:$result);
  let builders = [OpBuilder<(ins "::mlir::Value":$mma), [{
    $_state.addOperands(mma);
    $_state.addTypes(::llvm::cast<::gemmc::tile::InFlightType>(mma.getType()).getTile());
  }]>];
  let assemblyFormat = "$mma (`pending` $pending^)? attr-dict `:` type($result)";
}

def Pipe_MmaRetireOp : Pipe_MmaOp<"mma.retire"> {
  let summary = "Waits for every group but the newest";
  let description = [{
    Ends the older groups' loans of their buffers and gives no result, so a chain of MMAs can run round a
    loop while it hands back the previous iteration's slot.
  }];
  let assemblyFormat = "attr-dict";
}

def Pipe_PinOp : Pipe_Op<"pin", [Pipe_Orders, AllTypesMatch<["value", "result"]>]> {
  let summary = "Has a tile computed before any later MMA or barrier";
  let description = [{
    LLVM would otherwise sink a promotion below later MMAs, and the partial sum that it reads would then
    stay live and spill. It costs no instruction.

    ```mlir
    %pinned = pipe.pin %sum : tensor<128x128xf32>
    ```
  }];
  let arguments = (ins StaticShapeTensorOf<[F32]>:$value);
  let results = (outs StaticShapeTensorOf<[F32]>:$result);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def Pipe_WarpReduceOp : Pipe_Op<"warp_reduce", [Pure, SameOperandsAndResultElementType]> {
  let summary = "The part of a `tile.reduce` that stays inside each warp";
  let description = [{
    Combines the registers and lanes along `dim`, and leaves one element for each warp along it.
  }];
  let arguments = (ins Tile_Tile:$source, Tile_Combiner:$combiner, I64Attr:$dim);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$source $combiner `dim` $dim attr-dict `:` type($source) `->` type($result)";
  let hasVerifier = 1;
}

def Pipe_WarpCumsumOp : Pipe_Op<"warp_cumsum", [Pure, AllTypesMatch<["source", "result"]>]> {
  let summary = "A `tile.cumsum` along a dimension that each warp holds whole";
  let description = [{
    With `exclusive`, each sum leaves out its own element.
  }];
  let arguments = (ins StaticShapeTensorOf<[F32, I32]>:$source, I64Attr:$dim, UnitAttr:$exclusive);
  let results = (outs StaticShapeTensorOf<[F32, I32]>:$result);
  let assemblyFormat = "$source (`exclusive` $exclusive^)? `dim` $dim attr-dict `:` type($source)";
  let hasVerifier = 1;
}

def Pipe_ClusterSumOp : Pipe_MemoryOwnerOp<"cluster_sum", [Pipe_Timed, Pipe_Orders,
                                                           AllTypesMatch<["part", "sum"]>]> {
  let summary = "Sums a tile over the CTAs along `split_k`, in a fixed order";
  let description = [{
    Each warp's part goes through distributed shared memory to the CTA whose rank is the warp's number
    modulo `owners`. The sum is defined only there, where `pipe.owns_sum` is true. `again` says whether the
    operation will run once more. `by` takes a maximum or a minimum instead. Where `unless` is true, as it may
    be for the work loop's first iterations, nothing is exchanged and each CTA keeps its part.
    With `everywhere`, every CTA gets the result, which suits only a small tile.
  }];
  let arguments = (ins StaticShapeTensorOf<[F32, I32]>:$part, I1:$again, Optional<I1>:$unless,
                       Pipe_Within<1, 8>:$owners, Pipe_Place:$place,
                       DefaultValuedAttr<Tile_Combiner, "::gemmc::tile::Combiner::Sum">:$combiner,
                       UnitAttr:$everywhere);
  let results = (outs StaticShapeTensorOf<[F32, I32]>:$sum);
  let assemblyFormat = [{
    $part (`by` $combiner^)? (`everywhere` $everywhere^)? `again` $again (`unless` $unless^)? `owners` $owners
    attr-dict `:` type($part)
  }];
}

def Pipe_OwnsSumOp : Pipe_Op<"owns_sum", [Pure, Pipe_InConsumer]> {
  let summary = "Whether this warp receives the results of `pipe.cluster_sum`";
  let description = [{
    `owners` is that of every `pipe.cluster_sum` in the kernel. It is 1 if the consumer's warps wait for each
    other, as all of them must then be in the same CTA.
  }];
  let arguments = (ins Pipe_Within<1, 8>:$owners);
  let results = (outs I1:$result);
  let assemblyFormat = "`owners` $owners attr-dict";
}

#endif
