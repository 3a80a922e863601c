// Which of a consumer's work is left to its first warpgroup, and what that must hand to the others.
//
// A replicated MMA gives every warpgroup the same result, and so does the arithmetic on it. That
// work is the *lead's*. Where one of its tiles meets one that the warpgroups share out, as the
// weights meet the wide sum, the tile is *handed over*.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

class Handovers {
public:
  /// `root` is the consumer role, or a sequential program whose tiles have layouts.
  explicit Handovers(Operation *root);

  /// Whether only the first warpgroup runs `op`.
  bool isLeads(Operation *op) const;
  /// In program order.
  ArrayRef<Value> getTiles() const { return handed; }

  static pipe::BufferType getBufferType(Value tile);
  /// The shared memory of the rings through which the tiles will go.
  int64_t countBytes() const;

private:
  DenseSet<Value> leads;
  SmallVector<Value> handed;
};

} // namespace gemmc
