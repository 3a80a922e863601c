#include "Chains.h"

#include "gemmc/Analysis/Scalars.h"

using namespace gemmc;
using namespace gemmc::pipe;

SmallVector<Operation *> gemmc::getUsersIn(Block *block, Value value) {
  SmallVector<Operation *> users;
  for (Operation *user : value.getUsers())
    if (Operation *holder = block->findAncestorOpInBlock(*user))
      users.push_back(holder);
  return users;
}

DenseSet<Operation *> gemmc::findDependents(Block *block,
                                            function_ref<bool(Operation *)> isSource) {
  DenseSet<Operation *> found;
  for (Operation &op : *block) {
    if (!found.contains(&op) && !isSource(&op))
      continue;
    found.insert(&op);
    for (Value result : op.getResults())
      found.insert_range(getUsersIn(block, result));
  }
  return found;
}

SmallVector<MmaStartOp> gemmc::findChainedMmas(Block *block) {
  DenseSet<Operation *> computed = findDependents(block, llvm::IsaPred<MmaAwaitOp>);
  return llvm::filter_to_vector(block->getOps<MmaStartOp>(), [&](MmaStartOp mma) {
    return computed.contains(mma.getLhs().getDefiningOp()) ||
           computed.contains(mma.getRhs().getDefiningOp());
  });
}

bool gemmc::isChain(scf::ForOp loop) {
  auto isOwnResult = [&](Operation *op) { return isa<MmaAwaitOp>(op) && loop->isAncestor(op); };
  return llvm::any_of(loop.getOps<MmaStartOp>(), [&](MmaStartOp mma) {
    return dependsOn(mma.getLhs(), isOwnResult) || dependsOn(mma.getRhs(), isOwnResult);
  });
}
