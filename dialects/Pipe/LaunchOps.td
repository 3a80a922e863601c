#ifndef GEMMC_PIPE_LAUNCH_OPS
#define GEMMC_PIPE_LAUNCH_OPS

include "dialects/Pipe/Base.td"
include "mlir/Interfaces/ControlFlowInterfaces.td"
include "mlir/Interfaces/LoopLikeInterface.td"

def Pipe_GridOp : Pipe_Op<"grid", [Pipe_Declares]> {
  let summary = "How many clusters to launch";
  let description = [{
    Launches as many clusters as are resident at once, but no more than `limit`, which the host computes.
    The cluster's shape is the schedule's `cluster`, followed by its `split_k`.

    ```mlir
    pipe.grid at_most %tiles
    ```
  }];
  let arguments = (ins Optional<I32>:$limit, Pipe_Derived<32>:$threads, Pipe_Derived<0>:$shared_memory);
  let assemblyFormat = "(`at_most` $limit^)? attr-dict";
}

class Pipe_PositionOp<string mnemonic, string what> : Pipe_Op<mnemonic, [Pure]> {
  let summary = what;
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}
def Pipe_ClusterIdOp : Pipe_PositionOp<"cluster_id", "This cluster's number in the grid">;
def Pipe_ClusterCountOp : Pipe_PositionOp<"cluster_count", "The number of clusters launched">;
def Pipe_ClusterRankOp : Pipe_PositionOp<"cluster_rank", "This CTA's coordinate along one axis of its cluster"> {
  let arguments = (ins I64Attr:$axis);
  let assemblyFormat = "$axis attr-dict";
  let hasVerifier = 1;
}

def Pipe_SortOp : Pipe_MemoryOwnerOp<"sort", [Pipe_Declares]> {
  let summary = "Lists the first indices of a view in order of its elements, the largest first";
  let description = [{
    Every CTA sorts `count` indices for itself before its roles start, and after the previous kernel has
    ended. `count` is at most 512. With `differences`, the key of index `i` is element `i + 1` less element `i`.
    Keys are clamped to 0 to 2^22 - 1, and equal ones keep their order.

    ```mlir
    %sorted = pipe.sort %lengths count %sequences : memref<?xi32>
    ```
  }];
  let arguments = (ins MemRefRankOf<[I32], [1]>:$view, I32:$count, UnitAttr:$differences, Pipe_Place:$place);
  let results = (outs Pipe_SortedType:$sorted);
  let assemblyFormat = "$view (`differences` $differences^)? `count` $count attr-dict `:` type($view)";
  let extraClassDeclaration = memoryMethods # "static constexpr int64_t kMostIndices = 512;";
}

def Pipe_SortedAtOp : Pipe_Op<"sorted_at", [Pure, PredOpTrait<"the list comes straight from a pipe.sort",
    CPred<"$_op.getOperand(0).getDefiningOp<::gemmc::pipe::SortOp>()">>]> {
  let summary = "The index at a position of a `pipe.sort`";
  let description = [{
    `count` is that of the sort. A position beyond it gives itself.

    ```mlir
    %sequence = pipe.sorted_at %sorted[%position] of %sequences
    ```
  }];
  let arguments = (ins Pipe_SortedType:$sorted, I32:$position, I32:$count);
  let results = (outs I32:$index);
  let assemblyFormat = "$sorted `[` $position `]` `of` $count attr-dict";
}

