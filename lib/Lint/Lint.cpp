#include "Checks.h"
#include "Threads.h"

#include <algorithm>
#include <new>

namespace gemmc::lint {

constexpr size_t kMostNotes = 8;
constexpr size_t kMostInlinedCalls = 32;

Remark Reporter::makeRemark(const ptx::Instruction &instruction, std::string message) const {
  Remark remark{instruction.line, std::move(message)};
  uint32_t location = instruction.location;
  for (size_t depth = 0; location != kNone && depth < kMostInlinedCalls; ++depth) {
    if (std::string position = module.formatLocation(location); !position.empty())
      remark.source.push_back(std::move(position));
    location = module.locations[location].inlinedAt;
  }
  return remark;
}

Finding *Reporter::report(const Fault &fault, uint32_t cause) {
  bool isNewCause = cause == kNone || causes.emplace(fault.code, cause).second;
  // An MMA can lack several things at once; any other instruction has one fault.
  bool isNewInstruction = accused.insert(fault.instruction).second ||
                          function.instructions[fault.instruction].hasModifier("mma_async");
  if (!isNewInstruction || !isNewCause || !reported.emplace(fault.code, fault.instruction).second)
    return nullptr;
  Finding finding{fault.severity, std::string(fault.code), function.name,
                  makeRemark(function.instructions[fault.instruction], fault.message), fault.fix};
  for (const auto &[instruction, message] : fault.related)
    if (instruction != kNone)
      finding.notes.push_back(makeRemark(function.instructions[instruction], message));
  std::ranges::sort(finding.notes, {},
                    [](const Remark &note) { return std::tie(note.line, note.message); });

  if (!finding.remark.source.empty()) {
    std::string key = finding.code + finding.fix;
    for (const std::string &position : finding.remark.source)
      key += position;
    auto [entry, isNew] = findingsBySource.try_emplace(key, findings.size());
    if (!isNew) {
      if (std::vector<Remark> &notes = findings[entry->second].notes; notes.size() < kMostNotes)
        notes.push_back({finding.remark.line, "the same source line has the fault here too"});
      return nullptr;
    }
  }
  return &findings.emplace_back(std::move(finding));
}

static bool usesWarpgroups(const ptx::Function &function) {
  return std::ranges::any_of(function.instructions, [](const ptx::Instruction &instruction) {
    return instruction.opcode == "wgmma" || instruction.opcode == "setmaxnreg";
  });
}

static std::vector<Finding> runChecks(const ptx::Module &module) {
  // Unoptimized code copies accumulators everywhere, so any other finding would be noise.
  if (std::ranges::count(module.targets, "debug") &&
      std::ranges::any_of(module.functions, usesWarpgroups))
    return {{.severity = Severity::Error,
             .code = "debug-build",
             .remark = {module.targetLine, "this is a debug build, in which ptxas serializes every "
                                           "wgmma and drops `setmaxnreg`"},
             .fix = "compile with -lineinfo in place of -G, and lint that"}};

  std::vector<Finding> findings;
  Budget budget;
  checkCalls(module, budget, findings);
  for (const ptx::Function &function : module.functions) {
    if (!usesWarpgroups(function))
      continue;
    Code code(module, function, budget);
    Reporter reporter(module, function, findings);
    std::vector<bool> isDivergent = findDivergentBlocks(code);
    Overlaps overlaps = checkFlights(code, isDivergent, reporter);
    checkRegisters(code, overlaps, reporter);
    checkStages(code, isDivergent, reporter);
  }
  std::ranges::sort(findings, {}, [](const Finding &finding) {
    return std::tie(finding.remark.line, finding.code, finding.remark.message);
  });
  return findings;
}

std::optional<std::vector<Finding>> lintModule(const ptx::Module &module, std::string &error) {
  try {
    return runChecks(module);
  } catch (AnalysisFailure &failure) {
    error = std::move(failure.message);
  } catch (const std::bad_alloc &) {
    error = "out of memory";
  }
  return std::nullopt;
}

std::string renderText(const Finding &finding, std::string_view path) {
  const Remark &remark = finding.remark;
  std::string text =
      concat(path, ":", remark.line,
             finding.severity == Severity::Error ? ": error: " : ": warning: ", remark.message,
             " [", finding.code, "]\n");
  for (size_t i = 0; i < remark.source.size(); ++i)
    text += concat(remark.source[i], i ? ": note: inlined here\n" : ": note: compiled from here\n");
  for (const Remark &note : finding.notes)
    text += concat(path, ":", note.line, ": note: ", note.message,
                   note.source.empty() ? "" : " (" + note.source.back() + ")", "\n");
  return concat(text, "  fix: ", finding.fix, "\n");
}

} // namespace gemmc::lint
