// Rotates a loop that chains dots, so that the arithmetic between them runs under an MMA.
//
//     scf.for %j = 0 to %n {            %p0 = f(await start %q, %k[0])
//       %s = await start %q, %k[%j]     scf.for %j = 0 to %n - 1 iter_args(%p = %p0) {
//       %p = f(%s)                 =>     %s = start %q, %k[%j + 1];  %o = start %p, %v[%j], %acc
//       %acc = await start %p,            %next = f(await %s)
//                          %v[%j], %acc   %acc = await %o
//     }                                 }
//                                       await start %p, %v[%n - 1], %acc
//
// Needs: layouts assigned, one sequential program.
// Leaves: no MMA in flight across a back edge, and each ring's steps in the same order as before.
// Refuses: a requested rotation where no loop can have one.
//
// The body is cut into two stages. The *late* stage has the chained MMAs and all that needs their
// results, in this iteration or the next. The *early* stage is the rest, and so can run one
// iteration ahead. What the early stage hands to the late one goes round the loop.

#include "Chains.h"
#include "Converter.h"
#include "Masks.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Operands.h"

#include "mlir/Transforms/RegionUtils.h"
#include "llvm/ADT/SetVector.h"

namespace gemmc {
#define GEN_PASS_DEF_ROTATELOOPS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// The operands of `op`, and what its regions use from outside.
static SetVector<Value> getInputs(Operation *op) {
  SetVector<Value> inputs(op->operand_begin(), op->operand_end());
  getUsedValuesDefinedAbove(op->getRegions(), inputs);
  return inputs;
}

/// Whether `op` only brings a tile to the form in which an MMA takes it.
static bool isConversion(Operation *op) {
  return isa<arith::TruncFOp>(op) ||
         (!op->hasTrait<OpTrait::Elementwise>() && !isa<WarpReduceOp>(op));
}

/// Whether `pack` writes registers, as it does when it narrows. Otherwise its words may be those
/// that an earlier read gave, and carrying them would overwrite what an MMA is still reading.
static bool makesNewWords(PackOp pack) {
  Operation *source = pack.getSource().getDefiningOp();
  while (isa_and_nonnull<tile::SliceOp, tile::ReshapeOp, tile::TransposeOp>(source))
    source = source->getOperand(0).getDefiningOp();
  return isa_and_nonnull<arith::TruncFOp>(source);
}

/// The ring that `op` steps, addresses or fills; null if none.
static RingOp getRing(Operation *op) {
  if (auto copy = dyn_cast<CopyOp>(op))
    return copy.getField().getRingOp();
  if (auto write = dyn_cast<WriteOp>(op))
    return write.getField().getRingOp();
  return op->getNumOperands() > 0 ? op->getOperand(0).getDefiningOp<RingOp>() : nullptr;
}

namespace {
class Rotator {
public:
  explicit Rotator(scf::ForOp loop) : loop(loop), body(loop.getBody()) {}

  /// Cuts the body into its stages. Returns why it cannot; empty if it can.
  StringRef analyze() {
    if (StringRef obstacle = findObstacle(); !obstacle.empty())
      return obstacle;
    computed = findDependents(body, llvm::IsaPred<MmaAwaitOp>);
    firstLate = findChainedMmas(body).front();
    for (MmaStartOp mma : body->getOps<MmaStartOp>())
      if (mma->isBeforeInBlock(firstLate))
        lastEarly = mma;
      else
        delay(mma);
    if (llvm::any_of(body->getOps<MmaStartOp>(), [&](MmaStartOp mma) {
          return mma->isBeforeInBlock(firstLate) && late.contains(mma);
        }))
      return "its first dot needs the result of the previous iteration's last";
    findPacking();
    // The second round brings along the indices of the copies that the first one delayed, and
    // the ring from which a delayed conversion reads.
    delayPreparations();
    for (int round = 0; round < 2; ++round) {
      delayRings();
      delayPreparations();
    }
    for (Operation &op : body->without_terminator())
      if (late.contains(&op))
        for (Value input : getInputs(&op))
          require(input);
    if (llvm::any_of(handed, [](Value value) { return isa<BufferType>(value.getType()); }))
      return "both of its dots read one tile that threads write to shared memory";
    return "";
  }

