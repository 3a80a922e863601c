#ifndef GEMMC_PIPE_COMPUTE_OPS
#define GEMMC_PIPE_COMPUTE_OPS

include "dialects/Pipe/Base.td"

def Pipe_MmaOperand : AnyTypeOf<[Pipe_BufferType, Tile_Matrix]>;

def Pipe_MmaStartOp : Pipe_Op<"mma.start"> {
  let summary = "Issues one group of wgmmas: a fence, the MMAs and a commit";
  let description = [{
    Multiplies `depth` columns of the two operands, from the given offsets, for as many rows as the result
    needs. `acc` may be absent (zero), a tile, or an MMA in flight, which chains this group onto it. With
    `swap` the second operand is on wgmma's 64-row side. The operands are tiles until rings are formed.
    The MMA borrows its buffers until it is awaited or retired.

    ```mlir
    %f = pipe.mma.start %x[0, 0], %w[128, 0] depth 128 : !x, !w -> !tile.in_flight<tensor<128x128xf32>>
    ```
  }];
  let arguments = (ins Pipe_MmaOperand:$lhs, DenseI64ArrayAttr:$lhs_offsets, Pipe_MmaOperand:$rhs,
                       DenseI64ArrayAttr:$rhs_offsets, I64Attr:$depth,
                       Optional<AnyTypeOf<[Tile_F32Matrix, Tile_InFlightType]>>:$acc, UnitAttr:$swap);
  let results = (outs Tile_InFlightType:$result);
  let assemblyFormat = [{
    $lhs `` $lhs_offsets `,` $rhs `` $rhs_offsets (`,` $acc^)? `depth` $depth (`swap` $swap^)? attr-dict `:`
    type($lhs) `,` type($rhs) (`,` type($acc)^)? `->` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Pipe_MmaAwaitOp : Pipe_Op<"mma.await", [TypesMatchWith<"the operand holds the result", "result",
    "mma", "::gemmc::tile::InFlightType::get(::llvm::cast<::mlir::RankedTensorType>($_self))">]> {
  let summary = "Waits for an MMA and gives its result";
  let description = [{
    `pending` is the number of newer groups that may keep running.

    ```mlir
    %part = pipe.mma.await %f : tensor<128x128xf32>
    ```
  }];
  let arguments = (ins Tile_InFlightType:$mma, OptionalAttr<Pipe_Within<0, 7>>:$pending);
  let results = (outs Tile_F32Matrix:$result);
  let assemblyFormat = "$mma (`pending` $pending^)? attr-dict `:` type($result)";
}

def Pipe_MmaRetireOp : Pipe_Op<"mma.retire"> {
  let summary = "Waits for every group but the newest";
  let description = [{
    Ends the older groups' loans of their buffers and gives no result, so a chain of MMAs can run round a
    loop while it hands back the previous trip's slot.
  }];
  let assemblyFormat = "attr-dict";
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

def Pipe_ClusterSumOp : Pipe_Op<"cluster_sum", [AllTypesMatch<["part", "sum"]>]> {
  let summary = "Sums a tile over the CTAs along `split_k`, in a fixed order";
  let description = [{
    Each warp's share goes through distributed shared memory to one CTA, and the sum is defined only where
    `pipe.owns_sum` is true. `again` says whether the operation will run once more.
  }];
  let arguments = (ins Tile_F32Matrix:$part, I1:$again);
  let results = (outs Tile_F32Matrix:$sum);
  let assemblyFormat = "$part `again` $again attr-dict `:` type($part)";
}

def Pipe_OwnsSumOp : Pipe_Op<"owns_sum", [Pure]> {
  let summary = "Whether this warp receives the results of `pipe.cluster_sum`";
  let description = [{
    The CTAs own the warps in turn, unless warps exchange data, in which case the first CTA owns them all.
  }];
  let results = (outs I1:$result);
  let assemblyFormat = "attr-dict";
}

#endif