def Pipe_WorkOp : Pipe_Op<"work", [
    RecursiveMemoryEffects, SingleBlockImplicitTerminator<"YieldOp">, Tile_HasSchedule,
    ParentOneOf<["::mlir::func::FuncOp", "RoleOp"]>,
    DeclareOpInterfaceMethods<RegionBranchOpInterface, ["getEntrySuccessorOperands"]>,
    DeclareOpInterfaceMethods<LoopLikeOpInterface, [
        "getInitsMutable", "getLoopInductionVars", "getLoopResults", "getRegionIterArgs",
        "getYieldedValuesMutable", "replaceWithAdditionalYields"]>]> {
  let summary = "The persistent loop, in which the clusters share out items of work";
  let description = [{
    Items are numbered from 0 up to `count`. A cluster starts at its `pipe.cluster_id` and steps by
    `pipe.cluster_count`, so all its CTAs and all their roles make the same iterations. Values may be
    carried from one item to the next.

    The loop has a `tile.schedule` and a `tile.chosen` of its own, with the fields that concern it alone:
    `band`, `balance`, `in_flight`, `unroll`, `rotate`, `ping_pong`, `overlap_epilogue` and `prefetch`. It is
    `pipelined` once its MMA loops have been unrolled and overlapped.

    ```mlir
    pipe.work %item in %items attributes {tile.schedule = #tile.schedule<unroll = 2>} { ... }
    %last = pipe.work %item in %items iter_args(%previous = %zero) -> (i32) {
      pipe.yield %item : i32
    }
    ```
  }];
  let arguments = (ins I32:$count, Variadic<AnyType>:$init_args, UnitAttr:$pipelined);
  let results = (outs Variadic<AnyType>:$results);
  let regions = (region SizedRegion<1>:$region);
  let builders = [OpBuilder<(ins "::mlir::Value":$count, "::mlir::ValueRange":$inits)>];
  let skipDefaultBuilders = 1;
  let extraClassDeclaration = "::mlir::Value getItem() { return getBody()->getArgument(0); }";
  let hasCustomAssemblyFormat = 1;
  let hasRegionVerifier = 1;
}

