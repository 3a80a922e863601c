// Rejects uses of an MMA in flight that would race, or make ptxas serialize every wgmma.
// Needs: dots expanded, before or after roles are split. Leaves: the same IR.
// Refuses: an MMA that is not used exactly once on every path; a wait that leaves its own MMA
// running; a partial wait on an MMA that went round a loop; MMAs whose registers clash; an MMA
// that may still be reading an operand's registers when its loop writes them again.

#include "Flights.h"

#include "gemmc/Passes.h"

#include "llvm/ADT/EquivalenceClasses.h"
#include "llvm/ADT/MapVector.h"

namespace gemmc {
#define GEN_PASS_DEF_VERIFYACCUMULATORS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static bool isInFlight(Value value) { return isa<tile::InFlightType>(value.getType()); }

/// Where `mma` starts, on one of the paths that lead to it.
static Location findStart(Value mma) {
  while (true) {
    auto argument = dyn_cast<BlockArgument>(mma);
    Operation *op = argument ? argument.getOwner()->getParentOp() : mma.getDefiningOp();
    if (auto loop = dyn_cast<LoopLikeOpInterface>(op))
      mma = argument ? loop.getTiedLoopInit(argument)->get()
                     : loop.getTiedLoopInit(cast<OpResult>(mma))->get();
    else if (auto branch = dyn_cast<scf::IfOp>(op))
      mma = branch.thenYield().getOperand(cast<OpResult>(mma).getResultNumber());
    else
      return mma.getLoc();
  }
}

/// Ends a diagnostic with the MMA's start and the way out.
static LogicalResult advise(InFlightDiagnostic error, Location start, const Twine &advice) {
  error.attachNote(start) << "the MMA starts here";
  error.attachNote() << advice;
  return error;
}

static std::string serializes(StringRef code, const Twine &fix) {
  return ("ptxas would run every wgmma of this kernel one at a time (" + code + "); " + fix).str();
}

/// Checks that each path through `block` meets exactly one of `users`, which are all nested in it.
static LogicalResult verifyUsedOnce(Value mma, Block *block, ArrayRef<Operation *> users) {
  llvm::MapVector<Operation *, SmallVector<Operation *>> byAncestor;
  for (Operation *user : users)
    byAncestor[block->findAncestorOpInBlock(*user)].push_back(user);
  auto groups = byAncestor.takeVector();
  llvm::sort(groups, [](auto &a, auto &b) { return a.first->isBeforeInBlock(b.first); });
  auto &[first, inside] = groups.front();

  if (groups.size() > 1 || (first == inside.front() && inside.size() > 1)) {
    InFlightDiagnostic error = groups.back().second.front()->emitError("this MMA is used twice");
    error.attachNote(inside.front()->getLoc()) << "its first use is here";
    return advise(std::move(error), findStart(mma),
                  serializes("C7514", "await it once, and use the tile that the await gives"));
  }
  if (first == inside.front())
    return success();
  if (!isa<scf::IfOp>(first))
    return advise(inside.front()->emitError("every trip of the loop uses this MMA, which starts "
                                            "only once"),
                  findStart(mma),
                  serializes("C7514", "await it before the loop, or make the loop carry it"));
  for (Region &region : first->getRegions()) {
    SmallVector<Operation *> own = llvm::filter_to_vector(
        inside, [&](Operation *user) { return region.isAncestor(user->getParentRegion()); });
    if (own.empty())
      return advise(first->emitError("only one side of this branch awaits the MMA"), findStart(mma),
                    "ptxas would add a wait of its own (C7517); await it on both sides, or after "
                    "the branch");
    if (failed(verifyUsedOnce(mma, &region.front(), own)))
      return failure();
  }
  return success();
}

static LogicalResult verifyUses(Value mma) {
  SmallVector<Operation *> users(mma.getUsers());
  if (users.empty())
    return advise(emitError(mma.getLoc(), "this MMA is never awaited"), findStart(mma),
                  "ptxas would add a wait of its own (C7517); await it, or remove it");
  for (Operation *user : users)
    if (!isa<MmaStartOp, MmaAwaitOp, LoopLikeOpInterface>(user) && !isYield(user))
      return advise(user->emitError("this reads an MMA that is still running"), findStart(mma),
                    serializes("C7514", "await it first"));
  return verifyUsedOnce(mma, mma.getParentBlock(), users);
}

/// A use of `tile`, or of a view of its registers, that may run after `op`.
static Operation *findLaterUse(Value tile, Operation *op) {
  Block *home = tile.getParentBlock();
  Operation *anchor = home->findAncestorOpInBlock(*op);
  if (!anchor || !tile.getDefiningOp()->isBeforeInBlock(anchor))
    return nullptr;
  for (Operation *user : tile.getUsers()) {
    for (Operation *inner = op; inner != home->getParentOp(); inner = inner->getParentOp()) {
      Operation *sibling = inner->getBlock()->findAncestorOpInBlock(*user);
      if ((sibling && inner->isBeforeInBlock(sibling)) ||
          (isa<LoopLikeOpInterface>(inner) && inner->isProperAncestor(user)))
        return user;
    }
    if (isa<tile::SliceOp, tile::ConcatOp, tile::ReshapeOp, tile::TransposeOp>(user))
      if (Operation *later = findLaterUse(user->getResult(0), op))
        return later;
  }
  return nullptr;
}

static LogicalResult refuseIdleWait(Operation *wait) {
  InFlightDiagnostic error =
      wait->emitError("this wait leaves running more MMAs than are in flight");
  error.attachNote() << "ptxas would add a wait of its own (C7517); lower its count, or remove it";
  return error;
}

namespace {
class Checker : public FlightFlow {
public:
  explicit Checker(ArrayRef<Value> mmas) {
    for (Value mma : mmas) {
      sharing.insert(mma);
      for (OpOperand &use : mma.getUses()) {
        Operation *user = use.getOwner();
        if (auto loop = dyn_cast<LoopLikeOpInterface>(user)) {
          sharing.unionSets(mma, loop.getTiedLoopRegionIterArg(&use));
          sharing.unionSets(mma, loop.getTiedLoopResult(&use));
        } else if (isYield(user)) {
          sharing.unionSets(mma, user->getParentOp()->getResult(use.getOperandNumber()));
        } else {
          sharing.unionSets(mma, user->getResult(0));
        }
      }
    }
  }

private:
  /// ptxas resolves a clash of registers by a copy where paths meet, which is in flight.
  LogicalResult started(MmaStartOp start, const Flights &flights) override {
    for (const Flight &other : ArrayRef(flights).drop_back())
      if (sharing.isEquivalent(other.value, start))
        return advise(start.emitError("a loop or branch puts this MMA in the place of another that "
                                      "has not been awaited, so one would be copied in flight"),
                      other.start->getLoc(),
                      serializes("C7514", "await that one first, and carry each MMA in one place"));
    for (Value tile : sharing.members(start)) {
      Operation *use = isInFlight(tile) ? nullptr : findLaterUse(tile, start);
      if (!use)
        continue;
      InFlightDiagnostic error = use->emitError("this reads an MMA's result after the next MMA has "
                                                "started in the same registers");
      error.attachNote(tile.getLoc()) << "the result is awaited here";
      return advise(std::move(error), start.getLoc(),
                    serializes("C7515", "use the result before that start, or alternate between "
                                        "two MMAs in each trip"));
    }
    return success();
  }

