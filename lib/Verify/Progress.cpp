// Proves that a role that fills rings and one that reads them never wait for each other at once.
// Cycles.cpp does the same for longer cycles of waits.
//
// No step disables another, so if one order of steps completes, all
// do. The order tried here keeps the two in step: they enter each loop iteration and branch
// together. If an iteration leaves each ring as full as it found it, induction covers every
// iteration count, zero included. The CTAs of a multicast ring take the same steps, so the same
// order serves them all at once.
//
// Rings that reuse one set of slots count as one. Each turn must then be a turn of the same ring in
// both roles, or the consumer would read fields that the producer did not lay out.

#include "Rings.h"
#include "Twins.h"

#include "gemmc/Analysis/Scalars.h"

#include <deque>

using namespace gemmc;
using namespace gemmc::pipe;

/// A loop with constant bounds and up to this many steps is written out, and needs no counterpart.
static constexpr int64_t kMaxWrittenOut = 4096;

namespace {
/// An operation on a ring, or a loop or branch that holds some.
struct Step {
  Operation *op;
  std::vector<std::vector<Step>> regions;
  /// A loop's bounds and step, or a branch's condition.
  SmallVector<Value, 3> controls;

  bool isControl() const { return !regions.empty(); }
  bool takesSlot() const { return cast<RingStepOpInterface>(op).takesSlot(); }
  RingOp getRing() const { return cast<RingStepOpInterface>(op).getRingOp(); }
};
using Steps = std::vector<Step>;

/// How many slots of a ring have passed each stage.
struct Counts {
  int64_t acquired = 0, published = 0, waited = 0, released = 0;
  /// The turns that one role has published or waited for and the other has yet to, oldest first.
  std::deque<RingStepOpInterface> unmatched;

  /// Each role holds equally many slots wherever paths meet, so this difference fixes the others.
  int64_t getLead() const { return published - waited; }
};
using RingCounts = llvm::SmallDenseMap<Operation *, Counts>;

class Prover {
public:
  Prover(RoleOp producer, RoleOp consumer, ArrayRef<RingOp> rings, bool cannotBlock)
      : producer(producer), consumer(consumer), rings(rings), cannotBlock(cannotBlock) {}

  LogicalResult prove() {
    RingCounts counts;
    if (failed(run(gather(producer.getRegion()), gather(consumer.getRegion()), counts, true)))
      return failure();
    for (RingOp ring : rings)
      if (int64_t lead = counts[ring].getLead(); lead != 0)
        return refuseTotal(ring, lead);
    return success();
  }

private:
  Steps gather(Region &region) {
    Steps steps;
    for (Operation &op : region.getOps()) {
      Step step{&op};
      if (isa<RingStepOpInterface>(op) && llvm::is_contained(rings, step.getRing().getOwner()))
        steps.push_back(step);
      for (Region &nested : op.getRegions())
        step.regions.push_back(gather(nested));
      if (llvm::all_of(step.regions, [](const Steps &nested) { return nested.empty(); }))
        continue;
      step.controls = getControls(&op);
      auto loop = dyn_cast<scf::ForOp>(op);
      std::optional<int64_t> iterations = loop ? getTripCount(loop) : std::nullopt;
      const Steps &body = step.regions.front();
      if (iterations && *iterations * int64_t(body.size()) <= kMaxWrittenOut &&
          llvm::none_of(body, [](const Step &nested) { return nested.isControl(); }))
        for (int64_t iteration = 0; iteration < *iterations; ++iteration)
          llvm::append_range(steps, body);
      else
        append(steps, std::move(step));
    }
    return steps;
  }

