// Follows what one role holds of shared memory: its slots, the exchanged tiles that are still
// intact, and the MMAs that borrow either.

#include "Flow.h"
#include "Rings.h"

#include "gemmc/Analysis/Effects.h"
#include "gemmc/Analysis/Protocols.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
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
  /// A read of it by the role's threads, on one of the paths.
  Operation *read = nullptr;
  /// The parts written so far of the fields that are not yet filled.
  SmallVector<WriteOp, 0> parts = {};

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
  /// The pipe.share operations whose tiles are, on every path, still in their buffers.
  SmallVector<Operation *> intact;
  bool previousKernelEnded = false;

  bool operator==(const Holdings &) const = default;

  /// Those at the slots that `ring` uses.
  SmallVector<const Turn *> getTurns(RingOp ring) const {
    return llvm::filter_to_vector(llvm::make_pointer_range(turns), [&](const Turn *turn) {
      return RingOp(turn->ring).getOwner() == ring.getOwner();
    });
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

bool haveCommonMemory(ShareOp a, ShareOp b) {
  if (a == b || !a.getPlace() || !b.getPlace())
    return a == b;
  int64_t distance = a.getPlace()->getBuffers() - b.getPlace()->getBuffers();
  return distance < b.getFootprint().bytes && -distance < a.getFootprint().bytes;
}

class TurnFlow : public Flow<Holdings> {
public:
  TurnFlow(RoleOp role, const RingFills &fills) : role(role), fills(fills) {}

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
  StringRef givenUp(RingOp ring) {
    return llvm::is_contained(getConsumers(ring), role) ? "released" : "published";
  }

  LogicalResult refuseKept(const Turn &turn) {
    return turn.taken->emitError("this slot is not ") << givenUp(turn.ring) << " on every path";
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
      error << "this uses a slot outside its turn: it was " << givenUp(ring.getDefiningOp<RingOp>())
            << ", or passed on to a loop or branch";
    else
      error << "this uses a slot of another ring";
    error.attachNote(slot.getLoc()) << "the slot comes from here";
    return nullptr;
  }

  void take(Operation *op, RingOp ring, bool fenced, Holdings &holdings) {
    int64_t &most = mostHeld[ring.getOwner()];
    most = std::max<int64_t>(most, holdings.getTurns(ring).size());
    holdings.turns.push_back({op->getResult(0), ring, op,
                              llvm::SmallBitVector(ring.getFields().size()),
                              fenced ? nullptr : op});
  }

  /// Whether the role makes `fill`, or forwards it.
  bool hasPartIn(Operation *fill) {
    if (!fill || !role.getForwarder())
      return fill && role->isAncestor(fill);
    auto copy = dyn_cast<CopyOp>(fill);
    return copy && copy.getTransfer() == tile::Transfer::Dsm &&
           getRole(fill).getProducer() == role.getForwarder();
  }

  /// Notes one more part of a field, which is filled once its parts cover it.
  static LogicalResult addPart(WriteOp write, Turn &turn) {
    uint64_t field = write.getField().getIndex();
    auto isOfField = [&](WriteOp part) { return part.getField().getIndex() == field; };
    int64_t elements = write.getValue().getType().getNumElements();
    for (WriteOp part : llvm::make_filter_range(turn.parts, isOfField)) {
      bool meets = true;
      for (auto [start, size, otherStart, otherSize] :
           llvm::zip_equal(write.getOffsets(), write.getValue().getType().getShape(),
                           part.getOffsets(), part.getValue().getType().getShape()))
        meets &= start < otherStart + otherSize && otherStart < start + size;
      if (meets)
        return write.emitError("this fills a part of field ") << field << " twice in one turn";
      elements += part.getValue().getType().getNumElements();
    }
    turn.parts.push_back(write);
    if (elements == computeProduct(write.getBuffer().getType().getShape())) {
      turn.filled.set(field);
      llvm::erase_if(turn.parts, isOfField);
    }
    return success();
  }

  LogicalResult giveUp(Operation *op, Value ring, Value slot, Holdings &holdings) {
    Turn *turn = findTurn(op, ring, slot, holdings);
    if (!turn)
      return failure();
    if (const Turn *oldest = holdings.getTurns(turn->ring).front(); oldest != turn) {
      InFlightDiagnostic error = op->emitError("slots must be ")
                                 << givenUp(turn->ring) << " in order";
      error.attachNote(oldest->taken->getLoc()) << "this older slot is still held";
      return error;
    }
    if (Loan *loan = holdings.findLoan(slot))
      return refuseLoan(op->emitError("this releases a slot that an MMA may still be reading"),
                        *loan);
    if (auto release = dyn_cast<ReleaseOp>(op); release && turn->read && !release.getAfterReads()) {
      InFlightDiagnostic error = op->emitError(
          "this release needs `after_reads`, or the slot may be refilled before it is read");
      error.attachNote(turn->read->getLoc()) << "it is read here";
      return error;
    }
    for (auto [field, fill] : llvm::enumerate(fills.at(turn->ring)))
      if (hasPartIn(fill) && !turn->filled[field])
        return op->emitError("this publishes a slot whose field ")
               << field << " is not " << (role.getForwarder() ? "forwarded" : "filled");
    holdings.turns.erase(turn);
    return success();
  }

  LogicalResult useField(Operation *op, FieldOp field, Holdings &holdings) {
    Turn *turn = findTurn(op, field.getRing(), field.getSlot(), holdings);
    if (!turn)
      return failure();
    Operation *fill = fills.at(turn->ring)[field.getIndex()];
    if (!isa<WaitOp>(turn->taken) && !hasEffect<MemoryEffects::Write>(op, field.getResult()))
      return op->emitError("this reads a slot that its role is still filling");
    if (hasEffect<MemoryEffects::Write>(op, field.getResult())) {
      if (!hasPartIn(fill))
        return op->emitError("field ") << field.getIndex() << " is not this role's to write";
      if (turn->filled[field.getIndex()])
        return op->emitError("this fills field ") << field.getIndex() << " twice in one turn";
      if (auto write = dyn_cast<WriteOp>(op))
        return addPart(write, *turn);
      turn->filled.set(field.getIndex());
    }
    if (!turn->read && readsIntoRegisters(op))
      turn->read = op;
    if (auto copy = dyn_cast_or_null<CopyOp>(fill);
        usesTensorCores(op) && turn->unfenced && copy && !copy.usesTma()) {
      InFlightDiagnostic error = turn->unfenced->emitError(
          "this wait needs a `fence`, or wgmma may not see what threads wrote to the slot");
      error.attachNote(copy.getLoc()) << "threads write it here";
      error.attachNote(op->getLoc()) << "the MMA starts here";
      return error;
    }
    return success();
  }

  static LogicalResult useExchanged(Operation *op, ShareOp share, const Holdings &holdings) {
    if (usesTensorCores(op) && !share.getFence())
      return share.emitError("this needs a `fence`, or wgmma may not see the tile");
    if (llvm::is_contained(holdings.intact, share))
      return success();
    InFlightDiagnostic error =
        op->emitError("another exchange may have overwritten the tile that this reads");
    error.attachNote(share.getLoc()) << "the tile is written here; give it a `place` of its own";
    return error;
  }

  static LogicalResult exchange(ShareOp share, Holdings &holdings) {
    for (const Loan &loan : holdings.loans)
      if (auto lender = loan.lender.getDefiningOp<ShareOp>();
          lender && haveCommonMemory(share, lender))
        return refuseLoan(
            share.emitError("this overwrites a tile that an MMA may still be reading"), loan);
    llvm::erase_if(holdings.intact,
                   [&](Operation *other) { return haveCommonMemory(share, cast<ShareOp>(other)); });
    holdings.intact.push_back(share);
    return success();
  }

  static void borrow(MmaStartOp mma, Holdings &holdings) {
    for (Loan &loan : holdings.loans)
      ++loan.newer;
    for (Value buffer : {mma.getLhs(), mma.getRhs()}) {
      // pipe-verify-accumulators follows the loans of registers.
      if (isTile(buffer))
        continue;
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
    for (Value operand : op->getOperands()) {
      auto field = operand.getDefiningOp<FieldOp>();
      auto share = operand.getDefiningOp<ShareOp>();
      if ((field && failed(useField(op, field, holdings))) ||
          (share && failed(useExchanged(op, share, holdings))))
        return failure();
    }

    auto step = dyn_cast<RingStepOpInterface>(op);
    if (step && !step.takesSlot())
      return giveUp(op, step.getRingOp(), op->getOperands().back(), holdings);
    if (auto share = dyn_cast<ShareOp>(op))
      return exchange(share, holdings);
    if (step)
      take(op, step.getRingOp(), !isa<WaitOp>(op) || cast<WaitOp>(op).getFence(), holdings);
    else if (auto mma = dyn_cast<MmaStartOp>(op))
      borrow(mma, holdings);
    else if (auto await = dyn_cast<MmaAwaitOp>(op))
      endLoans(await.getPending().value_or(0), holdings);
    else if (isa<MmaRetireOp>(op))
      endLoans(1, holdings);
    else if (isa<GridWaitOp>(op))
      holdings.previousKernelEnded = true;
    return success();
  }

  LogicalResult rename(Operation *edge, ValueRange from, ValueRange to,
                       Holdings &holdings) override {
    // A slot that is passed on but not held gets a name that no turn has, so any use is refused.
    for (Turn &turn : holdings.turns) {
      bool goesOutOfScope = isYield(edge) && turn.slot.getParentBlock() == edge->getBlock();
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
    error << (isa<LoopLikeOpInterface>(op) ? " before and after each iteration of this loop"
                                           : " after both sides of this branch");
    error.attachNote(turn.taken->getLoc()) << "the slot comes from here";
    return error;
  }

  LogicalResult join(Operation *op, Holdings &holdings, const Holdings &others) override {
    auto findTwin = [](const Turn &turn, const Holdings &own,
                       const Holdings &other) -> const Turn * {
      SmallVector<const Turn *> queue = own.getTurns(turn.ring), twins = other.getTurns(turn.ring);
      size_t place = llvm::find(queue, &turn) - queue.begin();
      return place < twins.size() && twins[place]->slot == turn.slot &&
                     twins[place]->ring == turn.ring
                 ? twins[place]
                 : nullptr;
    };
    for (const Turn &other : others.turns)
      if (!findTwin(other, others, holdings))
        return refuseJoin(op, other, "held in the same place");
    for (Turn &turn : holdings.turns) {
      const Turn *twin = findTwin(turn, holdings, others);
      if (!twin)
        return refuseJoin(op, turn, "held in the same place");
      if (twin->filled != turn.filled || twin->parts != turn.parts)
        return refuseJoin(op, turn, "filled to the same point");
      turn.unfenced = turn.unfenced ? turn.unfenced : twin->unfenced;
      turn.read = turn.read ? turn.read : twin->read;
    }
    for (const Loan &loan : others.loans)
      holdings.lend(loan);
    llvm::erase_if(holdings.intact,
                   [&](Operation *share) { return !llvm::is_contained(others.intact, share); });
    holdings.previousKernelEnded &= others.previousKernelEnded;
    return success();
  }

  RoleOp role;
  const RingFills &fills;
  SlotCounts mostHeld;
};
} // namespace

FailureOr<SlotCounts> gemmc::verifyTurns(RoleOp role, const RingFills &fills) {
  return TurnFlow(role, fills).verify();
}
