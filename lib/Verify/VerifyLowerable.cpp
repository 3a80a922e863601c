// Checks what lowering takes for granted, so that hand-written pipe IR cannot crash or fool it.
//
//     %t = tile.slice %sum dim 1 at 4     error: 'tile.slice' op would move elements between
//     threads
//
// Needs: planning done.
// Leaves: the same IR. It runs even under --unsafe-skip-verifiers.
// Refuses: roles that do not fit the CTA, memory that has no place, layouts that disagree, and
// transfers that no instruction can make.

#include "Roles.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Gathers.h"
#include "gemmc/Analysis/Layouts.h"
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
  uint64_t nextConsumer = 0;
  for (RoleOp role : kernel.getOps<RoleOp>()) {
    if (!role.getFirstWarp() || (role.isConsumer() && role.getFirstWarp() != nextConsumer))
      return role.emitError("each role needs a `first_warp`, and the consumer's is ")
             << nextConsumer;
    nextConsumer += role.isConsumer() ? role.getWarps() : 0;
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
    if (role.isConsumer() && own != consumer.getRegisters())
      return role.emitError("all consumers must have the same `registers`");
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
  int64_t consumerWarps = getConsumerWarps(kernel), others = warps - consumerWarps;
  if (own * consumerWarps + producers.value_or(even) * others > even * warps)
    return consumer.emitError("the roles ask for more registers than the CTA has: ")
           << consumerWarps << " warps of " << own << " and " << others << " of "
           << producers.value_or(even) << ", against " << warps << " of " << even;
  return success();
}

/// Only exchanges may overlap, and pipe-verify-rings then proves that they take turns.
static LogicalResult verifyPlaces(func::FuncOp kernel) {
  struct Span {
    int64_t begin, end;
    Operation *owner;
    bool mayOverlap;
  };
  SmallVector<Span> spans;
  auto addSpans = [&](SharedMemoryOpInterface owner) -> WalkResult {
    PlaceAttr place = owner.getPlaceAttr();
    Footprint footprint = owner.getFootprint();
    constexpr int64_t maxOffset = 1 << 30;
    auto suits = [&](int64_t offset, int64_t alignment) {
      return offset >= 0 && offset < maxOffset && offset % alignment == 0;
    };
    if (!place || !suits(place.getBuffers(), footprint.alignment) ||
        !suits(place.getBarriers(), kBarrierBytes))
      return owner.emitOpError("needs a `place`, with its buffers on a multiple of ")
             << footprint.alignment << " bytes and its barriers on one of " << kBarrierBytes;
    spans.push_back({place.getBuffers(), place.getBuffers() + footprint.bytes, owner,
                     owner->hasTrait<SyncsConsumer>()});
    spans.push_back({place.getBarriers(), place.getBarriers() + footprint.barriers * kBarrierBytes,
                     owner, false});
    return success();
  };
  if (kernel.walk(addSpans).wasInterrupted())
    return failure();
  llvm::erase_if(spans, [](const Span &span) { return span.begin == span.end; });
  llvm::stable_sort(spans, [](const Span &a, const Span &b) { return a.begin < b.begin; });
  // The spans that reach furthest so far: of all, and of those that nothing may overlap.
  const Span *furthest = nullptr, *furthestExclusive = nullptr;
  for (const Span &span : spans) {
    if (const Span *other = span.mayOverlap ? furthestExclusive : furthest;
        other && other->end > span.begin) {
      InFlightDiagnostic error = span.owner->emitOpError("has a `place` that is already in use");
      error.attachNote(other->owner->getLoc())
          << "this uses it; delete any `place`, and all are chosen again";
      return error;
    }
    furthest = furthest && furthest->end > span.end ? furthest : &span;
    furthestExclusive = span.mayOverlap ? furthestExclusive : &span;
  }
  return success();
}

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
  if (auto store = dyn_cast<tile::StoreOpInterface>(op))
    return expectProjections(op, store.getValue());
  if (op->getNumResults() != 1 || !isTile(op->getResult(0)) || op->getNumRegions() > 0 ||
      isa<WarpReduceOp>(op))
    return success();
  Value result = op->getResult(0);
  if (auto unpack = dyn_cast<tile::UnpackOp>(op))
    return expectLayout(
        op, result, splitElements(getLayout(unpack.getSource()), unpack.getDim(), 2), "a result");
  if (auto pack = dyn_cast<PackOp>(op))
    return packsByShuffles(pack) ? success()
                                 : expectLayout(op, pack.getSource(),
                                                getPackedLayout(pack, getLayout(pack)), "a source");
  if (!op->hasTrait<tile::Rearranges>() || isa<tile::BroadcastOp>(op))
    return expectProjections(op, result);
  return success(llvm::all_of(op->getOperands(), [&](Value operand) {
    return succeeded(
        expectLayout(op, result, getRearrangedLayout(op, getLayout(operand)), "a result"));
  }));
}

