#ifndef GEMMC_PIPE_LAUNCH_OPS
#define GEMMC_PIPE_LAUNCH_OPS

include "dialects/Pipe/Base.td"

def Pipe_GridOp : Pipe_Op<"grid", [Pipe_InKernel]> {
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

def Pipe_RoleOp : Pipe_Op<"role", [NoTerminator, SingleBlock, NoRegionArguments, Pipe_InKernel]> {
  let summary = "Code that some of a CTA's threads run";
  let description = [{
    A kernel has one consumer role of whole warpgroups, and any number of producer roles, each with its
    own warps. A producer that issues TMA copies has one thread. `registers` is set with `setmaxnreg`.
    A producer with `dsm` copies `forwards`: one more warp follows its steps, and passes each of those
    copies on to the other CTAs.

    ```mlir
    pipe.role producer 0 threads 1 { ... }
    pipe.role threads 256 { ... }
    ```
  }];
  let arguments = (ins OptionalAttr<Pipe_Within<0, 7>>:$producer, Pipe_Within<1, 512>:$threads,
                       OptionalAttr<Pipe_Within<0, 31>>:$first_warp,
                       OptionalAttr<Pipe_Within<24, 256>>:$registers, UnitAttr:$forwards);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    (`producer` $producer^)? `threads` $threads (`forwards` $forwards^)? attr-dict-with-keyword $region
  }];
  let extraClassDeclaration = [{
    bool isConsumer() { return !getProducer(); }
    int64_t getWarps() { return (getThreads() + 31) / 32 + getForwards(); }
  }];
}

def Pipe_BarrierOp : Pipe_Op<"barrier"> {
  let summary = "Waits until all the consumer's threads are here";
  let description = [{
    Their earlier loads and direct stores are then ordered before their later ones.
  }];
  let assemblyFormat = "attr-dict";
}

def Pipe_GridWaitOp : Pipe_Op<"grid_wait"> {
  let summary = "Waits for the previous kernel on the stream";
  let description = [{
    Under dependent launch, a role may touch only `tile.constant` views before this.
  }];
  let assemblyFormat = "attr-dict";
}

#endif
