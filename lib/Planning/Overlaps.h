// Decides whether two accesses to one view can touch the same element.
//
// Each coordinate of an access is written as a sum. For `out[span(64 * k + base, 64)]`, element `e`
// of the tile lies at
//
//     64 * k  +  1 * base  +  1 * e
//
// Two accesses are apart if, along some dimension, the difference of their sums cannot be zero.
// Between two iterations of the loop over `k`, `base` cancels, the `e` terms differ by at most 63,
// and the `k` terms by at least 64. Coordinates are taken not to overflow.
#pragma once

#include "dialects/Pipe/Pipe.h"

#include <map>

namespace gemmc {

/// Whether `op` is the loop over the items of work, before or after it is distributed.
bool isWorkLoop(Operation *op);

/// The loop or work loop nearest around `op`; null if there is none.
Operation *getEnclosingLoop(Operation *op);

/// Answers for loads and stores of one view, and remembers what it has worked out about each.
/// "May" is true unless the opposite can be proved.
class Overlaps {
public:
  /// Whether they may overlap within one iteration of every loop that is around both.
  bool mayOverlap(Operation *a, Operation *b);
  /// Whether they may overlap in two different iterations of `loop`, which is around both.
  bool mayOverlapAcross(Operation *a, Operation *b, scf::ForOp loop);
  /// Whether they may overlap in any two items of `work`, or in one.
  bool mayEverOverlap(Operation *a, Operation *b, Operation *work);

  /// Whether each element of one tile has the same address as that of the other, masks aside.
  bool haveSameElements(Operation *a, Operation *b);
  /// Whether the tile is sure to overlap itself when `position`, a loop's index, grows by 1.
  /// `moving` holds every value that is computed from `position`.
  bool overlapsItsNeighbour(Operation *access, Value position, const DenseSet<Value> &moving);

private:
  /// A value that is not looked into, or with no value an element's position in the tile.
  struct Unknown {
    Value value;
    /// The dimensions of the access's tile along which it changes; none for a scalar.
    SmallVector<int64_t, 2> dims;

    bool operator==(const Unknown &) const = default;
    bool operator<(const Unknown &other) const {
      return std::pair(value.getAsOpaquePointer(), dims) <
             std::pair(other.value.getAsOpaquePointer(), other.dims);
    }
  };
  struct Sum {
    int64_t constant = 0;
    std::map<Unknown, int64_t> terms;

    bool operator==(const Sum &) const = default;
  };
  struct Place {
    /// One for each dimension of the view; nothing where a load repeats its elements.
    SmallVector<std::optional<Sum>> coordinates;
    SmallVector<int64_t> shape;
  };
  class SumBuilder;
  struct Interval;

  const Place &getPlace(Operation *access);
  bool changesIn(Value value, Operation *loop);
  /// With a `loop`, what changes in it may differ between the two. `apart` rules out one iteration.
  bool mayMeet(Operation *a, Operation *b, Operation *loop, bool apart);

  std::map<Operation *, Place> places;
  DenseMap<std::pair<Value, Operation *>, bool> changes;
};

} // namespace gemmc
