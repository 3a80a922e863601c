#include "Relays.h"

#include "llvm/ADT/SetVector.h"

using namespace gemmc;
using namespace gemmc::pipe;

/// The result of the loop that `use` enters or goes round; null for any other use.
static OpResult getLoopResult(OpOperand &use) {
  if (auto loop = dyn_cast<scf::ForOp>(use.getOwner()))
    return loop.getTiedLoopResult(&use);
  Operation *parent = use.getOwner()->getParentOp();
  bool goesRound = isa<scf::YieldOp>(use.getOwner()) && isa<scf::ForOp>(parent);
  return goesRound ? parent->getResult(use.getOperandNumber()) : nullptr;
}

std::optional<Relay> Relay::find(MmaStartOp start) {
  Relay relay;
  SetVector<Value> values;
  values.insert(start);
  for (size_t next = 0; next < values.size(); ++next) {
    Value value = values[next];
    if (!value.hasOneUse())
      return std::nullopt;
    if (OpResult result = getLoopResult(*value.use_begin()))
      values.insert(result);
    else if (!isa<MmaAwaitOp>(*value.user_begin()))
      return std::nullopt;

    auto mma = value.getDefiningOp<MmaStartOp>();
    if (auto loop = value.getDefiningOp<scf::ForOp>()) {
      unsigned index = cast<OpResult>(value).getResultNumber();
      values.insert_range(ArrayRef<Value>{loop.getInitArgs()[index], loop.getRegionIterArg(index),
                                          loop.getYieldedValues()[index]});
    } else if (mma && !(mma.getAcc() && isa<tile::InFlightType>(mma.getAcc().getType()))) {
      relay.starts.push_back(mma);
    } else if (auto carried = dyn_cast<BlockArgument>(value)) {
      values.insert(cast<scf::ForOp>(carried.getOwner()->getParentOp()).getTiedLoopResult(carried));
    } else {
      return std::nullopt;
    }
  }
  return relay;
}

void Relay::carrySlots(RingOp ring, ArrayRef<Value> slots) const {
  // Uses outlive the loops that are rebuilt to carry more; values do not. So each slot is found
  // again through a marker that holds it and its MMA side by side.
  OpBuilder builder(ring);
  SmallVector<Operation *> markers;
  auto mark = [&](Value mma, Value slot) {
    builder.setInsertionPoint(ring);
    markers.push_back(
        UnrealizedConversionCastOp::create(builder, ring.getLoc(), TypeRange(), {mma, slot}));
  };
  for (auto [start, slot] : llvm::zip_equal(starts, slots))
    mark(start->getResult(0), slot);

  auto findUse = [](Operation *marker) -> OpOperand & {
    return *llvm::find_if(marker->getOperand(0).getUses(),
                          [&](OpOperand &use) { return use.getOwner() != marker; });
  };
  // Each loop variable gets a slot beside it when its first value arrives, which is before it is
  // read.
  SmallVector<std::pair<Operation *, std::array<unsigned, 2>>> yields;
  for (size_t next = 0; next < markers.size(); ++next) {
    OpOperand &use = findUse(markers[next]);
    Value slot = markers[next]->getOperand(1);
    if (auto loop = dyn_cast<scf::ForOp>(use.getOwner())) {
      unsigned index = loop.getTiedLoopResult(&use).getResultNumber(), added = loop.getNumResults();
      IRRewriter rewriter(loop);
      loop = cast<scf::ForOp>(*loop.replaceWithAdditionalIterOperands(rewriter, slot, false));
      yields.push_back({loop.getBody()->getTerminator(), {index, added}});
      mark(loop.getRegionIterArg(index), loop.getRegionIterArg(added));
      mark(loop.getResult(index), loop.getResult(added));
    } else if (isa<MmaAwaitOp>(use.getOwner())) {
      builder.setInsertionPointAfter(use.getOwner());
      ReleaseOp::create(builder, use.getOwner()->getLoc(), ring, slot);
    }
  }
  for (auto [yield, places] : yields)
    for (Operation *marker : markers)
      if (marker->getOperand(0) == yield->getOperand(places[0]))
        yield->setOperand(places[1], marker->getOperand(1));
  for (Operation *marker : markers)
    marker->erase();
}
