// Holds a kernel's threads, shared memory and registers to its target's limits.
// Needs: roles split, layouts assigned, shared memory and registers allocated. Leaves: the same IR.
// Refuses: whatever does not fit, item by item.

#include "Flights.h"
#include "Roles.h"

#include "gemmc/Analysis/Footprint.h"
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
        << role.getWarps() * kWarpThreads
        << " threads: " << (role.isConsumer() ? "the consumer" : "a producer");
  return error;
}

static LogicalResult verifySharedMemory(func::FuncOp kernel) {
  SharedMemoryMap map(kernel);
  int64_t limit = getSharedMemoryLimit(kernel), ctas = getCtasPerSm(kernel);
  if (map.bytes <= limit)
    return success();
  InFlightDiagnostic error = refuse(kernel, {Refusal::SharedMemory, map.bytes, limit})
                             << "this kernel needs " << map.bytes
                             << " bytes of shared memory, but the limit is " << limit;
  if (limit < getTarget(kernel).getSharedMemoryLimit(ctas))
    error << ", by the target's `max_shared_memory`";
  else
    error << " on " << getTarget(kernel).name
          << (ctas > 1 ? " with `ctas_per_sm` = " + std::to_string(ctas) : "");
  int64_t rest = map.bytes;
  llvm::stable_sort(map.allocations,
                    [](const Allocation &a, const Allocation &b) { return a.bytes > b.bytes; });
  for (const Allocation &allocation : map.allocations) {
    error.attachNote(allocation.owner->getLoc())
        << allocation.bytes << " bytes: " << allocation.description;
    rest -= allocation.bytes;
  }
  error.attachNote() << rest << " bytes: barriers and padding";
  error.attachNote() << "use smaller tiles, fewer `stages` or less `staging`";
  return error;
}

namespace {
/// Finds the MMAs in flight where they take the most registers.
struct PeakFinder : FlightFlow {
  LogicalResult started(MmaStartOp start, const Flights &flights) override {
    int64_t total = 0;
    for (const Flight &flight : flights)
      total += getRegisterCount(flight.value.getType());
    if (total > registers) {
      registers = total;
      peak = flights;
    }
    return success();
  }

  int64_t registers = 0;
  Flights peak;
};
} // namespace

static LogicalResult verifyAccumulatorsFit(func::FuncOp kernel, RoleOp consumer) {
  PeakFinder finder;
  if (failed(finder.run(kernel)) || finder.peak.empty())
    return success();
  int64_t warps = countWarps(kernel), ctas = getCtasPerSm(kernel);
  int64_t limit =
      consumer.getRegisters().value_or(getTarget(kernel).getRegisterLimit(warps * ctas));
  limit = std::min(limit, getTarget(kernel).getRegisterLimit(1));
  int64_t sums = std::max<int64_t>(getAccumulatorRegisters(kernel) - finder.registers, 0);
  int64_t needed = finder.registers + sums + kSpareRegisters;
  if (needed <= limit)
    return success();

  InFlightDiagnostic error = refuse(finder.peak.back().start, {Refusal::Registers, needed, limit})
                             << "each consumer thread needs " << needed
                             << " registers while its MMAs run, but the limit is " << limit;
  if (!consumer.getRegisters())
    error << " with " << warps * ctas << " warps on an SM";
  error << ", so the kernel spills or serializes";
  for (const Flight &flight : finder.peak)
    error.attachNote(flight.start->getLoc())
        << getRegisterCount(flight.value.getType()) << " registers: an MMA in flight";
  if (sums > 0)
    error.attachNote() << sums << " registers: sums that are kept meanwhile";
  error.attachNote() << kSpareRegisters << " registers: the least that ptxas needs beside them";
  StringRef outcome = finder.registers + kSpareRegisters > limit
                          ? "run every wgmma of this kernel one at a time (C7511 or C7512)"
                          : "spill the sums to memory";
  error.attachNote() << "ptxas would " << outcome
                     << "; use smaller tiles, more `warpgroups` or fewer MMAs in flight";
  return error;
}

/// ptxas holds each wgmma to the registers that a thread starts with, before any setmaxnreg.
static LogicalResult verifyInstructionsFit(func::FuncOp kernel) {
  int64_t warps = countWarps(kernel) * getCtasPerSm(kernel);
  int64_t limit = getTarget(kernel).getRegisterLimit(warps);
  auto verify = [&](MmaStartOp mma) -> WalkResult {
    std::optional<MmaTiling> tiling =
        MmaTiling::get(tile::getShape(mma.getType()), mma.getSwap(),
                       tile::Schedule::of(mma).warpgroups.value_or(1));
    int64_t own = tiling ? tiling->width * kMmaRows / kWarpgroupThreads : 0;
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
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    markAllAnalysesPreserved();
    FailureOr<RoleOp> consumer = verifyRoles(kernel);
    if (failed(consumer) || failed(verifyThreads(kernel)) || failed(verifySharedMemory(kernel)) ||
        failed(verifyInstructionsFit(kernel)) || failed(verifyAccumulatorsFit(kernel, *consumer)) ||
        failed(verifyTilesFit(kernel)))
      signalPassFailure();
  }
};
} // namespace
