#include "gemmc/Analysis/Gathers.h"

#include "gemmc/Analysis/Scalars.h"

#include "llvm/ADT/SetVector.h"

using namespace gemmc;

static bool isTile(Value value) { return isa<TensorType>(value.getType()); }

bool gemmc::isPointwise(Operation *op) {
  if (auto load = dyn_cast<tile::LoadOp>(op))
    return !isWritten(load.getView());
  return op->hasTrait<OpTrait::Elementwise>() ||
         isa<arith::ConstantOp, tile::SplatOp, tile::IotaOp, tile::BroadcastOp, tile::ReshapeOp,
             tile::TransposeOp, tile::SliceOp>(op);
}

bool gemmc::canComputePointwise(Value tile) {
  // Counted with repeats, as a tile used twice is computed twice.
  constexpr size_t maxSteps = 256;
  SmallVector<Value> steps{tile};
  for (size_t next = 0; next < steps.size(); ++next) {
    Operation *op = steps[next].getDefiningOp();
    if (!op || !isPointwise(op) || next > maxSteps)
      return false;
    llvm::copy_if(op->getOperands(), std::back_inserter(steps), isTile);
  }
  return true;
}

bool gemmc::isAddressTile(Value tile) {
  SetVector<Value> reached;
  reached.insert(tile);
  for (size_t next = 0; next < reached.size(); ++next) {
    Value value = reached[next];
    if (!isTile(value) || value.use_empty())
      return false;
    for (Operation *user : value.getUsers()) {
      auto load = dyn_cast<tile::LoadOp>(user);
      if (isa<pipe::CopyOp>(user) ||
          (load && load.getTransfer().value_or(tile::Transfer::Direct) != tile::Transfer::Direct))
        continue;
      if (!isPointwise(user))
        return false;
      reached.insert(user->getResult(0));
    }
  }
  return true;
}