static LogicalResult verifyRegisterSets(func::FuncOp kernel) {
  DenseMap<uint64_t, std::pair<int64_t, Type>> sizes;
  auto verify = [&](MmaStartOp mma) -> WalkResult {
    std::optional<uint64_t> set = mma.getRegisterSet();
    std::pair registers(getRegisterCount(mma.getType()), mma.getType().getTile().getElementType());
    if (set && (mma.getAcc() || sizes.try_emplace(*set, registers).first->second != registers))
      return mma.emitOpError("can have a `register_set` only if it starts from zero, and is as "
                             "large as the others in that set");
    return success();
  };
  return failure(kernel.walk(verify).wasInterrupted());
}

static LogicalResult verifyHold(HoldOp hold) {
  auto canFetch = [&](Operation *user) {
    auto copy = dyn_cast<CopyOp>(user);
    return copy && canFetchFromLanes(hold, copy.getBuffer().getType());
  };
  if (getRole(hold).getThreads() % kWarpThreads != 0 || !canComputePointwise(hold.getIndex()) ||
      hold.getIndex().getDefiningOp<HoldOp>() || getLayoutAttr(hold.getType()) ||
      !getLongDim(hold) || !llvm::all_of(hold->getUsers(), canFetch))
    return hold.emitOpError("needs whole warps, an index tile that a producer can compute, and "
                            "copies that gather whole rows by it");
  return success();
}

static LogicalResult verifyOwners(Operation *op, int64_t owners, int64_t expected) {
  if (owners != expected)
    return op->emitOpError("needs `owners` to be ")
           << expected << ": `split_k`, or 1 if the consumer's warps wait for each other";
  return success();
}

