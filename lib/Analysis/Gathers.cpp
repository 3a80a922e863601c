#include "gemmc/Analysis/Gathers.h"

#include "gemmc/Analysis/Scalars.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Iterators.h"

using namespace gemmc;
using pipe::isTile;

bool gemmc::isPointwise(Operation *op) {
  if (auto load = dyn_cast<tile::LoadOp>(op))
    return !isWritten(load.getView());
  return op->hasTrait<OpTrait::Elementwise>() || op->hasTrait<tile::Pointwise>() ||
         isa<arith::ConstantOp>(op);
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

static bool fillsRing(Operation *op) {
  auto load = dyn_cast<tile::LoadOp>(op);
  return isa<pipe::CopyOp>(op) ||
         (load && load.getTransfer().value_or(tile::Transfer::Direct) != tile::Transfer::Direct);
}

DenseSet<Operation *> gemmc::findAddressOps(Operation *root) {
  DenseSet<Operation *> found;
  // Backwards, so that each operation comes after its users.
  root->walk<WalkOrder::PostOrder, ReverseIterator>([&](Operation *op) {
    auto onlyAddresses = [&](Operation *user) {
      return fillsRing(user) || (found.contains(user) && isPointwise(user));
    };
    if (op->getNumResults() == 1 && isa<TensorType>(op->getResult(0).getType()) &&
        !op->use_empty() && llvm::all_of(op->getUsers(), onlyAddresses))
      found.insert(op);
  });
  return found;
}

std::optional<int64_t> gemmc::getLongDim(Value tile) {
  ArrayRef<int64_t> shape = tile::getShape(tile.getType());
  const int64_t *found = llvm::find(shape, computeProduct(shape));
  return found == shape.end() ? std::nullopt : std::optional(found - shape.begin());
}

bool gemmc::canFetchFromLanes(Value index, pipe::BufferType buffer) {
  std::optional<int64_t> dim = getLongDim(index);
  return dim && (*dim == buffer.getMinor() ? buffer.getRows() == 1
                                           : buffer.getRows() == buffer.getShape()[*dim]);
}

bool gemmc::gathersBlocks(const tile::Access &access) {
  for (auto [start, tileDim, block] : llvm::zip_equal(access.indices, access.along, access.block)) {
    auto variesWithin = [&](Value index) {
      return isTile(index) && tileDim >= 0 && tile::getShape(index.getType())[tileDim] > 1;
    };
    if (block != 1 && (isTile(start) || llvm::any_of(access.indices, variesWithin)))
      return true;
  }
  return false;
}
