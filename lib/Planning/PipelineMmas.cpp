// Unrolls the innermost MMA loops, and starts each MMA before the previous one is awaited, so that
// the tensor cores work while the threads promote.
//
//     scf.for %k step 1 {              scf.for %k step 2 {
//       %a = start                       %a = start; %b = start
//       promote(await %a)         =>     promote(await %a); promote(await %b)
//     }                                }
//
// Needs: rings formed, one sequential program.
// Leaves: at most two MMAs in flight, and none across a back edge: ptxas would serialize those.

#include "Chains.h"
#include "Converter.h"
#include "Masks.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"

namespace gemmc {
#define GEN_PASS_DEF_PIPELINEMMAS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// Puts a loop of `factor` iterations at a time before `loop`, which keeps the remainder. MLIR's
/// loopUnrollByFactor knows a count only from constant bounds, and those of a split K are not.
static void unroll(scf::ForOp loop, int64_t factor) {
  ImplicitLocOpBuilder builder(loop.getLoc(), loop);
  Int low(builder, loop.getLowerBound()), step(builder, loop.getStep());
  std::optional<int64_t> known = getTripCount(loop);
  Int iterations = known ? Int(builder, *known)
                         : (Int(builder, loop.getUpperBound()) - low).max(0).ceilDiv(step);
  Int stride = step * factor, length = iterations / factor * stride;
  Int middle = known ? low.plusExactly(length) : low + length;
  auto longer = scf::ForOp::create(
      builder, low, middle, stride, loop.getInitArgs(),
      [&](OpBuilder &nested, Location loc, Value position, ValueRange initial) {
        ImplicitLocOpBuilder body(loc, nested);
        SmallVector<Value> carried(initial);
        for (int64_t iteration = 0; iteration < factor; ++iteration) {
          IRMapping mapping;
          carried = cloneIteration(body, loop, Int(body, position) + Int(body, step) * iteration,
                                   carried, mapping);
        }
        scf::YieldOp::create(body, carried);
      });
  loop.setLowerBound(middle);
  loop.getInitArgsMutable().assign(longer.getResults());
}

static int64_t chooseFactor(scf::ForOp loop, int64_t mmas, std::optional<int64_t> iterations) {
  // MMAs cannot overlap across the barriers of a pipe.share, so unrolling would gain nothing.
  int64_t usual = contains<ShareOp>(loop) ? 1 : std::clamp<int64_t>(8 / mmas, 1, 4);
  // Unrolling it all is no more code than an unrolled loop and a remainder.
  return iterations && *iterations < 2 * usual ? *iterations : usual;
}

/// Scales of rows or of blocks take a register or two. Those of columns take many.
static bool isSmall(ReadOp read) {
  constexpr int64_t fewRegisters = 8;
  return getRegisterCount(read.getType()) <= fewRegisters ||
         llvm::any_of(read.getBlock(), [](int64_t size) { return size > 1; });
}

/// The operations between `await` and `next` that fill and wait for slots; nothing if something
/// there cannot be overtaken.
static std::optional<SmallVector<Operation *>> findFeeders(MmaStartOp next, MmaAwaitOp await) {
  SmallVector<Operation *> feeders;
  for (Operation *op = await; op != next; op = op->getNextNode()) {
    if (op->getNumRegions() > 0 || isa<SharedMemoryOpInterface>(op))
      return std::nullopt;
    // With `swap`, the scales of the dot's rows are those of wgmma's columns.
    if (feedsConsumer(op) || isa<WaitOp>(op) ||
        (isa<ReadOp>(op) && !next.getSwap() && !feeders.empty() && isSmall(cast<ReadOp>(op))))
      feeders.push_back(op);
  }
  return feeders;
}

/// Moves `next`, and the ring operations that feed it, above `await`.
static void startAhead(MmaStartOp next, MmaAwaitOp await) {
  std::optional<SmallVector<Operation *>> feeders = findFeeders(next, await);
  if (!feeders)
    return;
  SmallVector<Operation *> moving = llvm::filter_to_vector(
      *feeders, [](Operation *op) { return !isa<ReadOp>(op) || feedsConsumer(op); });
  moving.push_back(next);
  // An MMA that only adds to the previous one joins its chain, and needs no result in between.
  bool chains = next.getAcc() == await.getResult() && await->hasOneUse();
  if (chains)
    next.getAccMutable().assign(await.getMma());
  bool moved = succeeded(hoistAbove(moving, await));
  if (chains && !moved)
    next.getAccMutable().assign(await.getResult());
  if (chains && moved) {
    OpBuilder builder(await);
    MmaRetireOp::create(builder, await.getLoc());
    await.erase();
  }
}

/// The other warpgroups have nothing to multiply while the first one waits between two parts of a
/// replicated sum, so it starts them back to back.
static void chainReplicated(MmaStartOp next, MmaAwaitOp await) {
  if (next.getReplicated() && next.getAcc() == await.getResult() && await->hasOneUse())
    startAhead(next, await);
}

/// Moves the wait for `next`'s slot, and the reads of its scales, under the MMA that `await` ends.
/// Little is then left between that MMA's promotion and the start of `next`.
static void readAhead(MmaStartOp next, MmaAwaitOp await) {
  if (std::optional<SmallVector<Operation *>> feeders = findFeeders(next, await))
    (void)hoistAbove(*feeders, await);
}

/// Reading ahead holds two slots, and pays only if a third is being filled meanwhile.
static bool hasSlotsToSpare(func::FuncOp kernel) {
  int64_t slotBytes = 0;
  for (RingOp ring : kernel.getOps<RingOp>()) {
    if (ring.getDepth())
      return false;
    slotBytes += ring.getSlotBytes();
  }
  bool threeFit = SharedMemoryMap(kernel).layOut() + 2 * slotBytes <= getSharedMemoryLimit(kernel);
  return threeFit && tile::Schedule::of(kernel).stages.value_or(3) >= 3;
}

/// Makes `value` again at the builder, for the iteration that `mapping` gives. Null if it needs
/// more of an iteration than its number. With no builder, it only tests that.
static Value remake(Value value, scf::ForOp loop, OpBuilder *builder, IRMapping &mapping) {
  Operation *op = value.getDefiningOp();
  if (mapping.contains(value) || loop.isDefinedOutsideOfLoop(value))
    return mapping.lookupOrDefault(value);
  if (!op || !isMovable(op) || isTile(value) || !llvm::all_of(op->getOperands(), [&](Value each) {
        return remake(each, loop, builder, mapping);
      }))
    return nullptr;
  if (builder)
    builder->clone(*op, mapping);
  else
    mapping.map(value, value);
  return mapping.lookup(value);
}

/// In a chain, a warpgroup has nothing else to do while it waits for a scalar, such as a block's
/// scale. Each iteration therefore loads those of the next. A load beyond a view is harmless.
static scf::ForOp loadScalarsAhead(scf::ForOp loop) {
  SmallVector<tile::LoadOp> loads =
      llvm::filter_to_vector(loop.getOps<tile::LoadOp>(), [&](tile::LoadOp load) {
        IRMapping known;
        known.map(loop.getInductionVar(), loop.getInductionVar());
        return load.getType().isF32() && remake(load, loop, nullptr, known);
      });
  if (loads.empty())
    return loop;
  ImplicitLocOpBuilder builder(loop.getLoc(), loop);
  auto loadAt = [&](Value position) {
    IRMapping mapping;
    mapping.map(loop.getInductionVar(), position);
    return llvm::map_to_vector(
        loads, [&](tile::LoadOp load) { return remake(load, loop, &builder, mapping); });
  };
  SmallVector<Value> first = loadAt(loop.getLowerBound());
  builder.setInsertionPointToStart(loop.getBody());
  SmallVector<Value> next = loadAt(Int(builder, loop.getInductionVar()) + loop.getStep());
  IRRewriter rewriter(loop);
  loop = cast<scf::ForOp>(*loop.replaceWithAdditionalYields(
      rewriter, first, /*replaceInitOperandUsesInLoop=*/false,
      [&](OpBuilder &, Location, ArrayRef<BlockArgument>) { return next; }));
  for (auto [load, carried] :
       llvm::zip_equal(loads, loop.getRegionIterArgs().take_back(loads.size())))
    rewriter.replaceOp(load, carried);
  return loop;
}

static void overlapMmas(Block *block, void (*overlap)(MmaStartOp, MmaAwaitOp)) {
  SmallVector<MmaStartOp> mmas(block->getOps<MmaStartOp>());
  for (auto [previous, next] : llvm::zip(mmas, llvm::drop_begin(mmas))) {
    auto await = dyn_cast<MmaAwaitOp>(*previous->user_begin());
    if (await && await->getBlock() == block && await->isBeforeInBlock(next))
      overlap(next, await);
  }
}

namespace {
struct PipelineMmas : gemmc::impl::PipelineMmasBase<PipelineMmas> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    WorkOp work = getWorkLoop(kernel);
    if (!work || work.getPipelined())
      return;
    work.setPipelined(true);
    tile::Schedule schedule = tile::Schedule::of(work);

