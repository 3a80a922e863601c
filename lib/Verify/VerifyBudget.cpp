// Holds a kernel's threads, shared memory and registers to its target's limits.
//
//     %ring = pipe.ring [!x, !x] depth 32     error: this kernel needs 279040 bytes of shared
//     memory
//                                             note: 262144 bytes: 32 slots of 8192 bytes for b, a
//
// Needs: roles split, layouts assigned, shared memory and registers allocated.
// Leaves: the same IR.
// Refuses: whatever does not fit, item by item. For registers that is only what no order of
// instructions could fit; ptxas judges the rest.

#include "Roles.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Liveness.h"
#include "gemmc/Passes.h"

namespace gemmc {
#define GEN_PASS_DEF_VERIFYBUDGET
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static constexpr int64_t kMaxThreadsPerCta = 1024;
/// Twice what a thread has. Only a tile that is never whole at once, like a broadcast, gets near.
static constexpr int64_t kMaxTileRegisters = 512;

static int64_t getCtasPerSm(Operation *op) { return tile::Schedule::of(op).ctasPerSm.value_or(1); }

static LogicalResult verifyThreads(func::FuncOp kernel) {
  int64_t threads = countWarps(kernel) * kWarpThreads, ctas = getCtasPerSm(kernel);
  int64_t limit = std::min(kMaxThreadsPerCta, getTarget(kernel).threadsPerSm / ctas);
  if (threads <= limit)
    return success();
  InFlightDiagnostic error = refuse(kernel, {Refusal::Threads, threads, limit})
                             << "this kernel needs " << threads << " threads, but the limit is "
                             << limit;
  if (limit < kMaxThreadsPerCta)
    error << " with `ctas_per_sm` = " << ctas;
  for (RoleOp role : kernel.getOps<RoleOp>())
    error.attachNote(role.getLoc())
        << role.getWarps() * kWarpThreads << " threads: " << role.describe();
  return error;
}

static LogicalResult verifySharedMemory(func::FuncOp kernel) {
  SharedMemoryMap map(kernel);
  int64_t bytes = getPlacedBytes(kernel).value_or(map.layOut());
  int64_t limit = getSharedMemoryLimit(kernel), ctas = getCtasPerSm(kernel);
  if (bytes <= limit)
    return success();
  InFlightDiagnostic error = refuse(kernel, {Refusal::SharedMemory, bytes, limit})
                             << "this kernel needs " << bytes
                             << " bytes of shared memory, but the limit is " << limit;
  if (limit < getTarget(kernel).getSharedMemoryLimit(ctas))
    error << ", by the target's `max_shared_memory`";
  else
    error << " on " << getTarget(kernel).name
          << (ctas > 1 ? " with `ctas_per_sm` = " + std::to_string(ctas) : "");
  int64_t rest = bytes;
  SmallVector<SharedMemoryMap::Allocation> allocations = map.getAllocations();
  llvm::stable_sort(allocations, [](const auto &a, const auto &b) {
    return a.footprint.bytes > b.footprint.bytes;
  });
  for (SharedMemoryMap::Allocation &allocation : allocations) {
    SharedMemoryOpInterface owner = allocation.owners.front();
    if (allocation.footprint.bytes > 0)
      error.attachNote(owner.getLoc())
          << allocation.footprint.bytes << " bytes: " << owner.describeMemory();
    rest -= allocation.footprint.bytes;
  }
  error.attachNote() << rest << " bytes: barriers and padding";
  error.attachNote() << "use smaller tiles, fewer `stages` or less `staging`";
  return error;
}

/// ptxas merges equal MMAs and reorders the arithmetic on their results, so it can fit some of an
/// author's own sums that are live here. It cannot when the compiler has ordered them.
static LogicalResult verifySumsFit(func::FuncOp kernel, RoleOp consumer, bool leavesToPtxas) {
  RegisterPeak peak = Liveness(kernel).getSumPeak();
  int64_t needed = peak.registers + kSpareRegisters, limit = getRegisterLimit(consumer);
  if (!peak.op || needed <= (leavesToPtxas ? 2 * limit : limit))
    return success();
  InFlightDiagnostic error = refuse(peak.op, {Refusal::Registers, needed, limit})
                             << "each consumer thread needs " << needed
                             << " registers while its MMAs run, but the limit is " << limit;
  if (!consumer.getRegisters())
    error << " with " << countWarps(kernel) * getCtasPerSm(kernel) << " warps on an SM";
  error << ", so the kernel spills or serializes";
  noteLiveTiles(error, peak);
  error.attachNote() << kSpareRegisters << " registers: the least that ptxas needs beside them";
  error.attachNote() << "ptxas would spill, or run every wgmma of this kernel one at a time (C7511 "
                        "or C7512); "
                     << adviseOnRegisters(consumer);
  return error;
}

/// ptxas holds each wgmma to the registers that a thread starts with, before any setmaxnreg.
static LogicalResult verifyInstructionsFit(func::FuncOp kernel) {
  int64_t warps = countWarps(kernel) * getCtasPerSm(kernel);
  int64_t limit = getTarget(kernel).getRegisterLimit(warps);
  auto verify = [&](MmaStartOp mma) -> WalkResult {
    int64_t own = mma.getTiling() ? getInstructionWidth(mma) * kMmaRows / kWarpgroupThreads : 0;
    if (own + kSpareRegisters <= limit)
      return success();
    InFlightDiagnostic error = refuse(mma, {Refusal::Registers, own + kSpareRegisters, limit})
                               << "one wgmma of this MMA needs " << own << " + " << kSpareRegisters
                               << " registers, but with " << warps
                               << " warps on an SM a thread starts with " << limit
                               << ", so the kernel spills";
    error.attachNote() << "ptxas would give up (C7602); use a narrower tile or `piece`, or fewer "
                          "`warpgroups` or `ctas_per_sm`";
    return LogicalResult(error);
  };
  return failure(kernel.walk(verify).wasInterrupted());
}

static LogicalResult verifyTilesFit(func::FuncOp kernel) {
  auto verify = [](Operation *op) -> WalkResult {
    for (Type type : op->getResultTypes())
      if (int64_t registers = getRegisterCount(type); registers > kMaxTileRegisters)
        return refuse(op, {Refusal::Registers, registers, kMaxTileRegisters})
               << "this tile takes " << registers
               << " registers in each thread, but the limit for one tile is " << kMaxTileRegisters
               << "; use smaller tiles or more `warpgroups`";
    return WalkResult::advance();
  };
  return failure(kernel.walk<WalkOrder::PreOrder>(verify).wasInterrupted());
}

namespace {
struct VerifyBudget : gemmc::impl::VerifyBudgetBase<VerifyBudget> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    markAllAnalysesPreserved();
    FailureOr<RoleOp> consumer = verifyRoles(kernel);
    if (failed(consumer) || failed(verifyThreads(kernel)) || failed(verifySharedMemory(kernel)) ||
        failed(verifyInstructionsFit(kernel)) ||
        failed(verifySumsFit(kernel, *consumer, leavesSumsToPtxas)) ||
        failed(verifyTilesFit(kernel)))
      signalPassFailure();
  }
};
} // namespace
