// Gives each TMA copy a tensor map: its boxes, their order and their swizzle.
//
//                                         %map = pipe.tensor_map %a order [1, 0] box [128, 128] ...
//     pipe.copy tma %a[%m, %k] to %x  =>  pipe.copy tma %a[%m, %k] map %map to %x
//
// Needs: rings formed.
// Leaves: a `map` on every tma, multicast and dsm copy.
// Refuses: a hand-written copy that TMA cannot make.

#include "Rewriting.h"
#include "TensorMaps.h"

namespace gemmc {
#define GEN_PASS_DEF_PLANTMA
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

Value gemmc::getTensorMap(Operation *user, Value view, const TensorMapPlan &plan, int64_t swizzle) {
  func::FuncOp kernel = tile::getKernel(user);
  for (TensorMapOp map : kernel.getOps<TensorMapOp>())
    if (map.getView() == view && map.getOrder() == ArrayRef(plan.order) &&
        map.getBox() == ArrayRef(plan.box) && int64_t(map.getSwizzle()) == swizzle &&
        map->isBeforeInBlock(kernel.front().findAncestorOpInBlock(*user)))
      return map;
  explain(user, "`{0}` has a tensor map with boxes of [{1}] and a swizzle of {2} bytes",
          tile::Argument(view).getName(), llvm::iterator_range(plan.box), swizzle);
  auto builder = ImplicitLocOpBuilder::atBlockBegin(user->getLoc(), &kernel.front());
  return TensorMapOp::create(builder, view, plan.order, plan.box, swizzle);
}

namespace {
struct PlanTma : gemmc::impl::PlanTmaBase<PlanTma> {
  void runOnOperation() override {
    SmallVector<int64_t> cluster = tile::Schedule::of(getOperation()).cluster;
    for (CopyOp copy : collect<CopyOp>(getOperation())) {
      if (!copy.usesTma() || copy.getMap())
        continue;
      BufferType buffer = copy.getBuffer().getType();
      int64_t ctas = copy.getAxis() ? cluster[*copy.getAxis()] : 1;
      llvm::Expected<TensorMapPlan> plan =
          planTensorMap(copy.getAccess(), buffer, ctas, /*isStore=*/false);
      if (!plan) {
        copy.emitError("TMA cannot load `")
            << tile::Argument(copy.getView()).getName() << "`: " << toString(plan.takeError());
        return signalPassFailure();
      }
      copy.getMapMutable().assign(getTensorMap(copy, copy.getView(), *plan, buffer.getSwizzle()));
    }
  }
};
} // namespace
