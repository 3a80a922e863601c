// Finds the axis of a work loop along which items grow or shrink, as they do under a causal mask.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

struct UnevenAxis {
  size_t axis;
  /// Whether later items make more iterations, as opposed to fewer.
  bool grows;
};

/// The last axis on which the length of a loop with a dot depends, and in one direction only.
std::optional<UnevenAxis> findUnevenAxis(tile::WorkOp work);

/// An axis of the work loop whose items load their lengths, as ragged sequences do.
struct RaggedAxis {
  size_t axis;
  /// It has a length for each coordinate or, with `differences`, the offsets between which they
  /// lie.
  Value view;
  bool differences;
};

std::optional<RaggedAxis> findRaggedAxis(tile::WorkOp work);

} // namespace gemmc
