// The passes, in the order in which they run. Each one's source file opens with IR before and after.

include "mlir/Pass/PassBase.td"

class KernelPass<string flag, string what> : Pass<flag, "::mlir::func::FuncOp"> {
  let summary = what;
  let dependentDialects = ["::gemmc::pipe::PipeDialect"];
}

class ModulePass<string flag, string what> : Pass<flag, "::mlir::ModuleOp"> { let summary = what; }

def MergeDuplicates : KernelPass<"tile-merge-duplicates", "Make equal values one value"> {
  let description = [{
    Common subexpression elimination, so that the checks can compare indices as values. It leaves alone
    a kernel whose planning has begun.
  }];
}

def CheckKernel : KernelPass<"tile-check-kernel", "Refuse what the compiler cannot take"> {
  let description = [{
    Refuses, at the author's line, operations and types outside the language, and accesses that could
    race.
  }];
}

def HoistScales : KernelPass<"tile-hoist-scales", "Apply scales that do not change along K after the loop"> {
  let description = [{
    Does so for a dot with `fast_accum`, which then accumulates on the tensor cores, and for any other
    where the schedule has `late_scales`.
  }];
}

def PadTiles : KernelPass<"tile-pad", "Round up sizes that threads could not share"> {
  let description = [{
    Pads a size with few factors of 2, such as a row of 1001, in every tile that has it. Stores drop the
    padding, and reductions leave it out.
  }];
}

def SimplifyTiles : KernelPass<"tile-simplify", "Fold constants, transposes and repeated work"> {
  let description = [{
    Runs folders, and folds each transpose of a load into that load.
  }];
}

def ShiftEdges : KernelPass<"tile-shift-edges", "Move the last tile along each axis back inside its views"> {
  let description = [{
    Where the schedule has `shift_edges`, and no result depends on its place in the tile. TMA is slow on
    rows outside a view.
  }];
}

def Reassociate : KernelPass<"tile-reassociate", "Take fewer instructions for the arithmetic on a dot's result"> {
  let description = [{
    Fuses a scale and an offset into one FMA before an exponential, and a product with the sum that takes
    it. Turns a division by a row or a column into a product.
  }];
}

def SkipMasks : KernelPass<"tile-skip-masks", "Skip masks in the iterations that they do not touch"> {
  let description = [{
    Branches round masked arithmetic on a scalar test, and keeps the masks of ragged operands to a loop's
    last iteration.
  }];
}

def ResolveSchedule : KernelPass<"tile-resolve-schedule", "Fill in the schedule"> {
  let description = [{
    Chooses warpgroups, `swap`, `piece` and `in_flight` to fit the registers, and records them in
    `tile.chosen`.
  }];
}

def DistributeWork : KernelPass<"tile-distribute-work", "Turn the work loop into a persistent loop over clusters"> {
  let description = [{
    Makes `tile.work` a `pipe.work`, which walks its items in bands so that those in flight share
    operands in L2.
  }];
}

def SplitK : KernelPass<"tile-split-k", "Share reduction loops among the CTAs of a cluster"> {
  let description = [{
    Gives each CTA along `split_k` a part of the iterations of a loop that gathers sums, maxima or minima,
    and combines the parts through distributed shared memory. With `split_tail`, full waves are not split.
  }];
}

def ExpandDots : KernelPass<"tile-expand-dots", "Turn dots into asynchronous MMAs and promotions"> {
  let description = [{
    A scaled dot gets one MMA and one promotion for each piece of its result and each block of K.
  }];
  let statistics = [Statistic<"expanded", "dots", "Dots expanded">];
}

def PlanConsumers : KernelPass<"pipe-plan-consumers", "Leave a chain's narrow first dot to one warpgroup"> {
  let description = [{
    Where the warpgroups share out the columns of a chain's second dot, replicates the MMAs that make its
    64-row operand, so that no barrier is needed between the dots.
  }];
}

def PlanConversions : KernelPass<"pipe-plan-conversions", "Choose the operands that the converter makes"> {
  let description = [{
    Marks those that threads make from loads in every iteration, and that wgmma reads from shared memory.
  }];
}

def PlanTransfers : KernelPass<"pipe-plan-transfers", "Choose how each load reaches its consumer"> {
  let description = [{
    Picks the legal transfer that the target's measurements make fastest.
  }];
}