  LogicalResult retired(Operation *retire, const Flights &flights) override {
    return flights.empty() ? refuseIdleWait(retire) : success();
  }

  LogicalResult awaiting(MmaAwaitOp await, const Flight &flight) override {
    std::optional<int64_t> pending = await.getPending();
    if (pending == 0)
      return success();
    if (flight.loop && (pending || flight.overtaker)) {
      InFlightDiagnostic error =
          await.emitError("this MMA went round a loop in flight, so it "
                          "cannot be awaited while a newer one keeps running");
      error.attachNote(flight.loop->getLoc()) << "the loop is here";
      if (flight.overtaker)
        error.attachNote(flight.overtaker->getLoc()) << "the newer MMA starts here";
      return advise(std::move(error), flight.start->getLoc(),
                    serializes("C7514", "await it before the next MMA starts, or await every MMA "
                                        "in the trip that starts it"));
    }
    if (pending > flight.newer && flight.finished)
      return refuseIdleWait(await);
    if (pending > flight.newer)
      return advise(await.emitError("`pending ")
                        << *pending << "` may leave this MMA running, as only " << flight.newer
                        << " newer group(s) are certain to have started",
                    flight.start->getLoc(),
                    serializes("C7514", "lower the count, or leave it out"));
    return success();
  }

