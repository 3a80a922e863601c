#include "Races.h"

#include "Overlaps.h"
#include "Rewriting.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

using namespace gemmc;

/// Every value that is computed from `source`, through operands, variables, bounds and conditions.
static DenseSet<Value> findComputedFrom(Value source) {
  SetVector<Value> reached;
  reached.insert(source);
  for (size_t next = 0; next < reached.size(); ++next)
    for (OpOperand &use : reached[next].getUses()) {
      Operation *user = use.getOwner();
      bool yields = isa<scf::YieldOp>(user);
      auto loop = dyn_cast<scf::ForOp>(yields ? user->getParentOp() : user);
      if (yields) {
        reached.insert(user->getParentOp()->getResult(use.getOperandNumber()));
        if (loop)
          reached.insert(loop.getRegionIterArg(use.getOperandNumber()));
      } else if (loop && loop.getTiedLoopResult(&use)) {
        reached.insert(loop.getTiedLoopResult(&use));
        reached.insert(loop.getTiedLoopRegionIterArg(&use));
      } else {
        reached.insert_range(user->getResults());
        if (loop)
          reached.insert_range(loop.getBody()->getArguments());
      }
    }
  return {reached.begin(), reached.end()};
}

/// Whether only the consumer's threads need what `load` gives, and only to store it.
static bool servesOnlyStores(tile::LoadOp load) {
  auto mayLeaveConsumer = [](Operation *user) {
    return user->getNumRegions() > 0 ||
           isa<tile::LoadOp, tile::DotOp, tile::ScaledDotOp, tile::DotStartOp>(user);
  };
  return llvm::none_of(findComputedFrom(load), [&](Value value) {
    return llvm::any_of(value.getUsers(), mayLeaveConsumer);
  });
}

namespace {
/// What a kernel does to one view.
struct Accesses {
  SmallVector<tile::LoadOp> loads;
  SmallVector<tile::StoreOp> stores;
  SmallVector<tile::AtomicOp> atomics;
};

class Checker {
public:
  explicit Checker(func::FuncOp kernel) : kernel(kernel) {
    kernel.walk<WalkOrder::PreOrder>([&](Operation *op) {
      if (auto load = dyn_cast<tile::LoadOp>(op))
        views[load.getView()].loads.push_back(load);
      else if (auto store = dyn_cast<tile::StoreOp>(op))
        views[store.getView()].stores.push_back(store);
      else if (auto atomic = dyn_cast<tile::AtomicOp>(op))
        views[atomic.getView()].atomics.push_back(atomic);
      programOrder.try_emplace(op, programOrder.size());
    });
  }

  LogicalResult run() {
    // Planning cuts and moves updates that this has already accepted.
    bool isPlanned = !kernel.getOps<pipe::GridOp>().empty();
    for (auto &[view, accesses] : views)
      for (tile::LoadOp load : accesses.loads)
        if (!(isPlanned && load.getTransfer()) && failed(checkLoad(load, accesses.stores)))
          return failure();
    for (auto &[view, accesses] : views)
      for (tile::AtomicOp atomic : accesses.atomics)
        if (!isPlanned && failed(checkAtomic(atomic, accesses)))
          return failure();
    for (tile::WorkOp work : kernel.getOps<tile::WorkOp>())
      for (BlockArgument position : work.getBody()->getArguments())
        if (failed(checkAxis(work, position)))
          return failure();
    return success();
  }

private:
  /// Why `load` could see some of what `store` writes in the same item; empty if it cannot.
  StringRef findHazard(tile::LoadOp load, tile::StoreOp store) {
    for (Operation *loop = getEnclosingLoop(load); loop && !isWorkLoop(loop);
         loop = getEnclosingLoop(loop))
      if (loop->isAncestor(store) && overlaps.mayOverlapAcross(load, store, cast<scf::ForOp>(loop)))
        return "an earlier iteration of the loop may store what this one loads; keep the tile in a "
               "variable, and store it after the loop";
    if (!overlaps.mayOverlap(load, store))
      return "";
    if (programOrder.at(store) < programOrder.at(load))
      return "the load comes after it; use the value that was stored";
    // A tile of a written view stays in the consumer, but each role loads the scalars that it
    // needs.
    if (!isa<TensorType>(load.getType()) && !servesOnlyStores(load))
      return "the old value also steers a load, a dot, a loop or a branch, which may run after the "
             "store; store to another tensor";
    if (overlaps.haveSameElements(load, store))
      updates.insert(store);
    return "";
  }

