#include "Masks.h"

#include "gemmc/Analysis/Scalars.h"

#include "llvm/ADT/EquivalenceClasses.h"

using namespace gemmc;
using Predicate = arith::CmpIPredicate;

/// Deeper expressions are left alone, so that shared terms cannot take exponential time.
static constexpr int64_t kMaxDepth = 12;

/// Looks through operations that only move or repeat a tile's elements.
static Value getElements(Value tile) {
  while (isa_and_nonnull<tile::BroadcastOp, tile::ReshapeOp, tile::TransposeOp, tile::SliceOp>(
      tile.getDefiningOp()))
    tile = tile.getDefiningOp()->getOperand(0);
  return tile;
}

namespace {
/// Each element of an i32 tile is `base` plus something from `low` to `high`, wrapped to 32 bits.
struct Interval {
  Int base;
  int64_t low, high;

  Int getLeast() const { return base.widened() + low; }
  Int getMost() const { return base.widened() + high; }
};
} // namespace

static std::optional<Interval> buildInterval(ImplicitLocOpBuilder &builder, Value tile,
                                             int64_t depth) {
  tile = getElements(tile);
  Operation *op = tile.getDefiningOp();
  APInt constant;
  if (!op || depth > kMaxDepth || !getElementTypeOrSelf(tile).isInteger(32))
    return std::nullopt;
  if (matchPattern(tile, m_ConstantInt(&constant)))
    return Interval{Int(builder, constant.getSExtValue()), 0, 0};
  if (auto splat = dyn_cast<tile::SplatOp>(op))
    return Interval{Int(builder, splat.getSource()), 0, 0};
  if (auto iota = dyn_cast<tile::IotaOp>(op))
    return Interval{Int(builder, 0), 0, iota.getType().getDimSize(iota.getDim()) - 1};
  if (!isa<arith::AddIOp, arith::SubIOp, arith::MulIOp>(op))
    return std::nullopt;
  std::optional<Interval> a = buildInterval(builder, op->getOperand(0), depth + 1);
  std::optional<Interval> b =
      a ? buildInterval(builder, op->getOperand(1), depth + 1) : std::nullopt;
  if (!b)
    return std::nullopt;
  if (isa<arith::AddIOp>(op))
    return Interval{a->base + b->base, a->low + b->low, a->high + b->high};
  if (isa<arith::SubIOp>(op))
    return Interval{a->base - b->base, a->low - b->high, a->high - b->low};
  int64_t factor = b->low == 0 && b->high == 0 ? b->base.getConstant().value_or(0) : 0;
  if (factor <= 0 || a->high - a->low > INT32_MAX / factor)
    return std::nullopt;
  return Interval{a->base * factor, a->low * factor, a->high * factor};
}

static std::optional<Int> buildHolds(ImplicitLocOpBuilder &builder, Predicate predicate, Value lhs,
                                     Value rhs) {
  bool isGreater = predicate == Predicate::sgt || predicate == Predicate::sge;
  bool isStrict = predicate == Predicate::sgt || predicate == Predicate::slt;
  if (!isGreater && !isStrict && predicate != Predicate::sle)
    return std::nullopt;
  std::optional<Interval> small = buildInterval(builder, isGreater ? rhs : lhs, 0);
  std::optional<Interval> large = buildInterval(builder, isGreater ? lhs : rhs, 0);
  if (!small || !large)
    return std::nullopt;
  // In 64 bits. Between two ends that do not wrap, nothing does.
  Int holds = small->getMost() < large->getLeast() + (isStrict ? 0 : 1);
  if (small->low < 0)
    holds = holds & (Int(builder, int64_t(INT32_MIN) - 1, /*bits=*/64) < small->getLeast());
  if (large->high > 0)
    holds = holds & (large->getMost() < int64_t(INT32_MAX) + 1);
  return holds;
}

static std::optional<Int> buildIsAll(ImplicitLocOpBuilder &builder, Value mask, bool value,
                                     int64_t depth) {
  mask = getElements(mask);
  Operation *op = mask.getDefiningOp();
  if (!op || depth > kMaxDepth)
    return std::nullopt;
  if (auto splat = dyn_cast<tile::SplatOp>(op))
    return Int(builder, splat.getSource()) ^ int64_t(!value);
  if (auto compare = dyn_cast<arith::CmpIOp>(op))
    return buildHolds(builder,
                      value ? compare.getPredicate() : invertPredicate(compare.getPredicate()),
                      compare.getLhs(), compare.getRhs());
  if (isa<arith::XOrIOp>(op) && matchPattern(op->getOperand(1), m_One()))
    return buildIsAll(builder, op->getOperand(0), !value, depth + 1);
  if (!isa<arith::AndIOp, arith::OrIOp>(op))
    return std::nullopt;
  std::optional<Int> a = buildIsAll(builder, op->getOperand(0), value, depth + 1);
  std::optional<Int> b = buildIsAll(builder, op->getOperand(1), value, depth + 1);
  bool needsBoth = isa<arith::AndIOp>(op) == value;
  if (a && b)
    return needsBoth ? *a & *b : *a | *b;
  return needsBoth ? std::nullopt : a ? a : b;
}

std::optional<Int> gemmc::buildIsAll(ImplicitLocOpBuilder &builder, Value mask, bool value) {
  return ::buildIsAll(builder, mask, value, 0);
}

