// Facts about masks: tiles of i1 that compare coordinates.
#pragma once

#include "gemmc/Analysis/Int.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace gemmc {

/// Builds a scalar that is true only if every element of `mask` is `value`. Nothing if the mask is
/// made of more than iotas, scalars, sums, comparisons and logic.
std::optional<Int> buildIsAll(ImplicitLocOpBuilder &builder, Value mask, bool value);

/// A loaded tile whose elements from `stop` on along one dimension of the view are set to zero,
/// which is how a ragged block along K reaches a dot.
struct RaggedLoad {
  /// Gives the masked tile.
  Operation *masked;
  tile::LoadOp load;
  int64_t viewDim, extent;
  /// `stop` less the load's index.
  arith::SubIOp length;

  static std::optional<RaggedLoad> match(Operation *op);
  /// Whether each block lies wholly before its stop, or past it only where the view has ended and
  /// a load gives zeros anyway.
  bool isMaskRedundant();
  /// The count of the loop that steps through the blocks up to their stop; null if none does.
  arith::CeilDivSIOp getBlockCount();
};

/// Whether `loop` runs only for the ragged block that another loop left over, and so at most once.
bool isRaggedTail(scf::ForOp loop);

} // namespace gemmc
