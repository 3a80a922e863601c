// Recognises a loop that keeps sums of exponentials relative to a running maximum, as an online
// softmax does:
//
//     new   = max(top, ...)
//     total = total * exp(top - new) + sum(exp(x - new))
//     top   = new
//
// Such a loop is associative. `total * exp(top)` is a plain sum of terms that no variable affects,
// so parts of the loop can run apart, and be added once they are relative to the same maximum.
#pragma once

#include "dialects/Tile/Tile.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace gemmc {

struct RunningMaximum {
  /// A variable that is a plain sum times 2^(rate * top).
  struct Sum {
    BlockArgument carried;
    double rate;
    /// The shape in which the maximum broadcasts to it.
    SmallVector<int64_t> shapeOfTop;
  };

  BlockArgument top;
  SmallVector<Sum> sums;
  /// The least maximum with which nothing in the loop overflows. Unlike minus infinity, it gives no
  /// NaN in an iteration whose elements are all masked.
  float floor;

  bool holds(BlockArgument carried) const;
};

/// Every variable of `loop` that is a running maximum, on which only its own sums depend.
SmallVector<RunningMaximum, 1> findRunningMaxima(scf::ForOp loop);

} // namespace gemmc
