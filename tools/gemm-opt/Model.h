// The options that reach the cost model.
#pragma once

#include "gemmc/Driver/Driver.h"

namespace gemmc {

/// The text of choices.json, for --emit=choices. In `text`, `// -----` divides a kernel's variants.
FailureOr<std::string> emitChoices(StringRef text, StringRef name, MLIRContext &context,
                                   const TargetFlags &flags);

/// Whether the command line has --expect.
bool hasExpectedSizes();

/// With --expect, fills in the kernel's schedule. Returns lines for --explain, if `explains`.
FailureOr<std::string> consultModel(ModuleOp module, const TargetFlags &flags, bool explains);

} // namespace gemmc
