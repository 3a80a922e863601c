// Makes a mask cost nothing in the iterations where it keeps every element, as a causal mask does
// below the diagonal, and the mask of a ragged end does before the last block.
//
//     %s = tile.dot ...                         %s = tile.dot ...
//     %t = arith.select %mask, %s, %fill   =>   %top = scf.if (%mask is all true) {
//     %top = tile.reduce %t max dim 1             yield tile.reduce %s max dim 1
//                                               } else { the select and the reduction, as before }
//
// Needs: a simplified kernel.
// Leaves: a simplified kernel, with the same results bit for bit.
//
// The test is a few scalar instructions on the ranges of the mask's coordinates. A branch, unlike a
// split of the loop, serves masks at either end, and repeats no load or MMA.
//
// A mask on a loaded operand is another matter, as it sends the operand through registers in every
// iteration. It is dropped where it cannot matter. Otherwise the loop is split, and only its ragged
// last iteration has the mask.

#include "Chains.h"
#include "Masks.h"
#include "Rewriting.h"

#include "llvm/ADT/SetVector.h"

namespace gemmc {
#define GEN_PASS_DEF_SKIPMASKS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

static bool isDot(Operation *op) { return op->hasTrait<tile::Dot>() || isa<tile::DotAwaitOp>(op); }

static bool holdsDot(Operation *op) {
  auto stopAtDot = [](Operation *nested) { return WalkResult(failure(isDot(nested))); };
  return op->walk(stopAtDot).wasInterrupted();
}

/// A tile that is narrowed, widened, masked with zeros and narrowed again can be masked first. The
/// same mask has often been applied for a sum, and the two then merge.
static bool maskBeforeNarrowing(arith::TruncFOp last) {
  auto select = last.getIn().getDefiningOp<arith::SelectOp>();
  auto widened = select ? select.getTrueValue().getDefiningOp<arith::ExtFOp>() : nullptr;
  auto first = widened ? widened.getIn().getDefiningOp<arith::TruncFOp>() : nullptr;
  if (!first || first.getType() != last.getType() || first.getIn().getType() != select.getType() ||
      !matchPattern(select.getFalseValue(), m_PosZeroFloat()))
    return false;
  ImplicitLocOpBuilder builder(select.getLoc(), last);
  last.getInMutable().assign(arith::SelectOp::create(builder, select.getCondition(), first.getIn(),
                                                     select.getFalseValue()));
  return true;
}

/// Whether the elements of `use` that `mask` drops make no difference to anything.
static bool isMaskedLater(OpOperand &use, Value mask, int64_t depth = 0) {
  constexpr int64_t maxDepth = 6;
  Operation *user = use.getOwner();
  if (auto select = dyn_cast<arith::SelectOp>(user); select && select.getCondition() == mask)
    return &use == &select.getTrueValueMutable();
  return depth < maxDepth && user->hasTrait<OpTrait::Elementwise>() &&
         llvm::all_of(
             user->getUses(),
             [&](OpOperand &next) { return isMaskedLater(next, mask, depth + 1); });
}

/// Work whose result gets the same mask can start from the masked tile. The unmasked one then need
/// not keep its registers beside it.
static void reuseMaskedTile(arith::SelectOp select) {
  if (!isa<TensorType>(select.getCondition().getType()) ||
      matchPattern(select.getTrueValue(), m_Constant()))
    return;
  select.getTrueValue().replaceUsesWithIf(select, [&](OpOperand &use) {
    Operation *user = use.getOwner();
    return user->getBlock() == select->getBlock() && select->isBeforeInBlock(user) &&
           !isa<arith::SelectOp>(user) && isMaskedLater(use, select.getCondition());
  });
}

static SmallVector<RaggedLoad> findRaggedOperands(scf::ForOp loop) {
  SmallVector<RaggedLoad> found;
  for (Operation &op : *loop.getBody())
    if (op.hasTrait<tile::Dot>())
      for (Value operand : op.getOperands())
        if (Operation *source = operand.getDefiningOp(); source && source->getParentOp() == loop)
          if (std::optional<RaggedLoad> ragged = RaggedLoad::match(source))
            found.push_back(*ragged);
  return found;
}

static bool dropRedundantMasks(scf::ForOp loop) {
  bool changed = false;
  for (RaggedLoad ragged : findRaggedOperands(loop)) {
    if (!ragged.isMaskRedundant())
      continue;
    explain(ragged.load, "skip_masks = true: `{0}` needs no mask, as it reads zeros past its stop",
            tile::Argument(ragged.load.getView()).getName());
    ragged.masked->replaceAllUsesWith(ragged.load);
    changed = true;
  }
  return changed;
}

/// Puts a copy of `loop` with no ragged masks before it, which leaves it only the ragged block.
static bool splitOffRaggedTail(scf::ForOp loop) {
  SmallVector<RaggedLoad> operands = findRaggedOperands(loop);
  auto *found = llvm::find_if(operands, [](RaggedLoad &each) { return each.getBlockCount(); });
  if (found == operands.end() || !isZeroInteger(loop.getLowerBound()) ||
      !isOneInteger(loop.getStep()))
    return false;
  ImplicitLocOpBuilder builder(loop.getLoc(), loop);
  arith::CeilDivSIOp count = found->getBlockCount();
  Int whole = Int(builder, count.getLhs()).floorDiv(count.getRhs()).max(0);
  IRMapping copies;
  auto unmasked = cast<scf::ForOp>(builder.clone(*loop, copies));
  unmasked.setUpperBound(whole);
  loop.setLowerBound(whole);
  loop.getInitArgsMutable().assign(unmasked.getResults());

  for (RaggedLoad ragged : operands)
    if (ragged.length == found->length && ragged.extent == found->extent)
      copies.lookup(ragged.masked)->replaceAllUsesWith(copies.lookup(ragged.load.getOperation()));
  // Any other mask of the same block, such as one before a reduction, goes too.
  for (auto compare : unmasked.getOps<arith::CmpIOp>()) {
    auto iota = compare.getLhs().getDefiningOp<tile::IotaOp>();
    auto limit = compare.getRhs().getDefiningOp<tile::SplatOp>();
    if (iota && limit && compare.getPredicate() == arith::CmpIPredicate::slt &&
        limit.getSource() == copies.lookup(found->length.getResult()) &&
        iota.getType().getDimSize(iota.getDim()) <= found->extent) {
      builder.setInsertionPoint(compare);
      compare.replaceAllUsesWith(Value(arith::ConstantOp::create(
          builder, DenseElementsAttr::get(cast<ShapedType>(compare.getType()), true))));
    }
  }
  explain(found->load, "skip_masks = true: only a ragged last block of `{0}` is masked",
          tile::Argument(found->load.getView()).getName());
  return true;
}

namespace {
/// Gives a run of arithmetic a second version, with no masks.
class Versioner {
public:
  /// `run` is consecutive, and can be put in any order that keeps values ahead of their uses.
  explicit Versioner(ArrayRef<Operation *> run)
      : run(run), builder(run.front()->getLoc(), run.back()->getNextNode()) {}

