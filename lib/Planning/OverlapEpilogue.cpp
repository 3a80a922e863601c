// Stores each tile under the first MMAs of the next, so that the tensor cores do not wait for it.
// Needs: stores planned, one sequential program. Leaves: a work loop that carries its sums into the
// next item, whose first trip is peeled, and one more epilogue after the loop.
// Refuses: a requested overlap where the epilogue cannot move.
//
// A scaled dot's MMA writes only a partial sum. Each piece of the old tile can therefore stay in
// its registers until that piece's first promotion, and the overlap costs no registers.

#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"

#include "llvm/ADT/SetVector.h"

namespace gemmc {
#define GEN_PASS_DEF_OVERLAPEPILOGUE
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static bool isStore(Operation *op) { return isa<tile::StoreOp, StagedStoreOp>(op); }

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
  Overlapper(scf::ForOp work, scf::ForOp main) : work(work), main(main) {}

  /// Why the epilogue cannot move; empty if it can.
  StringRef analyze() {
    if (!makesATrip(main) || main.getOps<MmaStartOp>().empty())
      return "the last loop may start no MMA";
    for (Operation *op = main->getNextNode(); op; op = op->getNextNode()) {
      if (isStore(op))
        stores.push_back(op);
      else if (op->getNumRegions() > 0 || isa<MmaStartOp>(op))
        return "the epilogue has loops, branches or MMAs";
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
      if (op && (isMovable(op) || isa<tile::LoadOp>(op)))
        needed.insert_range(op->getOperands());
      else if (op && op != main)
        return "the epilogue needs more than the loop's sums";
      else
        carried.push_back(value);
    }
    return "";
  }

  /// Whether the MMAs write partial sums, or there is room for a second set of sums.
  bool fitsInRegisters() {
    func::FuncOp kernel = tile::getKernel(work);
    int64_t need = getAccumulatorRegisters(kernel) + kSpareRegisters;
    for (MmaStartOp mma : main.getOps<MmaStartOp>())
      need += mma.getAcc() ? getRegisterCount(mma.getType()) : 0;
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
    Value oldPosition = work.getInductionVar();
    size_t position = llvm::find(carried, oldPosition) - carried.begin();
    work = cast<scf::ForOp>(*work.replaceWithAdditionalYields(
        rewriter, initial, /*replaceInitOperandUsesInLoop=*/false,
        [&](OpBuilder &, Location, ArrayRef<BlockArgument>) { return next; }));
    if (position < carried.size())
      carried[position] = work.getInductionVar();

    builder.setInsertionPoint(main);
    IRMapping peeled;
    SmallVector<Value> sums =
        cloneTrip(builder, main, main.getLowerBound(), main.getInitArgs(), peeled);
    main.setLowerBound(Int(builder, main.getLowerBound()) + main.getStep());
    main.getInitArgsMutable().assign(sums);

    IRMapping previous, last;
    previous.map(carried, work.getRegionIterArgs().drop_front());
    for (MmaStartOp mma : main.getOps<MmaStartOp>()) {
      builder.setInsertionPointAfter(peeled.lookup(mma.getOperation()));
      for (auto [store, host] : llvm::zip_equal(stores, hosts))
        if (host == mma)
          restrictStore(remake(builder, store, previous), work.getRegionIterArg(0));
    }
    last.map(carried, work.getResults().drop_front());
    builder.setInsertionPointAfter(work);
    for (Operation *store : stores) {
      restrictStore(remake(builder, store, last), work.getResult(0));
      store->erase();
    }
    eraseDeadCode(work);
  }

private:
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

  scf::ForOp work, main;
  SmallVector<Operation *> stores;
  /// What the epilogue needs from its own item: the item's number and the loop's sums.
  SmallVector<Value> carried;
};

struct OverlapEpilogue : gemmc::impl::OverlapEpilogueBase<OverlapEpilogue> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    tile::Schedule schedule = tile::Schedule::of(kernel);
    scf::ForOp work = getWorkLoop(kernel);
    if (!work || work.getNumResults() > 0 || schedule.overlapEpilogue == false)
      return;
    SmallVector<scf::ForOp> loops(work.getOps<scf::ForOp>());
    Overlapper overlapper(work, loops.empty() ? nullptr : loops.back());
    StringRef obstacle = loops.empty() ? "the item has no loop" : overlapper.analyze();
    if (obstacle.empty() && !overlapper.fitsInRegisters())
      obstacle = "the old and new sums do not both fit in registers";
    if (!obstacle.empty() && tile::Schedule::requested(work).overlapEpilogue) {
      refuse(work, Refusal::ofField("overlap_epilogue"))
          << "`overlap_epilogue` cannot be met: " << obstacle;
      return signalPassFailure();
    }
    schedule.overlapEpilogue = obstacle.empty();
    schedule.attachTo(kernel);
    if (!obstacle.empty())
      return explain(work, "overlap_epilogue = false: {0}", obstacle);
    explain(work, "overlap_epilogue = true: each tile is stored under the next one's first MMAs");
    overlapper.rewrite();
  }
};
} // namespace
