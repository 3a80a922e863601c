// Stores each tile under the first MMAs of the next, so that the tensor cores do not wait for it.
//
//     pipe.work %item {                  %last = pipe.work %item iter_args(%old) {
//       %sum = scf.for %k = 0 {            start MMA; store %old; await MMA     (peeled: %k = 0)
//         start MMA; await MMA      =>     %sum = scf.for %k = 1 { start MMA; await MMA }
//       }                                  pipe.yield %sum
//       store %sum                       }
//     }                                  store %last
//
// Needs: stores planned, one sequential program.
// Leaves: a work loop that carries its sums into the next item, whose first iteration is peeled,
// and one more epilogue after the loop.
// Refuses: a requested overlap where the epilogue cannot move.
//
// A scaled dot's MMA writes only a partial sum. Each piece of the old tile can therefore stay in
// its registers until that piece's first promotion, and the overlap costs no registers.
//
// An epilogue may combine the sums with something that cannot move, such as a bias that comes
// through a ring. That step then stays in its own item, and its result is carried in place of the
// sums.

#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Liveness.h"

#include "llvm/ADT/SetVector.h"

namespace gemmc {
#define GEN_PASS_DEF_OVERLAPEPILOGUE
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

namespace {
/// The box of `whole` that a chain of slices takes.
struct Part {
  Value whole;
  Coordinates offsets, shape;

  explicit Part(Value value) : whole(value), shape(tile::getShape(value.getType())) {
    offsets.assign(shape.size(), 0);
    while (auto slice = whole.getDefiningOp<tile::SliceOp>()) {
      offsets[slice.getDim()] += slice.getOffset();
      whole = slice.getSource();
    }
  }

  bool overlaps(const Part &other) const {
    for (size_t dim = 0; dim < shape.size(); ++dim)
      if (offsets[dim] >= other.offsets[dim] + other.shape[dim] ||
          other.offsets[dim] >= offsets[dim] + shape[dim])
        return false;
    return true;
  }
};

class Overlapper {
public:
  Overlapper(WorkOp work, scf::ForOp main) : work(work), main(main) {}

  /// Why the epilogue cannot move; empty if it can.
  StringRef analyze() {
    if (main.getOps<MmaStartOp>().empty())
      return "the last loop has no MMA outside its inner loops and branches";
    if (!makesATrip(main))
      return "the last loop may have no iterations";
    for (Operation *op = main->getNextNode(); op; op = op->getNextNode()) {
      if (isa<tile::StoreOpInterface>(op))
        stores.push_back(op);
      else if (op->getNumRegions() > 0 || isa<MmaStartOp>(op))
        return "the epilogue has loops, branches or MMAs";
      else if (isa<BarrierOp>(op))
        return "the epilogue's stores must keep their order with other accesses";
    }
    if (stores.empty())
      return "nothing is stored after the last loop";
    SetVector<Value> needed;
    for (Operation *store : stores)
      needed.insert_range(store->getOperands());
    for (size_t next = 0; next < needed.size(); ++next) {
      Value value = needed[next];
      if (work.isDefinedOutsideOfLoop(value))
        continue;
      Operation *op = value.getDefiningOp();
      if (!op || op == main || (canMove(op) && mustStay(op)))
        carried.push_back(value);
      else if (canMove(op))
        needed.insert_range(op->getOperands());
      else
        return "the epilogue needs more than the loop's sums";
    }
    auto countRegisters = [](ValueRange values) {
      int64_t registers = 0;
      for (Type type : llvm::make_filter_range(values.getTypes(), llvm::IsaPred<TensorType>))
        registers += getRegisterCount(type);
      return registers;
    };
    if (countRegisters(carried) > countRegisters(main.getResults()))
      return "the epilogue needs more than the loop's sums";
    return "";
  }

