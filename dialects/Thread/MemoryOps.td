#ifndef GEMMC_THREAD_MEMORY_OPS
#define GEMMC_THREAD_MEMORY_OPS

include "dialects/Thread/Base.td"

def Thread_LoadGlobalOp : Thread_TypedOp<"load_global", "`ld.global` under a predicate; zeros if it is false",
    (ins I64:$address, I1:$predicate), (outs Variadic<Thread_Word>:$words)> {
  let hasVerifier = 1;
}
def Thread_StoreGlobalOp : Thread_TypedOp<"store_global", "`st.global` under a predicate",
    (ins I64:$address, I1:$predicate, Variadic<Thread_Word>:$words)> {
  let hasVerifier = 1;
}
def Thread_ReduceOp : Thread_TypedOp<"reduce", "`red` under a predicate: an atomic that gives no result",
    (ins AnyTypeOf<[I32, I64]>:$address, I1:$predicate, Variadic<Thread_Register>:$values, StrAttr:$kind)> {
  let description = "`kind` is the rest of the instruction's name, such as `global.add.v4.f32`.";
}
def Thread_PrefetchOp : Thread_PlainOp<"prefetch", "`prefetch.global.L2` under a predicate",
    (ins I64:$address, I1:$predicate)>;
def Thread_TouchOp : Thread_PlainOp<"touch", "Brings a line into L2, by a `cp.async` of one byte to `sink`",
    (ins I32:$sink, I64:$address, I1:$predicate)>;

def Thread_LoadSharedOp : Thread_TypedOp<"load_shared", "`ld.shared`", (ins I32:$address),
    (outs Variadic<Thread_Word>:$words)> {
  let hasVerifier = 1;
}
def Thread_StoreSharedOp : Thread_TypedOp<"store_shared", "`st.shared`",
    (ins I32:$address, Variadic<Thread_Word>:$words)> {
  let hasVerifier = 1;
}
def Thread_LoadMatricesOp : Thread_TypedOp<"load_matrices", "`ldmatrix`: 1, 2 or 4 matrices of 8 x 8 halves",
    (ins I32:$address, UnitAttr:$transposed), (outs Variadic<I32>:$words)> {
  let hasVerifier = 1;
}
def Thread_StoreMatricesOp : Thread_TypedOp<"store_matrices", "`stmatrix`: 1, 2 or 4 matrices of 8 x 8 halves",
    (ins I32:$address, Variadic<I32>:$words, UnitAttr:$transposed)> {
  let hasVerifier = 1;
}

def Thread_MapAddressOp : Thread_PlainOp<"map_address", "`mapa`: the same address in the CTA of this rank",
    (ins I32:$address, I32:$rank), (outs I32:$remote), [Pure]>;
def Thread_StoreRemoteOp : Thread_PlainOp<"store_remote", "`st.async` to another CTA, whose mbarrier counts the bytes",
    (ins I32:$address, I32:$barrier, F32:$x, F32:$y, F32:$z, F32:$w)>;
def Thread_CopyRemoteOp : Thread_PlainOp<"copy_remote", "`cp.async.bulk` to another CTA, whose mbarrier counts the bytes",
    (ins I32:$destination, I32:$source, I32:$barrier, I32Attr:$bytes)>;

def Thread_CopyAsyncOp : Thread_PlainOp<"copy_async", "`cp.async`; what lies past `valid_bytes` becomes zero",
    (ins I32:$shared, I64:$global, I32:$valid_bytes, I32Attr:$bytes)>;
def Thread_WaitCopiesOp : Thread_PlainOp<"wait_copies", "`cp.async.wait_all`">;

def Thread_TmaPrefetchOp : Thread_PlainOp<"tma.prefetch_map", "`prefetch.tensormap`", (ins Thread_TensorMapType:$map)>;
def Thread_TmaLoadOp : Thread_Op<"tma.load", "Loads one box, into each CTA of `multicast` if there is such a mask",
                                 [AttrSizedOperandSegments]> {
  let description = "Coordinates are innermost first. `policy` is the result of a `createpolicy`.";
  let arguments = (ins I32:$shared, Thread_TensorMapType:$map, Variadic<I32>:$coordinates, I32:$barrier,
                       Optional<I16>:$multicast, Optional<I64>:$policy);
  let assemblyFormat = [{
    $map `[` $coordinates `]` `to` $shared `barrier` $barrier (`multicast` $multicast^)? (`policy` $policy^)?
    attr-dict
  }];
}
def Thread_TmaStoreOp : Thread_Op<"tma.store", "Stores one box or, with `adds`, adds it to memory",
                                  [AttrSizedOperandSegments]> {
  let arguments = (ins I32:$shared, Thread_TensorMapType:$map, Variadic<I32>:$coordinates,
                       Optional<I64>:$policy, UnitAttr:$adds);
  let assemblyFormat = "$shared `to` $map `[` $coordinates `]` (`policy` $policy^)? (`adds` $adds^)? attr-dict";
}
def Thread_TmaCommitOp : Thread_PlainOp<"tma.commit", "`cp.async.bulk.commit_group`">;
def Thread_TmaWaitOp : Thread_PlainOp<"tma.wait", "`cp.async.bulk.wait_group`",
    (ins I32Attr:$pending, UnitAttr:$only_reads)> {
  let description = [{
    Waits until all but `pending` groups of stores are complete or, with `only_reads`, have read their
    shared memory.
  }];
}

#endif