  LogicalResult checkLoad(tile::LoadOp load, ArrayRef<tile::StoreOp> stores) {
    // An item owns the elements that it stores. Any others may be stored by another item.
    bool isOwned = llvm::any_of(stores, [&](tile::StoreOp store) {
      return overlaps.haveSameElements(load, store) && getWork(load) == getWork(store);
    });
    for (tile::StoreOp store : stores) {
      if (!overlaps.mayEverOverlap(load, store, getWork(store)))
        continue;
      StringRef hazard = isOwned ? findHazard(load, store)
                                 : "an item may load a tensor that the kernel writes only with the "
                                   "indices of one of its own stores; store to another tensor";
      if (hazard.empty())
        continue;
      InFlightDiagnostic error = load.emitError("this load of `")
                                 << tile::Argument(load.getView()).getName()
                                 << "` could race with a store to it";
      error.attachNote(store.getLoc()) << "the store is here, and " << hazard;
      return error;
    }
    return success();
  }

  /// Atomics of one kind give the same result in any order. No other access would.
  LogicalResult checkAtomic(tile::AtomicOp atomic, const Accesses &accesses) {
    SmallVector<Operation *> others(accesses.loads.begin(), accesses.loads.end());
    llvm::append_range(others, accesses.stores);
    llvm::copy_if(accesses.atomics, std::back_inserter(others), [&](tile::AtomicOp other) {
      return other.getCombiner() != atomic.getCombiner();
    });
    for (Operation *other : others) {
      if (!overlaps.mayEverOverlap(atomic, other, getWork(atomic)))
        continue;
      InFlightDiagnostic error = atomic.emitError("this atomic on `")
                                 << tile::Argument(atomic.getView()).getName()
                                 << "` could race with "
                                 << (isa<tile::LoadOp>(other)    ? "a load of it"
                                     : isa<tile::StoreOp>(other) ? "a store to it"
                                                                 : "an atomic of another kind");
      error.attachNote(other->getLoc()) << "that is here; move it to a `work` loop of its own";
      return error;
    }
    return success();
  }

  /// Looks for a store at which neighbours along one axis of the work are sure to collide.
  LogicalResult checkAxis(tile::WorkOp work, BlockArgument position) {
    Value count = work.getCounts()[position.getArgNumber()];
    std::optional<int64_t> items = getConstantIntValue(count);
    // A trace with open sizes is followed by one with the sizes chosen.
    if (items.value_or(2) < 2 || dependsOn(count, llvm::IsaPred<tile::OpenSizeOp>))
      return success();
    DenseSet<Value> moving = findComputedFrom(position);
    auto moves = [&](Value value) { return value && moving.contains(value); };
    auto isSelective = [&](tile::StoreOp store) {
      for (Operation *parent = store->getParentOp(); parent != work; parent = parent->getParentOp())
        if (moves(isa<scf::IfOp>(parent) ? parent->getOperand(0)
                                         : parent->getRegion(0).getArgument(0)))
          return true;
      return moves(store.getWhen()) || moves(store.getUntil());
    };
    for (tile::StoreOp store : collect<tile::StoreOp>(work)) {
      bool collides = updates.contains(store)
                          ? overlaps.overlapsItsNeighbour(store, position, moving)
                          : moves(store.getValue()) && llvm::none_of(store.getIndices(), moves);
      if (!collides || isSelective(store))
        continue;
      InFlightDiagnostic diagnostic = items ? store.emitError() : store.emitWarning();
      diagnostic << "items of work "
                 << (updates.contains(store) ? "update" : "store their values to")
                 << " the same elements of `" << tile::Argument(store.getView()).getName()
                 << "` here, which is a race" << (items ? "" : " unless there is only one")
                 << ": the indices do not separate the items along axis " << position.getArgNumber()
                 << " of the work loop. Loop over that axis with `steps` and store once, or give "
                    "each item elements of its own";
      diagnostic.attachNote(work.getLoc()) << "the work loop is here";
      if (items)
        return failure();
    }
    return success();
  }

  static Operation *getWork(Operation *op) {
    do
      op = getEnclosingLoop(op);
    while (op && !isWorkLoop(op));
    return op;
  }

  func::FuncOp kernel;
  Overlaps overlaps;
  llvm::MapVector<Value, Accesses> views;
  DenseMap<Operation *, size_t> programOrder;
  /// The stores that replace what their item has loaded.
  DenseSet<Operation *> updates;
};
} // namespace

LogicalResult gemmc::checkRaces(func::FuncOp kernel) { return Checker(kernel).run(); }
