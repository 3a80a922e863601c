// Applies scales that do not change along K once, after the loop, and not in every iteration. It
// does so for a dot with `fast_accum`, and for any other where the schedule has `late_scales`.
// Needs: a checked kernel. Leaves: no `fast_accum`. Refuses: `fast_accum` where a scale changes.
//
//   %sum = scf.for ... iter_args(%acc = %start) {      %raw = scf.for ... iter_args(%acc = 0) {
//     %next = tile.scaled_dot fast_accum        =>       %next = tile.dot %x, %w, %acc
//         %x by %sx, %w by %sw, %acc                   }
//   }                                                  %sum = %raw * %sx * %sw + %start
//
// Without `fast_accum`, an FP8 dot stays a scaled dot, with scales of 1. Its partial sums are then
// still promoted to f32, at least every 128 elements of K.

#include "Rewriting.h"

#include "gemmc/Analysis/Effects.h"

#include "mlir/Analysis/TopologicalSortUtils.h"
#include "llvm/ADT/SetVector.h"

#include <numeric>

namespace gemmc {
#define GEN_PASS_DEF_HOISTSCALES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

static constexpr int64_t kPromotionDepth = 128;

/// Adds to `ops` the part of `loop` that computes `scale`. Fails if that differs between
/// iterations.
static LogicalResult collectInvariant(scf::ForOp loop, Value scale, SetVector<Operation *> &ops) {
  if (loop.isDefinedOutsideOfLoop(scale))
    return success();
  Operation *op = scale.getDefiningOp();
  auto load = dyn_cast_or_null<tile::LoadOp>(op);
  if (!op || op->getNumRegions() > 0 || (load ? isWritten(load.getView()) : !isPure(op)))
    return failure();
  if (ops.insert(op))
    for (Value operand : op->getOperands())
      if (failed(collectInvariant(loop, operand, ops)))
        return failure();
  return success();
}

/// The scale of each element of the dot's result.
static Value multiplyOut(ImplicitLocOpBuilder &builder, RankedTensorType type, Value rows,
                         Value columns) {
  columns = builder.createOrFold<tile::TransposeOp>(type.clone({1, type.getDimSize(1)}), columns,
                                                    ArrayRef<int64_t>{1, 0});
  return builder.createOrFold<arith::MulFOp>(
      builder.createOrFold<tile::BroadcastOp>(type, rows),
      builder.createOrFold<tile::BroadcastOp>(type, columns));
}

static Value multiplyUnscaled(ImplicitLocOpBuilder &builder, tile::ScaledDotOp dot) {
  if (dot.getFastAccum() || tile::getElementBytes(dot.getLhs().getType()) > 1)
    return tile::DotOp::create(builder, dot.getLhs(), dot.getRhs(), dot.getAcc());
  int64_t depth = dot.getLhs().getType().getDimSize(1);
  int64_t blocks = depth <= kPromotionDepth ? 1 : depth / std::gcd(depth, kPromotionDepth);
  auto ones = [&](int64_t side) -> Value {
    auto type = dot.getType().clone({dot.getType().getDimSize(side), blocks});
    return arith::ConstantOp::create(builder, DenseElementsAttr::get(type, 1.0F));
  };
  return tile::ScaledDotOp::create(builder, dot.getLhs(), ones(0), dot.getRhs(), ones(1),
                                   dot.getAcc());
}

/// Why the dot's scales cannot be applied after its loop; empty if they now are.
static StringRef hoist(tile::ScaledDotOp dot) {
  auto loop = dyn_cast<scf::ForOp>(dot->getParentOp());
  auto carried = dyn_cast<BlockArgument>(dot.getAcc());
  if (!loop || !carried || carried.getOwner() != loop.getBody() || !carried.hasOneUse() ||
      !dot->hasOneUse() || loop.getTiedLoopYieldedValue(carried)->get() != dot.getResult())
    return "a loop that adds this dot, and nothing else, to an accumulator";
  if (dot.getLhs().getType().getElementType().isInteger())
    return "operands that are floats";
  SetVector<Operation *> invariant;
  for (TypedValue<RankedTensorType> scale : {dot.getLhsScale(), dot.getRhsScale()})
    if (scale.getType().getDimSize(1) != 1 || failed(collectInvariant(loop, scale, invariant)))
      return "scales that do not change along K, such as those of a block of (1, None)";

  ImplicitLocOpBuilder builder(dot.getLoc(), loop);
  OpOperand *init = loop.getTiedLoopInit(carried);
  Value start = init->get(), raw = loop.getTiedLoopResult(carried);
  init->set(arith::ConstantOp::create(builder, builder.getZeroAttr(start.getType())));

  builder.setInsertionPointAfter(loop);
  IRMapping copies;
  for (Operation *op : topologicalSort(invariant))
    builder.clone(*op, copies);
  Value scales = multiplyOut(builder, dot.getType(), copies.lookupOrDefault(dot.getLhsScale()),
                             copies.lookupOrDefault(dot.getRhsScale()));
  // An empty sum is zero, even if a scale is not finite.
  if (!makesATrip(loop))
    scales = arith::SelectOp::create(
        builder, Int(builder, loop.getLowerBound()) < loop.getUpperBound(), scales, init->get());
  Operation *scaled = matchPattern(start, m_AnyZeroFloat())
                          ? arith::MulFOp::create(builder, raw, scales).getOperation()
                          : math::FmaOp::create(builder, raw, scales, start);
  raw.replaceAllUsesExcept(scaled->getResult(0), scaled);

  builder.setInsertionPoint(dot);
  dot.getResult().replaceAllUsesWith(multiplyUnscaled(builder, dot));
  explain(dot, "the scales do not change along K, so they are applied after the loop");
  dot.erase();
  return "";
}

namespace {
struct HoistScales : gemmc::impl::HoistScalesBase<HoistScales> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    bool isLate = tile::Schedule::of(kernel).lateScales.value_or(false), changed = false;
    for (tile::ScaledDotOp dot : collect<tile::ScaledDotOp>(kernel)) {
      bool isFast = dot.getFastAccum();
      bool isDone = matchPattern(dot.getLhsScale(), m_OneFloat()) &&
                    matchPattern(dot.getRhsScale(), m_OneFloat());
      if (!isFast && (!isLate || isDone))
        continue;
      StringRef lacking = hoist(dot);
      changed |= lacking.empty();
      if (isFast && !lacking.empty()) {
        emitError(dot.getLoc(), "`fast_accum` needs ") << lacking;
        return signalPassFailure();
      }
    }
    if (changed)
      eraseDeadCode(kernel);
  }
};
} // namespace
