// Facts about a kernel's i32 scalars, and about what its values are computed from.
#pragma once

#include "gemmc/Analysis/Effects.h"

namespace gemmc {

/// A number known to divide `value`; 0 if the value is 0. Coordinates are taken not to overflow.
int64_t getDivisor(Value value);

/// Whether `value` is known not to be negative. MLIR's range analysis cannot serve: it allows for
/// the overflow that coordinates are taken not to have.
bool isNonNegative(Value value);

/// Whether the host can compute `value` from sizes and scalar arguments.
bool isKnownToHost(Value value);

/// The values that decide whether, and how often, the regions of `op` run: its operands, less those
/// that a loop carries.
ValueRange getControls(Operation *op);

/// The values that a loop or a branch may pass on as `value`, which is one of its results or a
/// variable that it carries. Empty for any other value.
SmallVector<Value, 2> getIncomingValues(Value value);

/// Whether `value` is computed from the result of an operation that `matches`, through operands,
/// loop variables, and the bounds and conditions of the regions that give it.
bool dependsOn(Value value, function_ref<bool(Operation *)> matches);

/// Whether the bounds or condition of a region around `op` depend on an operation that `matches`.
bool controlDependsOn(Operation *op, function_ref<bool(Operation *)> matches);

/// Whether `op` asks for this CTA's place along `axis` of its cluster.
bool isClusterRank(Operation *op, int64_t axis);

/// The number of iterations, if the loop's bounds are constants.
std::optional<int64_t> getTripCount(scf::ForOp loop);

/// Whether the loop is known to make at least one iteration.
bool makesATrip(scf::ForOp loop);

} // namespace gemmc
