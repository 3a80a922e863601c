// Proves that the baton, by which the consumer's warpgroups take the tensor cores one after
// another, cannot deadlock.
//
// The ring proof runs all the consumer's warps in step. That order must still exist with the baton:
// all warpgroups reach a take, then each in turn runs up to the pass. It does if nothing in between
// waits for another warpgroup, or is something that another's wait depends on. A wait for a full
// slot is allowed, as every warpgroup has by then released all that the producer can need.

#include "Rings.h"

#include "gemmc/Analysis/Protocols.h"
#include "gemmc/Analysis/Scalars.h"

using namespace gemmc;
using namespace gemmc::pipe;

static LogicalResult verifyHold(BatonTakeOp take) {
  Operation *op = take->getNextNode();
  while (op && mayHoldBaton(op) && !isYield(op))
    op = op->getNextNode();
  if (auto pass = dyn_cast_or_null<BatonPassOp>(op); pass && !pass.getFirst())
    return success();
  InFlightDiagnostic error =
      take.emitError("possible deadlock: the baton must be passed in the block that takes it, "
                     "after nothing but MMAs, arithmetic, and waits for slots and reads of them");
  if (op)
    error.attachNote(op->getLoc()) << "this comes first";
  return error;
}

LogicalResult gemmc::verifyBaton(RoleOp consumer) {
  SmallVector<Operation *> steps;
  consumer.walk([&](Operation *op) {
    if (isa<BatonTakeOp, BatonPassOp>(op))
      steps.push_back(op);
  });
  if (steps.empty())
    return success();
  if (consumer.getThreads() == kWarpgroupThreads)
    return steps.front()->emitError("a baton takes two or more warpgroups");
  auto first = dyn_cast<BatonPassOp>(steps.front());
  if (!first || !first.getFirst() || first->getParentOp() != consumer)
    return steps.front()->emitError("deadlock: a pipe.baton.pass `first`, outside any loop or "
                                    "branch, must give the first warpgroup the baton");
  auto last = dyn_cast<BatonTakeOp>(steps.back());
  if (!last || !last.getLast() || last->getParentOp() != consumer)
    return steps.back()->emitError("a pipe.baton.take `last`, outside any loop or branch, must end "
                                   "the baton's round, or its barrier is left half full");
  for (size_t index = 1; index + 1 < steps.size(); index += 2) {
    auto take = dyn_cast<BatonTakeOp>(steps[index]);
    if (!take || take.getLast())
      return steps[index]->emitError("between its first pass and its last take, the baton is "
                                     "taken and then passed, once each");
    if (controlDependsOn(take, llvm::IsaPred<OwnsSumOp>))
      return take.emitError("deadlock: the baton needs every consumer warp, but a loop or branch "
                            "around it depends on pipe.owns_sum");
    if (failed(verifyHold(take)))
      return failure();
  }
  return success();
}
