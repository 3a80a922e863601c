// Lets the kernel start while the previous one ends (programmatic dependent launch).
//
//                                       scf.if (this cluster has an item) {
//                                         scf.for %k = (the first `prefetch` iterations)
//                                           pipe.prefetch %b[%n, %k]
//                                       }
//                                       pipe.grid_wait
//     pipe.work %item in %items    =>   pipe.work %item in %items
//
// Needs: tensor maps planned, one sequential program.
// Leaves: a pipe.grid_wait before the first access, and before it a copy of the first item's loops
// that only prefetches into L2.

#include "Producers.h"
#include "Rewriting.h"

namespace gemmc {
#define GEN_PASS_DEF_PLANDEPENDENTLAUNCH
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static void limitIterations(scf::ForOp loop, int64_t iterations) {
  ImplicitLocOpBuilder builder(loop.getLoc(), loop);
  Int end = Int(builder, loop.getStep()) * iterations + loop.getLowerBound();
  loop.setUpperBound(end.min(loop.getUpperBound()));
}

/// Replaces `work` with its body for the cluster's first item.
static scf::IfOp keepFirstItem(WorkOp work) {
  ImplicitLocOpBuilder builder(work.getLoc(), work);
  Int first(builder, ClusterIdOp::create(builder));
  auto branch = scf::IfOp::create(builder, first < work.getCount(), /*withElseRegion=*/false);
  IRRewriter rewriter(work);
  SmallVector<Value> arguments{first};
  llvm::append_range(arguments, work.getInitArgs());
  rewriter.eraseOp(work.getBody()->getTerminator());
  rewriter.inlineBlockBefore(work.getBody(), branch.thenYield(), arguments);
  rewriter.eraseOp(work);
  return branch;
}

static void prefetchFirstItem(WorkOp work, Operation *wait, int64_t iterations) {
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
    prefetches.push_back(
        PrefetchOp::create(builder, copy.getView(), copy.getIndices(), copy.getAlong(),
                           TypeAttr::get(copy.getBuffer().getType()),
                           getProducer(/*usesTma=*/false, /*early=*/false), nullptr));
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
  scf::IfOp first = keepFirstItem(cast<WorkOp>(mapping.lookup(work.getOperation())));
  for (scf::ForOp loop : collect<scf::ForOp>(first))
    limitIterations(loop, contains<scf::ForOp>(loop) ? 1 : iterations);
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
      return op.getNumRegions() > 0 || op.hasTrait<OpTrait::IsTerminator>() ||
             (!op.hasTrait<tile::Declaration>() && !isMemoryEffectFree(&op));
    });
    ImplicitLocOpBuilder builder(kernel.getLoc(), first);
    auto wait = GridWaitOp::create(builder);
    WorkOp work = getWorkLoop(kernel);
    int64_t iterations = work ? tile::Schedule::of(work).prefetch.value_or(0) : 0;
    if (iterations > 0)
      prefetchFirstItem(work, wait, iterations);
    explain(kernel,
            "dependent_launch = true, prefetch = {0}: only tensors marked constant are read before "
            "the previous kernel ends",
            iterations);
  }
};
} // namespace
