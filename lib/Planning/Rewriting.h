// Ways of finding and moving code that several planning passes use.
#pragma once

#include "gemmc/Analysis/Int.h"
#include "gemmc/Analysis/Scalars.h"
#include "gemmc/Passes.h"

#include "mlir/IR/IRMapping.h"

namespace gemmc {

/// Whether one of `Ops` is nested in `root`.
template <typename... Ops> bool contains(Operation *root) {
  auto stopAtMatch = [&](Operation *op) {
    return op != root && isa<Ops...>(op) ? WalkResult::interrupt() : WalkResult::advance();
  };
  return root->walk(stopAtMatch).wasInterrupted();
}

/// Refuses a kernel that still holds one of `Ops`, which `pass` would have replaced.
template <typename... Ops> LogicalResult expectDone(func::FuncOp kernel, StringRef pass) {
  if (kernel.isExternal() || contains<Ops...>(kernel))
    return kernel.emitError("this pass needs a kernel that has been through --")
           << pass << " first";
  return success();
}

/// In program order.
template <typename Op> SmallVector<Op> collect(Operation *root) {
  SmallVector<Op> found;
  root->walk<WalkOrder::PreOrder>([&](Op op) { found.push_back(op); });
  return found;
}

/// The work loop of a sequential program; null if the kernel has none, or is split into roles.
pipe::WorkOp getWorkLoop(func::FuncOp kernel);

/// The loops around `op`, the work loop included.
int64_t countLoopsAround(Operation *op);

/// Moves `ops`, and what they need, from after `anchor` to just before it, keeping their order.
/// Moves nothing if they need something that cannot move.
LogicalResult hoistAbove(ArrayRef<Operation *> ops, Operation *anchor);

/// Clones one iteration of `loop` at the builder, and returns what it yields.
SmallVector<Value> cloneIteration(OpBuilder &builder, scf::ForOp loop, Value position,
                                  ValueRange carried, IRMapping &mapping);

/// Makes a store happen only if `condition` holds too.
void restrictStore(tile::StoreOpInterface store, Value condition);

void eraseDeadCode(Operation *root);

/// What tile-simplify does. A pass on tiles ends with it, so that its result is not changed when a
/// dump is compiled again.
void simplifyTiles(func::FuncOp kernel);

/// Warns that `field`, which the author set, makes no difference to `kernel`.
inline void warnOfNoEffect(func::FuncOp kernel, const Twine &field, const Twine &reason) {
  emitWarning(kernel.getLoc(), field + " has no effect: " + reason);
}

/// Some operations and all that they need, loops and branches included. MLIR's backward slice takes
/// a loop whole or not at all, where this keeps only the variables and operations that are needed.
class ProgramSlice {
public:
  explicit ProgramSlice(ArrayRef<Operation *> roots);

  bool contains(Operation *op) const { return ops.contains(op); }
  /// Clones `op` if it is in the slice, leaving out the nested operations and results that are not.
  void clone(OpBuilder &builder, Operation *op, IRMapping &mapping) const;

private:
  DenseSet<Operation *> ops;
  /// Loop-carried values count by their loop's result.
  DenseSet<Value> values;
};

/// Their names for a message, as in "`a`, `b`".
std::string spellViews(ArrayRef<Value> views);

} // namespace gemmc
