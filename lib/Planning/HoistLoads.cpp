// Issues a kernel's direct loads together, so that it waits for memory once and not once for each.
//
//     %x = tile.load %rows[...]                  %x = tile.load %rows[...]
//     tile.store ...                       =>    %gain = tile.load %gains[...]
//     %sums = pipe.share ...                     pipe.anchor
//     %gain = tile.load %gains[...]              tile.store ...
//                                                %sums = pipe.share ...
//
// Needs: stores planned and ordered, one sequential program.
// Leaves: as many loads ahead of the stores and barriers of their block as the registers allow.
// Refuses: nothing.
//
// ptxas moves no load above a barrier, or above a store that might overlap it. It does move loads
// down past the stores of an update in place, where each then waits for the one before, and the
// anchor prevents that. A kernel with MMAs is left alone, as its sums need the registers.

#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Liveness.h"

#include "llvm/ADT/SetVector.h"

namespace gemmc {
#define GEN_PASS_DEF_HOISTLOADS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// Narrow elements stay packed until they are used.
static int64_t countWords(tile::LoadOp load) {
  return llvm::divideCeil(getRegisterCount(load.getType()) * tile::getElementBytes(load.getType()),
                          4);
}

/// Returns how many loads moved. `spare` is in registers.
static int64_t hoistLoads(Block &block, int64_t spare) {
  // The first operation, since the last loop or branch, that no load would pass by itself.
  Operation *fence = nullptr;
  DenseSet<Value> loaded, stored;
  SetVector<Operation *> anchored;
  int64_t moved = 0;
  for (Operation &op : llvm::make_early_inc_range(block.without_terminator())) {
    auto load = dyn_cast<tile::LoadOp>(op);
    if (op.getNumRegions() > 0) {
      fence = nullptr;
    } else if (load && isa<TensorType>(load.getType())) {
      loaded.insert(load.getView());
      if (fence && countWords(load) <= spare && !stored.contains(load.getView()) &&
          succeeded(hoistAbove(&op, fence))) {
        spare -= countWords(load);
        anchored.insert(fence);
        ++moved;
      }
    } else if (!load && !isMemoryEffectFree(&op)) {
      fence = fence ? fence : &op;
      if (auto store = dyn_cast<tile::StoreOpInterface>(op);
          store && stored.insert(store.getView()).second && loaded.contains(store.getView()))
        anchored.insert(fence);
    }
  }
  for (Operation *op : anchored) {
    OpBuilder builder(op);
    AnchorOp::create(builder, op->getLoc());
  }
  return moved;
}

namespace {
struct HoistLoads : gemmc::impl::HoistLoadsBase<HoistLoads> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    WorkOp work = getWorkLoop(kernel);
    if (!work || contains<MmaStartOp, AnchorOp, CopyOp>(kernel) ||
        tile::fallsBack(kernel, tile::Fallback::LateLoads))
      return;
    int64_t limit = RegisterPlan::get(getTarget(kernel), tile::Schedule::of(kernel),
                                      /*producerWarps=*/0, /*wanted=*/0)
                        .consumer;
    int64_t spare = limit - Liveness(kernel).getPeak().registers - kSpareRegisters;
    if (spare < 0)
      return;
    int64_t moved = 0;
    work.walk([&](Block *block) { moved += hoistLoads(*block, spare); });
    hoisted += moved;
    if (moved > 0)
      explain(work, "{0} load(s) move ahead of stores and barriers, to be in flight together",
              moved);
  }
};
} // namespace
