// Estimates a kernel's time from the transfers of its loads, by the target's measurements.
#pragma once

#include "dialects/Pipe/Pipe.h"
#include "gemmc/Target/Measurements.h"

namespace gemmc {

/// What a copy of a load into its buffer reads. It serves analysis only.
struct Fetch {
  explicit Fetch(tile::LoadOp load);

  pipe::BufferType buffer;
  tile::Access access;

private:
  OwningOpRef<arith::ConstantIntOp> zero;
};

struct Estimate {
  /// Infinite if the buffers do not fit in shared memory.
  double nanoseconds;
  /// What takes longest, in the user's terms.
  StringRef bound;
};

class TransferCosts {
public:
  /// Supposes from now on that `load` goes by `transfer`, which must be legal.
  void assume(tile::LoadOp load, tile::Transfer transfer);

  /// Drops the loads that are no longer in `kernel`.
  void prune(func::FuncOp kernel);

  /// One trip of the loop round `load`, with the loops inside it.
  Estimate estimate(tile::LoadOp load) const;

private:
  struct Load {
    tile::Transfer transfer;
    bool feedsMma;
    int64_t bytes;
    LoadCost cost;
    /// Nanoseconds of the SM's path to L2, of its TMA unit, and of a producer's threads.
    double path, boxes, threads;
    int64_t shortRows = 0;
  };
  struct Busy;

  /// The slots of the innermost rings; 0 if they do not fit.
  int64_t countSlots(func::FuncOp kernel) const;
  Busy measure(Block &block, int64_t slots) const;

  DenseMap<Operation *, Load> loads;
};

} // namespace gemmc
