// Steers LLVM and ptxas to keep partial sums in as few registers as planning counted on.
//
//     %f = pipe.mma.start ...                  %f = pipe.mma.start ... {register_set = 0}
//     %part = pipe.mma.await %f           =>   %part = pipe.mma.await %f
//     %sum = math.fma %part, %scale, %acc      %new = math.fma %part, %scale, %acc
//                                              %sum = pipe.pin %new
//
// Needs: layouts assigned, MMAs in their final order.
// Leaves: a pipe.pin on each promotion, and a `register_set` on the MMAs that can take turns in
// one.
//
// An MMA that starts from zero ignores its accumulator. Yet given new registers each time, ptxas
// keeps several sets of them and spills, so the MMA is handed those of an earlier, finished one.
// That in turn fails where part of a partial sum is never used, so the driver can switch it off.

#include "Rewriting.h"

namespace gemmc {
#define GEN_PASS_DEF_PLACESUMS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// Whether the result of `await` is done with before another MMA can start.
static bool isUsedAtOnce(MmaAwaitOp await) {
  size_t uses = llvm::range_size(await->getUses());
  for (Operation *op = await; op && uses > 0; op = op->getNextNode()) {
    if (isa<MmaStartOp>(op) || op->getNumRegions() > 0 || isYield(op))
      return false;
    uses -= llvm::count(op->getOperands(), await.getResult());
  }
  return true;
}

/// Returns how many sets there are.
static size_t assignRegisterSets(func::FuncOp kernel) {
  struct Set {
    /// How many, and of which type.
    std::pair<int64_t, Type> registers;
    /// The MMA that is running in it, if any.
    Operation *user;
  };
  constexpr size_t maxSets = 256;
  SmallVector<Set> sets;
  bool isRotated = contains<AnchorOp>(kernel);
  kernel.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (auto await = dyn_cast<MmaAwaitOp>(op))
      for (Set &set : sets)
        set.user = set.user == await.getMma().getDefiningOp() ? nullptr : set.user;
    auto start = dyn_cast<MmaStartOp>(op);
    if (!start || start.getAcc() || !start->hasOneUse())
      return;
    auto await = dyn_cast<MmaAwaitOp>(*start->user_begin());
    // A rotated loop keeps what it computes from the sum, best in the sum's own registers.
    if (!await || !isUsedAtOnce(await) || isRotated)
      return;
    std::pair registers(getRegisterCount(start.getType()), await.getType().getElementType());
    size_t index =
        llvm::find_if(sets, [&](Set set) { return !set.user && set.registers == registers; }) -
        sets.begin();
    if (index == maxSets)
      return;
    if (index == sets.size())
      sets.emplace_back();
    sets[index] = {registers, start};
    start.setRegisterSet(index);
  });
  return sets.size();
}

/// A sign or a magnitude is only a modifier of the next instruction, unless a pin comes between.
static bool preparesPromotion(Operation *op) {
  return isa_and_nonnull<arith::SIToFPOp, arith::NegFOp, math::AbsFOp>(op);
}

static bool isPromotion(Operation *op) {
  auto isPartialSum = [](Value operand) {
    while (preparesPromotion(operand.getDefiningOp()))
      operand = operand.getDefiningOp()->getOperand(0);
    return operand.getDefiningOp<MmaAwaitOp>() != nullptr;
  };
  return op->hasTrait<OpTrait::Elementwise>() && !preparesPromotion(op) &&
         getElementTypeOrSelf(op->getResult(0)).isF32() &&
         llvm::any_of(op->getOperands(), isPartialSum);
}

namespace {
struct PlaceSums : gemmc::impl::PlaceSumsBase<PlaceSums> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    if (!tile::fallsBack(kernel, tile::Fallback::FreshSums))
      registerSets += assignRegisterSets(kernel);
    if (tile::fallsBack(kernel, tile::Fallback::IsolatedSums)) {
      kernel.walk([](MmaStartOp start) { start.setIsolated(true); });
      kernel.walk([](MmaAwaitOp await) { await.setIsolated(true); });
    }
    for (Operation *op : llvm::filter_to_vector(collect<Operation *>(kernel), isPromotion)) {
      if (op->hasOneUse() && isa<PinOp>(*op->user_begin()))
        continue;
      OpBuilder builder(op->getBlock(), std::next(op->getIterator()));
      auto pin = PinOp::create(builder, op->getLoc(), op->getResult(0));
      op->getResult(0).replaceAllUsesExcept(pin, pin);
    }
  }
};
} // namespace
