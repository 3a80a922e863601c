// Expands a dot whose 64-row operand threads convert from loaded tiles.
#pragma once

#include "gemmc/Analysis/Operands.h"

namespace gemmc {

/// Writes the MMAs before `dot`, and returns what is to replace its result. `width` is that of a
/// scaled dot's partial sums. With `plan.kGroups`, this changes the type of the sum that the dot's
/// loop carries, and adds up the groups after the loop.
Value expandConvertedDot(Operation *dot, const DotPlan &plan, int64_t width);

} // namespace gemmc
