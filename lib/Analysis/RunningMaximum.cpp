// Follows how each value of an iteration depends on the maximum before it, `old`, and after it,
// `now`. With y for anything that neither affects, and e for 2^:
//
//     %now = maximum(%old, y)           now
//     %p = exp2(%x - %now)              y * e(-now)
//     %shrink = exp2(%old - %now)       e(old - now)
//     %kept = %total * %shrink          total, moved from e(-old) to e(-now)
//     yield %kept + reduce(%p)          the same, plus y * e(-now)
//
// An operation that none of the rules below covers ends the search.

#include "gemmc/Analysis/RunningMaximum.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace gemmc;

namespace {
struct Form {
  enum Kind : uint8_t {
    /// Neither maximum affects it.
    Free,
    /// y + ofOld * old + ofNow * now
    Shifted,
    /// y * 2^(ofOld * old + ofNow * now)
    Scaled,
    /// A comparison of a maximum with minus infinity, which is `isTrue` once any element is
    /// unmasked.
    Test,
    Unknown
  } kind = Free;
  double ofOld = 0, ofNow = 0;
  /// The value's dimension for each of the maximum's that is longer than 1.
  SmallVector<int64_t, 2> dims;
  /// Whether there is no y.
  bool isBare = false;
  bool isTrue = false;
  /// The variable that a Scaled value adds to, if any.
  BlockArgument sum;

  bool isTerm() const { return kind == Scaled && !sum; }
  Form mixed() const {
    Form result = *this;
    result.isBare = false;
    return result;
  }
};
} // namespace

static Form unknown() { return {Form::Unknown}; }

/// Factors such as log2(e) may have been rounded to f32 on one path and not on another.
static bool isClose(double a, double b) {
  return std::abs(a - b) <= 1e-6 * std::max(std::abs(a), std::abs(b));
}

static bool isAlike(const Form &a, const Form &b) {
  return a.kind == b.kind && a.dims == b.dims && isClose(a.ofOld, b.ofOld) &&
         isClose(a.ofNow, b.ofNow);
}

static std::optional<double> getConstant(Value value) {
  APFloat constant(0.0);
  if (!matchPattern(value, m_ConstantFloat(&constant)))
    return std::nullopt;
  return constant.convertToDouble();
}

static Form times(Form form, double factor) {
  if (form.kind != Form::Shifted)
    return form.kind == Form::Free || form.isTerm() ? form.mixed() : unknown();
  form.ofOld *= factor;
  form.ofNow *= factor;
  return form;
}

/// The sum of two Shifted values, or the product of two Scaled ones.
static Form addRates(Form a, const Form &b) {
  a.ofOld += b.ofOld;
  a.ofNow += b.ofNow;
  a.isBare &= b.isBare;
  return a.dims == b.dims ? a : unknown();
}

static Form add(const Form &a, const Form &b) {
  if (a.kind > b.kind)
    return add(b, a);
  if (b.kind == Form::Free)
    return b;
  if (b.kind == Form::Shifted)
    return a.kind == Form::Free ? b.mixed() : addRates(a, b);
  if (a.kind != Form::Scaled || !isAlike(a, b) || (a.sum && b.sum))
    return unknown();
  return (a.sum ? a : b).mixed();
}

static Form exponential(Form form) {
  form.kind = form.kind == Form::Shifted ? Form::Scaled : Form::Unknown;
  return form;
}

/// A product of matrices sums along their dimension 1. Dimension 0 of `side` becomes `side`.
static Form multiplyMatrices(Form lhs, Form rhs) {
  bool side = lhs.kind == Form::Free;
  Form &own = side ? rhs : lhs;
  if (own.kind == Form::Free)
    return own;
  if (!own.isTerm() || (side ? lhs : rhs).kind != Form::Free || llvm::is_contained(own.dims, 1))
    return unknown();
  llvm::fill(own.dims, side);
  return own.mixed();
}

/// The dimension of `to` whose coordinate is that of `dim` in `from`; -1 if there is none.
static int64_t followReshape(ArrayRef<int64_t> from, ArrayRef<int64_t> to, int64_t dim) {
  int64_t stride = computeStrides(from)[dim];
  for (auto [index, size, step] : llvm::enumerate(to, computeStrides(to)))
    if (size == from[dim] && step == stride)
      return int64_t(index);
  return -1;
}

namespace {
class Tracer {
public:
  Tracer(scf::ForOp loop, BlockArgument top) : loop(loop), top(top) {
    old.isBare = true;
    for (auto [dim, size] : llvm::enumerate(tile::getShape(top.getType())))
      if (size > 1)
        old.dims.push_back(int64_t(dim));
    now.dims = old.dims;
    now.isBare = true;
    forms[top] = old;
  }

