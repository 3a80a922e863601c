#include "Rewriting.h"

#include "mlir/IR/Iterators.h"
#include "llvm/ADT/SetVector.h"

using namespace gemmc;

scf::ForOp gemmc::getWorkLoop(func::FuncOp kernel) {
  for (scf::ForOp loop : kernel.getOps<scf::ForOp>())
    if (loop.getLowerBound().getDefiningOp<pipe::ClusterIdOp>() &&
        !contains<pipe::PrefetchOp>(loop))
      return loop;
  return nullptr;
}

bool gemmc::isMovable(Operation *op) {
  if (auto load = dyn_cast<tile::LoadOp>(op))
    return !isWritten(load.getView());
  return op->getNumRegions() == 0 && isMemoryEffectFree(op);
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

SmallVector<Value> gemmc::cloneTrip(OpBuilder &builder, scf::ForOp loop, Value position,
                                    ValueRange carried, IRMapping &mapping) {
  mapping.map(loop.getInductionVar(), position);
  mapping.map(loop.getRegionIterArgs(), carried);
  for (Operation &op : loop.getBody()->without_terminator())
    builder.clone(op, mapping);
  return llvm::map_to_vector(loop.getYieldedValues(),
                             [&](Value value) { return mapping.lookupOrDefault(value); });
}

void gemmc::restrictStore(Operation *store, Value condition) {
  MutableOperandRange when = isa<tile::StoreOp>(store)
                                 ? cast<tile::StoreOp>(store).getWhenMutable()
                                 : cast<pipe::StagedStoreOp>(store).getWhenMutable();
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
    for (; !isa<func::FuncOp>(op) && ops.insert(op).second; op = op->getParentOp()) {
      auto loop = dyn_cast<scf::ForOp>(op);
      llvm::append_range(needed, op->getOperands().drop_back(loop ? loop.getNumResults() : 0));
    }
  };
  llvm::for_each(roots, include);
  while (!needed.empty()) {
    Value value = needed.pop_back_val();
    if (auto argument = dyn_cast<BlockArgument>(value)) {
      auto loop = dyn_cast<scf::ForOp>(argument.getOwner()->getParentOp());
      if (!loop || argument == loop.getInductionVar())
        continue;
      value = loop.getTiedLoopResult(argument);
    }
    if (!values.insert(value).second)
      continue;
    Operation *op = value.getDefiningOp();
    unsigned index = cast<OpResult>(value).getResultNumber();
    include(op);
    if (auto loop = dyn_cast<scf::ForOp>(op))
      needed.push_back(loop.getInitArgs()[index]);
    for (Region &region : op->getRegions())
      needed.push_back(region.front().getTerminator()->getOperand(index));
  }
}

static SmallVector<Value> pick(ValueRange values, ArrayRef<unsigned> indices,
                               const IRMapping &mapping = {}) {
  return llvm::map_to_vector(
      indices, [&](unsigned index) { return mapping.lookupOrDefault(values[index]); });
}

void ProgramSlice::cloneBlock(OpBuilder &builder, Block &block, ArrayRef<unsigned> results,
                              IRMapping &mapping) const {
  for (Operation &op : block.without_terminator())
    clone(builder, &op, mapping);
  Operation *yield = block.getTerminator();
  scf::YieldOp::create(builder, yield->getLoc(), pick(yield->getOperands(), results, mapping));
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
  auto mapped = [&](Value value) { return mapping.lookupOrDefault(value); };

  Operation *copy = nullptr;
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    copy = scf::ForOp::create(builder, loop.getLoc(), mapped(loop.getLowerBound()),
                              mapped(loop.getUpperBound()), mapped(loop.getStep()),
                              pick(loop.getInitArgs(), kept, mapping),
                              [&](OpBuilder &body, Location, Value position, ValueRange carried) {
                                mapping.map(loop.getInductionVar(), position);
                                mapping.map(pick(loop.getRegionIterArgs(), kept), carried);
                                cloneBlock(body, *loop.getBody(), kept, mapping);
                              });
  } else {
    copy = scf::IfOp::create(builder, op->getLoc(),
                             ValueRange(pick(op->getResults(), kept)).getTypes(),
                             mapped(op->getOperand(0)), /*addThenBlock=*/false,
                             /*addElseBlock=*/false);
    for (auto [from, to] : llvm::zip_equal(op->getRegions(), copy->getRegions())) {
      if (from.empty())
        continue;
      OpBuilder body = OpBuilder::atBlockEnd(&to.emplaceBlock());
      cloneBlock(body, from.front(), kept, mapping);
    }
  }
  mapping.map(op, copy);
  mapping.map(pick(op->getResults(), kept), copy->getResults());
}
