// Gives each CTA along `split_k` a part of the iterations of each loop that is a reduction.
//
//     %sum = scf.for %k = %c0 to %c8 ...         %part = scf.for %k = %first to %last ...
//     tile.store %sum, ...                  =>   %sum = pipe.cluster_sum %part again %more owners 2
//                                                tile.store %sum, ... when %owns
//
// The sums of a running softmax are relative to each CTA's own maximum. So the CTAs first agree on
// the maximum, and each rescales its parts to that.
//
// With `split_tail`, only the last wave is split. Take 7 items on 2 clusters of 2 CTAs. The first
// wave gives each CTA a whole item, and the other 3 items are each shared by a cluster:
//
//     iteration of pipe.work    0       1       2     3     4
//     its CTAs' items           0, 1    2, 3    4     5     6
//
// Needs: work distributed.
// Leaves: a pipe.cluster_sum after each such loop, and stores that only the sums' owners make.
// Refuses: a split where there is no such loop.

#include "Parts.h"
#include "Rewriting.h"
#include "gemmc/Analysis/Reductions.h"

#include "gemmc/Analysis/RunningMaximum.h"

namespace gemmc {
#define GEN_PASS_DEF_SPLITK
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

static bool writesMemory(scf::ForOp loop) {
  auto stopAtWrite = [](Operation *op) {
    bool writes = hasEffect<MemoryEffects::Write>(op) && !usesTensorCores(op);
    return writes ? WalkResult::interrupt() : WalkResult::advance();
  };
  return loop.walk(stopAtWrite).wasInterrupted();
}

static bool canSplit(scf::ForOp loop, bool onlyDots) {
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
  SmallVector<RunningMaximum, 1> maxima = findRunningMaxima(loop);
  auto isReduction = [&](BlockArgument carried) {
    if (llvm::any_of(maxima, [&](const RunningMaximum &each) { return each.holds(carried); }))
      return !onlyDots || contains<tile::DotOp, tile::ScaledDotOp>(loop);
    std::optional<Reduction> reduction = findReduction(loop, carried);
    return reduction && (reduction->isOnlyDots || !onlyDots);
  };
  return loop.getNumResults() > 0 && !writesMemory(loop) &&
         llvm::all_of(loop.getRegionIterArgs(), isReduction) &&
         !loop.getBody()->walk(needsEarlierSum).wasInterrupted();
}

/// Renumbers the items for `split_tail`. Returns whether this CTA has its item to itself.
static Value keepFullWavesWhole(pipe::WorkOp work, Value clusters, const tile::Schedule &schedule) {
  int64_t ctas = *schedule.splitK;
  ImplicitLocOpBuilder builder(work.getLoc(), work);
  Int total(builder, work.getCount());
  Int firstSplit = total / (Int(builder, clusters) * ctas) * clusters;
  Int ahead = firstSplit * (ctas - 1);
  work.getCountMutable().assign(total - ahead);

  SmallVector<OpOperand *> uses(llvm::make_pointer_range(work.getItem().getUses()));
  builder.setInsertionPointToStart(work.getBody());
  Int step(builder, work.getItem()), isWhole = step < firstSplit;
  Value rank = pipe::ClusterRankOp::create(builder, schedule.cluster.size());
  Int item = isWhole.select(step * ctas + rank, step + ahead).max(0);
  for (OpOperand *use : uses)
    use->set(item);
  explain(work, "split_tail = true: only the items of the last wave are split");
  return isWhole;
}

namespace {
/// Starts each variable of a split loop afresh, and combines the CTAs' results after the loop.
class Merger {
public:
  Merger(scf::ForOp loop, Value again, Value isWhole, int64_t ctas)
      : loop(loop), before(loop), after(loop->getNextNode()), again(again), isWhole(isWhole),
        ctas(ctas) {
    after.setLoc(loop.getLoc());
  }

  /// `rescale` is applied to each part, and to the variable's first value.
  void merge(BlockArgument carried, tile::Combiner combiner,
             function_ref<Value(Value, bool isPart)> rescale = nullptr) {
    OpOperand *init = loop.getTiedLoopInit(carried);
    Value start = init->get(), part = loop.getTiedLoopResult(carried);
    SmallVector<OpOperand *> uses(llvm::make_pointer_range(part.getUses()));
    TypedAttr identity = getIdentity(combiner, start.getType());
    init->set(arith::ConstantOp::create(before, identity));
    Value total = exchange(rescale ? rescale(part, true) : part, combiner, /*everywhere=*/false);
    if (Attribute known; !matchPattern(start, m_Constant(&known)) || known != identity)
      total = combine(after, combiner, total, rescale ? rescale(start, false) : start);
    for (OpOperand *use : uses)
      use->set(total);
  }