  std::optional<RunningMaximum> run() {
    if (!markUpdates(loop.getTiedLoopYieldedValue(top)->get()) ||
        loop.getBody()->walk([&](Operation *op) { return visit(op); }).wasInterrupted())
      return std::nullopt;
    // Rounding must not take the product past the range of f32.
    double floor = std::numeric_limits<float>::lowest() / (steepest > 1 ? 1.01 * steepest : 1);
    RunningMaximum found{top, {}, float(floor)};
    for (auto [carried, next] :
         llvm::zip_equal(loop.getRegionIterArgs(), loop.getYieldedValues())) {
      Form form = forms.lookup(next);
      if (carried == top || form.kind == Form::Free)
        continue;
      if (form.sum != carried || !llvm::is_sorted(form.dims))
        return std::nullopt;
      ArrayRef<int64_t> shape = tile::getShape(carried.getType());
      SmallVector<int64_t> shapeOfTop(shape.size(), 1);
      for (int64_t dim : form.dims)
        shapeOfTop[dim] = shape[dim];
      found.sums.push_back({carried, form.ofNow, shapeOfTop});
    }
    return found.sums.empty() ? std::nullopt : std::optional(found);
  }

private:
  /// Finds `now`, which each side of a branch may compute for itself.
  bool markUpdates(Value next) {
    if (auto branch = next.getDefiningOp<scf::IfOp>()) {
      unsigned number = cast<OpResult>(next).getResultNumber();
      return markUpdates(branch.thenYield().getOperand(number)) &&
             markUpdates(branch.elseYield().getOperand(number));
    }
    auto update = next.getDefiningOp<arith::MaximumFOp>();
    if (!update || (update.getLhs() == top) == (update.getRhs() == top))
      return false;
    updates.insert(update);
    // Two updates that could both run would be two different values.
    return llvm::none_of(updates, [&](Operation *other) {
      return other != update && (other->getParentRegion()->isAncestor(update->getParentRegion()) ||
                                 update->getParentRegion()->isAncestor(other->getParentRegion()));
    });
  }

  WalkResult visit(Operation *op) {
    if (auto branch = dyn_cast<scf::IfOp>(op)) {
      for (OpResult result : branch.getResults())
        if (unsigned number = result.getResultNumber();
            !record(result, choose(branch.thenYield().getOperand(number),
                                   branch.elseYield().getOperand(number))))
          return WalkResult::interrupt();
      return WalkResult::advance();
    }
    bool isPassedOn = isa<scf::YieldOp>(op) && (op->getParentOp() == loop.getOperation() ||
                                                isa<scf::IfOp>(op->getParentOp()));
    if (isPassedOn || llvm::none_of(op->getOperands(), [&](Value v) { return forms.contains(v); }))
      return WalkResult::advance();
    return success(op->getNumResults() == 1 && record(op->getResult(0), derive(op)));
  }

  bool record(Value value, const Form &form) {
    if (form.kind != Form::Free)
      forms[value] = form;
    if (form.kind == Form::Shifted)
      steepest = std::max({steepest, std::abs(form.ofOld), std::abs(form.ofNow)});
    return form.kind != Form::Unknown;
  }

  Form derive(Operation *op) {
    auto of = [&](unsigned index) { return forms.lookup(op->getOperand(index)); };
    if (updates.contains(op))
      return of(op->getOperand(0) == top).kind == Form::Free ? now : unknown();
    return llvm::TypeSwitch<Operation *, Form>(op)
        .Case([&](arith::AddFOp) { return add(of(0), of(1)); })
        .Case([&](arith::SubFOp) { return add(of(0), times(of(1), -1)); })
        .Case([&](arith::NegFOp) { return times(of(0), -1); })
        .Case([&](arith::MulFOp) { return multiply(op->getOperand(0), op->getOperand(1)); })
        .Case([&](math::FmaOp fma) { return add(multiply(fma.getA(), fma.getB()), of(2)); })
        .Case([&](math::Exp2Op) { return exponential(of(0)); })
        .Case([&](math::ExpOp) { return exponential(times(of(0), std::numbers::log2e)); })
        .Case<arith::TruncFOp, arith::ExtFOp>(
            [&](auto) { return of(0).isTerm() ? of(0).mixed() : unknown(); })
        .Case([&](arith::CmpFOp test) { return compare(test); })
        .Case([&](arith::SelectOp select) { return deriveSelect(select); })
        .Case<tile::DotOp, tile::ScaledDotOp>([&](auto dot) { return deriveDot(dot); })
        .Case([&](tile::BroadcastOp) { return of(0).sum ? unknown() : of(0); })
        .Case([&](tile::ReduceOp reduce) {
          bool isSum = reduce.getCombiner() == tile::Combiner::Sum && of(0).isTerm();
          return isSum && !llvm::is_contained(of(0).dims, int64_t(reduce.getDim())) ? of(0).mixed()
                                                                                    : unknown();
        })
        .Case<tile::ReshapeOp, tile::TransposeOp>([&](auto) { return rearrange(op, of(0)); })
        .Default([](Operation *) { return unknown(); });
  }