  /// Whether the MMAs write partial sums, or there is room for a second set of sums. With
  /// `withLoads`, there must also be room for what the epilogue loads, such as a bias.
  bool fitsInRegisters(bool withLoads) {
    func::FuncOp kernel = tile::getKernel(work);
    int64_t need = Liveness(kernel).getSumPeak().registers + kSpareRegisters;
    for (MmaStartOp mma : main.getOps<MmaStartOp>())
      need += mma.getAcc() ? getRegisterCount(mma.getType()) : 0;
    int64_t loaded = 0;
    for (Operation *store : withLoads ? ArrayRef(stores) : ArrayRef<Operation *>())
      loaded = std::max(loaded, countLoadedRegisters(store));
    need += loaded;
    return need <=
           RegisterPlan::get(getTarget(kernel), tile::Schedule::of(kernel), 4, need).consumer;
  }

  void rewrite() {
    SmallVector<MmaStartOp> hosts =
        llvm::map_to_vector(stores, [&](Operation *store) { return findHost(store); });

    IRRewriter rewriter(work);
    ImplicitLocOpBuilder builder(work.getLoc(), work);
    SmallVector<Value> initial{Int(builder, 0, /*bits=*/1)}, next{Int(builder, 1, /*bits=*/1)};
    for (Value value : carried) {
      initial.push_back(arith::ConstantOp::create(builder, builder.getZeroAttr(value.getType())));
      next.push_back(value);
    }
    Value oldPosition = work.getItem();
    size_t position = llvm::find(carried, oldPosition) - carried.begin();
    work = cast<WorkOp>(*work.replaceWithAdditionalYields(
        rewriter, initial, /*replaceInitOperandUsesInLoop=*/false,
        [&](OpBuilder &, Location, ArrayRef<BlockArgument>) { return next; }));
    if (position < carried.size())
      carried[position] = work.getItem();

    builder.setInsertionPoint(main);
    IRMapping peeled;
    SmallVector<Value> sums =
        cloneIteration(builder, main, main.getLowerBound(), main.getInitArgs(), peeled);
    main.setLowerBound(Int(builder, main.getLowerBound()) + main.getStep());
    main.getInitArgsMutable().assign(sums);

    IRMapping previous, last;
    previous.map(carried, work.getRegionIterArgs().drop_front());
    for (MmaStartOp mma : main.getOps<MmaStartOp>()) {
      builder.setInsertionPointAfter(peeled.lookup(mma.getOperation()));
      for (auto [store, host] : llvm::zip_equal(stores, hosts))
        if (host == mma)
          restrictStore(cast<tile::StoreOpInterface>(remake(builder, store, previous)),
                        work.getRegionIterArgs().front());
    }
    last.map(carried, work.getResults().drop_front());
    builder.setInsertionPointAfter(work);
    for (Operation *store : stores) {
      restrictStore(cast<tile::StoreOpInterface>(remake(builder, store, last)), work.getResult(0));
      store->erase();
    }
    eraseDeadCode(work);
  }

private:
  bool canMove(Operation *op) { return isMovable(op) || canLoadAgain(op); }

  /// What a value is computed from, within the item.
  struct Origins {
    bool sums = false, immovable = false;
  };

  Origins getOrigins(Value value) {
    Operation *op = value.getDefiningOp();
    if (!op || work.isDefinedOutsideOfLoop(value))
      return {};
    if (op == main || !canMove(op))
      return {op == main, op != main};
    if (auto found = origins.find(op); found != origins.end())
      return found->second;
    Origins all;
    for (Value operand : op->getOperands()) {
      Origins own = getOrigins(operand);
      all = {all.sums || own.sums, all.immovable || own.immovable};
    }
    return origins[op] = all;
  }

  /// Whether `op` combines the sums with something that only its own item has.
  bool mustStay(Operation *op) {
    return getOrigins(op->getResult(0)).sums && llvm::any_of(op->getOperands(), [&](Value operand) {
             Origins own = getOrigins(operand);
             return own.immovable && !own.sums;
           });
  }

  /// Whether `op` loads a tile to be updated, and no store can come between it and the epilogue.
  bool canLoadAgain(Operation *op) {
    return isa<tile::LoadOp>(op) &&
           (main->isBeforeInBlock(op) || collect<tile::StoreOpInterface>(work).size() == 1);
  }

