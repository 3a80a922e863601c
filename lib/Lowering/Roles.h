#pragma once

#include "Site.h"

namespace gemmc {

/// Writes the prologue of `kernel.entry`, and moves each role's operations under a branch that only
/// that role's threads take. Fills in the kernel's frames, and returns the operations moved, which
/// the patterns then convert.
DenseSet<Operation *> placeRoles(KernelState &kernel);

} // namespace gemmc