  Form multiply(Value lhs, Value rhs) {
    if (forms.lookup(lhs).kind < forms.lookup(rhs).kind)
      std::swap(lhs, rhs);
    Form a = forms.lookup(lhs), b = forms.lookup(rhs);
    if (a.isTerm() && b.isTerm())
      return addRates(a, b);
    if (b.kind != Form::Free)
      return unknown();
    if (a.kind == Form::Shifted)
      return getConstant(rhs) ? times(a, *getConstant(rhs)) : unknown();
    auto carried = dyn_cast<BlockArgument>(rhs);
    if (!carried || carried.getOwner() != loop.getBody())
      return times(a, 1);
    // Any other factor, or any other use of the variable, would not leave a plain sum.
    if (!a.isTerm() || !a.isBare || !isClose(a.ofOld, -a.ofNow) || !carried.hasOneUse())
      return unknown();
    a.ofOld = 0;
    a.sum = carried;
    return a.mixed();
  }

  template <typename Dot> Form deriveDot(Dot dot) {
    for (Value scales : dot->getOperands())
      if (forms.contains(scales) && scales != dot.getLhs() && scales != dot.getRhs() &&
          scales != dot.getAcc())
        return unknown();
    Form product = multiplyMatrices(forms.lookup(dot.getLhs()), forms.lookup(dot.getRhs()));
    return getConstant(dot.getAcc()) == 0.0 ? product : add(product, forms.lookup(dot.getAcc()));
  }

  static Form rearrange(Operation *op, Form form) {
    auto transpose = dyn_cast<tile::TransposeOp>(op);
    for (int64_t &dim : form.dims)
      dim = transpose ? llvm::find(transpose.getOrder(), dim) - transpose.getOrder().begin()
                      : followReshape(tile::getShape(op->getOperand(0).getType()),
                                      tile::getShape(op->getResult(0).getType()), dim);
    return form.sum || llvm::is_contained(form.dims, -1) ? unknown() : form;
  }

  Form compare(arith::CmpFOp test) {
    Form form = forms.lookup(test.getLhs());
    if (form.kind != Form::Shifted || !form.isBare || getConstant(test.getRhs()) != -INFINITY)
      return unknown();
    form.kind = Form::Test;
    form.isTrue = arith::applyCmpPredicate(test.getPredicate(), APFloat(0.0), APFloat(-HUGE_VAL));
    return form;
  }

  /// Kernels guard against rows that are wholly masked with `where(now == -inf, 0, now)`. From the
  /// floor upwards, such a guard never fires.
  Form deriveSelect(arith::SelectOp select) {
    Form test = forms.lookup(select.getCondition());
    if (test.kind == Form::Free)
      return choose(select.getTrueValue(), select.getFalseValue());
    Value usual = test.isTrue ? select.getTrueValue() : select.getFalseValue();
    return test.kind == Form::Test && forms.contains(usual) ? forms.lookup(usual) : unknown();
  }

  /// A mask's fill is its own multiple or shift: zero for a Scaled value, infinite for a Shifted.
  Form choose(Value lhs, Value rhs) {
    if (!forms.contains(lhs))
      std::swap(lhs, rhs);
    Form a = forms.lookup(lhs), b = forms.lookup(rhs);
    if (a.kind != Form::Test && isAlike(a, b) && a.sum == b.sum)
      return b.isBare ? a : a.mixed();
    bool isFill = a.kind == Form::Shifted ? std::isinf(getConstant(rhs).value_or(0))
                                          : a.isTerm() && getConstant(rhs) == 0.0;
    return isFill ? a.mixed() : unknown();
  }

  scf::ForOp loop;
  BlockArgument top;
  Form old{Form::Shifted, 1, 0}, now{Form::Shifted, 0, 1};
  DenseSet<Operation *> updates;
  /// A Free value has no entry.
  DenseMap<Value, Form> forms;
  /// The largest factor on a maximum.
  double steepest = 1;
};
} // namespace

bool RunningMaximum::holds(BlockArgument carried) const {
  return carried == top ||
         llvm::any_of(sums, [&](const Sum &sum) { return sum.carried == carried; });
}

SmallVector<RunningMaximum, 1> gemmc::findRunningMaxima(scf::ForOp loop) {
  SmallVector<RunningMaximum, 1> found;
  for (BlockArgument carried : loop.getRegionIterArgs())
    if (isa<TensorType>(carried.getType()) && getElementTypeOrSelf(carried).isF32())
      if (std::optional<RunningMaximum> maximum = Tracer(loop, carried).run())
        found.push_back(std::move(*maximum));
  return found;
}
