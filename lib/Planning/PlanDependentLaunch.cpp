// Lets the kernel start while the previous one ends.
// Needs: tensor maps planned, one sequential program. Leaves: a pipe.grid_wait before the first
// access, and before it a copy of the first item's loops that only prefetches into L2.

#include "Producers.h"
#include "Rewriting.h"

namespace gemmc {
#define GEN_PASS_DEF_PLANDEPENDENTLAUNCH
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static void limitTrips(scf::ForOp loop, int64_t trips) {
  ImplicitLocOpBuilder builder(loop.getLoc(), loop);
  Int end = Int(builder, loop.getStep()) * trips + loop.getLowerBound();
  loop.setUpperBound(end.min(loop.getUpperBound()));
}

static void prefetchFirstItem(scf::ForOp work, Operation *wait, int64_t trips) {
  SmallVector<Operation *> prefetches;
  for (CopyOp copy : collect<CopyOp>(work)) {
    if (!isAddressedEarly(copy, copy.getIndices()) || copy.getAccess().isGather())
      continue;
    // A view whose size changes from call to call is most likely the previous kernel's output, and
    // in L2 already.
    if (!copy.getView().getType().hasStaticShape())
      continue;
    // A producer that waits for the previous kernel has time to spare until then.
    ImplicitLocOpBuilder builder(copy.getLoc(), copy);
    prefetches.push_back(PrefetchOp::create(builder, copy.getView(), copy.getIndices(),
                                            copy.getAlong(),
                                            TypeAttr::get(copy.getBuffer().getType()),
                                            getProducer(/*usesTma=*/false, /*early=*/false)));
  }
  if (prefetches.empty())
    return;

  ProgramSlice slice(prefetches);
  OpBuilder builder(wait);
  IRMapping mapping;
  for (Operation *op = wait; op != work->getNextNode(); op = op->getNextNode())
    slice.clone(builder, op, mapping);
  for (Operation *prefetch : prefetches)
    prefetch->erase();
  Operation *first = mapping.lookup(work.getOperation());
  for (scf::ForOp loop : collect<scf::ForOp>(first))
    limitTrips(loop, loop == first || contains<scf::ForOp>(loop) ? 1 : trips);
}

namespace {
struct PlanDependentLaunch : gemmc::impl::PlanDependentLaunchBase<PlanDependentLaunch> {
  void runOnOperation() override {
    if (failed(expectDone<tile::WorkOp>(getOperation(), "tile-distribute-work")))
      return signalPassFailure();
    func::FuncOp kernel = getOperation();
    tile::Schedule schedule = tile::Schedule::of(kernel);
    if (!schedule.dependentLaunch.value_or(false) || contains<GridWaitOp, RoleOp>(kernel))
      return;
    Operation *first = &*llvm::find_if(kernel.front(), [](Operation &op) {
      return isa<tile::LoadOp, AcquireOp, scf::ForOp, scf::IfOp, tile::StoreOp, func::ReturnOp>(op);
    });
    ImplicitLocOpBuilder builder(kernel.getLoc(), first);
    auto wait = GridWaitOp::create(builder);
    int64_t trips = schedule.prefetch.value_or(0);
    if (scf::ForOp work = getWorkLoop(kernel); work && trips > 0)
      prefetchFirstItem(work, wait, trips);
    explain(kernel,
            "dependent_launch = true, prefetch = {0}: only constant views are read before "
            "the previous kernel ends",
            trips);
  }
};
} // namespace
