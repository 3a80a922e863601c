// Takes fewer instructions for the products of a dot's result, in the loop that has the dot.
//
//     arith.addf %acc, (%dot * %weights)   =>   math.fma %dot, %weights, %acc
//     tile.reduce (%dot * %weights) sum    =>   the same with fastmath<contract>: a chain of FMAs
//     max(%dot, 0) * %weights              =>   (%dot + |%dot|) * (%weights / 2)
//
// While wgmma runs, FP32 instructions issue at about half their rate, so such a loop is often bound
// by them and not by its MMAs.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Whether `value` is a sum from the tensor cores, perhaps one that loops and branches passed on.
bool isDotResult(Value value);

/// Applies the rules above in `loop` and the loops inside it. Returns whether any applied.
bool fuseProducts(scf::ForOp loop);

} // namespace gemmc
