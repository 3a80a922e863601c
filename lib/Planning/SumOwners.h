#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Under a split of K the CTAs own the warps' sums in turn, which spreads the epilogue over them.
/// Where warps wait for each other in the epilogue, this gives all sums to the first CTA instead.
void chooseSumOwners(func::FuncOp kernel);

} // namespace gemmc
