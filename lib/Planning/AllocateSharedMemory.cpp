// Gives each ring as many pipeline stages as are useful and fit, and everything its place.
//
//     %ring = pipe.ring [!x, !w]   =>   %ring = pipe.ring [!x, !w] depth 4
//                                           {place = #pipe.place<buffers = 0, barriers = 196608>}
//
// Needs: roles split.
// Leaves: a depth on every ring that has its own slots, a `place` on every owner of shared memory,
// and the kernel's total on its pipe.grid. Exchanges whose lives do not overlap get the same place.
// Refuses: `stages` below what the consumer holds at once. The budget verifier reports a misfit.

#include "Chains.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"

namespace gemmc {
#define GEN_PASS_DEF_ALLOCATESHAREDMEMORY
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// More slots than this hide no more latency.
static constexpr int64_t kMaxUsefulDepth = 16;

/// The most slots that are of use to `rings`. A loop whose MMAs are all narrow only waits for
/// memory, which is a few per cent slower with more than 120 KB on its way to each SM. Constant
/// operands still gain from each slot that they fill before the previous kernel ends.
static int64_t countUsefulSlots(func::FuncOp kernel, ArrayRef<RingOp> rings) {
  constexpr int64_t narrow = 16, enoughBytes = 120 << 10, least = 6;
  auto isWide = [](MmaStartOp mma) { return !mma.getTiling() || mma.getTiling()->width > narrow; };
  auto isConstant = [](CopyOp copy) { return tile::Argument(copy.getView()).isConstant(); };
  SmallVector<MmaStartOp> mmas = collect<MmaStartOp>(kernel);
  if (mmas.empty() || rings.empty() || llvm::any_of(mmas, isWide) ||
      llvm::any_of(collect<CopyOp>(kernel), isConstant))
    return kMaxUsefulDepth;
  int64_t bytes = 0;
  for (RingOp ring : rings)
    bytes += ring.getSlotBytes();
  return std::clamp(enoughBytes / bytes, least, kMaxUsefulDepth);
}

static int64_t countSlotsHeld(RingOp ring) {
  int64_t held = 0, most = 1;
  tile::getKernel(ring).walk([&](Operation *op) {
    auto step = dyn_cast<RingStepOpInterface>(op);
    if (step && op->hasTrait<InConsumer>() && step.getRingOp().getOwner() == ring)
      held += step.takesSlot() ? 1 : -1;
    most = std::max(most, held);
  });
  return most;
}

/// How many loops lie around the ring's innermost wait.
static int64_t getLoopDepth(RingOp ring) {
  int64_t deepest = 0;
  for (Operation *user : llvm::make_filter_range(ring->getUsers(), llvm::IsaPred<WaitOp>))
    deepest = std::max(deepest, countLoopsAround(user));
  return deepest;
}

/// Whether the consumer keeps a slot of `ring` through an inner loop.
static bool isHeldThroughLoop(RingOp ring) {
  auto holdsThroughLoop = [](Operation *wait) {
    for (Operation *op = wait;
         op && !(isa<ReleaseOp>(op) && op->getOperand(0) == wait->getOperand(0));
         op = op->getNextNode())
      if (isa<scf::ForOp>(op) || contains<scf::ForOp>(op))
        return true;
    return false;
  };
  return llvm::any_of(llvm::make_filter_range(ring->getUsers(), llvm::IsaPred<WaitOp>),
                      holdsThroughLoop);
}

namespace {
struct AllocateSharedMemory : gemmc::impl::AllocateSharedMemoryBase<AllocateSharedMemory> {
  /// Adds a slot to each ring in turn, up to `most`, while the kernel fits.
  void deepen(SharedMemoryMap &map, ArrayRef<RingOp> rings, int64_t most) {
    int64_t limit = getSharedMemoryLimit(getOperation());
    for (int64_t depth = 2; depth <= most; ++depth)
      for (RingOp ring : rings) {
        if (int64_t(*ring.getDepth()) != depth - 1)
          continue;
        ring.setDepth(depth);
        if (map.layOut() > limit)
          ring.setDepth(depth - 1);
      }
  }

  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    std::optional<int64_t> stages = tile::Schedule::of(kernel).stages;
    SmallVector<RingOp> rings = llvm::filter_to_vector(
        kernel.getOps<RingOp>(), [](RingOp ring) { return !ring.getDepth() && !ring.getReuses(); });
    int64_t deepest = 1;
    for (RingOp ring : rings)
      deepest = std::max(deepest, getLoopDepth(ring));

    SmallVector<RingOp> inner, outer;
    for (RingOp ring : rings) {
      int64_t held = countSlotsHeld(ring), loops = getLoopDepth(ring);
      if (loops == deepest && stages && *stages < held) {
        refuse(ring, {Refusal::Schedule, held, *stages, "stages"})
            << "`stages` is " << *stages << ", but the MMAs in flight hold " << held
            << " slots; raise it, or set `in_flight` to 1";
        return signalPassFailure();
      }
      ring.setDepth(loops == deepest ? stages.value_or(held) : held);
      if (loops > 0)
        (loops == deepest ? inner : outer).push_back(ring);
    }
    SharedMemoryMap map(kernel);
    // Each ring of a chain is idle for half of an iteration, so two stages do the work of three.
    bool hasChain = llvm::any_of(collect<scf::ForOp>(kernel), isChain);
    deepen(map, inner, stages ? 0 : hasChain ? 2 : 3);
    // An outer ring that is released at once is refilled during the inner loop, even with one slot.
    deepen(map, llvm::filter_to_vector(outer, isHeldThroughLoop), 2);
    deepen(map, inner, stages ? 0 : 4);
    deepen(map, outer, 2);
    int64_t useful = countUsefulSlots(kernel, inner);
    deepen(map, inner, stages ? 0 : useful);
    // Were there room for another CTA, the next kernel's would crowd the SMs that finish first.
    int64_t limit = getSharedMemoryLimit(kernel);
    while (!stages && useful < kMaxUsefulDepth && 2 * map.layOut() <= limit)
      deepen(map, inner, ++useful);

    if (!rings.empty() || !getPlacedBytes(kernel))
      map.record();

    int64_t bytes = *getPlacedBytes(kernel), inRings = 0;
    for (RingOp ring : rings) {
      StringRef reason = !llvm::is_contained(inner, ring) ? "`stages` is for the innermost loop"
                         : tile::Schedule::requested(kernel).stages ? "as requested"
                         : stages ? "chosen with the rest of the schedule"
                         : int64_t(*ring.getDepth()) == useful ? "more would not help"
                                                               : "no more fit";
      std::string views = spellViews(ring.getViews());
      explain(ring, "stages = {0}, of {1} bytes each: {2}{3}", *ring.getDepth(),
              ring.getSlotBytes(), reason, views.empty() ? "" : "; they hold " + views);
      inRings += int64_t(*ring.getDepth()) * ring.getSlotBytes();
    }
    allocated += bytes;
    explain(kernel, "shared memory: {0} of {1} bytes{2}", bytes, limit,
            inRings == 0 ? "" : llvm::formatv("; the stages take {0}", inRings).str());
    if (bytes <= limit)
      for (GridOp grid : kernel.getOps<GridOp>())
        grid.setSharedMemory(bytes);
  }
};
} // namespace
