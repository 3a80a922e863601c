// Index tiles that a producer works out for itself. Such a tile has no layout: each thread computes
// just the elements for the vectors that it copies.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Whether any one element of `op`'s result can be computed from single elements of its operands.
bool isPointwise(Operation *op);

/// Whether all the steps that make `tile` are pointwise.
bool canComputePointwise(Value tile);

/// The operations in `root` whose tiles serve only to address copies into a ring.
DenseSet<Operation *> findAddressOps(Operation *root);

/// The only dimension along which `tile` varies, if there is just one.
std::optional<int64_t> getLongDim(Value tile);

/// Whether a copy into `buffer` can take `index` from a pipe.hold: the vectors that a warp copies
/// at once must all need elements from the same register.
bool canFetchFromLanes(Value index, pipe::BufferType buffer);

/// Whether an index tile addresses, or varies within, a block that the load repeats. A ring holds
/// one element for each block, so it cannot carry such a load.
bool gathersBlocks(const tile::Access &access);

} // namespace gemmc
