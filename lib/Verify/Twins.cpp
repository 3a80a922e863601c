#include "Twins.h"

#include "gemmc/Analysis/Scalars.h"

using namespace gemmc;

bool Twins::areEqual(ValueRange a, ValueRange b) {
  // Pairs under comparison count as equal, which is induction over the iterations that carry
  // them.
  pairs.clear();
  add(a, b);
  for (size_t next = 0; next < pairs.size(); ++next)
    if (auto [x, y] = pairs[next]; x != y && !compare(x, y))
      return false;
  return true;
}

void Twins::add(ValueRange a, ValueRange b) {
  for (auto [x, y] : llvm::zip_equal(a, b))
    pairs.insert({x, y});
}

bool Twins::compare(BlockArgument a, BlockArgument b) {
  Operation *x = a.getOwner()->getParentOp(), *y = b.getOwner()->getParentOp();
  if (!isa<LoopLikeOpInterface>(x) || (x != y && !loops.contains({x, y})) ||
      (a.getArgNumber() == 0) != (b.getArgNumber() == 0))
    return false;
  add(getIncomingValues(a), getIncomingValues(b));
  return true;
}

bool Twins::compare(Value a, Value b) {
  if (a.getType() != b.getType() || isa<BlockArgument>(a) != isa<BlockArgument>(b))
    return false;
  if (isa<BlockArgument>(a))
    return compare(cast<BlockArgument>(a), cast<BlockArgument>(b));
  Operation *x = a.getDefiningOp(), *y = b.getDefiningOp();
  unsigned aIndex = cast<OpResult>(a).getResultNumber(),
           bIndex = cast<OpResult>(b).getResultNumber();
  if (x->getName() != y->getName())
    return false;
  if (x->getNumRegions() > 0) {
    pair(x, y);
    add(getControls(x), getControls(y));
    add(getIncomingValues(a), getIncomingValues(b));
    return true;
  }
  if (!isMovable(x) || aIndex != bIndex || x->getNumOperands() != y->getNumOperands() ||
      x->getAttrDictionary() != y->getAttrDictionary())
    return false;
  add(x->getOperands(), y->getOperands());
  return true;
}
