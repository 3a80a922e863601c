#pragma once

#include "gemmc/Analysis/Transfers.h"

namespace gemmc {

/// The kernel's pipe.tensor_map with this plan, made if there is none yet.
Value getTensorMap(Operation *user, Value view, const TensorMapPlan &plan, int64_t swizzle);

} // namespace gemmc
