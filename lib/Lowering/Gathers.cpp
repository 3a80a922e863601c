// Computes single elements of index tiles, for the producers that gather by them. Elements that a
// loop needs on every trip are held in registers.

#include "KernelLowering.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/SetVector.h"

using namespace gemmc;
using pipe::kWarpThreads;

static bool isTile(Value value) { return isa<TensorType>(value.getType()); }

/// Whether two index tiles are computed alike, as those of an unrolled loop's trips are.
static bool isAlike(Value a, Value b, DenseSet<std::pair<Value, Value>> &compared) {
  // A pair that differed would have ended the comparison.
  if (a == b || !compared.insert({a, b}).second)
    return true;
  Operation *x = a.getDefiningOp(), *y = b.getDefiningOp();
  if (!x || !y || (!isTile(a) && !(isPure(x) && x->getNumRegions() == 0)))
    return false;
  return OperationEquivalence::isEquivalentTo(
      x, y, [&](Value left, Value right) { return success(isAlike(left, right, compared)); },
      nullptr, OperationEquivalence::IgnoreLocations);
}

/// Whether `value` is the same on every trip. If so, `work` gets what it needs from inside the
/// loop, in order.
static bool isInvariant(Value value, scf::ForOp loop, SetVector<Operation *> &work) {
  Operation *op = value.getDefiningOp();
  if (loop.isDefinedOutsideOfLoop(value) || work.contains(op))
    return true;
  if (!op || op->getNumRegions() > 0 || (!isTile(value) && !isPure(op)) ||
      !llvm::all_of(op->getOperands(), [&](Value each) { return isInvariant(each, loop, work); }))
    return false;
  work.insert(op);
  return true;
}

/// The only dimension along which `tile` varies.
static std::optional<int64_t> getLongDim(Value tile) {
  ArrayRef<int64_t> shape = tile::getShape(tile.getType());
  const int64_t *found = llvm::find(shape, computeProduct(shape));
  return found == shape.end() ? std::nullopt : std::optional(found - shape.begin());
}

/// Whether the vectors that a warp copies at once all need elements of `tile` from one register.
static bool isFetchable(Value tile, pipe::BufferType buffer) {
  std::optional<int64_t> dim = getLongDim(tile);
  return dim && (*dim == buffer.getMinor() ? buffer.getRows() == 1
                                           : buffer.getRows() == buffer.getShape()[*dim]);
}

const HeldIndex *KernelLowering::findHeld(Value tile, pipe::BufferType buffer) const {
  const HeldIndex *found = llvm::find_if(heldIndices, [&](const HeldIndex &held) {
    DenseSet<std::pair<Value, Value>> compared;
    return isAlike(held.tile, tile, compared);
  });
  return found != heldIndices.end() && isFetchable(tile, buffer) ? found : nullptr;
}

Int KernelLowering::fetchHeld(const HeldIndex &held, ArrayRef<Int> place) {
  Int element = place[*getLongDim(held.tile)];
  Value own = held.elements.front();
  for (int64_t index = 1; index < int64_t(held.elements.size()); ++index)
    own = (element < index * kWarpThreads).select(own, held.elements[index]);
  return gpu.integer(gpu.readFromLane(own, element % kWarpThreads));
}

void KernelLowering::holdIndices(scf::ForOp loop) {
  // Until a wait in the loop, the previous kernel may be writing the indices.
  if (role.getThreads() % kWarpThreads != 0 || !loop.getOps<pipe::GridWaitOp>().empty())
    return;
  // What a producer with 40 registers can spare.
  constexpr int64_t maxHeld = 8;
  for (pipe::CopyOp copy : loop.getOps<pipe::CopyOp>())
    for (Value index : llvm::make_filter_range(copy.getIndices(), isTile)) {
      pipe::BufferType buffer = copy.getBuffer().getType();
      ArrayRef<int64_t> shape = tile::getShape(index.getType());
      int64_t registers = llvm::divideCeil(computeProduct(shape), kWarpThreads);
      for (const HeldIndex &held : heldIndices)
        registers += held.elements.size();
      SetVector<Operation *> work;
      if (registers > maxHeld || !isFetchable(index, buffer) || findHeld(index, buffer) ||
          !isInvariant(index, loop, work))
        continue;
      for (Operation *op : work)
        lowerOperation(op);
      HeldIndex held{index, {}};
      // computeAt ignores the coordinates along which the tile does not vary.
      for (int64_t first = 0; first < computeProduct(shape); first += kWarpThreads)
        held.elements.push_back(
            computeAt(index, SmallVector<Int>(shape.size(), gpu.integer(lane) + first)));
      heldIndices.push_back(held);
    }
}

SmallVector<Int> KernelLowering::getCoordinatesAt(const tile::Access &access, ArrayRef<Int> starts,
                                                  ArrayRef<Int> place) {
  SmallVector<Int> coordinates;
  for (auto [start, tileDim, block] : llvm::zip_equal(starts, access.along, access.block))
    coordinates.push_back((tileDim < 0 ? start : start + place[tileDim]).floorDiv(block));
  return coordinates;
}

SmallVector<Int> KernelLowering::getCoordinatesAt(const tile::Access &access, ArrayRef<Int> place) {
  auto startAt = [&](Value index) { return gpu.integer(computeAt(index, place)); };
  return getCoordinatesAt(access, llvm::map_to_vector(access.indices, startAt), place);
}

Value KernelLowering::computeAt(Value value, ArrayRef<Int> wanted) {
  if (!isTile(value))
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
