#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Replaces a store with one store for each chunk of this shape. The elementwise work and loads
/// that serve the store alone are cut likewise, so that only one chunk of them is in registers at a
/// time. The shape must divide the tile and be a multiple of its layout's periods.
SmallVector<tile::StoreOp> cutIntoChunks(tile::StoreOp store, ArrayRef<int64_t> shape);

/// The operations that cutIntoChunks would cut.
DenseSet<Operation *> findPrivateWork(tile::StoreOp store);

} // namespace gemmc
