// Follows each MMA from its start to its await.
#pragma once

#include "Flow.h"

namespace gemmc {

/// What holds on every path for an MMA that has not been awaited.
struct Flight {
  Value value;
  /// Its latest group, on one of the paths.
  Operation *start = nullptr;
  /// The fewest groups that have started since and may still be running.
  int64_t newer = 0;
  /// One that may have.
  Operation *overtaker = nullptr;
  /// A loop round which it may have gone. ptxas then trusts only a wait for all groups.
  Operation *loop = nullptr;
  /// Whether a wait that ptxas trusts has covered it.
  bool finished = false;

  bool operator==(const Flight &) const = default;
  /// The largest count with which it can be awaited.
  int64_t getPending() const;
};
using Flights = SmallVector<Flight, 4>;

/// Never fails by itself. Where an MMA is not used exactly once, the facts about it mean nothing.
class FlightFlow : public Flow<Flights> {
public:
  LogicalResult run(func::FuncOp kernel);

protected:
  /// Each hook may be called several times for one operation. The last call covers every path.
  virtual LogicalResult started(pipe::MmaStartOp start, const Flights &flights) {
    return success();
  }
  virtual LogicalResult retired(Operation *retire, const Flights &flights) { return success(); }
  virtual LogicalResult awaiting(pipe::MmaAwaitOp await, const Flight &flight) { return success(); }

private:
  LogicalResult rename(Operation *edge, ValueRange from, ValueRange to, Flights &flights) override;
  LogicalResult visit(Operation *op, Flights &flights) override;
  LogicalResult join(Operation *op, Flights &flights, const Flights &others) override;
};

} // namespace gemmc
