// Finds the loops that run over blocks, and the dimensions of tiles that run along those blocks.
#pragma once

#include "gemmc/Model/Workload.h"

namespace gemmc::model {

class Blocks {
public:
  explicit Blocks(tile::WorkOp work);

  SmallVector<BlockSize> sizes;

  /// Of the work axis or the loop that `index` counts.
  Length getLength(Value index) const { return lengths.lookup(index); }
  Shape getShape(Value tile) const;
  /// Of the tile that `access` loads or stores.
  Shape getShape(const tile::Access &access) const;
  /// Bit i is set if `value` depends on axis i of the work loop.
  unsigned getAxes(Value value) const { return axes.lookup(value); }
  /// The loop index whose blocks `access` runs along in dimension `dim` of its view, if any.
  Value getIndex(const tile::Access &access, int64_t dim) const;

private:
  /// For each dimension of a tile, its block size or kNone.
  using Labels = SmallVector<int, 4>;
  /// How much a scalar grows with each step of each loop index.
  using Slopes = SmallVector<std::pair<Value, int64_t>, 2>;

  void followScalars(Operation *op);
  void findBlocks(Value index, Value count);
  Labels label(Operation *op) const;
  Labels label(const tile::Access &access) const;
  Labels getLabels(Value tile) const;
  Shape makeShape(ArrayRef<int64_t> written, const Labels &labels) const;

  tile::WorkOp work;
  DenseMap<Value, Length> lengths;
  DenseMap<Value, Slopes> slopes;
  DenseMap<Value, unsigned> axes;
  DenseMap<Value, Labels> labels;
  DenseMap<Operation *, int> openSizes;
  /// For each loop index, the largest step that an access follows with a tile of that size.
  DenseMap<Value, std::tuple<int64_t, Value, int64_t>> strides;
};

} // namespace gemmc::model