  /// Why rotating would likely be slower; empty if it would not.
  StringRef findDrawback() {
    func::FuncOp kernel = tile::getKernel(loop);
    // The early MMA's sum is now live beside all that the late MMA holds.
    int64_t need = getRegisterCount(lastEarly.getType()) + kSpareRegisters + kRegistersBetweenDots;
    need += firstLate.getAcc() ? 0 : getRegisterCount(firstLate.getType());
    for (Type carried : loop.getResultTypes())
      need += getRegisterCount(carried);
    for (PackOp words : body->getOps<PackOp>())
      need += getRegisterCount(words.getType());
    // A lone thread that feeds TMA can give up some more.
    bool onlyFeedsTma = !contains<WriteOp, PrefetchOp>(kernel) &&
                        llvm::all_of(collect<CopyOp>(kernel), std::mem_fn(&CopyOp::usesTma));
    int64_t producer = onlyFeedsTma ? RegisterPlan::kLeanProducer : RegisterPlan::kUsualProducer;
    if (need > RegisterPlan::get(getTarget(kernel), tile::Schedule::of(kernel), 4, need, producer)
                   .consumer)
      return "the results of both dots would leave too few registers";
    int64_t bytes = SharedMemoryMap(kernel).layOut();
    for (Value slot : handed) {
      auto wait = slot.getDefiningOp<WaitOp>();
      if (!wait)
        continue;
      // Both stages hold one of this ring's slots, and a third is being filled.
      bytes += 2 * wait.getRingOp().getOwner().getSlotBytes();
      if (bytes > getSharedMemoryLimit(kernel) || tile::Schedule::of(loop).stages.value_or(3) < 3)
        return "both dots read one ring, and it has no room for three stages";
    }
    return "";
  }

  void rewrite() {
    ImplicitLocOpBuilder builder(loop.getLoc(), loop);
    Int low(builder, loop.getLowerBound()), high(builder, loop.getUpperBound());
    scf::IfOp guard;
    if (!makesATrip(loop)) {
      guard =
          scf::IfOp::create(builder, loop.getResultTypes(), low < high, /*withElseRegion=*/true);
      builder.setInsertionPointToStart(guard.elseBlock());
      scf::YieldOp::create(builder, loop.getInitArgs());
      builder.setInsertionPointToStart(guard.thenBlock());
    }
    Int step(builder, loop.getStep()), last = low + (high - low - 1).max(0) / step * step;

    SmallVector<Value> state(loop.getInitArgs());
    state.resize(state.size() + handed.size());
    IRMapping first = enter(low, state, /*isLate=*/false);
    cloneIf(builder, first, [&](Operation *op) { return !late.contains(op); });
    leave(first, state, /*isLate=*/false);

    auto rotated = scf::ForOp::create(
        builder, low, last, step, state,
        [&](OpBuilder &nested, Location loc, Value position, ValueRange carried) {
          ImplicitLocOpBuilder inside(loc, nested);
          scf::YieldOp::create(inside, writeBothStages(inside, position, carried));
        });

    state = rotated.getResults();
    IRMapping final = enter(last, state, /*isLate=*/true);
    cloneIf(builder, final, [&](Operation *op) { return isInLateStage(op); });
    leave(final, state, /*isLate=*/true);
    state.truncate(loop.getNumResults());
    if (guard)
      scf::YieldOp::create(builder, state);
    loop.replaceAllUsesWith(guard ? ValueRange(guard.getResults()) : ValueRange(state));
    loop.erase();
  }

private:
  StringRef findObstacle() {
    StringRef obstacle;
    MmaStartOp running;
    body->walk([&](Operation *op) {
      bool isOwn = op->getBlock() == body;
      if (isa<scf::ForOp>(op) || (!isOwn && (usesTensorCores(op) || getRing(op))))
        obstacle = "it has loops, or branches that load or multiply";
      else if (auto access = dyn_cast<tile::ViewAccessOpInterface>(op);
               isa<BarrierOp>(op) || (access && isWritten(access.getView())))
        obstacle = "its stores must keep their order";
      else if (auto mma = dyn_cast<MmaStartOp>(op))
        obstacle = std::exchange(running, mma) ? "it overlaps its MMAs by hand" : obstacle;
      else if (auto await = dyn_cast<MmaAwaitOp>(op))
        obstacle = std::exchange(running, nullptr) != await.getMma().getDefiningOp()
                       ? "it overlaps its MMAs by hand"
                       : obstacle;
    });
    return running ? "it overlaps its MMAs by hand" : obstacle;
  }

