#include "gemmc/Analysis/Transfers.h"

#include "gemmc/Analysis/Scalars.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <numeric>

using namespace gemmc;
using namespace gemmc::pipe;

static constexpr int64_t kTmaAlignment = 16;
static constexpr int64_t kMaxBoxSide = 256;

/// A divisor of the first coordinate along `viewDim`, in stored elements.
static int64_t getStartDivisor(const tile::Access &access, int64_t viewDim) {
  int64_t divisor = getDivisor(access.indices[viewDim]), block = access.block[viewDim];
  return divisor % block == 0 ? divisor / block : 1;
}

static std::optional<StringRef> findTmaObstacle(const tile::Access &access, BufferType buffer,
                                                bool isStore) {
  tile::Argument view(access.view);
  MemRefType type = view.getType();
  int64_t elementBytes = view.getElementBytes();
  std::optional<int64_t> inner = access.getViewDim(buffer.getMinor());
  if (access.isGather())
    return "it is indexed by a tile";
  if (type.getRank() > 5)
    return "it has more than 5 dimensions";
  if (llvm::is_contained(type.getShape(), 0))
    return "it is empty";
  if (!inner || view.getStrides()[*inner] != 1)
    return "it is not contiguous along the tile's rows";
  if (buffer.getPanelBytes() % kTmaAlignment != 0)
    return "the tile's rows are not multiples of 16 bytes";
  if (view.getRowAlignment(*inner) % kTmaAlignment != 0)
    return "its address and strides are not all multiples of 16 bytes";
  if (getStartDivisor(access, *inner) * elementBytes % kTmaAlignment != 0)
    return "the tile may start off a multiple of 16 bytes";
  for (auto [size, stride] : llvm::zip_equal(type.getShape(), view.getStrides()))
    if (size != 1 && ShapedType::isStatic(stride) && (stride <= 0 || stride >= (int64_t(1) << 37)))
      return "one of its strides is 0, negative or huge";
  for (auto [tileDim, size] : llvm::enumerate(buffer.getShape()))
    if (size > 1 && !access.getViewDim(tileDim))
      return "the tile repeats its elements";
  if (isStore &&
      (type.isDynamicDim(*inner) || type.getDimSize(*inner) * elementBytes % kTmaAlignment != 0))
    return "its rows may end off a multiple of 16 bytes";
  if (isStore && !llvm::all_of(access.indices, isNonNegative))
    return "the tile may start at a negative index";
  return std::nullopt;
}

llvm::Expected<TensorMapPlan> gemmc::planTensorMap(const tile::Access &access, BufferType buffer,
                                                   int64_t ctas, bool isStore) {
  if (std::optional<StringRef> obstacle = findTmaObstacle(access, buffer, isStore))
    return llvm::createStringError(*obstacle);

  int64_t rank = access.indices.size(), inner = *access.getViewDim(buffer.getMinor());
  TensorMapPlan plan{{inner}, SmallVector<int64_t>(rank, 1)};
  plan.box[inner] = buffer.getPanelBytes() / tile::getElementBytes(buffer.getElementType());
  for (int64_t tileDim = buffer.getRank() - 1; tileDim >= 0; --tileDim)
    if (tileDim != buffer.getMinor() && buffer.getShape()[tileDim] > 1) {
      plan.order.push_back(*access.getViewDim(tileDim));
      plan.box[plan.order.back()] = buffer.getShape()[tileDim];
    }

  // Only the outermost dimension can be cut without leaving gaps in the buffer.
  int64_t &outer = plan.box[plan.order.back()];
  if (plan.order.size() > 1 && (ctas > 1 || outer > kMaxBoxSide)) {
    int64_t whole = outer, stepBytes = buffer.getRows() / whole * buffer.getPanelBytes();
    auto suits = [&] {
      return whole % (outer * ctas) == 0 && outer * stepBytes % buffer.getAlignment() == 0;
    };
    for (outer = std::min(whole, kMaxBoxSide); outer > 0 && !suits();)
      --outer;
  }
  if (outer == 0 || (ctas > 1 && plan.order.size() == 1))
    return llvm::createStringError("the tile's rows do not divide into aligned boxes");
  if (*llvm::max_element(plan.box) > kMaxBoxSide)
    return llvm::createStringError("the tile is over 256 elements wide");
  for (int64_t dim = rank - 1; dim >= 0; --dim)
    if (!llvm::is_contained(plan.order, dim))
      plan.order.push_back(dim);
  return plan;
}

