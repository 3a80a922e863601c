#pragma once

#include "dialects/Pipe/Pipe.h"

#include "llvm/ADT/SetVector.h"

namespace gemmc {

/// Decides whether values of two roles are equal because they are computed alike.
class Twins {
public:
  /// Records that two loops are at the same iteration.
  void pair(Operation *a, Operation *b) { loops.insert({a, b}); }
  bool areEqual(ValueRange a, ValueRange b);

private:
  void add(ValueRange a, ValueRange b);
  bool compare(BlockArgument a, BlockArgument b);
  bool compare(Value a, Value b);

  DenseSet<std::pair<Operation *, Operation *>> loops;
  SetVector<std::pair<Value, Value>> pairs;
};

} // namespace gemmc
