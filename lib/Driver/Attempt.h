// One run of the compiler on a copy of the input, and what came of it.
#pragma once

#include "gemmc/Driver/Driver.h"
#include "gemmc/Lowering/Backend.h"

namespace gemmc {

/// What an attempt changes in the input kernel.
struct Settings {
  /// Replaces its `tile.chosen`.
  tile::Schedule chosen;
  tile::Fallback fallback = tile::Fallback::None;
  /// A line of --explain for each step that led here from the first attempt.
  std::string steps;
  /// Whether the author starts MMAs, and so decides how many sums are live and for how long.
  bool hasOwnMmas = false;

  bool has(tile::Fallback one) const { return bitEnumContainsAll(fallback, one); }
};

/// What planning settled, for a later attempt to settle otherwise.
struct Planned {
  tile::Schedule schedule;
  /// Of each load and copy, in program order.
  SmallVector<tile::Transfer> transfers;
  /// Whether there are producers, from which setmaxnreg could give the consumer registers.
  bool canReallocateRegisters = false;
  /// Whether wgmma reads an operand from registers.
  bool packsOperands = false;
  bool hasMmas = false, hasAnchor = false;
  /// Whether threads spend registers on rows that are not aligned, or of unknown length: see
  /// getRunBytes and getInnerTileWidth.
  bool hasIrregularRows = false;
  /// What the consumer's tiles take at their peak, and what each of its threads has.
  int64_t liveRegisters = 0, registerLimit = 0;
};

class Attempt {
public:
  Attempt(ModuleOp input, const CompileOptions &options, Settings settings);

  /// Runs planning, and fills in `planned` as far as it got.
  void plan();
  /// Takes a kernel that was planned the rest of the way to the stage asked for.
  /// Where no ptxas runs, it takes the first of `driverReports`, if any, as the verdict on its PTX.
  void finish(ArrayRef<std::string> &driverReports);
  /// Emits the diagnostics, which are held back until the search knows which attempt counts.
  FailureOr<Compiled> report();

  bool hasFailed() const { return !cause.empty(); }

  Settings settings;
  Planned planned;
  /// The first line of the first error, and that error's refusal.
  std::string cause;
  std::optional<Refusal> refusal;
  /// Whether ptxas added a wait of its own.
  bool injectedWait = false;

private:
  /// Calls `step` while collecting diagnostics and choices.
  void collect(function_ref<LogicalResult()> step);
  LogicalResult runPasses(function_ref<void(OpPassManager &)> add);
  LogicalResult translate(ArrayRef<std::string> &driverReports);
  static LogicalResult refuseSpill(const Assembled &assembled, func::FuncOp kernel);

  const CompileOptions *options;
  OwningOpRef<ModuleOp> module;
  Compiled result;
  std::vector<Diagnostic> diagnostics;
};

} // namespace gemmc