  bool rewrite(const DenseSet<Operation *> &fromDots) {
    std::optional<Int> isUnmasked = findMasks(fromDots);
    if (!isUnmasked)
      return false;
    findMaskedWork();
    SmallVector<Value> results;
    for (Operation *op : work)
      for (Value result : op->getResults())
        if (llvm::any_of(result.getUsers(), [&](Operation *user) { return !work.contains(user); }))
          results.push_back(result);
    auto writeSide = [&](bool masks) {
      return [&, masks](OpBuilder &side, Location loc) {
        IRMapping mapping;
        for (Operation *op : work)
          if (Value tile = masks ? nullptr : kept.lookup(op))
            mapping.map(op->getResult(0), mapping.lookupOrDefault(tile));
          else
            cloneWithMask(side, op, mapping);
        scf::YieldOp::create(side, loc, llvm::map_to_vector(results, [&](Value result) {
                               return mapping.lookup(result);
                             }));
      };
    };
    auto branch = scf::IfOp::create(builder, work.front()->getLoc(), *isUnmasked, writeSide(false),
                                    writeSide(true));
    explain(branch,
            "skip_masks = true: an iteration with no padding and nothing to mask skips {0} mask(s)",
            kept.size());
    for (Operation *op : run)
      if (dependents.contains(op) && !work.contains(op))
        op->moveBefore(builder.getInsertionBlock(), builder.getInsertionPoint());
    for (auto [old, result] : llvm::zip_equal(results, branch.getResults()))
      old.replaceUsesWithIf(result, [&](OpOperand &use) { return !work.contains(use.getOwner()); });
    for (Operation *op : llvm::reverse(work))
      op->erase();
    return true;
  }

private:
  /// Fills in `kept`, and builds the condition under which all those masks do nothing.
  std::optional<Int> findMasks(const DenseSet<Operation *> &fromDots) {
    std::optional<Int> isUnmasked;
    for (Operation *op : run) {
      auto select = dyn_cast<arith::SelectOp>(op);
      if (!select || !isa<TensorType>(select.getCondition().getType()))
        continue;
      bool keepsTrue = fromDots.contains(select.getTrueValue().getDefiningOp());
      if (keepsTrue == fromDots.contains(select.getFalseValue().getDefiningOp()))
        continue;
      std::optional<Int> isIdle = buildIsAll(builder, select.getCondition(), keepsTrue);
      if (!isIdle || isIdle->getConstant() == 0)
        continue;
      kept[op] = keepsTrue ? select.getTrueValue() : select.getFalseValue();
      isUnmasked = isUnmasked ? *isUnmasked & *isIdle : *isIdle;
    }
    return isUnmasked;
  }