SmallVector<SmallVector<Box>> gemmc::getBoxes(const tile::Access &access, BufferType buffer,
                                              TensorMapOp map, int64_t ctas) {
  ArrayRef<int64_t> box = map.getBox(), order = map.getOrder();
  int64_t panels = buffer.getRowBytes() / buffer.getPanelBytes();
  int64_t boxRows = computeProduct(box) / box[order[0]], perPanel = buffer.getRows() / boxRows;
  if (perPanel % ctas != 0)
    return {};
  SmallVector<SmallVector<Box>> shares(ctas);
  for (int64_t panel = 0; panel < panels; ++panel)
    for (int64_t index = 0; index < perPanel; ++index) {
      SmallVector<int64_t> offsets(box.size(), 0);
      offsets[order[0]] = panel * box[order[0]];
      int64_t row = index * boxRows;
      for (int64_t dim : order.drop_front())
        if (access.along[dim] >= 0) {
          offsets[dim] = row % buffer.getShape()[access.along[dim]];
          row /= buffer.getShape()[access.along[dim]];
        }
      int64_t start = (panel * buffer.getRows() + index * boxRows) * buffer.getPanelBytes();
      shares[index / (perPanel / ctas)].push_back({offsets, start});
    }
  return shares;
}

int64_t gemmc::getVectorWidth(const tile::Access &access, int64_t tileDim, bool mayStraddle) {
  tile::Argument view(access.view);
  std::optional<int64_t> dim = access.getViewDim(tileDim);
  if (!dim || view.getStrides()[*dim] != 1 || access.block[*dim] != 1)
    return 1;
  for (Value index : access.indices)
    if (isa<TensorType>(index.getType()) && tile::getShape(index.getType())[tileDim] != 1)
      return 1;
  int64_t width = std::gcd<int64_t>(16, view.getRowAlignment(*dim)) / view.getElementBytes();
  width = std::gcd(width, std::gcd(getStartDivisor(access, *dim), access.shape[tileDim]));
  if (access.untilDim == *dim)
    width = std::gcd(width, getDivisor(access.until));
  if (mayStraddle)
    return width;
  return view.getType().isDynamicDim(*dim) ? 1 : std::gcd(width, view.getType().getDimSize(*dim));
}

std::optional<int64_t> gemmc::getInnerTileWidth(tile::ViewAccessOpInterface op, int64_t run) {
  tile::Access access = op.getAccess();
  std::optional<int64_t> minor = access.getContiguousTileDim();
  if (!minor || isa<TensorType>(access.indices[*access.getViewDim(*minor)].getType()) ||
      tile::fallsBack(op, tile::Fallback::ScalarRows))
    return std::nullopt;
  int64_t width = std::gcd(getVectorWidth(access, *minor, /*mayStraddle=*/true), run);
  // An accumulator's pairs would not repay the second copy.
  if (width < 4 || width == std::gcd(getVectorWidth(access, *minor), run))
    return std::nullopt;
  return width;
}

int64_t gemmc::getCopyVectorWidth(const tile::Access &access, BufferType buffer,
                                  tile::Transfer transfer) {
  // cp.async fills the rest of a vector with zeros by itself.
  return getVectorWidth(access, buffer.getMinor(), transfer == tile::Transfer::CpAsync);
}

int64_t gemmc::getPrefetchWidth(const tile::Access &access, BufferType buffer) {
  constexpr int64_t lineBytes = 128;
  if (access.getContiguousTileDim() != buffer.getMinor())
    return 1;
  return std::gcd(lineBytes, buffer.getRowBytes()) / tile::getElementBytes(buffer.getElementType());
}

bool gemmc::isReadByOtherThreads(Value view, const Layout &stored, int64_t threads) {
  return llvm::any_of(view.getUsers(), [&](Operation *user) {
    // Only what reaches registers matters.
    if (user->getNumResults() == 0 || !hasEffect<MemoryEffects::Read>(user, view))
      return false;
    LayoutAttr attr = getLayoutAttr(user->getResult(0).getType());
    if (!attr || attr.getLayout().getRank() != stored.getRank())
      return true;
    // Either side may have been cut into chunks.
    std::optional<Layout> loaded = attr.getLayout();
    for (auto [dim, size] : llvm::enumerate(stored.getShape()))
      loaded = loaded ? loaded->resized(dim, size) : std::nullopt;
    return loaded != stored || stored.getDistinctThreads() != threads;
  });
}
