// A stage runs from a fence, through its MMAs, to a commit. These checks look backward from each
// MMA and commit: is there a fence, does ptxas keep the stretch in one block, and does anything
// touch the MMA's registers after the fence?
#include "Checks.h"
#include "Threads.h"

#include <algorithm>

namespace gemmc::lint {
namespace {

/// ptxas turns a branch round fewer instructions than this into guards.
constexpr uint32_t kShortestKeptBranch = 10;

/// Why an instruction ends a block of machine code; empty if it does not.
std::string_view describeBarrier(const ptx::Instruction &instruction) {
  std::string_view opcode = instruction.opcode;
  auto has = [&](std::string_view modifier) { return instruction.hasModifier(modifier); };
  if (opcode == "call")
    return "a call";
  if ((opcode == "membar" || opcode == "fence") && !has("proxy") && !has("mbarrier_init"))
    return "a memory barrier";
  bool isExact = (opcode == "div" || opcode == "rcp" || opcode == "sqrt") && has("rn");
  bool isWide = (opcode == "div" || opcode == "rem") && (has("u64") || has("s64")) &&
                !instruction.operands.empty() &&
                !instruction.operands.back().is(ptx::OperandKind::Integer);
  return isExact || isWide ? "arithmetic that ptxas turns into a call" : "";
}

class StageCheck {
public:
  StageCheck(const Code &code, const std::vector<bool> &isDivergent, Reporter &reporter)
      : code(code), isDivergent(isDivergent), reporter(reporter) {}

  bool checkContinuity(uint32_t end);
  void checkAccesses(uint32_t mma, uint32_t tupleId, bool isAccumulator);
  void checkOtherOperands(uint32_t fence);
  void checkUnfencedStage(uint32_t mma);
  void checkRepeat(uint32_t mma);
  void checkThreads();

private:
  /// What lies between an MMA and the point that the search has come back to.
  struct Accesses {
    uint32_t earliest = kNone;
    uint32_t reg = kNone;
    bool isWrite = false;
    bool passedWait = false;
    /// An earlier stage ended before the access, so what is wrong is the lack of a second fence.
    bool followsStage = false;

    uint32_t getKey() const {
      return unsigned{earliest != kNone} << 3 | unsigned{isWrite} << 2 | unsigned{passedWait} << 1 |
             unsigned{followsStage};
    }
  };

  std::string_view describeSplit(uint32_t index, uint32_t end) const;
  Fault injectFence(uint32_t index, std::string message, std::string fix) const;
  void reportAccess(uint32_t mma, uint32_t fence, const Accesses &accesses);
  bool isAbsorbed(uint32_t write, uint32_t reg) const;
  bool followsMma(uint32_t start) const;

