// An accumulator lives in consecutive machine registers, and all that are in flight must fit
// under the thread's limit at once.
#include "Checks.h"

#include <algorithm>

namespace gemmc::lint {
namespace {

/// What ptxas keeps for itself beside the operands of MMAs.
constexpr int64_t kReservedRegisters = 26;
constexpr int64_t kMostRegisters = 255;

struct Limit {
  int64_t registers = kMostRegisters;
  uint32_t line = 0;
  uint32_t instruction = kNone; ///< The setmaxnreg, if one set it.
};

/// Each of an SM's four partitions has 512 registers for a lane, handed to its warps in eights.
/// `leastCtas` is the number of CTAs on an SM for a kernel that has no `.minnctapersm`.
Limit getLaunchLimit(const ptx::Function &function, int64_t leastCtas = 1) {
  Limit limit;
  auto lower = [&](int64_t registers, uint32_t line) {
    if (registers < limit.registers)
      limit = {registers, line};
  };
  auto getCount = [&](std::string_view name) {
    return function.getDimensions(name).value_or(std::array<int64_t, 3>{1, 1, 1});
  };
  auto clamp = [](int64_t count) { return std::clamp<int64_t>(count, 1, 1024); };
  if (const ptx::Directive *directive = function.findDirective("maxnreg")) {
    lower(getCount("maxnreg")[0], directive->line);
    return limit;
  }
  for (std::string_view name : {"maxntid", "reqntid"}) {
    const ptx::Directive *directive = function.findDirective(name);
    if (!directive)
      continue;
    auto [x, y, z] = getCount(name);
    int64_t ctas = std::max(leastCtas, clamp(getCount("minnctapersm")[0]));
    int64_t warps = (clamp(x) * clamp(y) * clamp(z) + 31) / 32 * ctas;
    if (warps <= 64)
      lower(512 / ((warps + 3) / 4) / 8 * 8, directive->line);
  }
  return limit;
}

/// Two accumulators may share registers only if one is the start of the other.
void checkPositions(const Code &code, Reporter &reporter) {
  std::vector<uint32_t> longestUser(code.definitions.size(), kNone);
  std::vector<bool> isChecked(code.tuples.size());
  for (uint32_t mma : code.mmas) {
    uint32_t tuple = code.operations[mma].accumulator;
    if (isChecked[tuple])
      continue;
    isChecked[tuple] = true;
    const std::vector<uint32_t> &registers = code.tuples[tuple].registers;
    uint32_t compared = kNone;
    for (uint32_t reg : registers) {
      uint32_t other = longestUser[reg];
      if (other == kNone || code.operations[other].writes.size() < registers.size())
        longestUser[reg] = mma;
      if (other == kNone || other == compared)
        continue;
      compared = other;
      const std::vector<uint32_t> &others = code.operations[other].writes;
      code.budget.spend(others.size());
      auto [ours, theirs] = std::ranges::mismatch(registers, others);
      if (ours == registers.end() || theirs == others.end())
        continue;
      reporter.report({Severity::Error,
                       "C7511",
                       mma,
                       code.nameOf(reg) + " has another place in the accumulator of another MMA; "
                                          "ptxas serializes every wgmma and blames a lack of "
                                          "registers",
                       "keep the order of the registers, or `mov` them to fresh ones after a wait",
                       {{other, "the other MMA starts here"}}},
                      other);
      break;
    }
  }
}

int64_t countOwnRegisters(const Code &code, uint32_t mma) {
  const Operation &operation = code.operations[mma];
  size_t fragment = operation.fragment == kNone ? 0 : code.tuples[operation.fragment].sorted.size();
  return static_cast<int64_t>(operation.writes.size() + fragment);
}

/// ptxas keeps setmaxnreg only if it knows how many registers a thread starts with. A block size
/// alone tells it that if one MMA is so wide that no second CTA could share the SM.
bool knowsLaunchRegisters(const Code &code) {
  const ptx::Function &function = code.function;
  if (function.findDirective("maxnreg"))
    return true;
  if (!function.findDirective("maxntid") && !function.findDirective("reqntid"))
    return false;
  int64_t shared = getLaunchLimit(function, /*leastCtas=*/2).registers;
  return function.findDirective("minnctapersm") ||
         std::ranges::any_of(code.mmas, [&](uint32_t mma) {
           return countOwnRegisters(code, mma) + kReservedRegisters > shared;
         });
}

int64_t countRegistersInFlight(const Code &code, const Overlaps &overlaps, uint32_t mma) {
  auto found = overlaps.find(mma);
  if (found == overlaps.end())
    return countOwnRegisters(code, mma);
  std::set<uint32_t> tuples = found->second;
  tuples.insert({code.operations[mma].accumulator, code.operations[mma].fragment});
  tuples.erase(kNone);
  std::vector<uint32_t> registers;
  for (uint32_t tuple : tuples)
    std::ranges::copy(code.tuples[tuple].sorted, std::back_inserter(registers));
  code.budget.spend(4 * registers.size());
  std::ranges::sort(registers);
  return std::unique(registers.begin(), registers.end()) - registers.begin();
}

/// The lowest count that a setmaxnreg leaves in force at each MMA that it reaches.
std::map<uint32_t, Limit> findLocalLimits(const Code &code, Reporter &reporter) {
  std::map<uint32_t, Limit> limits;
  bool isDropped = code.function.isEntry && !knowsLaunchRegisters(code);
  for (uint32_t start : code.reachable) {
    const ptx::Instruction &instruction = code.at(start);
    if (instruction.opcode != "setmaxnreg" || instruction.operands.empty())
      continue;
    if (isDropped) {
      reporter.report({Severity::Error, "C7508", start,
                       "ptxas drops `setmaxnreg`, as it cannot tell how many registers the kernel "
                       "starts with",
                       "give the kernel `.maxnreg`, or `.minnctapersm` beside `.maxntid`: in CUDA, "
                       "`__launch_bounds__(threads, 1)`"});
      return {};
    }
    Limit limit{std::clamp<int64_t>(instruction.operands[0].value, 0, kMostRegisters),
                instruction.line, start};
    code.search(Direction::Forward, start, NoState(), [&](uint32_t index, NoState &) {
      if (code.operations[index].role == Role::Mma)
        if (Limit &lowest = limits[index]; limit.registers <= lowest.registers)
          lowest = limit;
      return code.at(index).opcode == "setmaxnreg" ? Step::Stop : Step::Continue;
    });
  }
  return limits;
}

void checkCounts(const Code &code, const Overlaps &overlaps, Reporter &reporter) {
  Limit launchLimit = getLaunchLimit(code.function);
  std::map<uint32_t, Limit> localLimits = findLocalLimits(code, reporter);
  auto describe = [](int64_t operands, const Limit &limit) {
    return concat(operands + kReservedRegisters, " registers (", operands, " for operands, ",
                  kReservedRegisters, " for ptxas), but the limit is ", limit.registers);
  };
  std::set<uint32_t> exceededLines;
  auto report = [&](const Fault &fault, const Limit &limit) {
    if (!exceededLines.insert(limit.line).second)
      return;
    Finding *finding = reporter.report(fault);
    if (finding && limit.line && limit.instruction != fault.instruction)
      finding->notes.push_back({limit.line, "the limit follows from this line"});
  };

  for (uint32_t mma : code.mmas) {
    auto local = localLimits.find(mma);
    const Limit &limit = local == localLimits.end() ? launchLimit : local->second;
    int64_t own = countOwnRegisters(code, mma), all = countRegistersInFlight(code, overlaps, mma);
    if (own + kReservedRegisters > launchLimit.registers)
      report({Severity::Error, "C7602", mma,
              "this MMA needs " + describe(own, launchLimit) + "; ptxas refuses the kernel",
              "use a narrower MMA, or launch with more registers for each thread"},
             launchLimit);
    else if (own + kReservedRegisters > limit.registers)
      report({Severity::Error,
              "C7507",
              limit.instruction,
              "ptxas drops `setmaxnreg`: an MMA after it needs " + describe(own, limit),
              concat("raise the count to at least ", (own + kReservedRegisters + 7) / 8 * 8),
              {{mma, "the MMA starts here"}}},
             limit);
    else if (all + kReservedRegisters > limit.registers)
      report({Severity::Error, all >= limit.registers ? "C7511" : "C7512", mma,
              "the MMAs in flight here need " + describe(all, limit) +
                  "; ptxas serializes every wgmma",
              "raise the limit, use smaller tiles, or wait for one MMA before starting the next"},
             limit);
  }
}

} // namespace

void checkRegisters(const Code &code, const Overlaps &overlaps, Reporter &reporter) {
  checkPositions(code, reporter);
  checkCounts(code, overlaps, reporter);
}

} // namespace gemmc::lint