  /// Puts `root` in the late stage, with all that needs its results in any iteration.
  void delay(Operation *root) {
    late.insert(root);
    SmallVector<Value> values(root->getResults());
    while (!values.empty())
      for (OpOperand &use : values.pop_back_val().getUses()) {
        Operation *user = body->findAncestorOpInBlock(*use.getOwner());
        if (isYield(user)) {
          if (BlockArgument next = loop.getRegionIterArg(use.getOperandNumber());
              lateVariables.insert(next).second)
            values.push_back(next);
        } else if (late.insert(user).second) {
          llvm::append_range(values, user->getResults());
        }
      }
  }

  bool isUsedOnlyLate(Operation *op) {
    return !op->use_empty() && llvm::all_of(op->getUsers(), [&](Operation *user) {
      return late.contains(body->findAncestorOpInBlock(*user));
    });
  }

  /// The late MMA borrows the registers of its operand until it ends, so the early stage packs the
  /// next one last. Were the late stage to pack it, ptxas would do so under the next early MMA, and
  /// keep three sums in registers.
  void findPacking() {
    auto isPacking = [&](Operation *user) { return packing.contains(user); };
    for (Operation &op : llvm::reverse(*body))
      if (computed.contains(&op) && !late.contains(&op) && isMovable(&op) && !op.use_empty() &&
          (isa<PackOp>(op) ? isUsedOnlyLate(&op) && makesNewWords(cast<PackOp>(op))
                           : isConversion(&op) && llvm::all_of(op.getUsers(), isPacking)))
        packing.insert(&op);
  }

  /// Delays what only prepares the late stage's inputs. The arithmetic on the early MMAs' results
  /// stays early, to be hidden.
  void delayPreparations() {
    for (Operation &op : llvm::reverse(*body)) {
      bool mayMove = isMovable(&op);
      if (isa<ReadOp, ShareOp>(op))
        mayMove = lastEarly->isBeforeInBlock(&op) || readsForConverter(&op);
      if (mayMove && !packing.contains(&op) && (!computed.contains(&op) || isConversion(&op)) &&
          isUsedOnlyLate(&op))
        late.insert(&op);
    }
  }

  /// A ring that only the late stage reads is filled there too. One that both read is released
  /// there.
  void delayRings() {
    DenseSet<Operation *> readEarly, readLate;
    for (FieldOp field : body->getOps<FieldOp>())
      for (Operation *user : getUsersIn(body, field))
        if (!isa<CopyOp, WriteOp>(user))
          (late.contains(user) ? readLate : readEarly).insert(field.getRingOp());
    for (Operation &op : *body)
      if (RingOp ring = getRing(&op);
          readLate.contains(ring) && (!readEarly.contains(ring) || isa<ReleaseOp>(op)))
        late.insert(&op);
  }

  /// Arranges for the late stage to have `value`: it makes it again if that is cheap, and is
  /// otherwise handed it.
  void require(Value value) {
    Operation *op = value.getDefiningOp();
    if (value.getParentBlock() != body || value == loop.getInductionVar() || late.contains(op) ||
        lateVariables.contains(value) || repeated.contains(op))
      return;
    if (!op || !isMovable(op) || (computed.contains(op) && !op->hasTrait<tile::Rearranges>())) {
      handed.insert(value);
      return;
    }
    repeated.insert(op);
    for (Value operand : op->getOperands())
      require(operand);
  }

  bool isInLateStage(Operation *op) { return late.contains(op) || repeated.contains(op); }

  /// `state` has the loop's variables, and then what is handed to the late stage.
  IRMapping enter(Value position, ValueRange state, bool isLate) {
    IRMapping mapping;
    mapping.map(loop.getInductionVar(), position);
    mapping.map(loop.getRegionIterArgs(), state.take_front(loop.getNumResults()));
    if (isLate)
      mapping.map(handed, state.take_back(handed.size()));
    return mapping;
  }

  void leave(const IRMapping &mapping, MutableArrayRef<Value> state, bool isLate) {
    for (auto [variable, next, place] :
         llvm::zip(loop.getRegionIterArgs(), loop.getYieldedValues(), state))
      if (lateVariables.contains(variable) == isLate)
        place = mapping.lookupOrDefault(next);
    if (!isLate)
      for (auto [value, place] : llvm::zip_equal(handed, state.take_back(handed.size())))
        place = mapping.lookup(value);
  }

  void cloneIf(OpBuilder &builder, IRMapping &mapping, function_ref<bool(Operation *)> wanted) {
    for (Operation &op : body->without_terminator())
      if (!mapping.contains(&op) && wanted(&op))
        builder.clone(op, mapping);
  }

