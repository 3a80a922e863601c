// The cost model's face to the command line: it reads kernels in the tile dialect, and says which
// sizes and schedules to compile them with.
#pragma once

#include "gemmc/Driver/Driver.h"
#include "gemmc/Model/Search.h"

#include "llvm/Support/JSON.h"

namespace gemmc {

struct ChoiceOptions {
  TargetFlags target;
  model::SearchOptions search;
  /// The usual value of each dynamic size, by the names that model::Variable gives.
  llvm::StringMap<int64_t> expected;
};

/// Checks and simplifies the one kernel in `module`, in place, and reads its workload.
FailureOr<model::Workload> readWorkload(ModuleOp module, const TargetFlags &target);

/// The short list for a kernel with these `variants`. `request`
/// may ask for more, on behalf of the Python package.
FailureOr<llvm::json::Value> listChoices(ArrayRef<ModuleOp> variants, ChoiceOptions options,
                                         const llvm::json::Object &request);

/// Fills in the kernel's schedule for the expected sizes. Returns lines for --explain.
FailureOr<std::string> chooseSchedule(ModuleOp module, const ChoiceOptions &options);

/// Lines for --explain about a kernel that keeps its stated sizes and default schedule: its
/// estimated time and, if they leave most of the GPU idle, better sizes. There are none if a
/// dynamic size has no expected value.
std::string adviseOnSizes(ModuleOp module, const ChoiceOptions &options);

/// Estimates measured trials of `kernels`, after fitting the model to them if `request` says so.
FailureOr<llvm::json::Value> estimateTrials(ArrayRef<ModuleOp> kernels, const TargetFlags &target,
                                            const llvm::json::Object &request);

} // namespace gemmc
