// Computes a gather's row indices once, before the loop along K, rather than in every iteration.
//
//     scf.for %k = ... {                            %rows = tile.load %ids[%m]
//       %rows = tile.load %ids[%m]             =>   %held = pipe.hold %rows
//       pipe.copy cp_async %a[%rows, %k]            scf.for %k = ... {
//     }                                               pipe.copy cp_async %a[%held, %k]
//
// Needs: roles split.
// Leaves: a pipe.hold for each index tile that a loop does not change, as far as the producer's
// registers allow. One that is loaded anew in each iteration is held for that iteration.

#include "Rewriting.h"

#include "gemmc/Analysis/Gathers.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/SetVector.h"

namespace gemmc {
#define GEN_PASS_DEF_HOLDINDICES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// What a producer with 40 registers can spare.
static constexpr int64_t kMaxHeldRegisters = 8;

/// Whether two index tiles are computed alike, as those of an unrolled loop's iterations are.
static bool isAlike(Value a, Value b, DenseSet<std::pair<Value, Value>> &compared) {
  // A pair that differed would have ended the comparison.
  if (a == b || !compared.insert({a, b}).second)
    return true;
  Operation *x = a.getDefiningOp(), *y = b.getDefiningOp();
  if (!x || !y || (!isTile(a) && !(isPure(x) && x->getNumRegions() == 0)))
    return false;
  return OperationEquivalence::isEquivalentTo(
      x, y, [&](Value left, Value right) { return success(isAlike(left, right, compared)); },
      nullptr, OperationEquivalence::IgnoreLocations);
}

/// Whether `value` is the same in every iteration. If so, `work` gets what it needs from inside the
/// loop, in order.
static bool isInvariant(Value value, LoopLikeOpInterface loop, SetVector<Operation *> &work) {
  Operation *op = value.getDefiningOp();
  if (loop.isDefinedOutsideOfLoop(value) || work.contains(op))
    return true;
  if (!op || op->getNumRegions() > 0 || (!isTile(value) && !isPure(op)) ||
      !llvm::all_of(op->getOperands(), [&](Value each) { return isInvariant(each, loop, work); }))
    return false;
  work.insert(op);
  return true;
}

static int64_t countRegisters(Value index) {
  return llvm::divideCeil(computeProduct(tile::getShape(index.getType())), kWarpThreads);
}

static HoldOp findHold(Value index, ArrayRef<HoldOp> holds) {
  const HoldOp *found = llvm::find_if(holds, [&](HoldOp hold) {
    DenseSet<std::pair<Value, Value>> compared;
    return isAlike(hold.getIndex(), index, compared);
  });
  return found == holds.end() ? nullptr : *found;
}

static bool shouldHold(Value index, CopyOp copy, ArrayRef<HoldOp> holds) {
  int64_t registers = countRegisters(index);
  for (HoldOp hold : holds)
    registers += countRegisters(hold);
  return registers <= kMaxHeldRegisters && canFetchFromLanes(index, copy.getBuffer().getType()) &&
         canComputePointwise(index) && !findHold(index, holds);
}

/// Adds to `holds` the indices by which the copies directly in `loop` gather in every iteration.
static void holdBefore(LoopLikeOpInterface loop, SmallVector<HoldOp> &holds) {
  Region &body = loop->getRegion(0);
  // Until a wait in the loop, the previous kernel may be writing the indices.
  if (!body.getOps<GridWaitOp>().empty())
    return;
  for (CopyOp copy : body.getOps<CopyOp>())
    for (Value index : llvm::make_filter_range(copy.getIndices(), isTile)) {
      SetVector<Operation *> work;
      if (!shouldHold(index, copy, holds) || !isInvariant(index, loop, work))
        continue;
      OpBuilder builder(loop);
      IRMapping mapping;
      for (Operation *op : work)
        builder.clone(*op, mapping);
      holds.push_back(HoldOp::create(builder, copy.getLoc(), mapping.lookupOrDefault(index)));
    }
}

/// Otherwise each vector of `copy` would wait for a load of its own index.
static void holdLoadedIndices(CopyOp copy, SmallVector<HoldOp> &holds) {
  auto isTileLoad = [](Operation *op) { return isa<tile::LoadOp>(op) && isTile(op->getResult(0)); };
  for (Value index : llvm::make_filter_range(copy.getIndices(), isTile)) {
    if (!copy->getParentOfType<scf::ForOp>() || index.getParentBlock() != copy->getBlock() ||
        !dependsOn(index, isTileLoad) || !shouldHold(index, copy, holds))
      continue;
    // Before the wait for an empty slot, which then hides the load.
    OpBuilder builder(copy.getContext());
    builder.setInsertionPointAfterValue(index);
    holds.push_back(HoldOp::create(builder, copy.getLoc(), index));
  }
}

/// `holds` are those that stand before the loops around `op`.
static void holdWithin(Operation *op, SmallVector<HoldOp> holds) {
  if (auto loop = dyn_cast<LoopLikeOpInterface>(op))
    holdBefore(loop, holds);
  if (auto copy = dyn_cast<CopyOp>(op))
    for (OpOperand &index : copy.getIndicesMutable())
      if (isTile(index.get()) && canFetchFromLanes(index.get(), copy.getBuffer().getType()))
        if (HoldOp hold = findHold(index.get(), holds))
          index.set(hold);
  for (Region &region : op->getRegions()) {
    SmallVector<HoldOp> inside = holds;
    for (Operation &nested : region.getOps()) {
      if (auto copy = dyn_cast<CopyOp>(nested))
        holdLoadedIndices(copy, inside);
      holdWithin(&nested, inside);
    }
  }
}

namespace {
struct HoldIndices : gemmc::impl::HoldIndicesBase<HoldIndices> {
  void runOnOperation() override {
    for (RoleOp role : getOperation().getOps<RoleOp>()) {
      // An index is fetched by a shuffle, which needs whole warps.
      if (!role.getProducer() || role.getThreads() % kWarpThreads != 0 || contains<HoldOp>(role))
        continue;
      holdWithin(role, {});
      if (size_t count = collect<HoldOp>(role).size()) {
        held += count;
        eraseDeadCode(role);
      }
    }
  }
};
} // namespace
