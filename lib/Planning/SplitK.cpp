// Gives each CTA along `split_k` a part of the iterations of each loop that only accumulates dots.
//
//     %sum = scf.for %k = %c0 to %c8 ...         %part = scf.for %k = %first to %last ...
//     tile.store %sum, ...                  =>   %sum = pipe.cluster_sum %part again %more owners 2
//                                                tile.store %sum, ... when %owns
//
// Needs: work distributed.
// Leaves: a pipe.cluster_sum after each such loop, and stores that only the sums' owners make.
// Refuses: a split where there is no such loop.

#include "Rewriting.h"

namespace gemmc {
#define GEN_PASS_DEF_SPLITK
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

/// Whether `carried` does nothing but pass through the accumulators of dots to the next iteration.
static bool onlyAccumulates(scf::ForOp loop, BlockArgument carried) {
  for (Value sum = carried; sum.hasOneUse();) {
    OpOperand &use = *sum.use_begin();
    Operation *user = use.getOwner();
    if (&use == loop.getTiedLoopYieldedValue(carried))
      return sum != carried && getElementTypeOrSelf(sum).isF32();
    if (!isa<tile::DotOp, tile::ScaledDotOp>(user) || &use != &user->getOpOperands().back())
      return false;
    sum = user->getResult(0);
  }
  return false;
}

static bool writesMemory(scf::ForOp loop) {
  auto stopAtWrite = [](Operation *op) {
    bool writes = hasEffect<MemoryEffects::Write>(op) && !usesTensorCores(op);
    return writes ? WalkResult::interrupt() : WalkResult::advance();
  };
  return loop.walk(stopAtWrite).wasInterrupted();
}

static bool canSplit(scf::ForOp loop) {
  // An earlier sum is known only to its owner, so the other CTAs could not do their part.
  // Nor could they load a tile that the owner may by then have overwritten.
  bool followsStore = false;
  for (Operation *op = loop->getPrevNode(); op; op = op->getPrevNode())
    followsStore |= isa<tile::StoreOp>(op) || contains<tile::StoreOp>(op);
  auto isOwnersAlone = [&](Operation *op) {
    auto load = dyn_cast<tile::LoadOp>(op);
    return isa<pipe::ClusterSumOp>(op) || (followsStore && load && isWritten(load.getView()));
  };
  auto needsEarlierSum = [&](Operation *op) {
    auto fromOutside = [&](Value operand) {
      return loop.isDefinedOutsideOfLoop(operand) && dependsOn(operand, isOwnersAlone);
    };
    return llvm::any_of(op->getOperands(), fromOutside) ? WalkResult::interrupt()
                                                        : WalkResult::advance();
  };
  return loop.getNumResults() > 0 && !writesMemory(loop) &&
         llvm::all_of(loop.getRegionIterArgs(),
                      [&](BlockArgument carried) { return onlyAccumulates(loop, carried); }) &&
         !loop.getBody()->walk(needsEarlierSum).wasInterrupted();
}

static void split(scf::ForOp loop, pipe::WorkOp work, Value clusters,
                  const tile::Schedule &schedule) {
  int64_t ctas = *schedule.splitK;
  ImplicitLocOpBuilder builder(loop.getLoc(), loop);
  Int low(builder, loop.getLowerBound());
  Int iterations = (Int(builder, loop.getUpperBound()) - low).max(0).ceilDiv(loop.getStep());
  Int rank(builder, pipe::ClusterRankOp::create(builder, schedule.cluster.size()));
  auto boundary = [&](Int part) {
    return low + (iterations / ctas * part + iterations % ctas * part / ctas) * loop.getStep();
  };
  Int first = boundary(rank);
  bool isEven = (iterations % ctas).getConstant() == 0;
  loop.setLowerBound(first);
  loop.setUpperBound(isEven ? first.plusExactly(iterations / ctas * loop.getStep())
                            : boundary(rank + 1));
  Int again = Int(builder, work.getItem()) + clusters < work.getCount();

  for (auto [init, part] : llvm::zip_equal(loop.getInitArgsMutable(), loop.getResults())) {
    Value start = init.get();
    builder.setInsertionPoint(loop);
    init.set(arith::ConstantOp::create(builder, builder.getZeroAttr(start.getType())));
    builder.setInsertionPointAfter(loop);
    auto sum = pipe::ClusterSumOp::create(builder, part, again, ctas, nullptr);
    Value total = sum;
    if (!matchPattern(start, m_AnyZeroFloat()))
      total = arith::AddFOp::create(builder, total, start);
    part.replaceAllUsesExcept(total, sum);
  }
  explain(loop, "split_k = {0}: the CTAs sum their parts through distributed shared memory", ctas);
}

namespace {
struct SplitK : gemmc::impl::SplitKBase<SplitK> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    tile::Schedule schedule = tile::Schedule::of(kernel);
    pipe::WorkOp work = getWorkLoop(kernel);
    if (!work || schedule.splitK.value_or(1) == 1 || contains<pipe::ClusterSumOp>(kernel))
      return;
    // Such a scalar could steer the CTAs that do not own the sum by what they do not know.
    if (contains<tile::ExtractOp>(work)) {
      refuse(work, Refusal::ofField("split_k"))
          << "`split_k` cannot be met in a kernel that makes a tile into a scalar";
      return signalPassFailure();
    }
    ImplicitLocOpBuilder builder(work.getLoc(), work);
    Value clusters = pipe::ClusterCountOp::create(builder);
    for (scf::ForOp loop : llvm::to_vector(work.getOps<scf::ForOp>()))
      if (canSplit(loop))
        split(loop, work, clusters, schedule);
    if (!contains<pipe::ClusterSumOp>(kernel)) {
      refuse(work, Refusal::ofField("split_k"))
          << "`split_k` needs a loop directly inside the work loop that only adds dots to "
             "its accumulators";
      return signalPassFailure();
    }
    Value owns = pipe::OwnsSumOp::create(builder, *schedule.splitK);
    for (auto store : collect<tile::StoreOpInterface>(work))
      restrictStore(store, owns);
  }
};
} // namespace
