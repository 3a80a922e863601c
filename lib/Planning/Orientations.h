// wgmma reads a 16-bit operand from shared memory along either of its dimensions. So a tile and its
// transpose need only one buffer, as where a cache's rows are both the keys and the values.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Has each MMA that multiplies a transposed tile read that tile itself, where wgmma can. A load
/// counts as the transpose of an earlier one that takes the same elements. Returns how many
/// operands changed.
int64_t transposeInPlace(func::FuncOp kernel);

} // namespace gemmc
