#include "Handovers.h"

#include "Rewriting.h"

#include "llvm/ADT/SetVector.h"

using namespace gemmc;
using namespace gemmc::pipe;

/// Whether the first warpgroup holds all of `value`.
static bool isReplicated(Value value) {
  return getLayoutAttr(value.getType()) && getLayout(value).getThreadSpan() <= kWarpgroupThreads;
}

/// What `use` passes its value on to.
static SmallVector<Value, 2> getSuccessors(OpOperand &use) {
  Operation *op = use.getOwner();
  if (auto loop = dyn_cast<LoopLikeOpInterface>(op))
    return {loop.getTiedLoopRegionIterArg(&use), loop.getTiedLoopResult(&use)};
  if (!isYield(op))
    return op->getResults();
  OpResult result = op->getParentOp()->getResult(use.getOperandNumber());
  if (auto loop = dyn_cast<LoopLikeOpInterface>(op->getParentOp()))
    return {loop.getTiedLoopRegionIterArg(result), result};
  return {result};
}

/// After the loop, each chunk of a store has its own copy of the few steps on a row's total. The
/// others take those steps themselves, so that the total is handed over once.
static bool isCheapToRepeat(Value tile) {
  constexpr int64_t fewRegisters = 4;
  auto isSmall = [](Type type) { return getRegisterCount(type) <= fewRegisters; };
  Operation *op = tile.getDefiningOp();
  return op && isPure(op) && op->getNumRegions() == 0 && !isa<WarpReduceOp>(op) &&
         !op->getParentOfType<scf::ForOp>() && isSmall(tile.getType()) &&
         llvm::all_of(op->getOperandTypes(), isSmall);
}

Handovers::Handovers(Operation *root) {
  SetVector<Value> reached;
  root->walk([&](MmaStartOp mma) {
    if (mma.getReplicated())
      reached.insert(mma);
  });
  for (size_t next = 0; next < reached.size(); ++next)
    for (OpOperand &use : reached[next].getUses())
      reached.insert_range(llvm::make_filter_range(getSuccessors(use), isReplicated));
  leads.insert_range(reached);

  // Back from all that the others must do, as far as the lead's tiles.
  SetVector<Value> needed;
  root->walk([&](Operation *op) {
    if (op->getNumRegions() > 0)
      needed.insert_range(getControls(op));
    else if (!isYield(op) && !wouldOpBeTriviallyDead(op) && !isLeads(op))
      needed.insert_range(op->getOperands());
  });
  DenseSet<Value> crossing;
  for (size_t next = 0; next < needed.size() && !leads.empty(); ++next) {
    Value value = needed[next];
    Operation *op = value.getDefiningOp();
    if (leads.contains(value) && !isCheapToRepeat(value))
      crossing.insert(value);
    else if (op && op->getNumRegions() == 0)
      needed.insert_range(op->getOperands());
    else
      needed.insert_range(getIncomingValues(value));
  }
  // What the others repeat is not the lead's alone, so its operands must reach them before it.
  for (Value value : needed)
    if (!crossing.contains(value))
      leads.erase(value);
  auto isCrossing = [&](Value value) { return crossing.contains(value); };
  root->walk<WalkOrder::PreOrder>([&](Block *block) {
    llvm::copy_if(block->getArguments(), std::back_inserter(handed), isCrossing);
    for (Operation &op : *block)
      llvm::copy_if(op.getResults(), std::back_inserter(handed), isCrossing);
  });
}

bool Handovers::isLeads(Operation *op) const {
  // Of the threads that hold copies of a tile, the first stores it.
  if (auto store = dyn_cast<tile::StoreOpInterface>(op))
    return isReplicated(store.getValue());
  // A retire ends the MMA before the one that it follows.
  if (isa<MmaRetireOp>(op)) {
    while (op && !isa<MmaStartOp>(op))
      op = op->getPrevNode();
    return op && cast<MmaStartOp>(op).getReplicated();
  }
  return op->getNumResults() == 1 && leads.contains(op->getResult(0));
}

BufferType Handovers::getBufferType(Value tile) {
  ArrayRef<int64_t> shape = tile::getShape(tile.getType());
  return BufferType::swizzled(shape, getElementTypeOrSelf(tile), int64_t(shape.size()) - 1);
}

int64_t Handovers::countBytes() const {
  // Blocks that hand over tiles of the same types use the same ring.
  DenseMap<std::pair<Block *, Type>, int64_t> counts;
  DenseMap<Type, int64_t> most;
  for (Value tile : handed) {
    Type type = getBufferType(tile);
    most[type] = std::max(most[type], ++counts[{tile.getParentBlock(), type}]);
  }
  // Room for the barriers, and for a small tile that has a ring of its own after the loop.
  constexpr int64_t slack = 512;
  int64_t bytes = handed.empty() ? 0 : slack;
  for (auto [type, count] : most)
    bytes += count * cast<BufferType>(type).getAlignedBytes();
  return bytes;
}
