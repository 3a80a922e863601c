// Builds parts of tiles that have no layouts yet.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Each function folds where it would change nothing.
class TileBuilder : public ImplicitLocOpBuilder {
public:
  /// Inserts before `op`.
  explicit TileBuilder(Operation *op) : ImplicitLocOpBuilder(op->getLoc(), op) {}

  Value slice(Value tile, int64_t dim, int64_t offset, int64_t size);
  Value concat(ArrayRef<Value> parts, int64_t dim);
  Value reshape(Value tile, ArrayRef<int64_t> shape);
  Value transpose(Value tile, ArrayRef<int64_t> order);
  Value broadcast(Value tile, ArrayRef<int64_t> shape);
  /// The words from which wgmma reads `matrix`.
  Value pack(Value matrix);

  /// The same elements as slice(), but computed here from slices of the loads behind them. Only
  /// that part then takes registers.
  Value remake(Value tile, int64_t dim, int64_t offset, int64_t size);

private:
  Value remakeFromOperands(Operation *op, int64_t dim, int64_t offset, int64_t size);

  DenseMap<std::tuple<Value, int64_t, int64_t, int64_t>, Value> remade;
};

} // namespace gemmc
