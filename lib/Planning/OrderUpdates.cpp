// Keeps an update in place from overwriting elements that another thread has yet to load. That can
// happen where the load and the store have different layouts, or where threads hold copies.
//
//     %old = tile.load %y[%m]                  %old = tile.load %y[%m]
//     tile.store %new, %y[%m]             =>   pipe.barrier
//                                              tile.store %new, %y[%m]
//
// Needs: layouts assigned, stores planned.
// Leaves: a pipe.barrier before each such store. No later pass makes warps wait for each other, so
// this also settles the `owners` of split sums.

#include "Rewriting.h"
#include "SumOwners.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Transfers.h"

namespace gemmc {
#define GEN_PASS_DEF_ORDERUPDATES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static bool needsBarrier(tile::StoreOpInterface store) {
  return getLayoutAttr(store.getValue().getType()) &&
         isReadByOtherThreads(store.getView(), getLayout(store.getValue()),
                              getConsumerWarps(store) * kWarpThreads);
}

void gemmc::chooseSumOwners(func::FuncOp kernel) {
  if (!contains<ClusterSumOp, OwnsSumOp>(kernel))
    return;
  bool warpsMeet = syncsConsumerWarps(kernel) ||
                   llvm::any_of(collect<tile::StoreOpInterface>(kernel), needsBarrier);
  int64_t owners = warpsMeet ? 1 : tile::Schedule::of(kernel).splitK.value_or(1);
  kernel.walk([&](ClusterSumOp sum) { sum.setOwners(owners); });
  kernel.walk([&](OwnsSumOp owns) { owns.setOwners(owners); });
}

static bool followsBarrier(Operation *op) {
  do
    op = op->getPrevNode();
  while (isa_and_nonnull<RecordOp>(op));
  return isa_and_nonnull<BarrierOp>(op);
}

namespace {
struct OrderUpdates : gemmc::impl::OrderUpdatesBase<OrderUpdates> {
  void runOnOperation() override {
    for (auto store : collect<tile::StoreOpInterface>(getOperation())) {
      if (!needsBarrier(store) || followsBarrier(store))
        continue;
      OpBuilder builder(store);
      BarrierOp::create(builder, store.getLoc());
      ++barriers;
    }
    chooseSumOwners(getOperation());
  }
};
} // namespace
