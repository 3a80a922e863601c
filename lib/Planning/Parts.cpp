#include "Parts.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;

static ArrayRef<int64_t> shapeOf(Value tile) { return tile::getShape(tile.getType()); }

static RankedTensorType withShape(Value tile, ArrayRef<int64_t> shape) {
  return RankedTensorType::get(shape, getElementTypeOrSelf(tile));
}

static RankedTensorType resized(Value tile, int64_t dim, int64_t size) {
  SmallVector<int64_t> shape(shapeOf(tile));
  shape[dim] = size;
  return withShape(tile, shape);
}

Value TileBuilder::slice(Value tile, int64_t dim, int64_t offset, int64_t size) {
  return createOrFold<tile::SliceOp>(resized(tile, dim, size), tile, dim, offset);
}

Value TileBuilder::concat(ArrayRef<Value> parts, int64_t dim) {
  int64_t size = shapeOf(parts[0])[dim] * int64_t(parts.size());
  return createOrFold<tile::ConcatOp>(resized(parts[0], dim, size), parts, dim);
}

Value TileBuilder::reshape(Value tile, ArrayRef<int64_t> shape) {
  return createOrFold<tile::ReshapeOp>(withShape(tile, shape), tile);
}

Value TileBuilder::transpose(Value tile, ArrayRef<int64_t> order) {
  return createOrFold<tile::TransposeOp>(withShape(tile, applyPermutation(shapeOf(tile), order)),
                                         tile, order);
}

Value TileBuilder::broadcast(Value tile, ArrayRef<int64_t> shape) {
  return createOrFold<tile::BroadcastOp>(withShape(tile, shape), tile);
}

Value TileBuilder::pack(Value matrix) {
  int64_t words = shapeOf(matrix)[1] * tile::getElementBytes(matrix.getType()) / 4;
  return pipe::PackOp::create(*this, resized(matrix, 1, words).clone(getI32Type()), matrix);
}

Value TileBuilder::remake(Value tile, int64_t dim, int64_t offset, int64_t size) {
  if (size == shapeOf(tile)[dim])
    return tile;
  if (Value known = remade.lookup({tile, dim, offset, size}))
    return known;
  Operation *op = tile.getDefiningOp();
  Value part =
      op && op->getBlock() == getBlock() ? remakeFromOperands(op, dim, offset, size) : nullptr;
  return remade[{tile, dim, offset, size}] = part ? part : slice(tile, dim, offset, size);
}

/// Null if the part does not come from parts of the operands.
Value TileBuilder::remakeFromOperands(Operation *op, int64_t dim, int64_t offset, int64_t size) {
  Value whole = op->getResult(0);
  auto cloneWith = [&](ValueRange operands) {
    Operation *copy = clone(*op);
    copy->setOperands(operands);
    copy->getResult(0).setType(resized(whole, dim, size));
    return copy->getResult(0);
  };
  if (op->hasTrait<OpTrait::Elementwise>() || isa<tile::BroadcastOp, tile::SplatOp>(op))
    return cloneWith(llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      bool repeats = !pipe::isTile(operand) || shapeOf(operand)[dim] == 1;
      return repeats ? operand : remake(operand, dim, offset, size);
    }));
  if (auto turn = dyn_cast<tile::TransposeOp>(op))
    return cloneWith(remake(turn.getSource(), turn.getOrder()[dim], offset, size));
  if (auto part = dyn_cast<tile::SliceOp>(op); part && int64_t(part.getDim()) == dim)
    return remake(part.getSource(), dim, offset + int64_t(part.getOffset()), size);
  if (auto unpack = dyn_cast<tile::UnpackOp>(op)) {
    int64_t each = int64_t(unpack.getDim()) == dim ? 2 : 1;
    if (offset % each == 0 && size % each == 0)
      return cloneWith(remake(unpack.getSource(), dim, offset / each, size / each));
  }
  if (isa<tile::ReshapeOp>(op)) {
    // The source needs a dimension that starts where `dim` does, and the part whole steps of it.
    ArrayRef<int64_t> from = shapeOf(op->getOperand(0)), to = shapeOf(whole);
    int64_t step = computeProduct(to.drop_front(dim + 1));
    for (size_t own = 0; own < from.size(); ++own) {
      int64_t ownStep = computeProduct(from.drop_front(own + 1));
      if (from[own] * ownStep == to[dim] * step && offset * step % ownStep == 0 &&
          size * step % ownStep == 0)
        return cloneWith(remake(op->getOperand(0), int64_t(own), offset * step / ownStep,
                                size * step / ownStep));
    }
  }
  return nullptr;
}
