// What ptxas made of a kernel: its registers, its spills and the schedule of each loop.
#ifndef GEMMC_LINT_MACHINEREPORT_H
#define GEMMC_LINT_MACHINEREPORT_H

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gemmc::lint {

/// A stretch of a loop's body, in program order.
struct LoopStep {
  enum class Kind : uint8_t { Mmas, Wait, OverlappedFfmas, ExposedFfmas };
  Kind kind;
  unsigned count; ///< Of instructions; for a Wait, of the groups that it leaves in flight.
  uint64_t address;
};

/// The counts leave out the loops nested in this one.
struct LoopReport {
  uint64_t address = 0; ///< Of the loop's first instruction.
  unsigned depth = 1;
  unsigned instructions = 0;
  unsigned mmas = 0;
  unsigned waits = 0;
  unsigned ffmas = 0;
  unsigned overlappedFfmas = 0; ///< Those that have an MMA in flight on every path.
  unsigned localAccesses = 0;
  unsigned stagedBytes = 0; ///< What one thread moves from global to shared memory without TMA.
  std::vector<LoopStep> steps;
};

struct KernelReport {
  std::string name;
  unsigned registers = 0;               ///< For each thread, at launch.
  std::vector<unsigned> registerLimits; ///< Set by setmaxnreg.
  unsigned stackBytes = 0;
  unsigned localStores = 0;
  unsigned localLoads = 0;
  std::vector<LoopReport> loops; ///< Those with MMAs, waits, FFMAs, local accesses or staging.
  std::vector<std::string> hints;
};

struct MachineReport {
  std::string ptxasVersion; ///< "13.0"; empty if the cubin does not say.
  std::vector<KernelReport> kernels;
};

/// Whether these bytes start like an ELF file, as a cubin does.
bool looksLikeCubin(std::string_view bytes);

/// Disassembles the bytes of a cubin with nvdisasm and analyses them.
std::optional<MachineReport> analyzeCubin(std::string_view cubin, std::string &error);

std::string renderText(const MachineReport &report);

/// The report as text, or nothing with `error` filled in.
std::optional<std::string> reportMachineCode(std::string_view cubin, std::string &error);

} // namespace gemmc::lint

#endif // GEMMC_LINT_MACHINEREPORT_H