  /// MMAs that chain or that meet in a loop or branch, and their results, have the same registers.
  llvm::EquivalenceClasses<Value> sharing;
};

/// An MMA that may be reading its operand from registers, and the fewest groups started since.
using Borrowers = SmallVector<std::pair<MmaStartOp, int64_t>>;

/// In straight code each tile has registers of its own, so only a loop can write them twice.
class OperandChecker : public Flow<Borrowers> {
  LogicalResult visit(Operation *op, Borrowers &borrowers) override {
    if (auto start = dyn_cast<MmaStartOp>(op)) {
      for (auto &[mma, newer] : borrowers)
        ++newer;
      if (start.getPacked())
        return join(op, borrowers, {{start, 0}});
    } else if (isa<MmaAwaitOp, MmaRetireOp>(op)) {
      auto await = dyn_cast<MmaAwaitOp>(op);
      int64_t pending = await ? int64_t(await.getPending().value_or(0)) : 1;
      llvm::erase_if(borrowers, [&](auto borrower) { return borrower.second >= pending; });
    }
    return success();
  }

  LogicalResult rename(Operation *edge, ValueRange, ValueRange, Borrowers &borrowers) override {
    auto loop = isYield(edge) ? dyn_cast<LoopLikeOpInterface>(edge->getParentOp()) : nullptr;
    for (auto [mma, newer] : borrowers) {
      Value words = mma.getRowOperand().get();
      if (!loop || loop.isDefinedOutsideOfLoop(words))
        continue;
      InFlightDiagnostic error = mma.emitError(
          "this MMA may still be reading an operand's registers when the loop writes them again");
      error.attachNote(loop.getLoc()) << "the loop is here";
      error.attachNote() << "ptxas passes this race in silence, or serializes wgmma (C7513); await "
                            "the MMA in the iteration that starts it";
      return error;
    }
    return success();
  }

  LogicalResult join(Operation *, Borrowers &borrowers, const Borrowers &others) override {
    for (auto other : others) {
      auto *same = llvm::find_if(borrowers, [&](auto own) { return own.first == other.first; });
      if (same == borrowers.end())
        borrowers.push_back(other);
      else
        same->second = std::min(same->second, other.second);
    }
    return success();
  }
};

struct VerifyAccumulators : gemmc::impl::VerifyAccumulatorsBase<VerifyAccumulators> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    markAllAnalysesPreserved();
    SmallVector<Value> mmas;
    kernel.walk<WalkOrder::PreOrder>([&](Operation *op) {
      if (auto loop = dyn_cast<LoopLikeOpInterface>(op))
        llvm::copy_if(loop.getRegionIterArgs(), std::back_inserter(mmas), isInFlight);
      llvm::copy_if(op->getResults(), std::back_inserter(mmas), isInFlight);
    });
    if (llvm::any_of(mmas, [](Value mma) { return failed(verifyUses(mma)); }) ||
        failed(Checker(mmas).run(kernel)))
      return signalPassFailure();
    if (Borrowers none; !mmas.empty() && failed(OperandChecker().run(kernel.front(), none)))
      signalPassFailure();
  }
};
} // namespace
