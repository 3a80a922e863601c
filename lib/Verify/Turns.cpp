// Follows the slots that one role holds, and the MMAs that borrow them.

#include "Flow.h"
#include "Rings.h"

#include "gemmc/Analysis/Scalars.h"

#include "llvm/ADT/SmallBitVector.h"

using namespace gemmc;
using namespace gemmc::pipe;

namespace {
/// A slot that the role holds.
struct Turn {
  Value slot;
  RingOp ring;
  /// The acquire or wait, on one of the paths.
  Operation *taken;
  llvm::SmallBitVector filled;
  /// A wait without a fence that may have taken it.
  Operation *unfenced;

  bool operator==(const Turn &) const = default;
};

/// A slot, or the buffer of a pipe.share, that an MMA may be reading.
struct Loan {
  Value lender;
  Operation *mma;
  /// The fewest groups that have started since.
  int64_t newer;

  bool operator==(const Loan &) const = default;
};

struct Holdings {
  /// Oldest first.
  SmallVector<Turn> turns;
  SmallVector<Loan> loans;
  bool previousKernelEnded = false;

  bool operator==(const Holdings &) const = default;

  SmallVector<const Turn *> getTurns(RingOp ring) const {
    return llvm::filter_to_vector(llvm::make_pointer_range(turns),
                                  [&](const Turn *turn) { return turn->ring == ring; });
  }
  Loan *findLoan(Value lender) {
    Loan *found = llvm::find_if(loans, [&](const Loan &loan) { return loan.lender == lender; });
    return found == loans.end() ? nullptr : found;
  }
  void lend(const Loan &loan) {
    Loan *known = findLoan(loan.lender);
    if (!known)
      loans.push_back(loan);
    else if (loan.newer < known->newer)
      *known = loan;
  }
};

class TurnFlow : public Flow<Holdings> {
public:
  TurnFlow(RoleOp role, const RingUses &uses) : role(role), uses(uses) {}

  FailureOr<SlotCounts> verify() {
    Holdings holdings;
    holdings.previousKernelEnded = !tile::Schedule::of(role).dependentLaunch.value_or(false);
    if (failed(run(*role.getBody(), holdings)))
      return failure();
    if (!holdings.turns.empty())
      return refuseKept(holdings.turns.front());
    if (role.isConsumer() && !holdings.previousKernelEnded)
      return role.emitError("under `dependent_launch` the consumer needs a pipe.grid_wait on every "
                            "path, or this kernel could end before the previous one");
    return mostHeld;
  }

private:
  StringRef givenUp() { return role.isConsumer() ? "released" : "published"; }

  LogicalResult refuseKept(const Turn &turn) {
    return turn.taken->emitError("this slot is not ") << givenUp() << " on every path";
  }

  static LogicalResult refuseLoan(InFlightDiagnostic error, const Loan &loan) {
    error.attachNote(loan.mma->getLoc()) << "the MMA starts here";
    error.attachNote() << "ptxas passes this race in silence; await or retire the MMA first";
    return error;
  }

  /// Null, after an error, unless the role holds `slot` of `ring` at `op`.
  Turn *findTurn(Operation *op, Value ring, Value slot, Holdings &holdings) {
    Turn *turn = llvm::find_if(holdings.turns, [&](const Turn &t) { return t.slot == slot; });
    if (turn != holdings.turns.end() && turn->ring == ring.getDefiningOp())
      return turn;
    InFlightDiagnostic error = op->emitError();
    if (turn == holdings.turns.end())
      error << "this uses a slot outside its turn: it was " << givenUp()
            << ", or passed on to a loop or branch";
    else
      error << "this uses a slot of another ring";
    error.attachNote(slot.getLoc()) << "the slot comes from here";
    return nullptr;
  }

  void take(Operation *op, RingOp ring, bool fenced, Holdings &holdings) {
    int64_t &most = mostHeld[ring];
    most = std::max<int64_t>(most, holdings.getTurns(ring).size());
    holdings.turns.push_back({op->getResult(0), ring, op,
                              llvm::SmallBitVector(ring.getFields().size()),
                              fenced ? nullptr : op});
  }

  LogicalResult giveUp(Operation *op, Value ring, Value slot, Holdings &holdings) {
    Turn *turn = findTurn(op, ring, slot, holdings);
    if (!turn)
      return failure();
    if (const Turn *oldest = holdings.getTurns(turn->ring).front(); oldest != turn) {
      InFlightDiagnostic error = op->emitError("slots must be ") << givenUp() << " in order";
      error.attachNote(oldest->taken->getLoc()) << "this older slot is still held";
      return error;
    }
    if (Loan *loan = holdings.findLoan(slot))
      return refuseLoan(op->emitError("this releases a slot that an MMA may still be reading"),
                        *loan);
    for (auto [field, fill] : llvm::enumerate(uses.at(turn->ring).fills))
      if (role->isAncestor(fill) && !turn->filled[field])
        return op->emitError("this publishes a slot whose field ") << field << " is not filled";
    holdings.turns.erase(turn);
    return success();
  }

