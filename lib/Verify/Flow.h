// Forward dataflow over a role's loops and branches.
//
// MLIR's dense dataflow solver keeps a state at every operation and cannot stop at the first error.
// The verifiers need one running state, and a diagnostic at the point where paths disagree.
#pragma once

#include "dialects/Pipe/Pipe.h"

#include <map>

namespace gemmc {

/// Carries a `State` along every path of a block. A loop's body is revisited until the state at its
/// head holds on entry and on the back edge, so by induction it holds for every iteration count.
template <typename State> class Flow {
public:
  virtual ~Flow() = default;

  LogicalResult run(Block &block, State &state) {
    for (Operation &op : block)
      if (failed(step(&op, state)))
        return failure();
    return success();
  }

protected:
  /// Applies an operation that has no regions.
  virtual LogicalResult visit(Operation *op, State &state) = 0;
  /// Gives values the names that they have beyond `edge`: a loop's entry or exit, or a yield.
  virtual LogicalResult rename(Operation *edge, ValueRange from, ValueRange to, State &state) = 0;
  /// Weakens `state` to cover `other` too, where paths through `op` meet.
  virtual LogicalResult join(Operation *op, State &state, const State &other) = 0;

private:
  LogicalResult step(Operation *op, State &state) {
    if (auto loop = dyn_cast<LoopLikeOpInterface>(op))
      return runLoop(loop, state);
    if (auto branch = dyn_cast<scf::IfOp>(op)) {
      State other = state;
      return success(succeeded(runTo(branch.getThenRegion(), op->getResults(), state)) &&
                     succeeded(runTo(branch.getElseRegion(), op->getResults(), other)) &&
                     succeeded(join(op, state, other)));
    }
    for (Region &region : op->getRegions())
      for (Block &block : region)
        if (failed(run(block, state)))
          return failure();
    return op->getNumRegions() == 0 ? visit(op, state) : success();
  }

  LogicalResult runTo(Region &region, ValueRange names, State &state) {
    if (region.empty())
      return success();
    Operation *yield = region.front().getTerminator();
    return success(succeeded(run(region.front(), state)) &&
                   succeeded(rename(yield, yield->getOperands(), names, state)));
  }

  LogicalResult runLoop(LoopLikeOpInterface loop, State &state) {
    if (failed(rename(loop, loop.getInits(), loop.getRegionIterArgs(), state)))
      return failure();
    State &head = heads.try_emplace(loop, state).first->second;
    if (failed(join(loop, head, state)))
      return failure();
    for (bool stable = false; !stable;) {
      State before = state = head;
      if (failed(runTo(loop->getRegion(0), loop.getRegionIterArgs(), state)) ||
          failed(join(loop, head, state)))
        return failure();
      stable = head == before;
    }
    state = head;
    return rename(loop, loop.getRegionIterArgs(), loop->getResults(), state);
  }

  /// Kept between visits, or nested loops would take exponential time.
  std::map<Operation *, State> heads;
};

/// The name that `value` has after an edge that passes `from` as `to`.
inline Value getNewName(Value value, ValueRange from, ValueRange to) {
  const auto found = llvm::find(from, value);
  return found == from.end() ? value : to[found - from.begin()];
}

} // namespace gemmc
