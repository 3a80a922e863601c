// Rewrites the arithmetic on a dot's result so that each element takes fewer instructions.
//
//     %s = arith.mulf %dot, %scale               %m = tile.reduce %dot max dim 1
//     %top = tile.reduce %s max dim 1       =>   %top = arith.mulf %m, %scale
//     %p = math.exp2 (%s - %top)                 %p = math.exp2 (math.fma %dot, %scale, -%top)
//
//     arith.truncf (%dot / %rows) to bf16   =>   arith.truncf (%dot * (1 / %rows)) to bf16
//
// A running sum of a dot's rows is also kept in four parts, one for each lane that holds some of a
// row, and those are added only after the loop. Products.h has the rules for a dot's own loop.
//
// Needs: a simplified kernel.
// Leaves: a simplified kernel.
//
// These forms change the last bit or two of an f32. They are kept to the results of dots, whose
// last bits the tensor cores leave undefined anyway.

#include "Parts.h"
#include "Products.h"
#include "Rewriting.h"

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
/// A loop's variable of one column, to which each iteration adds the sums of a tile's rows:
/// `total * a + sum(tile) * b`, where either product may be missing.
class RowSum {
public:
  static std::optional<RowSum> find(scf::ForOp loop, BlockArgument total) {
    auto sum = loop.getTiedLoopYieldedValue(total)->get().getDefiningOp<arith::AddFOp>();
    if (!sum || !sum->hasOneUse() || sum->getParentOp() != loop ||
        !getElementTypeOrSelf(total).isF32())
      return std::nullopt;
    for (unsigned side : {0, 1}) {
      RowSum found(loop, total, sum);
      auto isTotal = [&](Value value) { return value == total; };
      if (found.findTerm(sum->getOperand(side), isTotal) &&
          found.findTerm(sum->getOperand(1 - side), sumsRowsOfDot))
        return found;
    }
    return std::nullopt;
  }

  void keepInParts() {
    int64_t rows = tile::getShape(total.getType())[0];
    auto column = cast<RankedTensorType>(total.getType());
    SmallVector<int64_t> shape{rows, kLanes};
    RankedTensorType parts = column.clone(shape);

    // Column 8a + 2b + c of an accumulator lies in lane b of each four.
    auto reduce = leaves[1].getDefiningOp<tile::ReduceOp>();
    TileBuilder builder(reduce);
    Value part = builder.reshape(reduce.getSource(),
                                 {rows, reduce.getSource().getType().getDimSize(1) / 8, kLanes, 2});
    for (int64_t dim : {3, 1}) {
      SmallVector<int64_t> less(tile::getShape(part.getType()));
      less[dim] = 1;
      part = tile::ReduceOp::create(builder, column.clone(less), part, tile::Combiner::Sum, dim);
    }
    reduce.replaceAllUsesWith(builder.reshape(part, shape));
    reduce.erase();
    for (OpOperand *factor : factors) {
      builder.setInsertionPoint(factor->getOwner());
      factor->set(builder.broadcast(factor->get(), shape));
      factor->getOwner()->getResult(0).setType(parts);
    }

    OpOperand *init = loop.getTiedLoopInit(total);
    Value result = loop.getTiedLoopResult(total);
    builder.setInsertionPoint(loop);
    Value start = builder.broadcast(init->get(), shape);
    init->set(arith::MulFOp::create(builder, start, makeConstant(builder, start, 1.0F / kLanes)));
    for (Value value : {Value(total), result, Value(sum)})
      value.setType(parts);
    builder.setInsertionPointAfter(loop);
    auto whole = tile::ReduceOp::create(builder, column, result, tile::Combiner::Sum, 1);
    result.replaceAllUsesExcept(whole, whole);
  }

private:
  static constexpr int64_t kLanes = 4;

  RowSum(scf::ForOp loop, BlockArgument total, arith::AddFOp sum)
      : loop(loop), total(total), sum(sum) {}

  /// Whether `value` sums the rows of an exponential that lies as a dot's result does.
  static bool sumsRowsOfDot(Value value) {
    auto reduce = value.getDefiningOp<tile::ReduceOp>();
    if (!reduce || reduce.getCombiner() != tile::Combiner::Sum || reduce.getDim() != 1)
      return false;
    ArrayRef<int64_t> shape = reduce.getSource().getType().getShape();
    auto isDotOfShape = [&](Operation *op) {
      return op->hasTrait<tile::Dot>() && tile::getShape(op->getResult(0).getType()) == shape;
    };
    return shape.size() == 2 && shape[0] % pipe::kMmaRows == 0 && shape[1] % 8 == 0 &&
           dependsOn(value, isDotOfShape) &&
           dependsOn(value, llvm::IsaPred<math::ExpOp, math::Exp2Op>);
  }

  /// Whether `term` is a leaf or a multiple of one, that nothing else uses.
  bool findTerm(Value term, function_ref<bool(Value)> isLeaf) {
    auto suits = [&](Value value) {
      return value.hasOneUse() && value.getParentBlock() == loop.getBody();
    };
    Value leaf = term;
    if (auto product = term.getDefiningOp<arith::MulFOp>()) {
      unsigned side = isLeaf(product.getLhs()) ? 0 : 1;
      leaf = product->getOperand(side);
      factors.push_back(&product->getOpOperand(1 - side));
    }
    leaves.push_back(leaf);
    return suits(term) && suits(leaf) && isLeaf(leaf);
  }

  scf::ForOp loop;
  BlockArgument total;
  arith::AddFOp sum;
  /// The variable and the reduction, and what either is multiplied by.
  SmallVector<Value, 2> leaves;
  SmallVector<OpOperand *, 2> factors;
};
} // namespace

/// That spares two shuffles for each row in each iteration, on which the next MMA waits.
static bool keepRowSumsInParts(scf::ForOp loop) {
  // A swapped dot's rows lie across lanes in another way, and a split needs whole sums.
  tile::Schedule schedule = tile::Schedule::of(loop);
  if (schedule.swap == true || schedule.splitK > 1)
    return false;
  bool changed = false;
  for (BlockArgument total : loop.getRegionIterArgs())
    if (std::optional<RowSum> sum = RowSum::find(loop, total)) {
      sum->keepInParts();
      changed = true;
    }
  return changed;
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
    for (scf::ForOp loop : collect<scf::ForOp>(kernel))
      if (keepRowSumsInParts(loop)) {
        explain(loop, "reassociate = true: lanes add up their parts of a row's sum after the loop");
        changed = true;
      }
    // The steps above leave products that nothing uses any more.
    if (changed)
      simplifyTiles(kernel);
    for (scf::ForOp loop : collect<scf::ForOp>(kernel))
      changed |= !loop->getParentOfType<scf::ForOp>() && fuseProducts(loop);
    if (changed)
      simplifyTiles(kernel);
    else if (tile::Schedule::requested(kernel).reassociate == true)
      warnOfNoEffect(kernel, "`reassociate`",
                     "no dot's result goes into an exponential or a sum of products, or is divided "
                     "by a row or column");
  }
};
} // namespace
