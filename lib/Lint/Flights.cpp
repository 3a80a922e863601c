// Follows each MMA forward, along every path, to the wait that retires it. Whatever touches its
// registers on the way is a fault; the state of the path says how ptxas reacts to it.
// A later MMA on the same registers takes the search over, which keeps searches short.
#include "Checks.h"
#include "Threads.h"

#include <algorithm>

namespace gemmc::lint {
namespace {

/// More than a thread's registers can hold.
constexpr size_t kMostOverlaps = 128;
/// After this many edges a search stops where another on the same accumulator has been, or a long
/// chain of optional MMAs would take quadratic time.
constexpr size_t kLongSearch = 128;

/// What one path has done since the MMA.
struct Flight {
  uint32_t commits = 0;
  uint32_t commit = kNone;   ///< The one that closed the MMA's group.
  uint32_t wait = kNone;     ///< The latest.
  uint32_t backEdge = kNone; ///< The branch that took it round a loop that holds the MMA.
  bool hasJoined = false;
  /// Retired, but by a partial wait behind a back edge, which ptxas cannot follow.
  bool isRetiredUnseen = false;

  uint32_t getKey() const {
    return commits << 4 | unsigned{wait != kNone} << 3 | unsigned{backEdge != kNone} << 2 |
           unsigned{hasJoined} << 1 | unsigned{isRetiredUnseen};
  }
};

class FlightCheck {
public:
  FlightCheck(const Code &code, const std::vector<bool> &isDivergent, Reporter &reporter)
      : code(code), isDivergent(isDivergent), reporter(reporter) {
    auto isWait = [&](uint32_t index) { return code.operations[index].role == Role::Wait; };
    if (auto found = std::ranges::find_if(code.reachable, isWait); found != code.reachable.end())
      firstWait = *found;
  }

  Overlaps run() {
    for (uint32_t index : code.mmas) {
      mma = index;
      followAccumulator();
      if (code.operations[mma].fragment != kNone)
        followFragment();
    }
    return std::move(overlaps);
  }

private:
  bool retires(uint32_t index, Flight &flight) const;
  void cross(uint32_t from, uint32_t to, Flight &flight) const;
  void recordOverlap(uint32_t later, uint32_t tuple);
  bool isReusedBefore(Role end, uint32_t start, uint32_t reg) const;

  void followAccumulator();
  void followFragment();
  Step visitMma(uint32_t index, const Flight &flight);
  Step followCopy(uint32_t copy, uint32_t reg, const Flight &start);
  uint32_t findUseThatKeeps(uint32_t copy, uint32_t source) const;
  bool isOperandOfWait(uint32_t copy) const;
  bool readsPendingInput(uint32_t index, uint32_t reg) const;
  void checkMerge(uint32_t wait, const Flight &flight);

  Fault diagnoseRead(uint32_t index, uint32_t reg, const Flight &flight) const;
  Fault diagnoseWrite(uint32_t index, uint32_t reg, const Flight &flight) const;
  Fault diagnoseFragmentWrite(uint32_t index, uint32_t reg, const Flight &flight) const;
  Fault diagnoseExit(uint32_t index, const Flight &flight) const;
  Fault diagnoseMissingWait(uint32_t index, std::string message, std::string fix) const;
  Fault diagnoseUnwaitedRead(uint32_t index, const std::string &message,
                             const std::string &fix) const;
  Step report(Fault fault, const Flight &flight);

