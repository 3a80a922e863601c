// Whether the last tile along an axis of the work loop can be moved back inside its views.
//
// TMA takes several times as long to fill a row outside a view with zeros as to load a real one. A
// tile that is moved back has no such rows. It computes some results a second time instead, which
// is harmless if each result depends only on its coordinates, and not on its place in the tile.
#pragma once

#include "dialects/Tile/Tile.h"

#include <numeric>

namespace gemmc {

/// The starts that keep every access of a moved tile as aligned as it was.
struct StartAlignment {
  /// What TMA and vector accesses need, in elements.
  int64_t unit = 8;
  /// The rows that share a scale, or 1. A tile should straddle no more such blocks than before.
  int64_t scaleBlock = 1;

  int64_t getStep(int64_t size) const { return std::lcm(unit, std::gcd(size, scaleBlock)); }
};

struct MovableEdge {
  /// The axis's index times `size`, which is the index's only use.
  arith::MulIOp start;
  int64_t size;
  StartAlignment alignment;

  /// A store, with the dimension of its view along which it begins at `start + offset`.
  struct Store {
    tile::StoreOp op;
    int64_t dim, offset;
  };
  SmallVector<Store> stores;
};

/// Nothing if moving a tile along `axis` could change a result.
std::optional<MovableEdge> findMovableEdge(tile::WorkOp work, unsigned axis);

} // namespace gemmc