static LogicalResult verifyMma(MmaStartOp mma) {
  Value rows = mma.getRowOperand().get();
  if (isTile(mma.getColumnOperand().get()) || (isTile(rows) && !mma.getPacked()))
    return mma.emitOpError("needs operands in shared memory");
  std::optional<MmaTiling> tiling = mma.getTiling();
  if (!tiling)
    return mma.emitError("the schedule's warpgroups cannot cover this MMA");
  if (mma.getPacked() && !getLayoutAttr(rows.getType()))
    return mma.emitOpError("takes a tile with no layout");
  if (mma.getPacked() && failed(expectLayout(mma, rows, getFragmentLayout(mma), "words")))
    return failure();
  for (bool isLhs : {true, false}) {
    auto buffer =
        dyn_cast<BufferType>(mma.getMatrixType(isLhs ? mma.getLhsMutable() : mma.getRhsMutable()));
    int64_t side = isLhs != mma.getSwap() ? kMmaRows : tiling->width;
    if (buffer && buffer.getMinor() == 0 &&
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
    if (isTile(index) && !index.getDefiningOp<HoldOp>() && !canComputePointwise(index))
      return copy.emitError("a producer cannot compute this copy's index tile");
  RoleOp role = getRole(copy);
  if (!copy.usesTma() && llvm::any_of(copy.getField().getRingOp().getForwardedFills(),
                                      [&](CopyOp fill) { return role->isAncestor(fill); }))
    return copy.emitError("a producer that has dsm copies can copy only by TMA");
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
  int64_t warps = getConsumerWarps(store);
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
  // Each CTA would add in another order, and get other bits.
  if (sum.getEverywhere() && sum.getCombiner() == tile::Combiner::Sum)
    return sum.emitOpError("can give only a maximum or a minimum `everywhere`");
  auto loop = dyn_cast<WorkOp>(sum->getParentOp());
  auto differs = [&](Operation *op) {
    return isa<OwnsSumOp>(op) || isClusterRank(op, schedule.cluster.size());
  };
  if (!loop || controlDependsOn(sum, differs))
    return sum.emitOpError("must stand directly in the work loop, whose iterations all CTAs make");
  // The protocol leaves a barrier waiting, or unsignalled, if `again` is ever wrong.
  auto test = sum.getAgain().getDefiningOp<arith::CmpIOp>();
  auto next = test ? test.getLhs().getDefiningOp<arith::AddIOp>() : nullptr;
  auto adds = [&](Value a, Value b) {
    return a == loop.getItem() && b.getDefiningOp<ClusterCountOp>();
  };
  if (!next || test.getPredicate() != arith::CmpIPredicate::slt ||
      !isEqualConstantIntOrValue(test.getRhs(), loop.getCount()) ||
      !(adds(next.getLhs(), next.getRhs()) || adds(next.getRhs(), next.getLhs())))
    return sum.emitOpError("needs `again` to be the work loop's item + pipe.cluster_count < count");
  // All the CTAs must agree on it, and once they have summed they must do so to the end.
  if (Value unless = sum.getUnless()) {
    auto bound = unless.getDefiningOp<arith::CmpIOp>();
    if (!bound || bound.getPredicate() != arith::CmpIPredicate::slt ||
        bound.getLhs() != loop.getItem() || dependsOn(bound.getRhs(), differs) ||
        loop.getRegion().isAncestor(bound.getRhs().getParentRegion()))
      return sum.emitOpError(
          "needs `unless` to be the work loop's item < a number from outside it");
  }
  return success();
}

/// The first of the threads that hold an element writes it, so that one must be in the role.
static LogicalResult verifyWrite(WriteOp write) {
  RoleOp role = getRole(write);
  if ((role.isConsumer() && role.getConsumer() != 0) ||
      getLayout(write.getValue()).getThreadSpan() > int64_t(role.getThreads()))
    return write.emitOpError("needs a tile that lies whole in a converter, or in consumer 0");
  return success();
}

static LogicalResult verifySortedAt(SortedAtOp op) {
  if (!isEqualConstantIntOrValue(op.getCount(),
                                 op.getSorted().getDefiningOp<SortOp>().getCount()) ||
      !getRole(op))
    return op.emitOpError("must stand in a role, with the `count` of its pipe.sort");
  return success();
}

static LogicalResult verifySort(SortOp sort) {
  if (!isa<BlockArgument>(sort.getView()) || isWritten(sort.getView()))
    return sort.emitOpError("needs an argument that the kernel does not write");
  return success();
}

static LogicalResult verifyOperation(Operation *op, int64_t sumOwners) {
  RoleOp role = getRole(op);
  int64_t threads =
      role && role.isConverter() ? getTileThreads(role) : getConsumerWarps(op) * kWarpThreads;
  auto lacksLayout = [](Value value) { return isTile(value) && !getLayoutAttr(value.getType()); };
  if (!isa<CopyOp, MmaStartOp>(op) && llvm::any_of(op->getOperands(), lacksLayout))
    return op->emitOpError("takes a tile with no layout");
  for (Value result : llvm::make_filter_range(op->getResults(), isTile)) {
    LayoutAttr layout = getLayoutAttr(result.getType());
    if (!layout ||
        ArrayRef<int64_t>(layout.getLayout().getShape()) != tile::getShape(result.getType()))
      return op->emitOpError("gives a tile with no layout of its shape");
    if (layout.getLayout().getThreadSpan() > threads)
      return op->emitOpError("gives a tile whose layout needs ")
             << layout.getLayout().getThreadSpan() << " threads, but "
             << (role && role.isConverter() ? "the converter" : "the consumer") << " has "
             << threads;
  }
  return llvm::TypeSwitch<Operation *, LogicalResult>(op)
      .Case<MmaStartOp>(verifyMma)
      .Case<CopyOp>(verifyCopy)
      .Case<WriteOp>(verifyWrite)
      .Case<SortOp>(verifySort)
      .Case<SortedAtOp>(verifySortedAt)
      .Case<StagedStoreOp>(verifyStagedStore)
      .Case([&](ClusterSumOp sum) {
        return success(succeeded(verifyClusterSum(sum)) &&
                       succeeded(verifyOwners(sum, sum.getOwners(), sumOwners)));
      })
      .Case([&](OwnsSumOp owns) { return verifyOwners(owns, owns.getOwners(), sumOwners); })
      .Case([](MmaAwaitOp await) -> LogicalResult {
        if (!await.getPending())
          return await.emitOpError("needs a `pending` count");
        return verifyLayouts(await);
      })
      .Case([](AcquireOp acquire) -> LogicalResult {
        return acquire.getBytes() ? success() : acquire.emitOpError("needs its `bytes`");
      })
      .Case([](ForwardOp forward) -> LogicalResult {
        CopyOp fill = forward.getField().getRingOp().getFills()[forward.getField().getIndex()];
        if (!fill || fill.getTransfer() != tile::Transfer::Dsm)
          return forward.emitOpError("needs a field that a dsm copy fills");
        return success();
      })
      .Case([](RingOp ring) -> LogicalResult {
        if (!ring.getOwner().getDepth() || !ring.getFullArrivals() || !ring.getEmptyArrivals())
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
    DenseSet<Operation *> addressing = findAddressOps(kernel);
    int64_t sumOwners =
        syncsConsumerWarps(kernel) ? 1 : tile::Schedule::of(kernel).splitK.value_or(1);
    auto verify = [&](Operation *op) -> WalkResult {
      if (auto hold = dyn_cast<HoldOp>(op))
        return verifyHold(hold);
      // A producer computes an index tile an element at a time, with no layout.
      if (addressing.contains(op) && !getLayoutAttr(op->getResult(0).getType()))
        return success();
      return verifyOperation(op, sumOwners);
    };
    if (failed(consumer) || failed(verifyWarps(kernel)) ||
        failed(verifyRegisters(kernel, *consumer)) ||
        kernel.walk<WalkOrder::PreOrder>(verify).wasInterrupted() ||
        failed(verifyRegisterSets(kernel)) || failed(verifyPlaces(kernel)))
      signalPassFailure();
  }
};
} // namespace