  /// Gives branches one form, as canonicalization inverts, joins and fuses them in one role and not
  /// in another that has more to do in between.
  void append(Steps &steps, Step step) {
    if (!isa<scf::IfOp>(step.op))
      return steps.push_back(std::move(step));
    // Both sides give up the same slots, so if neither waits it does not matter which runs.
    auto neverWaits = [](const Steps &side) {
      return llvm::all_of(side, [](const Step &s) { return !s.isControl() && !s.takesSlot(); });
    };
    if (llvm::all_of(step.regions, neverWaits))
      return llvm::append_range(steps, step.regions.front());
    Value condition = step.controls.front();
    if (auto inverse = condition.getDefiningOp<arith::XOrIOp>();
        inverse && matchPattern(inverse.getRhs(), m_One()))
      return append(steps, {step.op, {step.regions[1], step.regions[0]}, {inverse.getLhs()}});
    if (auto both = condition.getDefiningOp<arith::AndIOp>(); both && step.regions[1].empty()) {
      Steps inner;
      append(inner, {step.op, step.regions, {both.getRhs()}});
      return append(steps, {step.op, {inner, {}}, {both.getLhs()}});
    }
    auto between =
        llvm::find_if(llvm::reverse(steps), [](const Step &s) { return s.isControl(); }).base();
    Step *previous = between == steps.begin() ? nullptr : &*std::prev(between);
    if (!previous || !isa<scf::IfOp>(previous->op) ||
        !twins.areEqual(previous->controls, condition))
      return steps.push_back(std::move(step));
    for (auto [side, more] : llvm::zip_equal(previous->regions, step.regions)) {
      side.insert(side.end(), between, steps.end());
      for (Step &nested : more)
        append(side, std::move(nested));
    }
    steps.erase(between, steps.end());
  }

  /// Pairs a turn that is published, or waited for, with the other role's turn at the same slot.
  void match(RingStepOpInterface turn, bool isAhead, Counts &counts) {
    if (isAhead)
      return counts.unmatched.push_back(turn);
    if (!mismatch.first && counts.unmatched.front().getRingOp() != turn.getRingOp())
      mismatch = {turn, counts.unmatched.front()};
    counts.unmatched.pop_front();
  }

  /// Takes ring steps from the front of `steps` until one would block. Returns whether it took any.
  bool advance(ArrayRef<Step> &steps, bool produces, RingCounts &all) {
    size_t before = steps.size();
    for (; !steps.empty() && !steps.front().isControl(); steps = steps.drop_front()) {
      auto step = cast<RingStepOpInterface>(steps.front().op);
      RingOp ring = step.getRingOp().getOwner();
      Counts &counts = all[ring];
      bool isUnavailable =
          produces ? counts.acquired - counts.released >= int64_t(ring.getDepth().value_or(1))
                   : counts.getLead() <= 0;
      if (step.takesSlot() && isUnavailable && !cannotBlock)
        break;
      if (produces != step.takesSlot())
        match(step, produces ? counts.getLead() >= 0 : counts.getLead() <= 0, counts);
      if (produces)
        ++(step.takesSlot() ? counts.acquired : counts.published);
      else
        ++(step.takesSlot() ? counts.waited : counts.released);
    }
    return steps.size() != before;
  }

  LogicalResult run(ArrayRef<Step> producing, ArrayRef<Step> consuming, RingCounts &counts,
                    bool isWholeRole = false) {
    auto isBlocked = [](ArrayRef<Step> steps) { return !steps.empty() && !steps[0].isControl(); };
    while (true) {
      while (advance(producing, true, counts) || advance(consuming, false, counts)) {
      }
      if (mismatch.first)
        return refuseMismatch(mismatch.first, mismatch.second);
      if (isBlocked(producing) && isBlocked(consuming))
        return refuseCycle(producing, consuming);
      if (isBlocked(producing))
        return refuseStall(producing.front(), isWholeRole && consuming.empty());
      if (isBlocked(consuming))
        return refuseStall(consuming.front(), isWholeRole && producing.empty());
      if (producing.empty() && consuming.empty())
        return success();
      if (producing.empty() || consuming.empty())
        return refuseUnmatched((producing.empty() ? consuming : producing).front().op, nullptr);
      if (failed(runControl(producing.consume_front(), consuming.consume_front(), counts)))
        return failure();
    }
  }

