// Index tiles that a producer works out for itself. Such a tile has no layout: each thread computes
// just the elements for the vectors that it copies.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Whether any one element of `op`'s result can be computed from single elements of its operands.
bool isPointwise(Operation *op);

/// Whether all the steps that make `tile` are pointwise.
bool canComputePointwise(Value tile);

/// Whether `tile` serves only to address copies into a ring.
bool isAddressTile(Value tile);

} // namespace gemmc