    int64_t largest = 1;
    for (scf::ForOp loop : collect<scf::ForOp>(work)) {
      int64_t mmas = llvm::range_size(loop.getOps<MmaStartOp>());
      if (mmas == 0 || contains<scf::ForOp>(loop))
        continue;
      if (isChain(loop))
        loop = loadScalarsAhead(loop);
      std::optional<int64_t> iterations = getTripCount(loop);
      int64_t factor = schedule.unroll.value_or(chooseFactor(loop, mmas, iterations));
      // In a chain each MMA waits for the one before, so a longer body would overlap nothing more.
      if (isRaggedTail(loop) || (isChain(loop) && !tile::Schedule::requested(work).unroll))
        factor = 1;
      factor = std::min(factor, iterations.value_or(factor));
      explain(loop, "unroll = {0}: each unrolled iteration starts {1} MMAs", factor, factor * mmas);
      if (factor > 1)
        unroll(loop, factor);
      // MMAs overlap only within an unrolled iteration, so a known remainder becomes one too.
      if (factor > 1 && iterations && *iterations % factor > 1)
        unroll(loop, *iterations % factor);
      largest = std::max(largest, factor);
      unrolled += factor > 1;
    }
    tile::Schedule chosen = tile::Schedule::chosenFor(work);
    chosen.unroll = schedule.unroll.value_or(largest);
    chosen.attachTo(work);
    if (tile::Schedule::requested(work).inFlight != 1 && schedule.stages != 1)
      work.walk([](Block *block) { overlapMmas(block, chainReplicated); });
    if (schedule.inFlight == 2)
      work.walk([](Block *block) { overlapMmas(block, startAhead); });
    else if (hasSlotsToSpare(kernel))
      work.walk([](Block *block) { overlapMmas(block, readAhead); });
  }
};
} // namespace
