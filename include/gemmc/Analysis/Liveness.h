// What is live at each point of a kernel: which registers of which tiles, and whose shared memory.
//
// Planning uses this to see what will fit and what can share memory, and the budget verifier to say
// what does not fit. Tiles are followed a register at a time, since they often die in parts: an
// epilogue frees an accumulator chunk by chunk, and a promotion replaces one piece of it.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// The tiles in a consumer thread's registers at one point.
struct RegisterPeak {
  struct Tile {
    Value value;
    int64_t registers;
  };

  /// Where; null if there are no tiles.
  Operation *op = nullptr;
  int64_t registers = 0;
  /// The largest first.
  SmallVector<Tile> tiles;
};

class Liveness {
public:
  /// Works before or after roles are split. A tile with no layout yet takes no registers.
  explicit Liveness(func::FuncOp kernel);

  /// The most that accumulators, and tiles computed from them or carried round a loop, take as an
  /// MMA starts. No order of instructions can do with fewer.
  const RegisterPeak &getSumPeak() const { return sumPeak; }
  /// The most that all tiles take. This is an estimate: ptxas may reorder loads and arithmetic.
  const RegisterPeak &getPeak() const { return peak; }

  /// Whether the consumer may need the shared memory of both owners at once. It needs a ring's from
  /// each wait to its release, and a pipe.share's until the last read or MMA has ended.
  bool overlap(Operation *owner, Operation *other) const;

private:
  friend class LivenessWalk;

  RegisterPeak sumPeak, peak;
  DenseSet<std::pair<Operation *, Operation *>> overlapping;
  /// Owners whose memory passes through a loop or a branch, and is not followed further.
  DenseSet<Operation *> escaping;
};

/// Lists the tiles of `peak` under an error, each at the line that makes it.
void noteLiveTiles(InFlightDiagnostic &error, const RegisterPeak &peak);

} // namespace gemmc