  SmallVector<Value> writeBothStages(ImplicitLocOpBuilder &builder, Value position,
                                     ValueRange carried) {
    IRMapping behind = enter(position, carried, /*isLate=*/true);
    IRMapping ahead = enter(Int(builder, position) + loop.getStep(), carried, /*isLate=*/false);
    // The late MMA's operands are made first, which frees the registers of the early one's sum.
    // Its own slot is needed last, so the wait for that comes once the early MMA is running.
    DenseSet<Operation *> needSlots =
        findDependents(body, [&](Operation *op) { return late.contains(op) && getRing(op); });
    cloneIf(builder, behind, [&](Operation *op) {
      return isInLateStage(op) && op->isBeforeInBlock(firstLate) && !needSlots.contains(op);
    });
    cloneIf(builder, ahead,
            [&](Operation *op) { return !late.contains(op) && !lastEarly->isBeforeInBlock(op); });
    cloneIf(builder, behind,
            [&](Operation *op) { return isInLateStage(op) && !firstLate->isBeforeInBlock(op); });
    cloneIf(builder, ahead,
            [&](Operation *op) { return !late.contains(op) && !packing.contains(op); });

    // The pins keep LLVM, and the anchor keeps ptxas, from moving the arithmetic below the wait.
    SetVector<Value> results(handed);
    for (Operation *op : packing)
      results.insert_range(op->getOperands());
    for (Value value : results)
      if (isa<TensorType>(value.getType()) && getElementTypeOrSelf(value).isF32() &&
          ahead.contains(value))
        ahead.map(value, PinOp::create(builder, ahead.lookup(value)));
    AnchorOp::create(builder);
    cloneIf(builder, behind, [&](Operation *op) { return isInLateStage(op); });
    cloneIf(builder, ahead, [&](Operation *op) { return packing.contains(op); });

    SmallVector<Value> state(carried);
    leave(ahead, state, /*isLate=*/false);
    leave(behind, state, /*isLate=*/true);
    return state;
  }

  scf::ForOp loop;
  Block *body;
  MmaStartOp lastEarly, firstLate;
  /// What depends on an MMA of the same iteration.
  DenseSet<Operation *> computed;
  /// The late stage's own operations, and those of the early stage that it repeats.
  DenseSet<Operation *> late, repeated;
  /// The early stage's last operations, which run after the late MMA has ended.
  SetVector<Operation *> packing;
  /// The loop's variables that the late stage sets.
  DenseSet<Value> lateVariables;
  /// What the late stage takes from the early stage of the same iteration.
  SetVector<Value> handed;
};

struct RotateLoops : gemmc::impl::RotateLoopsBase<RotateLoops> {
  /// Another request of the author's that a rotated loop could not meet.
  static StringRef findRival(const tile::Schedule &requested) {
    if (requested.overlapEpilogue == true)
      return "the schedule asks for `overlap_epilogue`";
    return requested.stages == 1 ? "the schedule asks for one stage" : "";
  }

  void runOnOperation() override {
    WorkOp work = getWorkLoop(getOperation());
    if (!work || work.getPipelined() || contains<AnchorOp>(work) ||
        tile::Schedule::of(work).rotate == false)
      return;
    tile::Schedule requested = tile::Schedule::requested(work);
    StringRef obstacle = "no loop has a dot whose operand is computed from another's result";
    for (scf::ForOp loop : collect<scf::ForOp>(work)) {
      if (findChainedMmas(loop.getBody()).empty() || isRaggedTail(loop))
        continue;
      Rotator rotator(loop);
      obstacle = rotator.analyze();
      if (obstacle.empty() && !requested.rotate)
        obstacle = findRival(requested).empty() ? rotator.findDrawback() : findRival(requested);
      if (!obstacle.empty()) {
        explain(loop, "rotate = false: {0}", obstacle);
        continue;
      }
      explain(loop, "rotate = true: the arithmetic between two dots runs under the previous "
                    "iteration's second dot");
      rotator.rewrite();
      ++rotated;
    }
    if (contains<AnchorOp>(work)) {
      eraseDeadCode(work);
      tile::Schedule chosen = tile::Schedule::chosenFor(work);
      chosen.rotate = true;
      chosen.attachTo(work);
    } else if (requested.rotate) {
      refuse(work, Refusal::ofField("rotate")) << "`rotate` cannot be met: " << obstacle;
      signalPassFailure();
    }
  }
};
} // namespace
