// A variable's *running values* are all that is computed from it. It is a reduction if each of them
// is either one running value combined with something else, or a choice among running values:
//
//     %top = scf.for ... iter_args(%old = %start) {
//       %new = arith.maximumf %old, %x          combines
//       %kept = arith.select %real, %new, %old  chooses, as do a branch and an inner loop
//       scf.yield %kept
//     }

#include "gemmc/Analysis/Reductions.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace gemmc;
using tile::Combiner;

/// How the owner of `use` combines it with its other operands.
static std::optional<Combiner> getCombiner(OpOperand &use) {
  using Result = std::optional<Combiner>;
  auto sumIf = [](bool holds) { return holds ? Result(Combiner::Sum) : std::nullopt; };
  bool isLast = &use == &use.getOwner()->getOpOperands().back();
  return llvm::TypeSwitch<Operation *, Result>(use.getOwner())
      .Case<arith::AddFOp, arith::AddIOp>([](auto) { return Combiner::Sum; })
      .Case<arith::SubFOp, arith::SubIOp>([&](auto) { return sumIf(!isLast); })
      .Case<math::FmaOp, tile::DotOp, tile::ScaledDotOp>([&](auto) { return sumIf(isLast); })
      .Case<arith::MaximumFOp, arith::MaxSIOp>([](auto) { return Combiner::Max; })
      .Case<arith::MinimumFOp, arith::MinSIOp>([](auto) { return Combiner::Min; })
      .Default([](Operation *) { return std::nullopt; });
}

/// The values among which `value` is a choice; none if it is computed.
static SmallVector<Value, 2> getAlternatives(Value value) {
  if (auto select = value.getDefiningOp<arith::SelectOp>())
    return {select.getTrueValue(), select.getFalseValue()};
  auto result = dyn_cast<OpResult>(value);
  if (auto branch = value.getDefiningOp<scf::IfOp>())
    return {branch.thenYield().getOperand(result.getResultNumber()),
            branch.elseYield().getOperand(result.getResultNumber())};
  auto loop =
      dyn_cast<scf::ForOp>(result ? result.getOwner() : value.getParentBlock()->getParentOp());
  if (!loop)
    return {};
  BlockArgument carried =
      result ? loop.getTiedLoopRegionIterArg(result) : cast<BlockArgument>(value);
  return {loop.getTiedLoopInit(carried)->get(), loop.getTiedLoopYieldedValue(carried)->get()};
}

std::optional<Reduction> gemmc::findReduction(scf::ForOp loop, BlockArgument carried) {
  Type element = getElementTypeOrSelf(carried);
  if (!isa<TensorType>(carried.getType()) || !(element.isF32() || element.isInteger(32)))
    return std::nullopt;
  llvm::SetVector<Value> running;
  running.insert(carried);
  std::optional<Combiner> combiner;
  bool isOnlyDots = true;
  for (size_t next = 0; next < running.size(); ++next)
    for (OpOperand &use : Value(running[next]).getUses()) {
      Operation *op = use.getOwner();
      if (op == loop.getBody()->getTerminator()) {
        if (&use != loop.getTiedLoopYieldedValue(carried))
          return std::nullopt;
        continue;
      }
      isOnlyDots &= op->hasTrait<tile::Dot>();
      if (isa<scf::YieldOp>(op)) {
        running.insert(op->getParentOp()->getResult(use.getOperandNumber()));
        // An inner loop may hand it to another of its variables.
        if (auto inner = dyn_cast<scf::ForOp>(op->getParentOp()))
          running.insert(inner.getRegionIterArg(use.getOperandNumber()));
        continue;
      }
      if (auto inner = dyn_cast<scf::ForOp>(op)) {
        running.insert(inner.getTiedLoopRegionIterArg(&use));
        running.insert(inner.getTiedLoopResult(&use));
        continue;
      }
      if (!isa<arith::SelectOp>(op)) {
        std::optional<Combiner> own = getCombiner(use);
        if (!own || combiner.value_or(*own) != *own)
          return std::nullopt;
        combiner = own;
      }
      running.insert(op->getResult(0));
    }

  auto isRunning = [&](Value value) { return running.contains(value); };
  auto keepsOneCopy = [&](Value value) {
    SmallVector<Value, 2> alternatives = getAlternatives(value);
    return alternatives.empty()
               ? llvm::count_if(value.getDefiningOp()->getOperands(), isRunning) == 1
               : llvm::all_of(alternatives, isRunning);
  };
  if (!combiner || !isRunning(loop.getTiedLoopYieldedValue(carried)->get()) ||
      !llvm::all_of(llvm::drop_begin(running), keepsOneCopy))
    return std::nullopt;
  return Reduction{*combiner, isOnlyDots};
}

static arith::AtomicRMWKind getKind(Combiner combiner, Type tile) {
  using enum arith::AtomicRMWKind;
  bool isFloat = getElementTypeOrSelf(tile).isF32();
  if (combiner == Combiner::Sum)
    return isFloat ? addf : addi;
  if (combiner == Combiner::Max)
    return isFloat ? maximumf : maxs;
  return isFloat ? minimumf : mins;
}

TypedAttr gemmc::getIdentity(Combiner combiner, Type tile) {
  OpBuilder builder(tile.getContext());
  Attribute element = arith::getIdentityValueAttr(
      getKind(combiner, tile), getElementTypeOrSelf(tile), builder, builder.getUnknownLoc());
  return DenseElementsAttr::get(cast<ShapedType>(tile), element);
}

Value gemmc::combine(ImplicitLocOpBuilder &builder, Combiner combiner, Value a, Value b) {
  return arith::getReductionOp(getKind(combiner, a.getType()), builder, builder.getLoc(), a, b);
}
