// Rewrites the arithmetic on a dot's result so that each element takes fewer instructions.
//
//     %s = arith.mulf %dot, %scale               %m = tile.reduce %dot max dim 1
//     %top = tile.reduce %s max dim 1       =>   %top = arith.mulf %m, %scale
//     %p = math.exp2 (%s - %top)                 %p = math.exp2 (math.fma %dot, %scale, -%top)
//
//     arith.truncf (%dot / %rows) to bf16   =>   arith.truncf (%dot * (1 / %rows)) to bf16
//
// Needs: a simplified kernel.
// Leaves: a simplified kernel.
//
// Both forms change the last bit or two of an f32. They are kept to the results of dots, whose last
// bits the tensor cores leave undefined anyway.

#include "Rewriting.h"

#include "llvm/ADT/SetVector.h"

#include <numbers>

namespace gemmc {
#define GEN_PASS_DEF_REASSOCIATE
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

static std::optional<float> getConstant(Value value) {
  APFloat constant(0.0F);
  if (!getElementTypeOrSelf(value).isF32() || !matchPattern(value, m_ConstantFloat(&constant)))
    return std::nullopt;
  return constant.convertToFloat();
}

static Value makeConstant(ImplicitLocOpBuilder &builder, Value like, float constant) {
  return arith::ConstantOp::create(
      builder, DenseElementsAttr::get(cast<ShapedType>(like.getType()), constant));
}

static bool isInfinite(Value value) { return std::isinf(getConstant(value).value_or(0)); }

/// Whether `value` is a sum from the tensor cores, perhaps one that loops and branches passed on.
static bool isDotResult(Value value) {
  SetVector<Value> sources;
  sources.insert(value);
  bool hasDot = false;
  for (size_t next = 0; next < sources.size(); ++next) {
    Operation *op = sources[next].getDefiningOp();
    SmallVector<Value, 2> incoming = getIncomingValues(sources[next]);
    sources.insert_range(incoming);
    if (op && (op->hasTrait<tile::Dot>() || isa<tile::DotAwaitOp>(op)))
      hasDot = true;
    else if (incoming.empty() && getConstant(sources[next]) != 0.0F)
      return false;
  }
  return hasDot && getElementTypeOrSelf(value).isF32();
}

/// The exponential of `tile` less a row or a column, if that is all that `user` serves for.
static Operation *getExponential(Operation *user, Value tile) {
  auto difference = dyn_cast<arith::SubFOp>(user);
  if (!difference || difference.getLhs() != tile || !difference->hasOneUse() ||
      !difference.getRhs().getDefiningOp<tile::BroadcastOp>())
    return nullptr;
  Operation *next = *difference->user_begin();
  return isa<math::ExpOp, math::Exp2Op>(next) ? next : nullptr;
}

/// Whether `user` masks with an infinity, which no positive scale changes.
static bool masksWithInfinity(Operation *user) {
  auto select = dyn_cast<arith::SelectOp>(user);
  return select && (isInfinite(select.getTrueValue()) || isInfinite(select.getFalseValue()));
}

/// Whether every use of `tile` can apply a positive scale at no cost for each element.
static bool canAbsorbScale(Value tile) {
  return llvm::all_of(tile.getUsers(), [&](Operation *user) {
    if (auto reduce = dyn_cast<tile::ReduceOp>(user))
      return reduce.getCombiner() != tile::Combiner::Sum;
    return masksWithInfinity(user) ? canAbsorbScale(user->getResult(0))
                                   : getExponential(user, tile) != nullptr;
  });
}

/// Makes the uses of `tile` act as if it were `scale` times as large. Returns how many it changed.
static int64_t absorbScale(Value tile, float scale) {
  int64_t changed = 0;
  for (Operation *user : llvm::to_vector(tile.getUsers())) {
    ImplicitLocOpBuilder builder(user->getLoc(), user);
    Operation *exponential = getExponential(user, tile);
    if (masksWithInfinity(user)) {
      changed += absorbScale(user->getResult(0), scale);
    } else if (isa<tile::ReduceOp>(user) && scale != 1) {
      Value extreme = user->getResult(0);
      builder.setInsertionPointAfter(user);
      auto scaled = arith::MulFOp::create(builder, extreme, makeConstant(builder, extreme, scale));
      extreme.replaceAllUsesExcept(scaled, scaled);
      ++changed;
    } else if (exponential && (scale != 1 || isa<math::ExpOp>(exponential))) {
      float base = isa<math::ExpOp>(exponential) ? std::numbers::log2e_v<float> : 1;
      Value offset = user->getOperand(1).getDefiningOp<tile::BroadcastOp>().getSource();
      if (base != 1)
        offset = arith::MulFOp::create(builder, offset, makeConstant(builder, offset, base));
      offset = tile::BroadcastOp::create(builder, tile.getType(),
                                         Value(arith::NegFOp::create(builder, offset)));
      Value power =
          math::FmaOp::create(builder, tile, makeConstant(builder, tile, scale * base), offset);
      exponential->getResult(0).replaceAllUsesWith(math::Exp2Op::create(builder, power));
      ++changed;
    }
  }
  return changed;
}

static bool fuseExponentials(Value sum) {
  int64_t changed = absorbScale(sum, 1);
  for (Operation *user : llvm::to_vector(sum.getUsers())) {
    auto product = dyn_cast<arith::MulFOp>(user);
    float scale = product ? getConstant(product.getRhs()).value_or(0) : 0;
    if (scale <= 0 || !std::isnormal(2 * scale) || !canAbsorbScale(product))
      continue;
    changed += absorbScale(product, scale);
    product.replaceAllUsesWith(sum);
  }
  return changed > 0;
}

/// A correctly rounded division takes a dozen instructions and a branch for each element.
static bool multiplyByReciprocal(arith::DivFOp quotient) {
  auto divisors = quotient.getRhs().getDefiningOp<tile::BroadcastOp>();
  auto keeps16Bits = [](Operation *user) {
    return isa<arith::TruncFOp>(user) && tile::getElementBytes(user->getResult(0).getType()) == 2;
  };
  if (!divisors || !llvm::all_of(quotient->getUsers(), keeps16Bits) ||
      !isDotResult(quotient.getLhs()))
    return false;
  ImplicitLocOpBuilder builder(quotient.getLoc(), quotient);
  Value divisor = divisors.getSource();
  auto constant = [&](float value) { return makeConstant(builder, divisor, value); };
  // The reciprocal of a subnormal would overflow, so such a divisor is first scaled up.
  Value isTiny = arith::CmpFOp::create(builder, arith::CmpFPredicate::OLT,
                                       math::AbsFOp::create(builder, divisor), constant(0x1p-126F));
  Value boost = arith::SelectOp::create(builder, isTiny, constant(0x1p24F), constant(1));
  Value reciprocal =
      arith::DivFOp::create(builder, constant(1), arith::MulFOp::create(builder, divisor, boost));
  Value product = quotient.getLhs();
  for (Value factor : {reciprocal, boost})
    product = arith::MulFOp::create(builder, product,
                                    tile::BroadcastOp::create(builder, product.getType(), factor));
  quotient.replaceAllUsesWith(product);
  return true;
}

namespace {
struct Reassociate : gemmc::impl::ReassociateBase<Reassociate> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    if (!contains<tile::WorkOp>(kernel) || tile::Schedule::of(kernel).reassociate == false)
      return;
    bool changed = false;
    for (Operation *op : collect<Operation *>(kernel)) {
      for (Value result : op->getResults())
        if (isa<TensorType>(result.getType()) && isDotResult(result) && fuseExponentials(result)) {
          explain(op, "reassociate = true: a dot's scale and offset make one FMA before exp2");
          changed = true;
        }
      if (auto quotient = dyn_cast<arith::DivFOp>(op); quotient && multiplyByReciprocal(quotient)) {
        explain(op, "reassociate = true: a dot's result is multiplied by its divisor's reciprocal");
        changed = true;
      }
    }
    if (changed)
      simplifyTiles(kernel);
    else if (tile::Schedule::requested(kernel).reassociate == true)
      warnOfNoEffect(kernel, "`reassociate`",
                     "no dot's result goes into an exponential, or is divided by a row or column");
  }
};
} // namespace