  /// The masks, the reductions of masked tiles, and all that lies between them. A masked tile that
  /// left the branch beside its unmasked source would double the registers, and cost moves.
  void findMaskedWork() {
    DenseSet<Operation *> needed;
    for (Operation *op : run)
      if (kept.contains(op) || dependents.contains(op)) {
        dependents.insert(op);
        dependents.insert_range(op->getUsers());
      }
    for (Operation *op : llvm::reverse(run)) {
      auto isNeeded = [&](Operation *user) { return needed.contains(user); };
      if (dependents.contains(op) &&
          (kept.contains(op) || isa<tile::ReduceOp>(op) || llvm::any_of(op->getUsers(), isNeeded)))
        needed.insert(op);
    }
    for (Operation *op : run)
      if (needed.contains(op))
        work.insert(op);
  }

  /// The mask is computed in the branch too, or every iteration would pay for it.
  void cloneWithMask(OpBuilder &side, Operation *op, IRMapping &mapping, bool isMask = false) {
    for (Value operand : op->getOperands().take_front(isMask ? 3 : kept.contains(op))) {
      Operation *source = operand.getDefiningOp();
      if (source && isa<TensorType>(operand.getType()) && !mapping.contains(operand) &&
          source->getBlock() == op->getBlock() && source->getNumRegions() == 0 &&
          isMemoryEffectFree(source) && getElementTypeOrSelf(operand).isInteger())
        cloneWithMask(side, source, mapping, /*isMask=*/true);
    }
    side.clone(*op, mapping);
  }

  ArrayRef<Operation *> run;
  ImplicitLocOpBuilder builder;
  /// For each select that masks, the tile that it gives where the mask does nothing.
  DenseMap<Operation *, Value> kept;
  DenseSet<Operation *> dependents;
  SetVector<Operation *> work;
};
} // namespace

static bool branchOnMasks(scf::ForOp loop) {
  DenseSet<Operation *> fromDots = findDependents(loop.getBody(), holdsDot);
  for (auto select : loop.getOps<arith::SelectOp>())
    if (fromDots.contains(select))
      reuseMaskedTile(select);
  SmallVector<SmallVector<Operation *>> runs(1);
  for (Operation &op : loop.getBody()->without_terminator())
    if (isMovable(&op) && !isDot(&op))
      runs.back().push_back(&op);
    else if (!runs.back().empty())
      runs.emplace_back();
  bool changed = false;
  for (ArrayRef<Operation *> run : runs)
    changed |= !run.empty() && Versioner(run).rewrite(fromDots);
  return changed;
}

namespace {
struct SkipMasks : gemmc::impl::SkipMasksBase<SkipMasks> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    if (!contains<tile::WorkOp>(kernel) || tile::Schedule::of(kernel).skipMasks == false)
      return;
    bool changed = false;
    for (scf::ForOp loop : llvm::filter_to_vector(collect<scf::ForOp>(kernel), holdsDot)) {
      changed |= dropRedundantMasks(loop);
      for (auto narrowing : loop.getOps<arith::TruncFOp>())
        changed |= maskBeforeNarrowing(narrowing);
    }
    // A split of K and an overlapped epilogue each need the MMAs in one loop.
    tile::Schedule schedule = tile::Schedule::of(kernel);
    if (schedule.splitK.value_or(1) == 1 &&
        tile::Schedule::requested(kernel).overlapEpilogue != true)
      for (scf::ForOp loop : collect<scf::ForOp>(kernel))
        changed |= !contains<scf::ForOp>(loop) && splitOffRaggedTail(loop);
    if (changed)
      simplifyTiles(kernel);
    for (scf::ForOp loop : llvm::filter_to_vector(collect<scf::ForOp>(kernel), holdsDot))
      changed |= !isRaggedTail(loop) && branchOnMasks(loop);
    if (changed) {
      simplifyTiles(kernel);
      tile::Schedule chosen = tile::Schedule::chosenFor(kernel);
      chosen.skipMasks = true;
      chosen.attachTo(kernel);
      return;
    }
    eraseDeadCode(kernel);
    if (tile::Schedule::requested(kernel).skipMasks == true)
      warnOfNoEffect(kernel, "`skip_masks`", "no loop masks a dot by its coordinates");
  }
};
} // namespace
