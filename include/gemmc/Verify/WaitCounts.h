// The counts of wgmma.wait_group.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Sets `pending` on every pipe.mma.await that has none: the number of newer groups that are in
/// flight on every path, or 0 for a group that crossed a back edge.
void deriveWaitCounts(func::FuncOp kernel);

} // namespace gemmc
