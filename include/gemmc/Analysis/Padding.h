// A layout deals a tile out to threads by the factors of 2 in its sizes. A row of 1001 has none, so
// one thread would hold it all. Such a size can be rounded up wherever no result can tell.
#pragma once

#include "dialects/Tile/Tile.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace gemmc {

/// At most an eighth more than `size`, with an odd factor below 16.
int64_t getPaddedSize(int64_t size);

/// The sizes that have too few factors of 2, and that can be padded in every tile of `kernel`,
/// given that reductions leave the padding out.
SmallVector<int64_t> findPaddableSizes(func::FuncOp kernel);

} // namespace gemmc
