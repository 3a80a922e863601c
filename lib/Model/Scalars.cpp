// A length may depend on a loop's index, as under a causal mask, or on numbers in memory. So it is
// evaluated at a few quantiles: each index stands that far through its loop, and each number with a
// hint is spread a little round its usual value. A number with no hint is unknown.

#include "Scalars.h"

#include <cmath>

using namespace gemmc;
using namespace gemmc::model;

/// How far a hinted number is taken to stray from its usual value, either way.
static constexpr double kSpread = 0.3;
/// For a loop of which nothing is known: iterations, or elements if it runs over blocks.
static constexpr double kUsualIterations = 32, kUsualElements = 4096;

namespace {
class Evaluator {
public:
  using Number = std::optional<double>;
  using ReadVariable = std::function<Number(Variable)>;

  Evaluator(func::FuncOp kernel, ReadVariable readVariable, double quantile)
      : readVariable(std::move(readVariable)), quantile(quantile) {
    kernel.walk([&](tile::ExpectOp expect) {
      if (auto dim = expect.getValue().getDefiningOp<tile::DimOp>())
        equals.try_emplace({dim.getView(), dim.getDim()}, expect.getUsual());
    });
    // The DSL ties each further use of a size to its first in this way.
    for (auto require : kernel.getOps<tile::RequireOp>()) {
      auto equal = require.getCondition().getDefiningOp<arith::CmpIOp>();
      auto dim = equal ? equal.getLhs().getDefiningOp<tile::DimOp>() : nullptr;
      if (dim && equal.getPredicate() == arith::CmpIPredicate::eq)
        equals.try_emplace({dim.getView(), dim.getDim()}, equal.getRhs());
    }
  }

  Number of(Value value) {
    // The entry that is made first ends a cycle of equalities.
    if (auto [found, isNew] = known.try_emplace(value); !isNew)
      return found->second;
    Number number = compute(value);
    return known[value] = number;
  }

  Number getDim(Value view, int64_t dim) {
    int64_t size = cast<MemRefType>(view.getType()).getDimSize(dim);
    if (ShapedType::isStatic(size))
      return double(size);
    Value equal = equals.lookup({view, dim});
    return equal ? of(equal) : readVariable({view, dim});
  }

  Number of(const Length &length) {
    Number elements = of(length.elements);
    // A loop on a condition has the greatest count there is.
    if (!elements || *elements == std::numeric_limits<int32_t>::max())
      return std::nullopt;
    // A count of whole blocks hides how short the last one is.
    double whole = std::max(*elements, 0.0) * double(length.factor);
    Number extent = length.factor > 1 ? getDim(length.view, length.viewDim) : std::nullopt;
    return extent && *extent < whole && *extent > whole - double(length.factor) ? *extent : whole;
  }

private:
  Number computeIndex(BlockArgument index) {
    Operation *owner = index.getOwner()->getParentOp();
    if (isa<func::FuncOp>(owner))
      return readVariable({index, kNone});
    auto loop = dyn_cast<scf::ForOp>(owner);
    if (loop && index != loop.getInductionVar())
      return std::nullopt;
    Number count = of(loop ? loop.getUpperBound() : owner->getOperand(index.getArgNumber()));
    return count ? Number(std::floor(*count * quantile)) : std::nullopt;
  }