  const Code &code;
  const std::vector<bool> &isDivergent;
  Reporter &reporter;
};

Fault StageCheck::injectFence(uint32_t index, std::string message, std::string fix) const {
  if (isDivergent[code.graph.blockOf[index]] && code.operations[index].role != Role::Commit)
    return {Severity::Error, "C7520", index,
            message + "; control flow diverges here, so ptxas serializes every wgmma", fix};
  return {Severity::Warning, "C7519", index, message + "; ptxas injects a fence", fix};
}

/// What makes the instruction at `index` a break in the stage that goes on to `end`, if anything.
std::string_view StageCheck::describeSplit(uint32_t index, uint32_t end) const {
  uint32_t block = code.graph.blockOf[index], last = code.graph.blockOf[end];
  const ptx::Block &here = code.graph.blocks[block];
  if (index + 1 != here.end || code.at(index).opcode == "call")
    return code.operations[index].isLive ? describeBarrier(code.at(index)) : "";
  for (uint32_t next : here.successors)
    if (code.graph.isBackEdge(block, next))
      return "a loop";
  if (here.successors.size() < 2)
    return code.operations[index].isLive ? describeBarrier(code.at(index)) : "";
  uint32_t join = code.postDominators.getParent(block);
  if (join == kNone || !code.postDominators.dominates(last, block))
    return "a branch";
  uint32_t skipped = 0;
  for (uint32_t order = here.order + 1;
       order < code.graph.blocks[join].order && skipped < kShortestKeptBranch; ++order) {
    const ptx::Block &arm = code.graph.blocks[code.graph.reversePostorder[order]];
    skipped += arm.end - arm.begin;
  }
  auto traps = [&](uint32_t next) { return !code.postDominators.contains(next); };
  return skipped >= kShortestKeptBranch || std::ranges::any_of(here.successors, traps) ? "a branch"
                                                                                       : "";
}

/// Checks the way back from an MMA or a commit to the fence or MMA before it.
bool StageCheck::checkContinuity(uint32_t end) {
  struct Split {
    uint32_t instruction = kNone;
    std::string_view what;
    uint32_t getKey() const { return instruction != kNone; }
  };
  bool isMma = code.operations[end].role == Role::Mma, lacksFence = false, followsAccused = false;
  Split found;
  uint32_t start = kNone;
  auto visit = [&](uint32_t index, Split &split) {
    Role role = code.operations[index].role;
    followsAccused |= role == Role::Mma && reporter.accuses(index);
    if (!isMma && (role == Role::Commit || role == Role::Fence))
      return Step::Stop;
    if (role != Role::Mma && role != Role::Fence) {
      if (std::string_view what = describeSplit(index, end); !what.empty() && !split.getKey())
        split = {index, what};
      return Step::Continue;
    }
    if (!split.getKey() && (code.at(index).isGuarded() || code.at(end).isGuarded()))
      split = {code.at(end).isGuarded() ? end : index, "a guard"};
    if (!split.getKey() &&
        !code.dominators.dominates(code.graph.blockOf[index], code.graph.blockOf[end]))
      split = {index, "a branch"};
    if (split.getKey() && !found.getKey())
      found = split;
    if (role == Role::Fence || (start == kNone && split.getKey()))
      start = index;
    return Step::Stop;
  };
  code.search(Direction::Backward, end, Split(), visit, [&](uint32_t, uint32_t to, Split &) {
    lacksFence |= isMma && to == kNone;
    return Step::Continue;
  });

  if (lacksFence) {
    reporter.report(injectFence(end, "no `wgmma.fence` comes before this MMA",
                                "add `wgmma.fence` after the last write to its registers"));
    return false;
  }
  if (!found.getKey() || (!isMma && followsAccused))
    return true;
  bool isBarrier = !describeBarrier(code.at(found.instruction)).empty();
  Fault fault = injectFence(
      end,
      concat(found.what, " separates ", isMma ? "an MMA from its fence" : "a commit from its MMA"),
      isBarrier ? "move it before the fence or after the commit"
                : "keep the fence, its MMAs and the commit in one basic block, with a fence of "
                  "their own");
  if (isBarrier) {
    fault.instruction = found.instruction;
    fault.related.emplace_back(end, "the stage goes on here");
  } else if (found.instruction != end && found.instruction != start) {
    fault.related.emplace_back(found.instruction, "the stage is split here");
  }
  if (start != end)
    fault.related.emplace_back(start, code.operations[start].role == Role::Fence
                                          ? "the fence is here"
                                          : "the MMA before it is here");
  reporter.report(fault, found.instruction);
  return false;
}

/// Whether ptxas folds a write into the MMA that follows, or moves the fence past it.
bool StageCheck::isAbsorbed(uint32_t write, uint32_t reg) const {
  if (code.isMove(write)) {
    const ptx::Operand &source = code.at(write).operands[1];
    if (!source.is(ptx::OperandKind::Register) || !code.isAccumulator[reg])
      return true;
    const std::vector<uint32_t> &origins = code.definitions[source.id];
    return origins.size() == 1 &&
           (code.uses[source.id].size() == 1 ||
            (code.isMove(origins[0]) && code.operations[origins[0]].reads.empty()));
  }
  return !code.isAccumulator[reg] && !followsMma(write);
}

/// Whether an MMA may come between the last fence and the instruction.
bool StageCheck::followsMma(uint32_t start) const {
  return code.reaches(
      Direction::Backward, start,
      [&](uint32_t index) { return code.operations[index].role == Role::Mma; },
      [&](uint32_t index) { return code.operations[index].role == Role::Fence; });
}

/// ptxas splits a stage at a write to the operand of any MMA, even one of another stage.
void StageCheck::checkOtherOperands(uint32_t fence) {
  code.search(Direction::Forward, fence, NoState(), [&](uint32_t index, NoState &) {
    const Operation &operation = code.operations[index];
    if (reporter.accuses(index) || (operation.role != Role::Other && operation.role != Role::Mma))
      return Step::Stop;
    if (operation.role == Role::Mma || !operation.isLive || code.isMove(index))
      return Step::Continue;
    for (uint32_t reg : operation.writes) {
      if (!code.isAccumulator[reg] && !code.isFragment[reg])
        continue;
      bool updatesResult = operation.readsRegister(reg) && code.holdsMmaResult(index, reg);
      if (!updatesResult &&
          !(followsMma(index) && (operation.readsRegister(reg) || feedsMma(code, index, reg))))
        continue;
      Fault fault = injectFence(
          index, code.nameOf(reg) + ", an operand of another MMA, is written inside a stage",
          "move this line above the fence or below the commit");
      fault.related = {{fence, "the stage starts here"}};
      reporter.report(fault, fence);
      return Step::Stop;
    }
    return Step::Continue;
  });
}

/// An MMA with no fence since the last commit goes on with the old stage, which any accumulator
/// written in between then splits.
void StageCheck::checkUnfencedStage(uint32_t mma) {
  auto isAccumulator = [&](uint32_t reg) { return code.isAccumulator[reg]; };
  uint32_t write = kNone;
  code.search(Direction::Backward, mma, NoState(), [&](uint32_t index, NoState &) {
    const Operation &operation = code.operations[index];
    if (operation.role == Role::Other && operation.isLive && !code.isMove(index) &&
        std::ranges::any_of(operation.writes, isAccumulator))
      write = index;
    if (operation.role == Role::Commit && write != kNone && !reporter.accuses(mma) &&
        !reporter.accuses(write)) {
      Fault fault = injectFence(mma, "this MMA has no `wgmma.fence` of its own",
                                "add `wgmma.fence` before this MMA");
      fault.related = {{index, "the last stage ends here"},
                       {write, "an accumulator is written here"}};
      reporter.report(fault);
    }
    return operation.role == Role::Other || operation.role == Role::Wait ? Step::Continue
                                                                         : Step::Stop;
  });
}

void StageCheck::reportAccess(uint32_t mma, uint32_t fence, const Accesses &accesses) {
  uint32_t access = accesses.earliest;
  if (reporter.accuses(access))
    return;
  std::string name = code.nameOf(accesses.reg);
  std::string_view verb = accesses.isWrite ? "written" : "read";
  bool isRepaired = accesses.isWrite ? isAbsorbed(access, accesses.reg)
                                     : code.holdsMmaResult(access, accesses.reg);
  // LLVM copies the operands of an MMA's inline assembly into place just ahead of it.
  if (isRepaired && accesses.isWrite && code.isMove(access) && code.haveSameSource(access, mma))
    return;
  Fault fault;
  if (accesses.followsStage) {
    std::string message =
        concat("no `wgmma.fence` comes between this MMA and the line where ", name, " is ", verb);
    std::string fix = "add `wgmma.fence` before this MMA";
    fault = accesses.isWrite && !isRepaired
                ? injectFence(mma, message, fix)
                : Fault{Severity::Warning, "undefined", mma, message, fix};
    fault.related.emplace_back(access, concat(name, " is ", verb, " here"));
    reporter.report(fault, code.graph.blocks[code.graph.blockOf[access]].begin);
    return;
  }
  std::string message = concat(name, " is ", verb, " between the fence and its MMA");
  std::string fix = "move this line above the `wgmma.fence`; if a compiler put it here, pin the "
                    "value before the fence with `asm volatile(\"\" : \"+f\"(x))`";
  if (isRepaired)
    fault = {Severity::Warning, "undefined", access, message, fix};
  else if (accesses.isWrite)
    fault = injectFence(access, message, fix);
  else
    fault = {Severity::Error, "C7514", access, message + "; ptxas serializes every wgmma", fix};
  fault.related = {{fence, "the fence is here"}, {mma, "the MMA starts here"}};
  reporter.report(fault, fence);
}

void StageCheck::checkAccesses(uint32_t mma, uint32_t tupleId, bool isAccumulator) {
  const Tuple &tuple = code.tuples[tupleId];
  bool needsValue = !isAccumulator || !startsFromZero(code, mma);
  auto visit = [&](uint32_t index, Accesses &accesses) {
    const Operation &operation = code.operations[index];
    bool hasAccess = accesses.earliest != kNone;
    accesses.passedWait |= operation.role == Role::Wait;
    accesses.followsStage |=
        hasAccess && (operation.role == Role::Wait || operation.role == Role::Commit);
    bool isSameTuple = (isAccumulator ? operation.accumulator : operation.fragment) == tupleId;
    if (operation.role == Role::Fence || isSameTuple) {
      // With no wait since an MMA on these registers, the access is a fault of that MMA's flight.
      if (hasAccess && (!isSameTuple || accesses.passedWait))
        reportAccess(mma, isSameTuple ? kNone : index, accesses);
      return Step::Stop;
    }
    if (!operation.isLive || accesses.followsStage)
      return Step::Continue;
    uint32_t written = needsValue ? tuple.findAny(operation.writes) : kNone;
    if (operation.role == Role::Mma) {
      if (written == kNone || reporter.accuses(mma))
        return Step::Continue;
      reporter.report({Severity::Warning,
                       "undefined",
                       mma,
                       "no `wgmma.fence` comes between this MMA and another that uses " +
                           code.nameOf(written) + " in a different shape or role",
                       "add `wgmma.fence` before this MMA",
                       {{index, "the other MMA starts here"}}});
      return Step::Stop;
    }
    uint32_t read = isAccumulator ? tuple.findAny(operation.reads) : kNone;
    if (written != kNone || read != kNone)
      accesses = {index, written != kNone ? written : read, written != kNone, accesses.passedWait};
    return Step::Continue;
  };
  code.search(Direction::Backward, mma, Accesses(), visit);
}

/// ptxas may take two accumulating MMAs with the same operands for one.
void StageCheck::checkRepeat(uint32_t mma) {
  const Operation &second = code.operations[mma];
  Tuple inputs(second.reads);
  for (uint32_t index = mma; index-- > code.graph.blocks[code.graph.blockOf[mma]].begin;) {
    const Operation &first = code.operations[index];
    if (first.role == Role::Other && inputs.findAny(first.writes) == kNone)
      continue;
    if (first.role == Role::Other && code.at(index).opcode == "setp")
      continue;
    auto isSame = [&](size_t position) {
      const ptx::Operand &a = code.at(index).operands[position],
                         &b = code.at(mma).operands[position];
      return a.kind == b.kind && a.id == b.id && a.value == b.value;
    };
    if (first.accumulator == second.accumulator && first.fragment == second.fragment && isSame(1) &&
        isSame(2) && !startsFromZero(code, index) && !startsFromZero(code, mma))
      reporter.report({Severity::Warning,
                       "repeated",
                       mma,
                       "this MMA has the same registers and descriptors as the one before it; "
                       "ptxas may drop one of the two",
                       "advance a descriptor between them",
                       {{index, "the other MMA starts here"}}},
                      code.graph.blocks[code.graph.blockOf[mma]].begin);
    return;
  }
}

/// Accuses an MMA only if no whole warpgroup can reach it, whatever the unknown branches do.
void StageCheck::checkThreads() {
  auto isOtherIndex = [](const ptx::Operand &operand) {
    return operand.name == "%tid.y" || operand.name == "%tid.z";
  };
  for (uint32_t i : code.reachable)
    if (std::ranges::any_of(code.at(i).operands, isOtherIndex))
      return;
  std::vector<ThreadSet> reaching = findReachingThreads(code);
  ThreadSet warpgroup = ThreadSet().set() >> (kMostThreads - kWarpgroupSize);
  for (uint32_t mma : code.mmas) {
    ThreadSet threads = reaching[code.graph.blockOf[mma]];
    if (std::optional<ThreadSet> guarded = getGuardedThreads(code, mma))
      threads &= *guarded;
    bool isWhole = threads.none();
    for (unsigned first = 0; first < kMostThreads && !isWhole; first += kWarpgroupSize)
      isWhole = (threads >> first & warpgroup) == warpgroup;
    if (!isWhole) {
      reporter.report({Severity::Error, "partial-warpgroup", mma,
                       "only some threads of a warpgroup reach this MMA",
                       "choose by warpgroup (`%tid.x / 128`), so that all 128 threads run it"});
      return;
    }
  }
}

} // namespace

void checkStages(const Code &code, const std::vector<bool> &isDivergent, Reporter &reporter) {
  if (code.mmas.empty())
    return;
  StageCheck check(code, isDivergent, reporter);
  check.checkThreads();
  for (uint32_t index : code.reachable) {
    const Operation &operation = code.operations[index];
    if (operation.role != Role::Mma && operation.role != Role::Commit)
      continue;
    if (!check.checkContinuity(index) || operation.role == Role::Commit)
      continue;
    check.checkAccesses(index, operation.accumulator, /*isAccumulator=*/true);
    if (operation.fragment != kNone)
      check.checkAccesses(index, operation.fragment, /*isAccumulator=*/false);
    check.checkUnfencedStage(index);
    check.checkRepeat(index);
  }
  for (uint32_t index : code.reachable)
    if (code.operations[index].role == Role::Fence)
      check.checkOtherOperands(index);
}

} // namespace gemmc::lint
