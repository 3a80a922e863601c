// Computes single elements of index tiles, for the producers that gather by them.

#include "Gathers.h"

#include "Arithmetic.h"
#include "GlobalMemory.h"

#include "gemmc/Analysis/Gathers.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using pipe::isTile;
using pipe::kWarpThreads;

SmallVector<Int> gemmc::getCoordinatesAt(const tile::Access &access, ArrayRef<Int> starts,
                                         ArrayRef<Int> place) {
  SmallVector<Int> coordinates;
  for (auto [start, tileDim, block] : llvm::zip_equal(starts, access.along, access.block))
    coordinates.push_back((tileDim < 0 ? start : start + place[tileDim]).floorDiv(block));
  return coordinates;
}

SmallVector<Int> gemmc::getCoordinatesAt(Site &site, const tile::Access &access,
                                         ArrayRef<Int> place) {
  auto startAt = [&](Value index) { return site.integer(computeAt(site, index, place)); };
  return getCoordinatesAt(access, llvm::map_to_vector(access.indices, startAt), place);
}

Value gemmc::computeAt(Site &site, Value value, ArrayRef<Int> wanted) {
  if (!isTile(value))
    return site.get(value).front();
  ArrayRef<int64_t> shape = tile::getShape(value.getType());
  SmallVector<Int> place;
  for (auto [coordinate, size] : llvm::zip_equal(wanted, shape))
    place.push_back(size == 1 ? site.integer(0) : coordinate);

  Operation *op = value.getDefiningOp();
  if (auto constant = dyn_cast<arith::ConstantOp>(op))
    return Arithmetic(site).constant(constant.getValue());
  if (auto iota = dyn_cast<tile::IotaOp>(op))
    return place[iota.getDim()];
  if (auto load = dyn_cast<tile::LoadOp>(op))
    return loadElement(site, load.getAccess(), place);
  if (op->hasTrait<OpTrait::Elementwise>())
    return Arithmetic(site).apply(op, llvm::map_to_vector(op->getOperands(), [&](Value operand) {
                                    return computeAt(site, operand, place);
                                  }));

  Value source = op->getOperand(0);
  if (auto slice = dyn_cast<tile::SliceOp>(op)) {
    place[slice.getDim()] = place[slice.getDim()] + int64_t(slice.getOffset());
  } else if (auto transpose = dyn_cast<tile::TransposeOp>(op)) {
    place = llvm::map_to_vector(invertPermutationVector(transpose.getOrder()),
                                [&](int64_t dim) { return place[dim]; });
  } else if (isa<tile::ReshapeOp>(op)) {
    Int position = site.integer(0);
    for (auto [coordinate, size] : llvm::zip_equal(place, shape))
      position = position * size + coordinate;
    ArrayRef<int64_t> from = tile::getShape(source.getType());
    place.clear();
    for (auto [size, stride] : llvm::zip_equal(from, computeStrides(from)))
      place.push_back(position / stride % size);
  }
  return computeAt(site, source, place);
}

Value gemmc::loadElement(Site &site, const tile::Access &access, ArrayRef<Int> place) {
  Type element = getElementTypeOrSelf(access.view);
  GlobalPlace source = locate(site, access, getCoordinatesAt(site, access, place));
  Registers words = site.loadGlobal(source.address, tile::getElementBytes(element), source.inside);
  return Arithmetic(site).unpack(words, element).front();
}

Int gemmc::fetchHeld(Site &site, pipe::HoldOp hold, ArrayRef<Int> place) {
  const Registers &registers = site.kernel.held.at(hold);
  Int element = place[*getLongDim(hold)];
  Value own = registers.front();
  for (int64_t index = 1; index < int64_t(registers.size()); ++index)
    own = (element < index * kWarpThreads).select(own, registers[index]);
  return site.integer(thread::ShuffleOp::create(site, own, element % kWarpThreads));
}

static Registers lowerHold(pipe::HoldOp op, Site &site) {
  ArrayRef<int64_t> shape = op.getType().getShape();
  Registers registers;
  // computeAt ignores the coordinates along which the tile does not vary.
  for (int64_t first = 0; first < computeProduct(shape); first += kWarpThreads)
    registers.push_back(
        computeAt(site, op.getIndex(), SmallVector<Int>(shape.size(), site.lane() + first)));
  site.kernel.held[op] = registers;
  return {};
}

/// Such a tile gives no code where it stands. Each copy computes the elements that it needs.
static bool makesIndexTile(Operation *op) {
  return op->getNumResults() == 1 && isTile(op->getResult(0)) && !isa<pipe::HoldOp>(op) &&
         !pipe::getLayoutAttr(op->getResult(0).getType());
}

void gemmc::addGatherPatterns(Patterns &patterns) {
  patterns.add(lowerHold);
  patterns.addWhere(makesIndexTile, [](Operation *, Site &) { return Registers(); }, /*benefit=*/3);
}