  LogicalResult useField(Operation *op, FieldOp field, Holdings &holdings) {
    Turn *turn = findTurn(op, field.getRing(), field.getSlot(), holdings);
    if (!turn)
      return failure();
    if (isa<CopyOp>(op)) {
      if (turn->filled[field.getIndex()])
        return op->emitError("this fills field ") << field.getIndex() << " twice in one turn";
      turn->filled.set(field.getIndex());
    }
    CopyOp fill = uses.at(turn->ring).fills[field.getIndex()];
    if (isa<MmaStartOp>(op) && turn->unfenced && fill && !fill.usesTma()) {
      InFlightDiagnostic error = turn->unfenced->emitError(
          "this wait needs a `fence`, or wgmma may not see what threads wrote to the slot");
      error.attachNote(fill.getLoc()) << "threads write it here";
      error.attachNote(op->getLoc()) << "the MMA starts here";
      return error;
    }
    return success();
  }

  static void borrow(MmaStartOp mma, Holdings &holdings) {
    for (Loan &loan : holdings.loans)
      ++loan.newer;
    for (Value buffer : {mma.getLhs(), mma.getRhs()}) {
      auto field = buffer.getDefiningOp<FieldOp>();
      holdings.lend({field ? Value(field.getSlot()) : buffer, mma, 0});
    }
  }

  static void endLoans(int64_t pending, Holdings &holdings) {
    llvm::erase_if(holdings.loans, [&](const Loan &loan) { return loan.newer >= pending; });
  }

  LogicalResult visit(Operation *op, Holdings &holdings) override {
    if (!holdings.previousKernelEnded && needsPreviousKernel(op))
      return op->emitError("the previous kernel may still be using this tensor; put a "
                           "pipe.grid_wait first, or mark the tensor `tile.constant`");
    for (Value operand : op->getOperands())
      if (auto field = operand.getDefiningOp<FieldOp>();
          field && failed(useField(op, field, holdings)))
        return failure();

    if (isa<PublishOp, ReleaseOp>(op))
      return giveUp(op, op->getOperand(0), op->getOperand(1), holdings);
    if (auto acquire = dyn_cast<AcquireOp>(op))
      take(op, acquire.getRingOp(), /*fenced=*/true, holdings);
    else if (auto wait = dyn_cast<WaitOp>(op))
      take(op, wait.getRingOp(), wait.getFence(), holdings);
    else if (auto mma = dyn_cast<MmaStartOp>(op))
      borrow(mma, holdings);
    else if (auto await = dyn_cast<MmaAwaitOp>(op))
      endLoans(await.getPending().value_or(0), holdings);
    else if (isa<MmaRetireOp>(op))
      endLoans(1, holdings);
    else if (isa<GridWaitOp>(op))
      holdings.previousKernelEnded = true;
    else if (Loan *loan = isa<ShareOp>(op) ? holdings.findLoan(op->getResult(0)) : nullptr)
      return refuseLoan(op->emitError("this overwrites a tile that an MMA may still be reading"),
                        *loan);
    return success();
  }

  LogicalResult rename(Operation *edge, ValueRange from, ValueRange to,
                       Holdings &holdings) override {
    // A slot that is passed on but not held gets a name that no turn has, so any use is refused.
    for (Turn &turn : holdings.turns) {
      bool goesOutOfScope =
          isa<scf::YieldOp>(edge) && turn.slot.getParentBlock() == edge->getBlock();
      if (goesOutOfScope && !llvm::is_contained(from, turn.slot))
        return refuseKept(turn);
      turn.slot = getNewName(turn.slot, from, to);
    }
    for (Loan &loan : holdings.loans)
      loan.lender = getNewName(loan.lender, from, to);
    return success();
  }

  LogicalResult refuseJoin(Operation *op, const Turn &turn, StringRef how) {
    InFlightDiagnostic error = op->emitError("a slot must be ") << how;
    error << (isa<scf::ForOp>(op) ? " before and after each trip of this loop"
                                  : " after both sides of this branch");
    error.attachNote(turn.taken->getLoc()) << "the slot comes from here";
    return error;
  }

  LogicalResult join(Operation *op, Holdings &holdings, const Holdings &others) override {
    auto findTwin = [](const Turn &turn, const Holdings &own,
                       const Holdings &other) -> const Turn * {
      SmallVector<const Turn *> queue = own.getTurns(turn.ring), twins = other.getTurns(turn.ring);
      size_t place = llvm::find(queue, &turn) - queue.begin();
      return place < twins.size() && twins[place]->slot == turn.slot ? twins[place] : nullptr;
    };
    for (const Turn &other : others.turns)
      if (!findTwin(other, others, holdings))
        return refuseJoin(op, other, "held in the same place");
    for (Turn &turn : holdings.turns) {
      const Turn *twin = findTwin(turn, holdings, others);
      if (!twin)
        return refuseJoin(op, turn, "held in the same place");
      if (twin->filled != turn.filled)
        return refuseJoin(op, turn, "filled to the same point");
      turn.unfenced = turn.unfenced ? turn.unfenced : twin->unfenced;
    }
    for (const Loan &loan : others.loans)
      holdings.lend(loan);
    holdings.previousKernelEnded &= others.previousKernelEnded;
    return success();
  }

  RoleOp role;
  const RingUses &uses;
  SlotCounts mostHeld;
};
} // namespace

FailureOr<SlotCounts> gemmc::verifyTurns(RoleOp role, const RingUses &uses) {
  return TurnFlow(role, uses).verify();
}
