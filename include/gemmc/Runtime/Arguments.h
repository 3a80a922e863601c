// Holds a call's arguments to its plan.
#ifndef GEMMC_RUNTIME_ARGUMENTS_H
#define GEMMC_RUNTIME_ARGUMENTS_H

#include "gemmc/Runtime/Plan.h"

#include <span>
#include <string>

namespace gemmc::runtime {

/// Checks kinds, dtypes, ranks, devices, guards and overlap. Returns the tensors' device.
int32_t checkArguments(const Plan &plan, std::span<const gemmc_argument> arguments);

/// For errors: the actual shape and strides, or value, of each argument that `expression` reads.
std::string describeInputs(const Plan &plan, std::span<const gemmc_argument> arguments,
                           const Expression &expression, std::optional<uint32_t> first = {});

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_ARGUMENTS_H
