// Computes single elements of index tiles, for the producers that gather by them.

#include "KernelLowering.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;

SmallVector<Int> KernelLowering::getCoordinatesAt(const tile::Access &access, ArrayRef<Int> place) {
  SmallVector<Int> coordinates;
  for (auto [index, tileDim, block] : llvm::zip_equal(access.indices, access.along, access.block)) {
    Int start = gpu.integer(computeAt(index, place));
    coordinates.push_back((tileDim < 0 ? start : start + place[tileDim]).floorDiv(block));
  }
  return coordinates;
}

Value KernelLowering::computeAt(Value value, ArrayRef<Int> wanted) {
  if (!isa<TensorType>(value.getType()))
    return get(value).front();
  ArrayRef<int64_t> shape = tile::getShape(value.getType());
  SmallVector<Int> place;
  for (auto [coordinate, size] : llvm::zip_equal(wanted, shape))
    place.push_back(size == 1 ? gpu.integer(0) : coordinate);

  Operation *op = value.getDefiningOp();
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return arithmetic.constant(constant.getValue());
  if (auto iota = dyn_cast<tile::IotaOp>(op))
    return place[iota.getDim()];
  if (auto load = dyn_cast<tile::LoadOp>(op))
    return loadElement(load.getAccess(), place);
  if (op->hasTrait<OpTrait::Elementwise>())
    return arithmetic.apply(op, llvm::map_to_vector(op->getOperands(), [&](Value operand) {
                              return computeAt(operand, place);
                            }));

  Value source = op->getOperand(0);
  if (auto slice = dyn_cast<tile::SliceOp>(op)) {
    place[slice.getDim()] = place[slice.getDim()] + int64_t(slice.getOffset());
  } else if (auto transpose = dyn_cast<tile::TransposeOp>(op)) {
    place = llvm::map_to_vector(invertPermutationVector(transpose.getOrder()),
                                [&](int64_t dim) { return place[dim]; });
  } else if (isa<tile::ReshapeOp>(op)) {
    Int position = gpu.integer(0);
    for (auto [coordinate, size] : llvm::zip_equal(place, shape))
      position = position * size + coordinate;
    ArrayRef<int64_t> from = tile::getShape(source.getType());
    place.clear();
    for (auto [size, stride] : llvm::zip_equal(from, computeStrides(from)))
      place.push_back(position / stride % size);
  }
  return computeAt(source, place);
}

Value KernelLowering::loadElement(const tile::Access &access, ArrayRef<Int> place) {
  Type element = getElementTypeOrSelf(access.view);
  GlobalPlace source = locate(access, getCoordinatesAt(access, place),
                              SmallVector<int64_t>(access.indices.size(), 0));
  Registers words = gpu.loadGlobal(source.address, tile::getElementBytes(element), source.inside);
  return arithmetic.unpack(words, element).front();
}