  int64_t countLoadedRegisters(Operation *store) {
    int64_t registers = 0;
    SetVector<Value> needed(store->operand_begin(), store->operand_end());
    for (size_t next = 0; next < needed.size(); ++next) {
      Operation *op = needed[next].getDefiningOp();
      if (!op || llvm::is_contained(carried, needed[next]) || !work->isAncestor(op))
        continue;
      registers += isa<tile::LoadOp>(op) ? getRegisterCount(needed[next].getType()) : 0;
      needed.insert_range(op->getOperands());
    }
    return registers;
  }

  Operation *remake(OpBuilder &builder, Operation *op, IRMapping &mapping) {
    for (Value operand : op->getOperands())
      if (!mapping.contains(operand) && !work.isDefinedOutsideOfLoop(operand))
        remake(builder, operand.getDefiningOp(), mapping);
    return builder.clone(*op, mapping);
  }

  /// The parts of the loop's sums that a store reads.
  SmallVector<Part> getPartsRead(Operation *store) {
    SmallVector<Part> parts;
    SetVector<Value> needed(store->operand_begin(), store->operand_end());
    for (size_t next = 0; next < needed.size(); ++next) {
      Part part(needed[next]);
      Operation *op = part.whole.getDefiningOp();
      if (op == main)
        parts.push_back(part);
      else if (op && work->isAncestor(op))
        needed.insert_range(op->getOperands());
    }
    return parts;
  }

  /// The first MMA whose promotion replaces something that `store` reads.
  MmaStartOp findHost(Operation *store) {
    SmallVector<Part> read = getPartsRead(store);
    auto replacesPartRead = [&](Value operand) {
      Part replaced(operand);
      auto sum = dyn_cast<BlockArgument>(replaced.whole);
      return sum && sum.getOwner() == main.getBody() && llvm::any_of(read, [&](const Part &part) {
               return part.whole == main.getTiedLoopResult(sum) && part.overlaps(replaced);
             });
    };
    MmaStartOp latest;
    for (Operation &op : *main.getBody()) {
      if (auto mma = dyn_cast<MmaStartOp>(op))
        latest = mma;
      if (latest && !isa<tile::SliceOp>(op) && llvm::any_of(op.getOperands(), replacesPartRead))
        return latest;
    }
    return *main.getOps<MmaStartOp>().begin();
  }

  WorkOp work;
  scf::ForOp main;
  DenseMap<Operation *, Origins> origins;
  SmallVector<Operation *> stores;
  /// What the epilogue needs from its own item: the item's number, and the loop's sums or what
  /// they have become.
  SmallVector<Value> carried;
};

struct OverlapEpilogue : gemmc::impl::OverlapEpilogueBase<OverlapEpilogue> {
  void runOnOperation() override {
    WorkOp work = getWorkLoop(getOperation());
    if (!work || work.getNumResults() > 0 || tile::Schedule::of(work).overlapEpilogue == false)
      return;
    SmallVector<scf::ForOp> loops(work.getOps<scf::ForOp>());
    Overlapper overlapper(work, loops.empty() ? nullptr : loops.back());
    StringRef obstacle = loops.empty() ? "the item has no loop" : overlapper.analyze();
    bool isRequested = tile::Schedule::requested(work).overlapEpilogue.has_value();
    if (obstacle.empty() && !overlapper.fitsInRegisters(/*withLoads=*/false))
      obstacle = "the old and new sums do not both fit in registers";
    // That is an estimate, so ptxas may still judge a request.
    if (obstacle.empty() && !isRequested && !overlapper.fitsInRegisters(/*withLoads=*/true))
      obstacle = "what the epilogue loads does not fit in registers beside the MMAs";
    if (!obstacle.empty() && isRequested) {
      refuse(work, Refusal::ofField("overlap_epilogue"))
          << "`overlap_epilogue` cannot be met: " << obstacle;
      return signalPassFailure();
    }
    tile::Schedule chosen = tile::Schedule::chosenFor(work);
    chosen.overlapEpilogue = obstacle.empty();
    chosen.attachTo(work);
    if (!obstacle.empty())
      return explain(work, "overlap_epilogue = false: {0}", obstacle);
    explain(work, "overlap_epilogue = true: each tile is stored under the next one's first MMAs");
    overlapper.rewrite();
  }
};
} // namespace
