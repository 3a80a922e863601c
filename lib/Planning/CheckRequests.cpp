// Warns of each field that the author's schedule sets, and that made no difference to the kernel.
// Whoever tunes such a field would otherwise be measuring noise.
//
//     #tile.schedule<prefetch = 4>   =>   warning: `prefetch` has no effect: ...
//
// Needs: planning done. It looks for each field's result, so it holds however the passes change.
// Leaves: the same IR.

#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"

namespace gemmc {
#define GEN_PASS_DEF_CHECKREQUESTS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static bool hasEvictionHint(Operation *op) {
  if (auto copy = dyn_cast<CopyOp>(op))
    return copy.usesTma();
  auto store = dyn_cast<StagedStoreOp>(op);
  return store && store.getMap();
}

static bool prefetchesDirectLoads(func::FuncOp kernel) {
  return llvm::any_of(collect<GridWaitOp>(kernel),
                      [](GridWaitOp wait) { return wait.getOnce() && getRole(wait).isConsumer(); });
}

namespace {
struct CheckRequests : gemmc::impl::CheckRequestsBase<CheckRequests> {
  void expect(bool hasEffect, const Twine &field, const Twine &reason) {
    if (!hasEffect)
      warnOfNoEffect(getOperation(), field, reason);
  }

  void checkMmas(const tile::Schedule &requested) {
    func::FuncOp kernel = getOperation();
    SmallVector<MmaStartOp> mmas = collect<MmaStartOp>(kernel);
    StringRef noDot = "the kernel has no dot";
    if (requested.swap == true)
      expect(!mmas.empty(), "`swap`", noDot);
    auto isInLoop = [](MmaStartOp mma) { return isa<scf::ForOp>(mma->getParentOp()); };
    if (requested.unroll.value_or(1) > 1)
      expect(llvm::any_of(mmas, isInLoop), "`unroll`", "no loop within an item has a dot");
    auto overlaps = [](MmaAwaitOp await) { return await.getPending() > 0; };
    if (requested.inFlight == 2)
      expect(contains<MmaRetireOp>(kernel) || llvm::any_of(collect<MmaAwaitOp>(kernel), overlaps),
             "`in_flight`",
             mmas.empty() ? noDot
                          : "no MMA can start before the previous one is awaited. That takes two "
                            "MMAs in one unrolled iteration, whose operands are both loaded");
  }

  void checkViews(const tile::Schedule &requested) {
    for (Value view : getOperation().getArguments()) {
      if (!isa<MemRefType>(view.getType()))
        continue;
      std::string name = "`" + tile::Argument(view).getName() + "`";
      if (requested.getTransfer(view))
        expect(isRead(view) || isWritten(view), "the transfer of " + name,
               "the kernel neither loads nor stores it");
      if (requested.getEviction(view).value_or(tile::Eviction::Normal) != tile::Eviction::Normal)
        expect(llvm::any_of(view.getUsers(), hasEvictionHint), "the eviction of " + name,
               "only TMA takes such a hint, and TMA does not move it");
    }
  }

  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    markAllAnalysesPreserved();
    tile::Schedule requested = getWholeSchedule(kernel, /*onlyRequests=*/true);
    checkMmas(requested);
    checkViews(requested);
    if (requested.stages)
      expect(contains<RingOp>(kernel), "`stages`", "every load goes directly into registers");
    if (requested.staging.value_or(0) > 0)
      expect(contains<StagingOp>(kernel), "`staging`", "every store goes directly from registers");
    if (requested.prefetch.value_or(0) > 0)
      expect(contains<PrefetchOp>(kernel) || prefetchesDirectLoads(kernel), "`prefetch`",
             "it applies to tensors of static size that go through shared memory, at addresses "
             "that are known before the previous kernel ends, and there are none");
    if (requested.launchAfterWait == true)
      expect(contains<GridWaitOp>(kernel), "`launch_after_wait`",
             "without `dependent_launch`, the next kernel waits for this one's end anyway");
  }
};
} // namespace
