// Checks what lowering takes for granted, so that hand-written pipe IR cannot crash or fool it.
// Needs: planning done. Leaves: the same IR. Runs even under --unsafe-skip-verifiers.
// Refuses: roles that do not fit the CTA, layouts that disagree, and transfers that no instruction
// can make.

#include "Roles.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Gathers.h"
#include "gemmc/Analysis/Scalars.h"
#include "gemmc/Analysis/Transfers.h"
#include "gemmc/Passes.h"

namespace gemmc {
#define GEN_PASS_DEF_VERIFYLOWERABLE
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static LogicalResult verifyWarps(func::FuncOp kernel) {
  DenseSet<int64_t> taken;
  for (RoleOp role : kernel.getOps<RoleOp>()) {
    if (!role.getFirstWarp() || (role.isConsumer() && role.getFirstWarp() != 0))
      return role.emitError("each role needs a `first_warp`, and the consumer's is 0");
    for (int64_t warp = 0; warp < role.getWarps(); ++warp)
      if (!taken.insert(*role.getFirstWarp() + warp).second)
        return role.emitError("warp ") << *role.getFirstWarp() + warp << " belongs to two roles";
  }
  if (!llvm::hasSingleElement(kernel.getOps<GridOp>()))
    return kernel.emitError("a kernel needs exactly one pipe.grid");
  GridOp grid = *kernel.getOps<GridOp>().begin();
  if (grid.getLimit() && !isKnownToHost(grid.getLimit()))
    return grid.emitError(
        "the host cannot compute this limit; use only sizes and scalar arguments");
  return success();
}

static LogicalResult verifyRegisters(func::FuncOp kernel, RoleOp consumer) {
  std::optional<int64_t> producers;
  for (RoleOp role : kernel.getOps<RoleOp>()) {
    std::optional<int64_t> own = role.getRegisters();
    if (own.has_value() != consumer.getRegisters().has_value())
      return role.emitError("either every role has `registers`, or none");
    if (own.value_or(0) % 8 != 0)
      return role.emitError("`registers` must be a multiple of 8");
    if (!role.isConsumer() && producers && own != producers)
      return role.emitError("all producers must have the same `registers`");
    producers = role.isConsumer() ? producers : own;
  }
  if (!consumer.getRegisters())
    return success();
  int64_t warps = countWarps(kernel), own = *consumer.getRegisters();
  int64_t ctas = tile::Schedule::of(kernel).ctasPerSm.value_or(1);
  int64_t even = getTarget(kernel).getRegisterLimit(warps * ctas) / 8 * 8;
  if (own < even)
    return consumer.emitError("the consumer starts with ")
           << even << " registers, and `registers` can only raise that";
  int64_t others = warps - consumer.getWarps();
  if (own * consumer.getWarps() + producers.value_or(even) * others > even * warps)
    return consumer.emitError("the roles ask for more registers than the CTA has: ")
           << consumer.getWarps() << " warps of " << own << " and " << others << " of "
           << producers.value_or(even) << ", against " << warps << " of " << even;
  return success();
}

static bool isTile(Value value) { return isa<TensorType, tile::InFlightType>(value.getType()); }

static LogicalResult expectLayout(Operation *op, Value value, const std::optional<Layout> &expected,
                                  StringRef what) {
  if (getLayout(value) == expected)
    return success();
  if (!expected)
    return op->emitOpError("would move elements between threads; pass the tile through pipe.share");
  return op->emitOpError("needs ")
         << what << " of layout " << LayoutAttr::get(op->getContext(), *expected);
}

/// Every tile operand has the layout of `whole`, less the dimensions that it broadcasts.
static LogicalResult expectProjections(Operation *op, Value whole) {
  for (Value operand : llvm::make_filter_range(op->getOperands(), isTile))
    if (failed(expectLayout(op, operand,
                            getLayout(whole).projected(tile::getShape(operand.getType())),
                            "an operand")))
      return failure();
  return success();
}

static LogicalResult verifyLayouts(Operation *op) {
  if (auto store = dyn_cast<tile::StoreOp>(op))
    return expectProjections(op, store.getValue());
  if (op->getNumResults() != 1 || !isTile(op->getResult(0)) || op->getNumRegions() > 0 ||
      isa<WarpReduceOp>(op))
    return success();
  Value result = op->getResult(0);
  if (!isa<tile::SliceOp, tile::ConcatOp, tile::TransposeOp, tile::ReshapeOp>(op))
    return expectProjections(op, result);

  ArrayRef<int64_t> shape = tile::getShape(result.getType());
  Layout source = getLayout(op->getOperand(0));
  std::optional<Layout> expected;
  if (auto slice = dyn_cast<tile::SliceOp>(op)) {
    if (slice.getOffset() % source.getPeriod(slice.getDim()) == 0)
      expected = source.resized(slice.getDim(), shape[slice.getDim()]);
  } else if (auto concat = dyn_cast<tile::ConcatOp>(op)) {
    expected = source.resized(concat.getDim(), shape[concat.getDim()]);
  } else if (auto transpose = dyn_cast<tile::TransposeOp>(op)) {
    expected = source.permuted(transpose.getOrder());
  } else {
    expected = source.reshaped(shape);
  }
  return expectLayout(op, result, expected, "a result");
}

static LogicalResult verifyMma(MmaStartOp mma) {
  if (!isa<BufferType>(mma.getLhs().getType()) || !isa<BufferType>(mma.getRhs().getType()))
    return mma.emitOpError("needs operands in shared memory");
  std::optional<MmaTiling> tiling = MmaTiling::get(tile::getShape(mma.getType()), mma.getSwap(),
                                                   tile::Schedule::of(mma).warpgroups.value_or(1));
  if (!tiling)
    return mma.emitError("the schedule's warpgroups cannot cover this MMA");
  for (bool isLhs : {true, false}) {
    auto buffer = cast<BufferType>((isLhs ? mma.getLhs() : mma.getRhs()).getType());
    int64_t side = isLhs != mma.getSwap() ? kMmaRows : tiling->width;
    if (buffer.getMinor() == 0 &&
        side * tile::getElementBytes(buffer.getElementType()) % buffer.getSwizzle() != 0)
      return mma.emitOpError("reads a transposed operand ")
             << side << " rows at a time, which are not whole panels of its swizzle";
  }
  return expectLayout(mma, mma, Layout::accumulator(*tiling, mma.getSwap()), "a result");
}

static LogicalResult verifyTma(Operation *op, const tile::Access &access, BufferType buffer,
                               Value map, std::optional<int64_t> axis) {
  if (llvm::Error error = planTensorMap(access, buffer, 1, isa<StagedStoreOp>(op)).takeError())
    return op->emitError("TMA cannot move `")
           << tile::Argument(access.view).getName() << "`: " << toString(std::move(error));
  int64_t ctas = axis ? tile::Schedule::of(op).cluster[*axis] : 1;
  if (getBoxes(access, buffer, map.getDefiningOp<TensorMapOp>(), ctas).empty())
    return op->emitOpError("has a tensor map whose boxes ") << ctas << " CTAs cannot share equally";
  return success();
}

static LogicalResult verifyCopy(CopyOp copy) {
  BufferType buffer = copy.getBuffer().getType();
  for (Value index : copy.getIndices())
    if (isTile(index) && !canComputePointwise(index))
      return copy.emitError("a producer cannot compute this copy's index tile");
  auto role = copy->getParentOfType<RoleOp>();
  if (copy.getTransfer() == tile::Transfer::Dsm && !role.getForwards())
    return copy.emitError("a dsm copy needs a producer that `forwards`");
  if (role.getForwards() && !copy.usesTma())
    return copy.emitError("a producer that `forwards` can copy only by TMA");
  if (copy.usesTma()) {
    if (role.getThreads() != 1)
      return copy.emitError("a producer that issues TMA copies must have 1 thread");
    if (!copy.getMap())
      return copy.emitError("a TMA copy needs a `map`");
    return verifyTma(copy, copy.getAccess(), buffer, copy.getMap(), copy.getAxis());
  }
  int64_t bytes = getCopyVectorWidth(copy.getAccess(), buffer, copy.getTransfer()) *
                  tile::getElementBytes(buffer.getElementType());
  if (copy.getTransfer() == tile::Transfer::CpAsync && bytes < 4)
    return copy.emitError("cp_async needs aligned runs of 4 bytes, and this copy's have ")
           << bytes << "; use `staged`";
  return success();
}

static LogicalResult verifyStagedStore(StagedStoreOp store) {
  auto staging = store.getStaging().getDefiningOp<StagingOp>();
  BufferType share = store.getShare();
  Layout layout = getLayout(store.getValue());
  int64_t warps = tile::Schedule::of(store).getConsumerWarps();
  if (warps % staging.getWarps() != 0)
    return staging.emitError("teams of ") << staging.getWarps() << " warps do not divide the "
                                          << "consumer's " << warps;
  if (staging.getBytes() % share.getAlignment() != 0)
    return store.emitOpError("needs staging buffers whose size is a multiple of ")
           << share.getAlignment();
  if (layout.getDistinctThreads() != warps * kWarpThreads)
    return store.emitOpError("needs a tile of which each thread holds its own elements");
  if (layout.getTeamBox(staging.getWarps()) != Coordinates(share.getShape()))
    return store.emitOpError("needs a share that is the box which each team of ")
           << staging.getWarps() << " warp(s) holds";
  tile::Access access = store.getAccess();
  access.shape.assign(share.getShape().begin(), share.getShape().end());
  return store.getMap() ? verifyTma(store, access, share, store.getMap(), std::nullopt) : success();
}

static LogicalResult verifyClusterSum(ClusterSumOp sum) {
  tile::Schedule schedule = tile::Schedule::of(sum);
  if (schedule.splitK.value_or(1) == 1)
    return sum.emitOpError("needs a schedule whose `split_k` is 2 or more");
  auto loop = dyn_cast<scf::ForOp>(sum->getParentOp());
  auto differs = [&](Operation *op) {
    return isa<OwnsSumOp>(op) || isClusterRank(op, schedule.cluster.size());
  };
  if (!loop || !isa<RoleOp>(loop->getParentOp()) || controlDependsOn(sum, differs))
    return sum.emitOpError("must stand directly in the work loop, whose trips all CTAs make");
  // The protocol leaves a barrier waiting, or unsignalled, if `again` is ever wrong.
  auto test = sum.getAgain().getDefiningOp<arith::CmpIOp>();
  auto next = test ? test.getLhs().getDefiningOp<arith::AddIOp>() : nullptr;
  auto same = [](Value a, Value b) {
    Operation *x = a.getDefiningOp(), *y = b.getDefiningOp();
    return isEqualConstantIntOrValue(a, b) ||
           (isa_and_nonnull<ClusterCountOp>(x) && isa_and_nonnull<ClusterCountOp>(y));
  };
  auto adds = [&](Value a, Value b) {
    return a == loop.getInductionVar() && same(b, loop.getStep());
  };
  if (!next || test.getPredicate() != arith::CmpIPredicate::slt ||
      !same(test.getRhs(), loop.getUpperBound()) ||
      !(adds(next.getLhs(), next.getRhs()) || adds(next.getRhs(), next.getLhs())))
    return sum.emitOpError("needs `again` to be the work loop's position + step < bound");
  return success();
}

static LogicalResult verifyOperation(Operation *op, int64_t threads) {
  if (op->getNumResults() == 1 && isAddressTile(op->getResult(0)) && op->getParentOfType<RoleOp>())
    return success();
  for (Value result : llvm::make_filter_range(op->getResults(), isTile)) {
    LayoutAttr layout = getLayoutAttr(result.getType());
    if (!layout ||
        ArrayRef<int64_t>(layout.getLayout().getShape()) != tile::getShape(result.getType()))
      return op->emitOpError("gives a tile with no layout of its shape");
    if (layout.getLayout().getThreadSpan() > threads)
      return op->emitOpError("gives a tile whose layout needs ")
             << layout.getLayout().getThreadSpan() << " threads, but the consumer has " << threads;
  }
  return llvm::TypeSwitch<Operation *, LogicalResult>(op)
      .Case<MmaStartOp>(verifyMma)
      .Case<CopyOp>(verifyCopy)
      .Case<StagedStoreOp>(verifyStagedStore)
      .Case<ClusterSumOp>(verifyClusterSum)
      .Case([](RoleOp role) -> LogicalResult {
        if (role.getForwards() && (role.isConsumer() || role.getThreads() != 1))
          return role.emitError("only a producer of 1 thread `forwards`");
        return success();
      })
      .Case([](RingOp ring) -> LogicalResult {
        if (!ring.getDepth() || !ring.getFullArrivals() || !ring.getEmptyArrivals())
          return ring.emitOpError("needs a `depth`, `full_arrivals` and `empty_arrivals`");
        return success();
      })
      .Case([](tile::LoadOp load) -> LogicalResult {
        if (load.getTransfer().value_or(tile::Transfer::Direct) != tile::Transfer::Direct)
          return load.emitOpError("in a role is direct; use a ring and a pipe.copy");
        return verifyLayouts(load);
      })
      .Default(verifyLayouts);
}

namespace {
struct VerifyLowerable : gemmc::impl::VerifyLowerableBase<VerifyLowerable> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    markAllAnalysesPreserved();
    FailureOr<RoleOp> consumer = verifyRoles(kernel);
    auto verify = [&](Operation *op) -> WalkResult {
      return verifyOperation(op, consumer->getThreads());
    };
    if (failed(consumer) || failed(verifyWarps(kernel)) ||
        failed(verifyRegisters(kernel, *consumer)) ||
        kernel.walk<WalkOrder::PreOrder>(verify).wasInterrupted())
      signalPassFailure();
  }
};
} // namespace
