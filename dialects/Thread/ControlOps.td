#ifndef GEMMC_THREAD_CONTROL_OPS
#define GEMMC_THREAD_CONTROL_OPS

include "dialects/Thread/Base.td"

def Thread_KernelOp : Thread_Op<"kernel", "A kernel's entry", [IsolatedFromAbove, NoTerminator, SingleBlock, Symbol]> {
  let description = [{
    The block's arguments are the kernel's parameters, in the order of its `thread.plan`.

    ```mlir
    thread.kernel @gemmc_copy threads 128 ctas_per_sm 4 {
    ^bb0(%address: i64, %rows: i32):
      ...
    }
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, I32Attr:$threads, I32Attr:$ctas_per_sm);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$sym_name `threads` $threads `ctas_per_sm` $ctas_per_sm attr-dict-with-keyword $region";
}

def Thread_VariableOp : Thread_Op<"variable", "Declares a variable, such as a role's place in a ring"> {
  let description = [{
    Such state passes through every loop and branch of a role. Variables spare lowering from threading it
    through them, which LLVM then does.
  }];
  let arguments = (ins TypeAttrOf<Thread_Register>:$element, UnitAttr:$zeroed);
  let results = (outs Thread_VariableType:$variable);
  let assemblyFormat = "(`zeroed` $zeroed^)? attr-dict `:` $element";
}
def Thread_GetOp : Thread_Op<"get", "Reads a variable"> {
  let arguments = (ins Thread_VariableType:$variable);
  let results = (outs Thread_Register:$value);
  let assemblyFormat = "$variable attr-dict `:` type($value)";
}
def Thread_SetOp : Thread_Op<"set", "Assigns a variable"> {
  let arguments = (ins Thread_VariableType:$variable, Thread_Register:$value);
  let assemblyFormat = "$variable `,` $value attr-dict `:` type($value)";
}

def Thread_ThreadIdOp : Thread_PlainOp<"id", "`%tid.x`", (ins), (outs I32:$result), [Pure]>;
def Thread_CtaCountOp : Thread_PlainOp<"cta_count", "`%nctaid.x`", (ins), (outs I32:$result), [Pure]>;
def Thread_SharedBaseOp : Thread_PlainOp<"shared_base", "The address at which shared memory starts",
    (ins), (outs I32:$result), [Pure]>;
def Thread_SpecialOp : Thread_Op<"special", "Reads a special register, such as `laneid` or `clock64`"> {
  let description = "It is read anew each time, so nothing computed from it need live across a `setmaxnreg`.";
  let arguments = (ins StrAttr:$special);
  let results = (outs AnyTypeOf<[I32, I64]>:$result);
  let assemblyFormat = "$special attr-dict `:` type($result)";
}
def Thread_ElectOp : Thread_PlainOp<"elect", "`elect.sync`: true in one lane of the warp", (ins), (outs I1:$result)>;
def Thread_SetRegistersOp : Thread_PlainOp<"set_registers", "`setmaxnreg`",
    (ins I32Attr:$count, UnitAttr:$increase)>;
def Thread_LaunchDependentsOp : Thread_PlainOp<"launch_dependents", "`griddepcontrol.launch_dependents`">;
def Thread_GridWaitOp : Thread_PlainOp<"grid_wait", "`griddepcontrol.wait`">;

def Thread_SyncWarpOp : Thread_PlainOp<"sync_warp", "`bar.warp.sync`">;
def Thread_SyncCtaOp : Thread_PlainOp<"sync_cta", "`bar.sync 0`, for the whole CTA">;
def Thread_SyncThreadsOp : Thread_PlainOp<"sync_threads", "`bar.sync` on a named barrier",
    (ins I32:$barrier, I32Attr:$threads)>;
def Thread_ArriveThreadsOp : Thread_PlainOp<"arrive_threads", "`bar.arrive` on a named barrier",
    (ins I32:$barrier, I32Attr:$threads)>;
def Thread_AnchorOp : Thread_PlainOp<"anchor", "Ends a basic block, with a branch that is never taken">;
def Thread_ClusterArriveOp : Thread_PlainOp<"cluster_arrive", "`barrier.cluster.arrive.relaxed`">;
def Thread_ClusterWaitOp : Thread_PlainOp<"cluster_wait", "`barrier.cluster.wait`">;
def Thread_FenceOp : Thread_Op<"fence", "A memory fence"> {
  let description = [{
    `async_shared` and `async_global` order this thread's accesses with those of TMA and wgmma.
    `barrier_init` shows new mbarriers to the cluster, and `gpu` is `fence.acq_rel.gpu`.
  }];
  let arguments = (ins Thread_Fence:$kind);
  let assemblyFormat = "$kind attr-dict";
}

def Thread_BarrierInitOp : Thread_PlainOp<"mbarrier.init", "`mbarrier.init`", (ins I32:$barrier, I32Attr:$arrivals)>;
def Thread_BarrierWaitOp : Thread_PlainOp<"mbarrier.wait", "Spins until the phase of this parity has ended",
    (ins I32:$barrier, I32:$parity)>;
def Thread_BarrierArriveOp : Thread_PlainOp<"mbarrier.arrive", "`mbarrier.arrive`, here or at a `remote` address",
    (ins I32:$barrier, I1:$predicate, UnitAttr:$remote)>;
def Thread_BarrierExpectOp : Thread_PlainOp<"mbarrier.expect", "`mbarrier.expect_tx`, with an arrival if it `arrives`",
    (ins I32:$barrier, I32Attr:$bytes, UnitAttr:$arrives)>;
def Thread_BarrierTrackOp : Thread_PlainOp<"mbarrier.track", "`cp.async.mbarrier.arrive`",
    (ins I32:$barrier, UnitAttr:$counted)> {
  let description = [{
    The phase cannot end before this thread's `cp.async` copies have landed. If `counted`, that is also the
    thread's own arrival.
  }];
}

#endif
