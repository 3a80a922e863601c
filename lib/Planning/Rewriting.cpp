#include "Rewriting.h"

#include "mlir/IR/Iterators.h"
#include "llvm/ADT/SetVector.h"

using namespace gemmc;

pipe::WorkOp gemmc::getWorkLoop(func::FuncOp kernel) {
  auto loops = kernel.getOps<pipe::WorkOp>();
  return loops.empty() ? nullptr : *loops.begin();
}

int64_t gemmc::countLoopsAround(Operation *op) {
  auto loop = op->getParentOfType<LoopLikeOpInterface>();
  return loop ? 1 + countLoopsAround(loop) : 0;
}

LogicalResult gemmc::hoistAbove(ArrayRef<Operation *> ops, Operation *anchor) {
  SetVector<Operation *> moving(ops.begin(), ops.end());
  for (size_t next = 0; next < moving.size(); ++next)
    for (Value operand : moving[next]->getOperands()) {
      Operation *needed = operand.getDefiningOp();
      if (!needed || needed->getBlock() != anchor->getBlock() || needed->isBeforeInBlock(anchor) ||
          moving.contains(needed))
        continue;
      if (needed == anchor || !isMovable(needed))
        return failure();
      moving.insert(needed);
    }
  SmallVector<Operation *> ordered = moving.takeVector();
  llvm::sort(ordered, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  for (Operation *op : ordered)
    op->moveBefore(anchor);
  return success();
}

SmallVector<Value> gemmc::cloneIteration(OpBuilder &builder, scf::ForOp loop, Value position,
                                         ValueRange carried, IRMapping &mapping) {
  mapping.map(loop.getInductionVar(), position);
  mapping.map(loop.getRegionIterArgs(), carried);
  for (Operation &op : loop.getBody()->without_terminator())
    builder.clone(op, mapping);
  return llvm::map_to_vector(loop.getYieldedValues(),
                             [&](Value value) { return mapping.lookupOrDefault(value); });
}

void gemmc::restrictStore(tile::StoreOpInterface store, Value condition) {
  MutableOperandRange when = store.getWhenMutable();
  ImplicitLocOpBuilder builder(store->getLoc(), store);
  when.assign(when.empty() ? condition : Value(Int(builder, when[0].get()) & condition));
}

void gemmc::eraseDeadCode(Operation *root) {
  root->walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
    if (isOpTriviallyDead(op))
      op->erase();
  });
}

ProgramSlice::ProgramSlice(ArrayRef<Operation *> roots) {
  SmallVector<Value> needed;
  auto include = [&](Operation *op) {
    for (; !isa<func::FuncOp>(op) && ops.insert(op).second; op = op->getParentOp())
      llvm::append_range(needed, getControls(op));
  };
  llvm::for_each(roots, include);
  while (!needed.empty()) {
    Value value = needed.pop_back_val();
    if (auto argument = dyn_cast<BlockArgument>(value)) {
      auto loop = dyn_cast<LoopLikeOpInterface>(argument.getOwner()->getParentOp());
      value = loop ? loop.getTiedLoopResult(argument) : nullptr;
    }
    if (!value || !values.insert(value).second)
      continue;
    include(value.getDefiningOp());
    llvm::append_range(needed, getIncomingValues(value));
  }
}

static SmallVector<Value> pick(ValueRange values, ArrayRef<unsigned> indices) {
  return llvm::map_to_vector(indices, [&](unsigned index) { return values[index]; });
}

void ProgramSlice::clone(OpBuilder &builder, Operation *op, IRMapping &mapping) const {
  if (!contains(op))
    return;
  if (op->getNumRegions() == 0) {
    builder.clone(*op, mapping);
    return;
  }
  SmallVector<unsigned> kept;
  for (OpResult result : op->getResults())
    if (values.contains(result))
      kept.push_back(result.getResultNumber());
  auto mapAll = [&](ValueRange originals) {
    return llvm::map_to_vector(originals,
                               [&](Value each) { return mapping.lookupOrDefault(each); });
  };
  auto loop = dyn_cast<LoopLikeOpInterface>(op);
  SmallVector<Value> results = pick(op->getResults(), kept);
  OperationState state(op->getLoc(), op->getName(), mapAll(getControls(op)),
                       ValueRange(results).getTypes(), op->getAttrDictionary().getValue());
  if (loop)
    state.addOperands(mapAll(pick(loop.getInits(), kept)));

  for (Region &region : op->getRegions()) {
    Region *copy = state.addRegion();
    if (region.empty())
      continue;
    Block &body = copy->emplaceBlock();
    SmallVector<Value> arguments;
    if (loop) {
      arguments = pick(loop.getRegionIterArgs(), kept);
      arguments.insert(arguments.begin(), *loop.getSingleInductionVar());
    }
    for (Value argument : arguments)
      mapping.map(argument, body.addArgument(argument.getType(), argument.getLoc()));
    OpBuilder inside(op->getContext());
    inside.setInsertionPointToEnd(&body);
    for (Operation &nested : region.front().without_terminator())
      clone(inside, &nested, mapping);
    Operation *yield = region.front().getTerminator();
    inside.clone(*yield)->setOperands(mapAll(pick(yield->getOperands(), kept)));
  }
  Operation *copy = builder.create(state);
  mapping.map(op, copy);
  mapping.map(results, copy->getResults());
}

std::string gemmc::spellViews(ArrayRef<Value> views) {
  return llvm::join(
      llvm::map_range(views, [](Value view) { return "`" + tile::Argument(view).getName() + "`"; }),
      ", ");
}
