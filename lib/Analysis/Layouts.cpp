#include "gemmc/Analysis/Layouts.h"

#include "gemmc/Analysis/Scalars.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <numeric>

using namespace gemmc;
using namespace gemmc::pipe;

/// The layout of one side of a slice, concat or reshape, given that of the other.
static std::optional<Layout> resize(Operation *op, const Layout &layout, Value side) {
  ArrayRef<int64_t> shape = tile::getShape(side.getType());
  if (isa<tile::ReshapeOp>(op))
    return layout.reshaped(shape);
  auto slice = dyn_cast<tile::SliceOp>(op);
  int64_t dim = slice ? slice.getDim() : cast<tile::ConcatOp>(op).getDim();
  if (slice && slice.getOffset() % layout.getPeriod(dim) != 0)
    return std::nullopt;
  for (Type part : op->getOperandTypes())
    if (tile::getShape(part)[dim] % layout.getPeriod(dim) != 0)
      return std::nullopt;
  return layout.resized(dim, shape[dim]);
}

std::optional<Layout> gemmc::getRearrangedLayout(Operation *op, const Layout &source) {
  if (isa<tile::BroadcastOp>(op))
    return std::nullopt;
  if (auto transpose = dyn_cast<tile::TransposeOp>(op))
    return source.permuted(transpose.getOrder());
  return resize(op, source, op->getResult(0));
}

std::optional<Layout> gemmc::getSourceLayout(Operation *op, const Layout &result,
                                             unsigned operand) {
  if (isa<tile::BroadcastOp>(op))
    return result.projected(tile::getShape(op->getOperand(0).getType()));
  if (auto transpose = dyn_cast<tile::TransposeOp>(op))
    return result.permuted(invertPermutationVector(transpose.getOrder()));
  return resize(op, result, op->getOperand(operand));
}

static SmallVector<int64_t> getJoinedRegisters(tile::ConcatOp concat) {
  Layout to = getLayout(concat);
  SmallVector<int64_t> sources(to.getRegisterCount());
  int64_t start = 0, source = 0;
  for (Value part : concat.getParts()) {
    for (Coordinates place : getLayout(part).getRegisterCoordinates()) {
      place[concat.getDim()] += start;
      sources[to.getRegister(place)] = source++;
    }
    start += tile::getShape(part.getType())[concat.getDim()];
  }
  return sources;
}

SmallVector<int64_t> gemmc::getSourceRegisters(Operation *op) {
  Layout from = getLayout(op->getOperand(0));
  if (isa<tile::ReshapeOp>(op))
    return llvm::to_vector(llvm::seq(from.getRegisterCount()));
  if (auto concat = dyn_cast<tile::ConcatOp>(op))
    return getJoinedRegisters(concat);
  SmallVector<int64_t> sources;
  for (Coordinates place : getLayout(op->getResult(0)).getRegisterCoordinates()) {
    if (auto slice = dyn_cast<tile::SliceOp>(op))
      place[slice.getDim()] += slice.getOffset();
    else if (auto transpose = dyn_cast<tile::TransposeOp>(op))
      applyPermutationToVector(place, invertPermutationVector(transpose.getOrder()));
    // getRegister ignores what lies beyond the source, which is how it is broadcast.
    sources.push_back(from.getRegister(place));
  }
  return sources;
}

int64_t gemmc::getRunBytes(Operation *op, const tile::Access &access) {
  std::optional<int64_t> minor = access.getContiguousTileDim();
  if (!minor || access.shape[*minor] < kLongRow || tile::fallsBack(op, tile::Fallback::ScalarRows))
    return 16;
  return std::gcd(16, tile::Argument(access.view).getRowAlignment(*access.getViewDim(*minor)));
}

Layout gemmc::getCoalescedLayout(ArrayRef<int64_t> shape, int64_t minor, int64_t widest,
                                 int64_t threads) {
  auto coalesce = [&](int64_t vector) { return Layout::coalesced(shape, minor, vector, threads); };
  int64_t each = llvm::bit_floor<uint64_t>(llvm::divideCeil(computeProduct(shape), threads));
  // A long vector can take the factors of 2 that the threads need.
  int64_t vector = std::min(each, widest);
  while (vector > 1 &&
         coalesce(vector / 2).getDistinctThreads() > coalesce(vector).getDistinctThreads())
    vector /= 2;
  return coalesce(vector);
}

Layout gemmc::splitElements(const Layout &layout, int64_t dim, int64_t count) {
  Factors factors(layout.getFactors(dim));
  factors.push_back({count});
  return layout.with(dim, factors);
}

std::optional<Layout> gemmc::joinElements(const Layout &layout, int64_t dim, int64_t count) {
  if (layout.getRun(dim) % count != 0)
    return std::nullopt;
  Factors factors(layout.getFactors(dim));
  if (count > 1)
    factors.back().size /= count;
  return layout.with(dim, factors);
}

// The rows are the accumulator's. Each four lanes take the four words of 16 bytes of K in turn.
Layout gemmc::getFragmentLayout(MmaStartOp mma) {
  int64_t words = tile::getShape(mma.getRowOperand().get().getType())[1];
  return Layout::accumulator(*mma.getTiling(), /*swap=*/false).with(1, {{words / 4}, {4, 1}});
}

Layout gemmc::getPackedLayout(PackOp pack, const Layout &words) {
  return splitElements(words, 1, 4 / tile::getElementBytes(pack.getSource().getType()));
}

bool gemmc::packsByShuffles(PackOp pack) {
  Layout words = getLayout(pack);
  int64_t count = words.getShape()[1];
  return tile::getElementBytes(pack.getSource().getType()) == 1 && count % 8 == 0 &&
         words == words.with(1, {{count / 4}, {4, 1}}) &&
         getLayout(pack.getSource()) == words.with(1, {{count / 2}, {4, 1}, {2}});
}

int64_t gemmc::getGranule(const Layout &layout, int64_t dim, int64_t divisor, int64_t block) {
  // The granule must not cut a digit: each then lies wholly inside it, or steps by multiples of it.
  int64_t granule = std::gcd(divisor, block);
  SmallVector<Digit> digits = layout.getDigits(dim);
  for (Digit digit : llvm::reverse(digits))
    if (!digit.isRegister() && granule % (digit.step * digit.size) != 0)
      granule = std::gcd(granule, digit.step);
  return granule;
}

std::optional<Coordinates> gemmc::getLoadGranules(Operation *op) {
  if (!isa<tile::LoadOp, ReadOp>(op))
    return std::nullopt;
  Layout layout = getLayout(op->getResult(0));
  Coordinates granules(layout.getRank(), 1);
  auto set = [&](int64_t dim, Value start, int64_t block) {
    if (dim >= 0 && block > 1)
      granules[dim] = getGranule(layout, dim, getDivisor(start), block);
  };
  if (auto read = dyn_cast<ReadOp>(op)) {
    for (auto [dim, offset, block] : llvm::enumerate(read.getOffsets(), read.getBlock()))
      set(dim, offset, block);
    return granules;
  }
  tile::Access access = cast<tile::LoadOp>(op).getAccess();
  for (auto [index, dim, block] : llvm::zip_equal(access.indices, access.along, access.block))
    set(dim, index, block);
  return granules;
}