std::optional<RaggedLoad> RaggedLoad::match(Operation *op) {
  // Narrow floats are widened to be masked.
  bool isWidened = isa<arith::TruncFOp>(op);
  auto select = isWidened ? op->getOperand(0).getDefiningOp<arith::SelectOp>()
                          : dyn_cast<arith::SelectOp>(op);
  if (!select || !(matchPattern(select.getFalseValue(), m_PosZeroFloat()) ||
                   matchPattern(select.getFalseValue(), m_Zero())))
    return std::nullopt;
  Value tile = select.getTrueValue();
  if (auto widened = tile.getDefiningOp<arith::ExtFOp>(); widened && isWidened)
    tile = widened.getIn();
  auto load = tile.getDefiningOp<tile::LoadOp>();
  auto mask = select.getCondition().getDefiningOp<tile::BroadcastOp>();
  auto compare = mask ? mask.getSource().getDefiningOp<arith::CmpIOp>() : nullptr;
  if (!load || load.getType() != op->getResult(0).getType() || !compare ||
      compare.getPredicate() != Predicate::slt)
    return std::nullopt;
  auto iota = compare.getLhs().getDefiningOp<tile::IotaOp>();
  auto limit = compare.getRhs().getDefiningOp<tile::SplatOp>();
  auto length = limit ? limit.getSource().getDefiningOp<arith::SubIOp>() : nullptr;
  tile::Access access = load.getAccess();
  std::optional<int64_t> viewDim = iota ? access.getViewDim(iota.getDim()) : std::nullopt;
  if (!length || !viewDim || access.isBlocked() || access.indices[*viewDim] != length.getRhs())
    return std::nullopt;
  return RaggedLoad{op, load, *viewDim, access.shape[iota.getDim()], length};
}

/// Whether `size` is that of `view` along `dim`, itself or by the kernel's requirements.
static bool isSizeOf(Value size, Value view, int64_t dim) {
  int64_t stated = cast<MemRefType>(view.getType()).getDimSize(dim);
  if (!ShapedType::isDynamic(stated))
    return getConstantIntValue(size) == stated;
  llvm::EquivalenceClasses<Value> equal;
  equal.insert(size);
  for (auto require : view.getParentBlock()->getOps<tile::RequireOp>())
    if (auto compare = require.getCondition().getDefiningOp<arith::CmpIOp>();
        compare && compare.getPredicate() == Predicate::eq)
      equal.unionSets(compare.getLhs(), compare.getRhs());
  return llvm::any_of(equal.members(size), [&](Value member) {
    auto own = member.getDefiningOp<tile::DimOp>();
    return own && own.getView() == view && int64_t(own.getDim()) == dim;
  });
}

/// The end from which `distance` is measured. An end below the start may have been raised to it, so
/// that the difference cannot wrap.
static Value getEnd(arith::SubIOp distance) {
  auto raised = distance.getLhs().getDefiningOp<arith::MaxSIOp>();
  return raised && raised.getRhs() == distance.getRhs() ? raised.getLhs() : distance.getLhs();
}

/// Matches a start of `first + i * step` in a loop whose `i` ends at `ceil((stop - first) / step)`.
arith::CeilDivSIOp RaggedLoad::getBlockCount() {
  Value stop = getEnd(length), first, steps = length.getRhs();
  if (auto sum = steps.getDefiningOp<arith::AddIOp>()) {
    auto product = sum.getLhs().getDefiningOp<arith::MulIOp>();
    bool isLeft = product && scf::getForInductionVarOwner(product.getLhs()) == load->getParentOp();
    std::tie(steps, first) = std::pair(sum->getOperand(!isLeft), sum->getOperand(isLeft));
  }
  auto product = steps.getDefiningOp<arith::MulIOp>();
  scf::ForOp loop = product ? scf::getForInductionVarOwner(product.getLhs()) : nullptr;
  auto count = loop ? loop.getUpperBound().getDefiningOp<arith::CeilDivSIOp>() : nullptr;
  if (!count || loop != load->getParentOp() || count.getRhs() != product.getRhs() ||
      getConstantIntValue(count.getRhs()) != extent)
    return nullptr;
  if (!first)
    return count.getLhs() == stop ? count : nullptr;
  auto distance = count.getLhs().getDefiningOp<arith::SubIOp>();
  return distance && distance.getRhs() == first && getEnd(distance) == stop ? count : nullptr;
}

bool RaggedLoad::isMaskRedundant() {
  Value stop = getEnd(length), start = length.getRhs();
  bool startsAligned = getBlockCount() && getDivisor(start) % extent == 0;
  SmallVector<Value> ends{stop};
  while (!ends.empty()) {
    Value end = ends.pop_back_val();
    if (auto least = end.getDefiningOp<arith::MinSIOp>())
      llvm::append_range(ends, least->getOperands());
    else if (!isSizeOf(end, load.getView(), viewDim) &&
             !(startsAligned && getDivisor(end) % extent == 0))
      return false;
  }
  return true;
}

bool gemmc::isRaggedTail(scf::ForOp loop) {
  auto low = loop.getLowerBound().getDefiningOp<arith::MaxSIOp>();
  auto whole = low ? low.getLhs().getDefiningOp<arith::FloorDivSIOp>() : nullptr;
  auto all = loop.getUpperBound().getDefiningOp<arith::CeilDivSIOp>();
  return whole && all && llvm::equal(whole->getOperands(), all->getOperands());
}