  Number compute(Value value) {
    if (!value.getType().isInteger())
      return std::nullopt;
    if (auto index = dyn_cast<BlockArgument>(value))
      return computeIndex(index);
    Operation *op = value.getDefiningOp();
    if (std::optional<int64_t> constant = getConstantIntValue(value))
      return double(*constant);
    if (auto dim = dyn_cast<tile::DimOp>(op))
      return getDim(dim.getView(), int64_t(dim.getDim()));
    if (auto open = dyn_cast<tile::OpenSizeOp>(op))
      return open.getProbe();
    if (auto expect = dyn_cast<tile::ExpectOp>(op)) {
      Number usual = of(expect.getUsual());
      return usual ? Number(*usual * (1 + kSpread * (2 * quantile - 1))) : std::nullopt;
    }
    if (isa<arith::ExtSIOp, arith::TruncIOp>(op))
      return of(op->getOperand(0));
    if (op->getNumOperands() != 2 || !isa<arith::ArithDialect>(op->getDialect()))
      return std::nullopt;
    Number left = of(op->getOperand(0)), right = of(op->getOperand(1));
    if (!left || !right)
      return std::nullopt;
    double a = *left, b = *right, quotient = b == 0 ? 0 : a / b;
    return TypeSwitch<Operation *, Number>(op)
        .Case([&](arith::AddIOp) { return a + b; })
        .Case([&](arith::SubIOp) { return a - b; })
        .Case([&](arith::MulIOp) { return std::clamp(a * b, -0x1p40, 0x1p40); })
        .Case([&](arith::MinSIOp) { return std::min(a, b); })
        .Case([&](arith::MaxSIOp) { return std::max(a, b); })
        .Case([&](arith::CeilDivSIOp) { return std::ceil(quotient); })
        .Case<arith::FloorDivSIOp, arith::DivSIOp>([&](auto) { return std::floor(quotient); })
        .Default([](Operation *) { return std::nullopt; });
  }

  ReadVariable readVariable;
  double quantile;
  DenseMap<std::pair<Value, int64_t>, Value> equals;
  DenseMap<Value, Number> known;
};
} // namespace

/// A loop whose bounds are read from memory is taken to share its view's dimension equally with the
/// other items that have bounds of their own, as the groups of a grouped product do.
static double guess(const Length &length, Evaluator &evaluator, const Workload &workload,
                    ArrayRef<double> axes) {
  std::optional<double> extent =
      length.view ? evaluator.getDim(length.view, length.viewDim) : std::nullopt;
  if (!extent)
    return length.size == kNone ? kUsualIterations : kUsualElements;
  for (auto [axis, count] : llvm::enumerate(axes))
    if (axis < 32 && length.axes >> axis & 1 && workload.axes[axis].length.size == kNone)
      *extent /= std::max(count, 1.0);
  return *extent;
}

static Extents evaluate(const Workload &workload, const Evaluator::ReadVariable &readVariable) {
  Extents extents;
  Evaluator middle(workload.kernel, readVariable, 0.5);
  for (const Axis &axis : workload.axes) {
    std::optional<double> length = middle.of(axis.length);
    extents.axes.push_back(length ? *length : guess(axis.length, middle, workload, {}));
  }
  extents.bodies.resize(workload.bodies.size());
  for (auto [sample, quantile] : llvm::enumerate(Extents::kQuantiles)) {
    Evaluator evaluator(workload.kernel, readVariable, quantile);
    extents.bodies[0][sample] = 1;
    for (size_t body = 1; body < workload.bodies.size(); ++body) {
      const Length &length = workload.bodies[body].length;
      std::optional<double> known = evaluator.of(length);
      extents.bodies[body][sample] = known ? *known
                                           : guess(length, evaluator, workload, extents.axes) *
                                                 (1 + kSpread * (2 * quantile - 1));
    }
  }
  return extents;
}

SmallVector<Variable> model::findVariables(const Workload &workload) {
  SmallVector<Variable> variables;
  ::evaluate(workload, [&](Variable variable) {
    if (!llvm::is_contained(variables, variable))
      variables.push_back(variable);
    return 1.0;
  });
  return variables;
}

Extents Workload::evaluate(const Point &point) const {
  Evaluator::ReadVariable readVariable = [&](Variable wanted) -> std::optional<double> {
    size_t place = llvm::find(variables, wanted) - variables.begin();
    return place < point.size() ? std::optional(double(point[place])) : std::nullopt;
  };
  Extents extents = ::evaluate(*this, readVariable);
  Evaluator evaluator(kernel, readVariable, 0.5);
  for (const View &view : views) {
    tile::Argument argument(view.value);
    auto bytes = double(argument.getElementBytes());
    for (int64_t dim = 0; dim < argument.getType().getRank(); ++dim)
      bytes *= evaluator.getDim(view.value, dim).value_or(0x1p31);
    extents.viewBytes.push_back(bytes);
  }
  return extents;
}