def FormRings : KernelPass<"pipe-form-rings", "Carry loads through rings of shared memory"> {
  let description = [{
    Puts the loads of each block in one ring, or in one for each dot of a chain. The kernel is still one
    sequential program.
  }];
  let statistics = [Statistic<"formed", "rings", "Rings formed">];
}

def ReuseRings : KernelPass<"pipe-reuse-rings", "Let loops that run in turn use the same stages"> {
  let description = [{
    Merges rings that are alike, and lets others that have the same roles reuse one set of slots.
  }];
  let statistics = [Statistic<"reused", "reused", "Rings that use another's slots">];
}

def PlanTma : KernelPass<"pipe-plan-tma", "Give each TMA copy its tensor map"> {
  let description = [{
    Chooses the largest boxes that tile each buffer, and their swizzle.
  }];
}

def AssignLayouts : KernelPass<"pipe-assign-layouts", "Give each tile a layout"> {
  let description = [{
    Spreads layouts from the MMAs, or from the largest access. Where two meet, a tile is made again or
    exchanged.
  }];
  let statistics = [Statistic<"exchanges", "exchanges", "Tiles that pass through shared memory">];
}

def PlanStores : KernelPass<"pipe-plan-stores", "Choose how each store leaves, and cut it to fit its staging"> {
  let description = [{
    Cuts each store, and the epilogue that feeds it, into chunks that fit the staging memory. TMA does
    an `f32` accumulation itself.
  }];
}

def OrderStores : KernelPass<"pipe-order-stores", "Let the later of two stores to an element win"> {
  let description = [{
    Puts a barrier before a store that may overlap an earlier access of its own item of work.
  }];
  let statistics = [Statistic<"barriers", "barriers", "Barriers added">];
}

def PlanDependentLaunch : KernelPass<"pipe-plan-dependent-launch", "Wait for the previous kernel, and prefetch until then"> {
  let description = [{
    Places a `pipe.grid_wait` before the first access, and before it prefetches of the first item's
    tiles.
  }];
}

def RotateLoops : KernelPass<"pipe-rotate-loops", "Run the arithmetic between two dots under an MMA"> {
  let description = [{
    Where one dot's result feeds another, starts each iteration's first dot beside the previous
    iteration's second.
  }];
  let statistics = [Statistic<"rotated", "rotated", "Loops rotated">];
}

def OverlapEpilogue : KernelPass<"pipe-overlap-epilogue", "Store each tile under the next tile's first MMAs"> {
  let description = [{
    Carries the sums round the work loop, and peels the first iteration of the next item's loop to store
    them in.
  }];
}

def PipelineMmas : KernelPass<"pipe-pipeline-mmas", "Unroll MMA loops and start MMAs ahead"> {
  let description = [{
    Starts each MMA before the previous one is awaited or, with one in flight, reads its scales ahead.
    Nothing crosses a back edge.
  }];
  let statistics = [Statistic<"unrolled", "unrolled", "Loops unrolled">];
}

def PingPong : KernelPass<"pipe-ping-pong", "Have the warpgroups start their MMAs one after another"> {
  let description = [{
    Puts the baton round each burst of MMAs, so that one warpgroup's arithmetic runs under another's MMAs.
  }];
}

def HoistLoads : KernelPass<"pipe-hoist-loads", "Have a kernel's direct loads in flight together"> {
  let description = [{
    In a kernel with no MMAs, moves loads above the stores and barriers that precede them, while there
    are registers to spare.
  }];
  let statistics = [Statistic<"hoisted", "hoisted", "Loads moved">];
}

def SplitRoles : KernelPass<"pipe-split-roles", "Split the kernel into producers and a consumer"> {
  let description = [{
    Each role is the slice of the sequential program that its own effects need.
  }];
  let statistics = [Statistic<"roles", "roles", "Roles made">];
}

def CutConversions : KernelPass<"pipe-cut-conversions", "Cut the converter's tiles into parts, and lay them out"> {
  let description = [{
    Each part is read, converted and written in turn, so a converter needs few registers.
  }];
}

def AddForwarders : KernelPass<"pipe-add-forwarders", "Give each producer with dsm copies a forwarder"> {
  let description = [{
    The forwarder follows its producer's steps, and copies each part that lands to the other CTAs.
  }];
}

def HoldIndices : KernelPass<"pipe-hold-indices", "Keep a gather's indices in registers"> {
  let description = [{
    Spreads each index tile over each warp's lanes, before the loop if that does not change it.
  }];
  let statistics = [Statistic<"held", "held", "Index tiles held">];
}