  const Code &code;
  const std::vector<bool> &isDivergent;
  Reporter &reporter;
  uint32_t mma = kNone;
  /// In the order in which ptxas lays the blocks out.
  uint32_t firstWait = kNone;
  Overlaps overlaps;
  /// MMAs that add to an accumulator which an earlier group still has in flight.
  std::set<uint32_t> continuingGroups;
  /// The accumulators, blocks and states that long searches have been through.
  std::set<std::tuple<uint32_t, uint32_t, uint32_t>> explored;
};

/// Accounts for a commit or a wait.
bool FlightCheck::retires(uint32_t index, Flight &flight) const {
  if (code.surely(index, Role::Commit)) {
    flight.commit = flight.commits == 0 ? index : flight.commit;
    flight.commits = std::min(flight.commits, code.mostGroupsLeft) + 1;
  }
  if (code.operations[index].role != Role::Wait)
    return false;
  if (!flight.isRetiredUnseen)
    flight.wait = index;
  return !code.at(index).isGuarded() && flight.commits > code.operations[index].groupsLeft;
}

void FlightCheck::cross(uint32_t from, uint32_t to, Flight &flight) const {
  const ptx::Block &target = code.graph.blocks[to];
  flight.hasJoined |= target.predecessors.size() > 1;
  if (code.graph.isBackEdge(from, to) && target.order <= code.getOrder(mma) &&
      flight.backEdge == kNone)
    flight.backEdge = code.graph.blocks[from].end - 1;
}

void FlightCheck::recordOverlap(uint32_t later, uint32_t tuple) {
  if (std::set<uint32_t> &tuples = overlaps[later]; tuples.size() < kMostOverlaps)
    tuples.insert(tuple);
}

/// Whether an MMA uses `reg` after `start` and before the next `end`.
bool FlightCheck::isReusedBefore(Role end, uint32_t start, uint32_t reg) const {
  auto reuses = [&](uint32_t index) {
    const Operation &operation = code.operations[index];
    return operation.role == Role::Mma &&
           (operation.writesRegister(reg) || operation.readsRegister(reg));
  };
  return code.reaches(Direction::Forward, start, reuses,
                      [&](uint32_t index) { return code.operations[index].role == end; });
}

Step FlightCheck::report(Fault fault, const Flight &flight) {
  if (fault.instruction != mma)
    fault.related.emplace_back(mma, "the MMA starts here");
  fault.related.emplace_back(flight.commit, "its group is committed here");
  fault.related.emplace_back(flight.backEdge, "the group is in flight on this back edge");
  if (flight.wait != kNone && flight.wait != fault.instruction) {
    std::string_view verdict =
        flight.isRetiredUnseen             ? "ptxas cannot tell that this wait retires it"
        : flight.commits == 0              ? "this wait covers committed groups only"
        : code.at(flight.wait).isGuarded() ? "this wait may be skipped"
                                           : "this wait leaves the group in flight";
    fault.related.emplace_back(flight.wait, verdict);
  }
  // One wait mends all the accumulators of a group.
  uint32_t cause = flight.wait != kNone ? flight.wait : flight.commit;
  reporter.report(fault, cause != kNone ? cause : code.graph.blocks[code.graph.blockOf[mma]].begin);
  return Step::Stop;
}

Fault FlightCheck::diagnoseMissingWait(uint32_t index, std::string message, std::string fix) const {
  if (isDivergent[code.graph.blockOf[mma]])
    return {Severity::Error, "C7518", index,
            message + "; control flow diverges here, so ptxas serializes every wgmma", fix};
  return {Severity::Warning, "C7517", index, message + "; ptxas injects a full wait at best", fix};
}

/// ptxas repairs a read that no wait precedes by injecting one, but only ahead of the function's
/// first wait, or in a later block from which no wait can be reached. Elsewhere it takes the author
/// to have placed the waits, and gives up on the pipeline.
Fault FlightCheck::diagnoseUnwaitedRead(uint32_t index, const std::string &message,
                                        const std::string &fix) const {
  auto place = [&](uint32_t at) { return std::pair(code.getOrder(at), at); };
  auto isWait = [&](uint32_t next) { return code.operations[next].role == Role::Wait; };
  if (firstWait == kNone || place(index) < place(firstWait) ||
      (code.graph.blockOf[index] != code.graph.blockOf[mma] &&
       !code.reaches(Direction::Forward, index, isWait, isWait)))
    return diagnoseMissingWait(index, message, fix);
  const Tuple &accumulator = code.tuples[code.operations[mma].accumulator];
  bool isUpdate = accumulator.findAny(code.operations[index].writes) != kNone;
  return {Severity::Error, isUpdate ? "C7515" : "C7514", index,
          message + "; ptxas serializes every wgmma", fix};
}

Fault FlightCheck::diagnoseRead(uint32_t index, uint32_t reg, const Flight &flight) const {
  std::string name = code.nameOf(reg);
  if (flight.isRetiredUnseen)
    return {Severity::Error, "C7514", index,
            name + " is read behind a partial wait, and its group crossed a back edge; ptxas "
                   "serializes every wgmma",
            "retire a group from the previous trip with `wgmma.wait_group 0`, or drain the "
            "pipeline at the end of each trip"};
  if (flight.commits == 0 && flight.wait != kNone)
    return {Severity::Warning, "undefined", index,
            name + " is read, but its MMA was never committed, so no wait covers it",
            "add `wgmma.commit_group` between the MMA and the wait"};

  std::string message = name + " is read while its MMA is still running";
  if (flight.wait != kNone) {
    std::string fix =
        concat("wait with `wgmma.wait_group ", flight.commits - 1, "` on every path to this line");
    if (continuingGroups.contains(mma))
      return {Severity::Error, "race", index,
              message + "; the wait retires only an older group on the same registers", fix};
    auto isWait = [&](uint32_t next) { return code.operations[next].role == Role::Wait; };
    if (code.graph.blockOf[index] != code.graph.blockOf[flight.wait] &&
        !code.reaches(Direction::Forward, index, isWait, isWait))
      return diagnoseMissingWait(index, message, fix);
    return {Severity::Error, "C7514", index, message + "; ptxas serializes every wgmma", fix};
  }
  if (flight.commits > 0)
    return diagnoseUnwaitedRead(index, message, "add `wgmma.wait_group` before this line");
  bool isUpdate = code.operations[index].writesRegister(reg);
  if (!isUpdate && isReusedBefore(Role::Commit, index, reg))
    return {Severity::Error, "C7514", index,
            name + " is read between two MMAs of one stage; ptxas serializes every wgmma",
            "read it before the fence or after the wait"};
  return diagnoseUnwaitedRead(index, message,
                              "add `wgmma.commit_group` and `wgmma.wait_group` before this line");
}

Fault FlightCheck::diagnoseWrite(uint32_t index, uint32_t reg, const Flight &flight) const {
  std::string message = code.nameOf(reg) + " is overwritten while its MMA is still running";
  std::string fix = "write it after the wait that retires the MMA";
  if (startsFromZero(code, mma))
    return {Severity::Error, "C7511", index,
            message + "; ptxas serializes every wgmma and blames a lack of registers", fix};
  if (flight.commits == 0 && isReusedBefore(Role::Fence, index, reg))
    return {Severity::Error, "C7519", index, message + "; ptxas injects a fence, but no wait", fix};
  if (!isReusedBefore(Role::Wait, index, reg))
    return {Severity::Error, "C7515", index, message + "; ptxas serializes every wgmma", fix};
  return {Severity::Error, "race", index, message, fix};
}

Fault FlightCheck::diagnoseFragmentWrite(uint32_t index, uint32_t reg, const Flight &flight) const {
  std::string message = code.nameOf(reg) + " is overwritten while an MMA still reads it as A";
  std::string fix = "write it after the wait that retires the MMA, or alternate two sets of "
                    "registers";
  if (flight.backEdge != kNone)
    return {Severity::Error, "race", index, message, fix};
  if (flight.commits == 0 && isReusedBefore(Role::Commit, index, reg))
    return {Severity::Warning, "C7519", index, message + "; ptxas renames it and injects a fence",
            "load each fragment into registers of its own before the fence"};
  bool isCarried = code.reaches(
      Direction::Forward, index, [&](uint32_t next) { return next == mma; },
      [&](uint32_t next) { return code.operations[next].writesRegister(reg); });
  if (isCarried)
    return {Severity::Error, "C7513", index, message + "; ptxas serializes every wgmma", fix};
  return {Severity::Warning, "undefined", index, message, fix};
}

Fault FlightCheck::diagnoseExit(uint32_t index, const Flight &flight) const {
  if (flight.commits > 0)
    return diagnoseMissingWait(index, "the function ends with an MMA still running",
                               "add `wgmma.wait_group 0` before this line");
  if (flight.wait != kNone)
    return {Severity::Warning, "undefined", mma,
            "this MMA is never committed, so no wait covers it",
            "add `wgmma.commit_group` between the MMA and the wait"};
  auto isRead = [&](uint32_t reg) { return !code.uses[reg].empty(); };
  std::string_view fate =
      std::ranges::any_of(code.operations[mma].writes, isRead)
          ? ""
          : "; nothing reads its result, so ptxas drops it and objects only at -O0";
  return {Severity::Warning,
          "undefined",
          mma,
          concat("this MMA is never committed or waited for", fate),
          "add `wgmma.commit_group` and `wgmma.wait_group 0` after the last MMA",
          {{index, "the function ends here"}}};
}

/// ptxas removes a copy if every use of it follows the wait and can read the accumulator instead.
/// Any other use counts against the copy.
Step FlightCheck::followCopy(uint32_t copy, uint32_t reg, const Flight &start) {
  std::vector<uint32_t> copies = code.operations[copy].writes;
  std::string message = code.nameOf(reg) + " is copied while its MMA is still running";
  std::string fix = "copy it after the wait, or keep the accumulator in one set of registers";
  auto diagnoseCopy = [&](const Flight &flight) {
    return flight.wait == kNone ? diagnoseUnwaitedRead(copy, message, fix)
                                : Fault{Severity::Error, "C7514", copy,
                                        message + "; ptxas serializes every wgmma", fix};
  };
  Step outcome = Step::Continue;
  auto accuse = [&](Fault fault, uint32_t use, const Flight &flight) {
    fault.instruction = copy;
    fault.related.emplace_back(use, "the copy is used here");
    return outcome = report(std::move(fault), flight);
  };
  auto visit = [&](uint32_t index, Flight &flight) {
    if (outcome == Step::Stop || retires(index, flight))
      return Step::Stop;
    const Operation &operation = code.operations[index];
    auto holdsCopy = [&](uint32_t other) { return std::ranges::count(copies, other) > 0; };
    code.budget.spend(copies.size());
    bool isRead = operation.isLive && std::ranges::any_of(operation.reads, holdsCopy);
    if (operation.role == Role::Mma && isRead)
      return accuse({Severity::Error, "race", copy,
                     message + ", and the next MMA reads the copy as A",
                     "wait for the first MMA before copying its result"},
                    index, flight);
    if (operation.role == Role::Mma && std::ranges::any_of(operation.writes, holdsCopy))
      return accuse(diagnoseCopy(flight), index, flight);
    if (isRead && !code.isMove(index))
      return accuse(diagnoseRead(index, reg, flight), index, flight);
    if (isRead && !holdsCopy(operation.writes[0]))
      copies.push_back(operation.writes[0]);
    return Step::Continue;
  };
  code.search(Direction::Forward, copy, start, visit,
              [&](uint32_t from, uint32_t to, Flight &flight) {
                cross(from, to, flight);
                return outcome;
              });
  if (outcome == Step::Stop || isOperandOfWait(copy))
    return outcome;
  if (uint32_t use = findUseThatKeeps(copy, reg); use != kNone)
    return accuse(diagnoseCopy(start), use, start);
  return report({Severity::Warning, "undefined", copy,
                 message + "; it works only because ptxas removes the copy", fix},
                start);
}

/// A use of the copy that cannot read `source` instead, or kNone. Either the source has changed by
/// then, or the use also sees a value from elsewhere, as where a remainder loop may be skipped.
uint32_t FlightCheck::findUseThatKeeps(uint32_t copy, uint32_t source) const {
  struct Path {
    bool hasSourceChanged = false;
    uint32_t getKey() const { return hasSourceChanged; }
  };
  uint32_t target = code.operations[copy].writes[0], use = kNone;
  auto overwrites = [&](uint32_t index) {
    return code.operations[index].writesRegister(target) && !code.at(index).isGuarded();
  };
  auto writesOtherValue = [&](uint32_t index) {
    const Operation &operation = code.operations[index];
    return operation.writesRegister(target) &&
           !(code.isMove(index) && operation.readsRegister(source));
  };
  bool mayMerge = std::ranges::any_of(code.definitions[target], writesOtherValue);
  code.search(Direction::Forward, copy, Path(), [&](uint32_t index, Path &path) {
    const Operation &operation = code.operations[index];
    if (use == kNone && operation.isLive && operation.readsRegister(target) &&
        (path.hasSourceChanged ||
         (mayMerge && code.reaches(Direction::Backward, index, writesOtherValue, overwrites))))
      use = index;
    path.hasSourceChanged |= operation.writesRegister(source) &&
                             !(code.isMove(index) && operation.readsRegister(target));
    return use != kNone || overwrites(index) ? Step::Stop : Step::Continue;
  });
  return use;
}

/// Triton ties accumulators to the inline assembly of a wait, and LLVM copies each one that is
/// still needed afterwards. Nobody wrote such a copy, and ptxas removes it.
bool FlightCheck::isOperandOfWait(uint32_t copy) const {
  uint32_t next = copy + 1, end = code.graph.blocks[code.graph.blockOf[copy]].end;
  while (next < end && code.isMove(next))
    ++next;
  code.budget.spend(next - copy);
  return next < end && code.surely(next, Role::Wait) && code.haveSameSource(copy, next);
}

/// ptxas counts the starting value of the next accumulator as part of the running pipeline.
bool FlightCheck::readsPendingInput(uint32_t index, uint32_t reg) const {
  auto writes = [&](uint32_t other) { return code.operations[other].writesRegister(reg); };
  auto isPlain = [&](uint32_t other) { return writes(other) && code.isMove(other); };
  auto isThisMma = [&](uint32_t other) { return other == mma; };
  return code.isAccumulator[reg] && !code.isMove(index) && !code.holdsMmaResult(index, reg) &&
         !code.reaches(Direction::Backward, index, isPlain, writes) &&
         code.reaches(Direction::Backward, index, isThisMma, writes) && feedsMma(code, index, reg);
}

/// ptxas takes everything that is laid out between an MMA and its wait as part of the pipeline,
/// even a write on a path that bypasses the MMA, unless that path merely waits and writes.
void FlightCheck::checkMerge(uint32_t wait, const Flight &flight) {
  struct Bypass {
    uint32_t write = kNone;
    bool followsWait = false;
    bool hasOwnPipeline = false; ///< A fence anywhere on the path, or a wait after the write.
    uint32_t getKey() const {
      return unsigned{write != kNone} << 2 | unsigned{followsWait} << 1 | unsigned{hasOwnPipeline};
    }
  };
  const Tuple &tuple = code.tuples[code.operations[mma].accumulator];
  auto visit = [&](uint32_t index, Bypass &bypass) {
    const Operation &operation = code.operations[index];
    bool writes = tuple.findAny(operation.writes) != kNone;
    if (writes && operation.role == Role::Mma)
      return Step::Stop;
    if (operation.role == Role::Wait && code.graph.blockOf[index] != code.graph.blockOf[wait])
      (bypass.write == kNone ? bypass.hasOwnPipeline : bypass.followsWait) = true;
    bypass.hasOwnPipeline |=
        operation.role == Role::Fence && code.graph.blockOf[index] != code.graph.blockOf[wait];
    if (writes && operation.isLive && !bypass.followsWait)
      bypass.write = index;
    return Step::Continue;
  };
  auto leave = [&](uint32_t from, uint32_t to, Bypass &bypass) {
    if (to == kNone || code.graph.isBackEdge(to, from))
      return Step::Stop;
    if (code.graph.blocks[to].order > code.getOrder(mma))
      return Step::Continue;
    if (bypass.write != kNone && (!bypass.followsWait || bypass.hasOwnPipeline) &&
        !code.dominators.dominates(code.graph.blockOf[bypass.write], code.graph.blockOf[wait])) {
      Flight awaited = flight;
      awaited.wait = awaited.backEdge = kNone;
      report({Severity::Error,
              "C7515",
              bypass.write,
              code.nameOf(tuple.findAny(code.operations[bypass.write].writes)) +
                  " is set on a path that joins one where its MMA is still running; ptxas "
                  "serializes every wgmma",
              "wait before the paths join, or set it before they part",
              {{wait, "the wait comes after the join"}}},
             awaited);
    }
    return Step::Stop;
  };
  code.search(Direction::Backward, wait, Bypass(), visit, leave);
}

Step FlightCheck::visitMma(uint32_t index, const Flight &flight) {
  const Operation &later = code.operations[index];
  uint32_t accumulator = code.operations[mma].accumulator;
  uint32_t operand = code.tuples[accumulator].findAny(later.reads);
  if (operand != kNone && !flight.isRetiredUnseen)
    return report({Severity::Error, "race", index,
                   code.nameOf(operand) + " is used as A while the MMA that computes it is still "
                                          "running",
                   "commit the first MMA and wait for it before this one"},
                  flight);
  if (later.accumulator != accumulator) {
    if (!flight.isRetiredUnseen)
      recordOverlap(index, accumulator);
    return Step::Continue;
  }
  if ((flight.commits > 0 || continuingGroups.contains(mma)) && flight.backEdge == kNone &&
      !startsFromZero(code, index))
    continuingGroups.insert(index);
  return code.at(index).isGuarded() && index != mma ? Step::Continue : Step::Stop;
}

void FlightCheck::followAccumulator() {
  const Tuple &tuple = code.tuples[code.operations[mma].accumulator];
  auto visit = [&](uint32_t index, Flight &flight) {
    const Operation &operation = code.operations[index];
    if (retires(index, flight)) {
      if (flight.hasJoined && !flight.isRetiredUnseen)
        checkMerge(index, flight);
      flight.isRetiredUnseen = flight.backEdge != kNone && operation.groupsLeft > 0;
      return flight.isRetiredUnseen ? Step::Continue : Step::Stop;
    }
    if (operation.role == Role::Mma)
      return visitMma(index, flight);
    if (!operation.isLive)
      return Step::Continue;
    if (uint32_t reg = tuple.findAny(operation.reads); reg != kNone)
      return code.isMove(index) && !flight.isRetiredUnseen
                 ? followCopy(index, reg, flight)
                 : report(diagnoseRead(index, reg, flight), flight);
    if (uint32_t reg = tuple.findAny(operation.writes); reg != kNone)
      return flight.isRetiredUnseen ? Step::Stop
                                    : report(diagnoseWrite(index, reg, flight), flight);
    for (uint32_t reg : operation.reads)
      if (flight.wait == kNone && readsPendingInput(index, reg))
        return report(diagnoseMissingWait(index,
                                          "the starting value of another accumulator, " +
                                              code.nameOf(reg) + ", is read under a running MMA",
                                          "move this line above the fence or below the wait"),
                      flight);
    return Step::Continue;
  };
  size_t edges = 0;
  auto leave = [&](uint32_t from, uint32_t to, Flight &flight) {
    if (to == code.graph.getExit() && !flight.isRetiredUnseen)
      return report(diagnoseExit(code.graph.blocks[from].end - 1, flight), flight);
    cross(from, to, flight);
    bool isExplored =
        ++edges > kLongSearch &&
        !explored.emplace(code.operations[mma].accumulator, to, flight.getKey()).second;
    return isExplored ? Step::Stop : Step::Continue;
  };
  code.search(Direction::Forward, mma, Flight(), visit, leave);
}

void FlightCheck::followFragment() {
  uint32_t fragment = code.operations[mma].fragment;
  auto visit = [&](uint32_t index, Flight &flight) {
    const Operation &operation = code.operations[index];
    if (retires(index, flight) || operation.fragment == fragment)
      return Step::Stop;
    if (operation.role == Role::Mma)
      recordOverlap(index, fragment);
    uint32_t reg = operation.isLive ? code.tuples[fragment].findAny(operation.writes) : kNone;
    return reg == kNone ? Step::Continue
                        : report(diagnoseFragmentWrite(index, reg, flight), flight);
  };
  code.search(Direction::Forward, mma, Flight(), visit,
              [&](uint32_t from, uint32_t to, Flight &flight) {
                cross(from, to, flight);
                return Step::Continue;
              });
}

} // namespace

Overlaps checkFlights(const Code &code, const std::vector<bool> &isDivergent, Reporter &reporter) {
  return FlightCheck(code, isDivergent, reporter).run();
}

} // namespace gemmc::lint
