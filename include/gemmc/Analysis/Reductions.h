// Recognises the variables of a loop that gather a sum, a maximum or a minimum.
#pragma once

#include "dialects/Tile/Tile.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace gemmc {

struct Reduction {
  tile::Combiner combiner;
  /// Whether the variable only passes through the accumulators of dots.
  bool isOnlyDots;
};

/// What `carried` gathers, if the loop's iterations could be dealt out and their results combined:
/// each iteration only combines it with values that no variable of the loop affects.
std::optional<Reduction> findReduction(scf::ForOp loop, BlockArgument carried);

/// The tile that changes nothing under `combiner`.
TypedAttr getIdentity(tile::Combiner combiner, Type tile);
Value combine(ImplicitLocOpBuilder &builder, tile::Combiner combiner, Value a, Value b);

} // namespace gemmc