def PlaceSums : KernelPass<"pipe-place-sums", "Choose the registers of partial sums"> {
  let description = [{
    Lets MMAs that start from zero take turns in one set of registers, and pins each promotion before
    the next MMA.
  }];
  let statistics = [Statistic<"registerSets", "register-sets", "Sets of registers for partial sums">];
}

def OrderUpdates : KernelPass<"pipe-order-updates", "Let threads load what an update in place will overwrite"> {
  let description = [{
    Puts a barrier before a store whose elements other threads load, and settles which CTAs own split
    sums.
  }];
  let statistics = [Statistic<"barriers", "barriers", "Barriers added">];
}

def SplitConsumers : KernelPass<"pipe-split-consumers", "Give the first warpgroup a job of its own"> {
  let description = [{
    It alone runs the replicated MMAs and the arithmetic on them, and hands the results to the other
    warpgroups through rings.
  }];
}

def AllocateSharedMemory : KernelPass<"pipe-allocate-shared-memory", "Choose each ring's depth, and every place in shared memory"> {
  let description = [{
    Deepens the rings while they fit. Exchanges whose lives do not overlap get the same place.
  }];
  let statistics = [Statistic<"allocated", "bytes", "Bytes of shared memory">];
}

def AllocateRegisters : KernelPass<"pipe-allocate-registers", "Give each role its warps and registers"> {
  let description = [{
    Reallocates registers from the producers to the consumer where its live tiles need them.
  }];
  let statistics = [Statistic<"live", "live", "Registers that tiles take at the peak">];
}

def DeriveCounts : KernelPass<"pipe-derive-counts", "Derive arrival, byte and wait counts, fences and drains"> {
  let description = [{
    Fills in whatever the protocols of rings, MMAs and asynchronous copies need and the IR leaves out.
  }];
}

def RecordTimeline : KernelPass<"pipe-record-timeline", "Record when each role waits, multiplies and stores"> {
  let description = [{
    Does nothing unless the schedule has `timeline`.
  }];
}

def VerifyBudget : KernelPass<"pipe-verify-budget", "Hold shared memory, registers and threads to the target's limits"> {
  let description = [{
    Each error lists what takes the room, and carries a refusal.
  }];
  let options = [Option<"leavesSumsToPtxas", "leave-sums-to-ptxas", "bool", "false",
                        "Accept live sums up to twice the limit, for ptxas to judge">];
}

def VerifyHeadroom : KernelPass<"pipe-verify-headroom", "Refuse a kernel that ptxas might serialize for lack of registers"> {
  let description = [{
    Runs only on kernels that start their own MMAs, and only when ptxas will not.
  }];
  let options = [Option<"onlyWarn", "only-warn", "bool", "false", "Warn, and let the kernel through">];
}

def VerifyLowerable : KernelPass<"pipe-verify-lowerable", "Check roles, layouts and transfers against what lowering needs"> {
  let description = [{
    Keeps hand-written IR from crashing lowering, or from being lowered wrongly.
  }];
}

def VerifyAccumulators : KernelPass<"pipe-verify-accumulators", "Reject MMA patterns that race or serialize"> {
  let description = [{
    Follows each MMA from its start to its await. It also runs straight after `tile-expand-dots`, so
    that errors name the author's own order.
  }];
}

def VerifyRings : KernelPass<"pipe-verify-rings", "Prove shared memory free of deadlocks and races"> {
  let description = [{
    Covers every iteration count, by induction over the loops that the roles have in common.
  }];
}

def CheckRequests : KernelPass<"pipe-check-requests", "Warn of schedule fields that had no effect"> {
  let description = [{
    Looks in the finished plan for the result of each of the author's requests.
  }];
}

def WarnOfSlowPaths : KernelPass<"pipe-warn-of-slow-paths", "Warn of loops that are much slower than they look"> {
  let description = [{
    Names an operand that threads copy to shared memory in every iteration, and one whose ring has a single
    stage.
  }];
}

def PipeToThread : ModulePass<"pipe-to-thread", "Write each kernel as the code of one thread, with its launch plan"> {
  let description = [{
    Converts each tile to its registers, each ring to mbarriers, and the roles to branches on the warp.
  }];
  let dependentDialects = ["::gemmc::pipe::PipeDialect"];
}

def ThreadToNvvm : ModulePass<"thread-to-nvvm", "Spell each instruction for LLVM"> {
  let description = [{
    Converts each `thread` operation to an NVVM operation or, where none fits, to inline PTX.
  }];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect"];
}