  void merge(const RunningMaximum &maximum) {
    OpOperand *init = loop.getTiedLoopInit(maximum.top);
    Value start = init->get(), own = loop.getTiedLoopResult(maximum.top);
    SmallVector<OpOperand *> uses(llvm::make_pointer_range(own.getUses()));
    auto fill = [&](float value) -> Value {
      return arith::ConstantOp::create(
          before, DenseElementsAttr::get(cast<ShapedType>(start.getType()), value));
    };
    // A CTA's part may be wholly masked in a row that has elements elsewhere.
    Value floor = fill(maximum.floor);
    Value first = before.createOrFold<arith::MaximumFOp>(start, floor);
    init->set(first);
    Value top = exchange(own, tile::Combiner::Max, /*everywhere=*/true);
    for (const RunningMaximum::Sum &sum : maximum.sums)
      merge(sum.carried, tile::Combiner::Sum, [&](Value value, bool isPart) -> Value {
        Value gap = arith::SubFOp::create(after, top, isPart ? own : first);
        Value power = after.createOrFold<arith::MulFOp>(gap, fill(float(sum.rate)));
        Value factor = after.reshape(math::Exp2Op::create(after, power), sum.shapeOfTop);
        return arith::MulFOp::create(after, value,
                                     after.broadcast(factor, tile::getShape(value.getType())));
      });
    Value isUnchanged = arith::CmpFOp::create(after, arith::CmpFPredicate::OEQ, top, floor);
    Value result = arith::SelectOp::create(after, isUnchanged, start, top);
    for (OpOperand *use : uses)
      use->set(result);
  }

private:
  Value exchange(Value part, tile::Combiner combiner, bool everywhere) {
    return pipe::ClusterSumOp::create(after, part, again, isWhole, ctas, nullptr, combiner,
                                      everywhere);
  }

  scf::ForOp loop;
  TileBuilder before, after;
  Value again, isWhole;
  int64_t ctas;
};
} // namespace

/// `isWhole` may be null, for never.
static void split(scf::ForOp loop, pipe::WorkOp work, Value clusters, Value isWhole,
                  const tile::Schedule &schedule) {
  int64_t ctas = *schedule.splitK;
  ImplicitLocOpBuilder builder(loop.getLoc(), loop);
  Int low(builder, loop.getLowerBound()), high(builder, loop.getUpperBound());
  Int iterations = (high - low).max(0).ceilDiv(loop.getStep());
  Int rank(builder, pipe::ClusterRankOp::create(builder, schedule.cluster.size()));
  auto boundary = [&](Int part) {
    return low + (iterations / ctas * part + iterations % ctas * part / ctas) * loop.getStep();
  };
  bool isEven = (iterations % ctas).getConstant() == 0;
  Int first = boundary(rank);
  Int last = isEven ? first.plusExactly(iterations / ctas * loop.getStep()) : boundary(rank + 1);
  loop.setLowerBound(isWhole ? Int(builder, isWhole).select(low, first) : first);
  loop.setUpperBound(isWhole ? Int(builder, isWhole).select(high, last) : last);

  Merger merger(loop, Int(builder, work.getItem()) + clusters < work.getCount(), isWhole, ctas);
  SmallVector<RunningMaximum, 1> maxima = findRunningMaxima(loop);
  for (const RunningMaximum &maximum : maxima)
    merger.merge(maximum);
  for (BlockArgument carried : loop.getRegionIterArgs())
    if (llvm::none_of(maxima, [&](const RunningMaximum &each) { return each.holds(carried); }))
      merger.merge(carried, findReduction(loop, carried)->combiner);
  explain(loop, "split_k = {0}: the CTAs sum their parts through distributed shared memory", ctas);
}

namespace {
struct SplitK : gemmc::impl::SplitKBase<SplitK> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    tile::Schedule schedule = tile::Schedule::of(kernel);
    pipe::WorkOp work = getWorkLoop(kernel);
    if (!work || contains<pipe::ClusterSumOp>(kernel))
      return;
    if (schedule.splitK.value_or(1) == 1) {
      if (tile::Schedule::requested(kernel).splitTail == true)
        emitWarning(kernel.getLoc(), "`split_tail` has no effect: it needs a `split_k` above 1");
      return;
    }
    // Such a scalar could steer the CTAs that do not own the sum by what they do not know.
    if (contains<tile::ExtractOp>(work)) {
      refuse(work, Refusal::ofField("split_k"))
          << "`split_k` cannot be met in a kernel that makes a tile into a scalar";
      return signalPassFailure();
    }
    ImplicitLocOpBuilder builder(work.getLoc(), work);
    Value clusters = pipe::ClusterCountOp::create(builder);
    Value isWhole =
        schedule.splitTail == true ? keepFullWavesWhole(work, clusters, schedule) : nullptr;
    // Splitting a loop rules out those that need its result, so the loops of dots go first.
    SmallVector<scf::ForOp> loops(work.getOps<scf::ForOp>());
    bool onlyDots = llvm::any_of(loops, [](scf::ForOp loop) { return canSplit(loop, true); });
    for (scf::ForOp loop : loops)
      if (canSplit(loop, onlyDots))
        split(loop, work, clusters, isWhole, schedule);
    if (!contains<pipe::ClusterSumOp>(kernel)) {
      refuse(work, Refusal::ofField("split_k"))
          << "`split_k` needs a loop directly inside the work loop that stores nothing, and whose "
             "variables are all tiles that only gather a sum, a maximum or a minimum, or are those "
             "of a running softmax";
      return signalPassFailure();
    }
    Value owns = pipe::OwnsSumOp::create(builder, *schedule.splitK);
    if (isWhole) {
      builder.setInsertionPointAfterValue(isWhole);
      owns = Int(builder, owns) | isWhole;
    }
    for (auto store : collect<tile::StoreOpInterface>(work))
      restrictStore(store, owns);
    eraseDeadCode(kernel);
  }
};
} // namespace
