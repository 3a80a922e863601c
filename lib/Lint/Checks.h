#ifndef GEMMC_LIB_LINT_CHECKS_H
#define GEMMC_LIB_LINT_CHECKS_H

#include "Code.h"
#include "Text.h"
#include "gemmc/Lint/Lint.h"

#include <set>

namespace gemmc::lint {

/// What a check has to say, in terms of a function's instructions.
struct Fault {
  Severity severity;
  std::string_view code;
  uint32_t instruction;
  std::string message;
  std::string fix;
  /// Notes at kNone are left out.
  std::vector<std::pair<uint32_t, std::string>> related;
};

/// Turns the faults of one function into findings, one for each cause.
class Reporter {
public:
  Reporter(const ptx::Module &module, const ptx::Function &function, std::vector<Finding> &findings)
      : module(module), function(function), findings(findings) {}

  /// Drops the fault if its instruction is already accused, or if an earlier fault had the same
  /// code and the same `cause`, an instruction. Returns the finding if it is a new one.
  Finding *report(const Fault &fault, uint32_t cause = kNone);
  bool accuses(uint32_t instruction) const { return accused.contains(instruction); }
  Remark makeRemark(const ptx::Instruction &instruction, std::string message) const;

private:
  const ptx::Module &module;
  const ptx::Function &function;
  std::vector<Finding> &findings;
  std::set<uint32_t> accused;
  std::set<std::pair<std::string_view, uint32_t>> causes, reported;
  /// The finding for each code and source position, which unrolling may repeat.
  std::map<std::string, size_t> findingsBySource;
};

/// For each MMA, the tuples of earlier MMAs that may still be in flight when it starts.
using Overlaps = std::map<uint32_t, std::set<uint32_t>>;

/// Each MMA's registers from its start to the wait that retires it.
Overlaps checkFlights(const Code &code, const std::vector<bool> &isDivergent, Reporter &reporter);
/// What lies between a fence and its commit.
void checkStages(const Code &code, const std::vector<bool> &isDivergent, Reporter &reporter);
/// The positions of registers in tuples, their number against the limit, and setmaxnreg.
void checkRegisters(const Code &code, const Overlaps &overlaps, Reporter &reporter);
/// The calls of each kernel in the module.
void checkCalls(const ptx::Module &module, Budget &budget, std::vector<Finding> &findings);

} // namespace gemmc::lint

#endif // GEMMC_LIB_LINT_CHECKS_H