  LogicalResult runControl(const Step &producing, const Step &consuming, RingCounts &counts) {
    if (producing.op->getName() != consuming.op->getName() ||
        !twins.areEqual(producing.controls, consuming.controls))
      return refuseUnmatched(consuming.op, producing.op);
    twins.pair(producing.op, consuming.op);
    RingCounts taken = counts;
    if (failed(run(producing.regions[0], consuming.regions[0], taken)) ||
        (isa<scf::IfOp>(producing.op) &&
         failed(run(producing.regions[1], consuming.regions[1], counts))))
      return failure();
    for (RingOp ring : rings) {
      int64_t gain = taken[ring].getLead() - counts[ring].getLead();
      if (gain == 0) {
        for (auto [a, b] : llvm::zip_equal(taken[ring].unmatched, counts[ring].unmatched))
          if (a.getRingOp() != b.getRingOp())
            return refuseMismatch(a, b);
        continue;
      }
      InFlightDiagnostic error = consuming.op->emitError(isa<scf::IfOp>(consuming.op)
                                                             ? "on one side of this branch, "
                                                             : "in each iteration of this loop, ");
      error << consumer.describe() << " takes " << std::abs(gain) << (gain > 0 ? " fewer" : " more")
            << " slot(s) of " << describe(ring) << " than " << producer.describe() << " fills";
      error.attachNote(producing.op->getLoc()) << "the producer's side is here";
      return error;
    }
    return success();
  }

  static LogicalResult refuseMismatch(RingStepOpInterface turn, RingStepOpInterface other) {
    InFlightDiagnostic error = turn.emitError("this turn of ")
                               << describe(turn.getRingOp())
                               << " may meet a turn of another ring that uses the same slots";
    error.attachNote(other.getLoc()) << "that turn is here";
    error.attachNote() << "both roles must use rings that share their slots in the same order";
    return error;
  }

  LogicalResult refuseUnmatched(Operation *control, Operation *other) {
    InFlightDiagnostic error =
        control->emitError("cannot prove that ")
        << producer.describe() << " and " << consumer.describe() << " take the same slots: this "
        << (isa<scf::IfOp>(control) ? "branch" : "loop") << " has no counterpart in the other role";
    if (other)
      error.attachNote(other->getLoc()) << "the producer is here at that point";
    error.attachNote() << "give both roles the same loops and branches, with bounds and conditions "
                          "that are computed alike, wherever they use a ring";
    return error;
  }

  LogicalResult refuseTotal(RingOp ring, int64_t lead) {
    InFlightDiagnostic error = ring.emitError(lead < 0 ? "deadlock: " : "");
    error << consumer.describe() << " takes " << std::abs(lead) << (lead > 0 ? " fewer" : " more")
          << " slot(s) of " << describe(ring) << " than " << producer.describe() << " fills";
    return error;
  }

  /// One role waits, and the other has reached a loop, a branch or the end of its block.
  LogicalResult refuseStall(const Step &blocked, bool otherEnded) {
    bool produces = isa<AcquireOp>(blocked.op);
    return blocked.op->emitError(otherEnded ? "deadlock: " : "possible deadlock: ")
           << (produces ? producer : consumer).describe() << " waits here for "
           << (produces ? "an empty" : "a full") << " slot of " << describe(blocked.getRing())
           << ", which " << (produces ? consumer : producer).describe()
           << (otherEnded ? " never " : " has yet to ") << (produces ? "release" : "publish")
           << (otherEnded ? (produces ? "s" : "es") : " at this point of its own loops");
  }

  LogicalResult refuseCycle(ArrayRef<Step> producing, ArrayRef<Step> consuming) {
    RingOp empty = consuming.front().getRing().getOwner(),
           full = producing.front().getRing().getOwner();
    InFlightDiagnostic error = consuming.front().op->emitError("deadlock: ")
                               << consumer.describe() << " waits here for " << producer.describe()
                               << " to publish a slot of " << describe(empty);
    error.attachNote(producing.front().op->getLoc())
        << producer.describe() << " waits here for " << consumer.describe()
        << " to release a slot of " << describe(full);
    error.attachNote(full.getLoc())
        << "that ring has " << full.getDepth().value_or(1) << " slot(s); add more, or "
        << (empty == full ? "hold fewer at once" : "use the rings in the same order in both roles");
    return error;
  }

  RoleOp producer, consumer;
  ArrayRef<RingOp> rings;
  bool cannotBlock;
  Twins twins;
  std::pair<RingStepOpInterface, RingStepOpInterface> mismatch;
};
} // namespace

LogicalResult gemmc::verifyProgress(RoleOp producer, RoleOp consumer, ArrayRef<RingOp> rings,
                                    bool cannotBlock) {
  return Prover(producer, consumer, rings, cannotBlock).prove();
}
