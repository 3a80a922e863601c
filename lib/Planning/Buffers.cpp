#include "Buffers.h"

#include "Converter.h"

#include "gemmc/Analysis/Operands.h"
#include "gemmc/Analysis/Scalars.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <numeric>

using namespace gemmc;
using namespace gemmc::pipe;

bool gemmc::isMmaOperand(OpOperand &use) {
  auto mma = dyn_cast<MmaStartOp>(use.getOwner());
  return mma && use.getOperandNumber() < 2 && !mma.readsRegisters(use);
}

bool gemmc::feedsMma(Value tile) { return llvm::any_of(tile.getUses(), isMmaOperand); }

bool gemmc::loadsMatrix(tile::LoadOp load) {
  if (feedsMma(load))
    return true;
  constexpr int64_t leastBytes = 64 * 32;
  int64_t bytes =
      computeProduct(getBufferType(load).getShape()) * tile::getElementBytes(load.getType());
  return bytes >= leastBytes && (feedsOnlyPackedOperands(load) || feedsConverter(load));
}

/// The widest panel that serves every MMA if dimension `minor` of a 16-bit tile is contiguous.
/// wgmma can transpose such an operand itself, but only a whole panel at a time.
static int64_t getPanelBytes(Value tile, int64_t minor) {
  int64_t step = tile::getShape(tile.getType())[minor];
  for (OpOperand &use : llvm::make_filter_range(tile.getUses(), isMmaOperand)) {
    auto mma = cast<MmaStartOp>(use.getOwner());
    if (int64_t rowDim = mma.isTransposed(use) ? 1 : 0; rowDim != minor)
      continue;
    bool isLhs = use.getOperandNumber() == 0;
    std::optional<MmaTiling> tiling = mma.getTiling();
    step = std::gcd(step, (isLhs ? mma.getLhsOffsets() : mma.getRhsOffsets())[0]);
    step = std::gcd(step, isLhs != mma.getSwap() || !tiling ? kMmaRows : tiling->width);
  }
  return std::gcd<int64_t>(step * 2, 128);
}

BufferType gemmc::getOperandBufferType(Value tile, int64_t contiguous) {
  auto type = cast<RankedTensorType>(tile.getType());
  auto usual = BufferType::swizzled(type.getShape(), type.getElementType(), 1);
  if (tile::getElementBytes(type) != 2)
    return usual;
  int64_t minor = contiguous == 0 && getPanelBytes(tile, 0) >= 32 ? 0 : 1;
  return minor == 1 && usual.getSwizzle() == 0
             ? usual
             : BufferType::get(type.getContext(), type.getShape(), type.getElementType(), minor,
                               getPanelBytes(tile, minor));
}

/// The most stored elements that the tile can span along each dimension.
static SmallVector<int64_t> getStoredShape(const tile::Access &access) {
  SmallVector<int64_t> shape = access.shape;
  for (auto [dim, size] : llvm::enumerate(shape))
    size = access.repeatsAlong(int64_t(dim)) ? 1 : size;
  for (auto [index, tileDim, block] : llvm::zip_equal(access.indices, access.along, access.block)) {
    if (tileDim < 0)
      continue;
    int64_t latestStart = block - std::gcd(getDivisor(index), block);
    shape[tileDim] = llvm::divideCeil(latestStart + shape[tileDim], block);
  }
  return shape;
}

/// A divisor of where a load starts along dimension `dim` of its view, in stored elements.
static int64_t getStoredDivisor(const tile::Access &access, int64_t dim) {
  int64_t divisor = getDivisor(access.indices[dim]);
  return divisor % access.block[dim] == 0 ? divisor / access.block[dim] : 1;
}

int64_t gemmc::getFetchAlignment(tile::LoadOp load) {
  tile::Access access = load.getAccess();
  tile::Argument view(access.view);
  std::optional<int64_t> dim = view.getContiguousDim();
  std::optional<tile::Transfer> requested = tile::Schedule::of(load).getTransfer(access.view);
  // A converted operand has a few narrow scales in each of its many rows. Threads could copy those
  // only an element at a time, which costs more than the bytes that TMA wastes.
  bool scalesOperand = view.getElementBytes() <= 2 && !load->getBlock()->getOps<PackOp>().empty();
  if (feedsMma(load) || !dim || access.along[*dim] < 0 ||
      (access.block[*dim] != 1 && !scalesOperand) || access.isGather() ||
      view.getRowAlignment(*dim) % 16 != 0 || !usesTma(requested.value_or(tile::Transfer::Tma)))
    return 1;
  SmallVector<int64_t> stored = getStoredShape(access);
  int64_t alignment = 16 / view.getElementBytes(), side = stored[access.along[*dim]];
  if (side % alignment == 0)
    return getStoredDivisor(access, *dim) % alignment != 0 && side + alignment <= 256 ? alignment
                                                                                      : 1;
  // Rows shorter than 16 bytes waste the rest, so unless the schedule asks for TMA there must be
  // few of them.
  bool isCheap = scalesOperand || requested || computeProduct(stored) <= kMostShortRows * side;
  return side < alignment && isCheap ? alignment : 1;
}

BufferType gemmc::getBufferType(tile::LoadOp load) {
  tile::Access access = load.getAccess();
  Type element = getElementTypeOrSelf(load.getType());
  std::optional<int64_t> contiguous = access.getContiguousTileDim();
  if (feedsMma(load))
    return getOperandBufferType(load, contiguous.value_or(1));
  SmallVector<int64_t> shape = getStoredShape(access);
  if (int64_t alignment = getFetchAlignment(load); alignment > 1) {
    int64_t divisor = getStoredDivisor(access, *access.getViewDim(*contiguous));
    int64_t latestStart = alignment - std::gcd(divisor, alignment);
    shape[*contiguous] = llvm::alignTo(latestStart + shape[*contiguous], alignment);
  }
  return BufferType::swizzled(shape, element, contiguous.value_or(shape.size() - 1));
}

std::optional<int64_t> gemmc::findSharedAxis(tile::LoadOp load) {
  SmallVector<int64_t> cluster = tile::Schedule::of(load).cluster;
  auto differsAmongCtas = [&](Operation *op) {
    auto rank = dyn_cast<ClusterRankOp>(op);
    return rank && rank.getAxis() < cluster.size();
  };
  if (controlDependsOn(load, differsAmongCtas))
    return std::nullopt;
  for (int64_t axis = 0; axis < int64_t(cluster.size()); ++axis) {
    auto isRank = [&](Operation *op) { return isClusterRank(op, axis); };
    if (cluster[axis] > 1 && !dependsOn(load, isRank))
      return axis;
  }
  return std::nullopt;
}
