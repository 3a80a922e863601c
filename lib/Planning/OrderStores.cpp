// Makes the later of two stores to an element win, as it does in the author's Python.
// Needs: stores planned, one sequential program. Leaves: a pipe.barrier before each store that
// could otherwise overtake an earlier access of its own item. Refuses: nothing.
//
// Different threads, or TMA, may store the same element in two statements or in two iterations:
//
//     tile.store %tile, %out[%m, %c0]           tile.store %tile, %out[%m, %c0]
//     tile.store %column, %out[%m, %c0]    =>   pipe.barrier
//                                               tile.store %column, %out[%m, %c0]
//
// A barrier stands outside every loop whose own iterations need none. Stores that are proved apart,
// or that store one constant, need none at all.
//
// A TMA store that can overtake only earlier iterations of one loop skips its barrier in the first.
// Such a loop often runs just once, and the barrier would make all warpgroups store their tiles at
// the same time, with no MMA running.

#include "Overlaps.h"
#include "Rewriting.h"

namespace gemmc {
#define GEN_PASS_DEF_ORDERSTORES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// A store gets a barrier rather than be compared with more accesses than this, which keeps the
/// pass linear in the length of a kernel.
static constexpr int64_t kMaxComparisons = 512;

static bool isStore(Operation *op) { return isa<tile::StoreOpInterface>(op); }

/// The view that `op` accesses; null for any other operation.
static Value getView(Operation *op) {
  auto access = dyn_cast<tile::ViewAccessOpInterface>(op);
  return access ? Value(access.getView()) : nullptr;
}

static Value getStored(Operation *store) { return cast<tile::StoreOpInterface>(store).getValue(); }

/// The one number that `store` writes everywhere; null if there is none.
static Attribute getStoredConstant(Operation *store) {
  Value tile = getStored(store);
  while (isa_and_nonnull<tile::SliceOp, tile::BroadcastOp>(tile.getDefiningOp()))
    tile = tile.getDefiningOp()->getOperand(0);
  SplatElementsAttr constant;
  return matchPattern(tile, m_Constant(&constant)) ? constant.getSplatValue<Attribute>() : nullptr;
}

namespace {
/// Searches backwards from a store, as far as the nearest barrier that it always passes.
class Search {
public:
  Search(Operation *store, bool usesTma, Overlaps &overlaps)
      : store(store), usesTma(usesTma), overlaps(overlaps) {}

  struct Need {
    /// The operation before which the store needs a barrier; null if it needs none.
    Operation *place = nullptr;
    /// A loop whose first iteration does not need it.
    scf::ForOp exceptFirstOf = nullptr;
  };

  Need run() {
    Operation *place = store;
    Need carried;
    // One barrier that always runs serves for a conflict further out, too.
    auto always = [&] { return Need{carried.place ? carried.place : place}; };
    for (Operation *op = store;; op = op->getParentOp()) {
      for (Operation *earlier = op->getPrevNode(); earlier; earlier = earlier->getPrevNode()) {
        if (isBarrier(earlier))
          return carried;
        if (holdsConflict(earlier, nullptr))
          return always();
      }
      Operation *parent = op->getParentOp();
      if (isWorkLoop(parent))
        return carried;
      if (auto loop = dyn_cast<scf::ForOp>(parent)) {
        if (holdsConflict(loop, loop)) {
          if (carried.place || !usesTma || loop->hasAttr(tile::kWhileAttr))
            return always();
          carried = {place, loop};
        }
        place = loop;
      }
    }
  }

private:
  bool isBarrier(Operation *op) const {
    if (auto barrier = dyn_cast<BarrierOp>(op))
      return barrier.getAfterTmaStores() || !usesTma;
    return isa<ShareOp>(op) && !usesTma;
  }

  /// Whether an access in `root` must come first. With `across`, it is of an earlier iteration.
  bool holdsConflict(Operation *root, scf::ForOp across) {
    auto conflicts = [&](Operation *other) {
      if (getView(other) != getView(store))
        return false;
      if (++comparisons > kMaxComparisons)
        return true;
      if (!(across ? overlaps.mayOverlapAcross(other, store, across)
                   : overlaps.mayOverlap(other, store)))
        return false;
      // An update in place cannot overtake its own load.
      if (!isStore(other))
        return !overlaps.haveSameElements(other, store) ||
               !dependsOn(getStored(store), [&](Operation *op) { return op == other; });
      // The emulator allows equal values only where nothing is loaded.
      return !getStoredConstant(store) || getStoredConstant(store) != getStoredConstant(other) ||
             llvm::any_of(getView(store).getUsers(), llvm::IsaPred<tile::LoadOp>);
    };
    auto visit = [&](Operation *op) { return WalkResult(failure(conflicts(op))); };
    return root->walk(visit).wasInterrupted();
  }

  Operation *store;
  bool usesTma;
  Overlaps &overlaps;
  int64_t comparisons = 0;
};

struct OrderStores : gemmc::impl::OrderStoresBase<OrderStores> {
  void runOnOperation() override {
    WorkOp work = getWorkLoop(getOperation());
    // A loop with results has had its epilogue moved, after this pass.
    if (!work || work.getNumResults() > 0)
      return;
    DenseSet<Value> storedByTma;
    work.walk([&](StagedStoreOp store) {
      if (store.getMap())
        storedByTma.insert(store.getView());
    });
    Overlaps overlaps;
    for (Operation *store : collect<tile::StoreOpInterface>(work)) {
      // Atomics need no order among themselves, and are proved apart from all else.
      if (isa<tile::AtomicOp>(store))
        continue;
      bool usesTma = storedByTma.contains(getView(store));
      auto [place, loop] = Search(store, usesTma, overlaps).run();
      if (!place)
        continue;
      ImplicitLocOpBuilder builder(store->getLoc(), place);
      if (loop) {
        Value isLater = Int(builder, loop.getLowerBound()) < loop.getInductionVar();
        builder.setInsertionPointToStart(scf::IfOp::create(builder, isLater).thenBlock());
      }
      BarrierOp::create(builder, usesTma);
      ++barriers;
      explain(store,
              "a barrier keeps this store to `{0}` after earlier accesses that it may overlap",
              tile::Argument(getView(store)).getName());
    }
  }
};
} // namespace