def Pipe_YieldOp : Pipe_Op<"yield", [Pure, ReturnLike, Terminator, HasParent<"WorkOp">]> {
  let summary = "Ends an item of a `pipe.work`, with the values that it carries on";
  let arguments = (ins Variadic<AnyType>:$values);
  let builders = [OpBuilder<(ins), [{}]>];
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Pipe_RoleOp : Pipe_Op<"role", [NoTerminator, SingleBlock, NoRegionArguments, Pipe_InKernel]> {
  let summary = "Code that some of a CTA's threads run, on warps of their own";
  let description = [{
    A role is a producer, a forwarder or, if it is neither, a consumer. Rings name their roles by these
    numbers. The role owns `threads` threads from `first_warp` on, and `registers` is the count that each
    of them takes with `setmaxnreg`.

    - A consumer has whole warpgroups, and runs the MMAs and the arithmetic on their results. The consumers
      take the first warps, in order of their numbers. Layouts count the warps of them all, so each consumer
      computes its own warps' part of a tile. Where there are several, they meet only at rings.
    - A producer fills rings. One that issues TMA copies has one thread.
    - A forwarder has one thread. It follows the steps of the producer with its number, and passes that
      producer's `dsm` copies on to the other CTAs.

    A role may stand on both sides of rings. A consumer that `fills` rings has that number among their
    producers. A producer that `reads` rings has that number among their consumers: it is a *converter*, and
    works on tiles whose layouts count its own warps.

    ```mlir
    pipe.role producer 0 threads 1 { ... }
    pipe.role producer 4 reads 3 threads 64 { ... }
    pipe.role threads 256 { ... }
    ```
  }];
  let arguments = (ins OptionalAttr<Pipe_Within<0, 7>>:$producer, OptionalAttr<Pipe_Within<0, 7>>:$forwarder,
                       DefaultValuedOptionalAttr<Pipe_Within<0, 3>, "0">:$consumer,
                       Pipe_Within<1, 512>:$threads, OptionalAttr<Pipe_Within<0, 31>>:$first_warp,
                       OptionalAttr<Pipe_Within<24, 256>>:$registers, OptionalAttr<Pipe_Within<0, 7>>:$fills,
                       OptionalAttr<Pipe_Within<0, 3>>:$reads);
  let regions = (region SizedRegion<1>:$region);
  let builders = [OpBuilder<(ins "int64_t":$threads), [{
    $_state.getOrAddProperties<Properties>().threads = $_builder.getI64IntegerAttr(threads);
    $_state.addRegion()->emplaceBlock();
  }]>];
  let assemblyFormat = [{
    oilist(`producer` $producer | `forwarder` $forwarder | `consumer` $consumer | `fills` $fills | `reads` $reads)
    `threads` $threads attr-dict-with-keyword $region
  }];
  let extraClassDeclaration = [{
    bool isConsumer() { return !getProducer() && !getForwarder(); }
    bool isConverter() { return getReads().has_value(); }
    /// The numbers by which rings name it among their producers, and among their consumers.
    std::optional<uint64_t> getFillingNumber() { return isConsumer() ? getFills() : getProducer(); }
    std::optional<uint64_t> getReadingNumber() { return isConsumer() ? getConsumer() : getReads(); }
    int64_t getWarps() { return (getThreads() + 31) / 32; }
    /// "producer 0", "the forwarder of producer 0", "the converter", "the consumer" or "consumer 1".
    std::string describe();
  }];
  let hasVerifier = 1;
}

def Pipe_BarrierOp : Pipe_Op<"barrier", [Pipe_InConsumer, Pipe_SyncsConsumer, Pipe_Orders]> {
  let summary = "Waits until all the consumer's threads are here";
  let description = [{
    Their earlier loads and direct stores are then ordered before their later ones. TMA's stores are
    ordered too only with `after_tma_stores`, for which each thread first waits until those that it
    issued are complete.
  }];
  let arguments = (ins UnitAttr:$after_tma_stores);
  let assemblyFormat = "(`after_tma_stores` $after_tma_stores^)? attr-dict";
}

def Pipe_BatonTakeOp : Pipe_Op<"baton.take", [Pipe_InConsumer, Pipe_Orders]> {
  let summary = "A warpgroup waits until the one before it has passed the baton";
  let description = [{
    The baton goes round the consumer's warpgroups in order, and only its holder starts MMAs. The tensor
    cores then serve one warpgroup at a time, while the others do their arithmetic. Each take is followed
    by a `pipe.baton.pass` in the same block, with no barrier or release between them.

    With `last`, only the first warpgroup waits. It keeps the baton, and no take or pass follows.

    ```mlir
    pipe.baton.take
    ```
  }];
  let arguments = (ins UnitAttr:$last);
  let assemblyFormat = "(`last` $last^)? attr-dict";
}

def Pipe_BatonPassOp : Pipe_Op<"baton.pass", [Pipe_InConsumer, Pipe_Orders]> {
  let summary = "A warpgroup passes the baton to the next, and does not wait";
  let description = [{
    With `first`, only the last warpgroup passes. That gives the first one the baton to begin with.

    ```mlir
    pipe.baton.pass first
    ```
  }];
  let arguments = (ins UnitAttr:$first);
  let assemblyFormat = "(`first` $first^)? attr-dict";
}

def Pipe_AnchorOp : Pipe_Op<"anchor", [Pipe_InConsumer, Pipe_Orders]> {
  let summary = "Keeps what follows from moving above this point";
  let description = [{
    Within a basic block, ptxas lifts the wait for an MMA above arithmetic that was meant to run under that
    MMA, and sinks loads below stores. This ends the block, at the cost of a branch that is never taken.
  }];
  let assemblyFormat = "attr-dict";
}

def Pipe_GridWaitOp : Pipe_Op<"grid_wait", [MemoryEffects<[MemWrite<Tile_Launch>]>]> {
  let summary = "Waits for the previous kernel on the stream";
  let description = [{
    Under dependent launch, a role may touch only `tile.constant` views before this. With `once`, a wait
    in a loop is skipped after its first iteration. With `then_launch`, the next kernel may start
    afterwards, and sees all that the previous one wrote.
  }];
  let arguments = (ins UnitAttr:$once, UnitAttr:$then_launch);
  let assemblyFormat = "(`once` $once^)? (`then_launch` $then_launch^)? attr-dict";
}

def Pipe_RecordOp : Pipe_Op<"record"> {
  let summary = "Writes the time to this role's lane of the timeline";
  let description = [{
    It marks the start or the `end` of an `event`, or with no event, of the whole role.

    ```mlir
    pipe.record %log "store" end : memref<?x?x?xi64>
    ```
  }];
  let arguments = (ins Arg<MemRefRankOf<[I64], [3]>, "", [MemWrite<Tile_GlobalMemory>]>:$log,
                       OptionalAttr<StrAttr>:$event, UnitAttr:$end);
  let assemblyFormat = "$log ($event^)? (`end` $end^)? attr-dict `:` type($log)";
  let hasVerifier = 1;
}

#endif
