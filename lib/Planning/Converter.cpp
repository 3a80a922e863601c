#include "Converter.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::pipe;

bool gemmc::feedsConverter(tile::LoadOp load) {
  // A conversion's steps serve nothing else, so any way forward will do.
  for (Operation *op = load; op->getNumResults() == 1 && !op->use_empty();) {
    op = *op->user_begin();
    if (isa<ConvertOp>(op))
      return isTile(load);
    if (!isPure(op))
      break;
  }
  return false;
}

bool gemmc::readsForConverter(Operation *op) {
  if (isa<ReadOp>(op))
    op = op->getOperand(0).getDefiningOp();
  if (!isa_and_nonnull<WaitOp, ReleaseOp, FieldOp>(op))
    return false;
  return op->getOperand(0).getDefiningOp<RingOp>().getConsumers() ==
         ArrayRef<int64_t>(kConverterReads);
}

DenseSet<Operation *> gemmc::findUncutConversions(Operation *root) {
  SmallVector<Value> tiles;
  root->walk([&](WriteOp write) {
    if (!getLayoutAttr(write.getValue().getType()) &&
        (!getRole(write) || getRole(write).isConverter()))
      tiles.push_back(write.getValue());
  });
  DenseSet<Operation *> found;
  while (!tiles.empty())
    if (Operation *op = tiles.pop_back_val().getDefiningOp(); op && found.insert(op).second)
      llvm::copy_if(op->getOperands(), std::back_inserter(tiles), isTile);
  return found;
}

namespace {
struct Source {
  int64_t storedElements = 0, elementBytes = 4;
  /// A dimension of the tile that is made from it.
  int64_t contiguous = -1;
};
} // namespace

static Source findLargestSource(Value tile) {
  Operation *op = tile.getDefiningOp();
  int64_t bytes = tile::getElementBytes(tile.getType());
  if (auto read = dyn_cast_or_null<ReadOp>(op)) {
    BufferType buffer = read.getBuffer().getType();
    return {computeProduct(buffer.getShape()), bytes, buffer.getMinor()};
  }
  if (auto load = dyn_cast_or_null<tile::LoadOp>(op)) {
    tile::Access access = load.getAccess();
    return {computeProduct(access.shape) / computeProduct(access.block), bytes,
            access.getContiguousTileDim().value_or(-1)};
  }
  Source largest;
  for (Value operand : op ? ValueRange(op->getOperands()) : ValueRange())
    if (Source source = isTile(operand) ? findLargestSource(operand) : Source();
        source.storedElements > largest.storedElements)
      largest = source;
  if (auto transpose = dyn_cast_or_null<tile::TransposeOp>(op);
      transpose && largest.contiguous >= 0)
    largest.contiguous = invertPermutationVector(transpose.getOrder())[largest.contiguous];
  // A reshape keeps the first dimension first, and the last one last.
  if (isa_and_nonnull<tile::ReshapeOp>(op) && largest.contiguous > 0)
    largest.contiguous = int64_t(tile::getShape(tile.getType()).size()) - 1;
  return largest;
}

std::pair<int64_t, int64_t> gemmc::findSourceOrder(Value matrix) {
  Source source = findLargestSource(matrix);
  return {source.contiguous == 0 ? 0 : 1, source.elementBytes};
}
