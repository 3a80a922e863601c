// The order of the passes.
#pragma once

#include "gemmc/Driver/Driver.h"

#include "mlir/Pass/PassManager.h"

namespace gemmc {

/// From `tile` to verified `pipe`. Each pass leaves alone what is already decided, so the same list
/// finishes a kernel that has been through some of it.
void addPlanning(OpPassManager &module, bool skipVerifiers, bool leavesSumsToPtxas = false);

/// From verified `pipe` to the LLVM and NVVM dialects.
void addLowering(OpPassManager &module);

/// One line of --explain.
std::string formatChoice(Location loc, StringRef choice);

} // namespace gemmc
