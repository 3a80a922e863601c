// Estimates a kernel's time, in three steps that each depend on less than the one before:
//
//   Demand     what one CTA needs for each iteration       from a workload and a candidate
//   Launch     how many iterations, waves and bytes        from that and the call's sizes
//   Estimate   nanoseconds, and what bounds them           from both and the coefficients
#pragma once

#include "gemmc/Model/Workload.h"
#include "gemmc/Target/Measurements.h"
#include "gemmc/Target/Target.h"

#include <variant>

namespace gemmc::model {

struct Coefficients {
#define COEFFICIENT(member, name) double member = 0;
#include "gemmc/Model/Coefficients.def"
#undef COEFFICIENT

  using Entry = std::pair<StringRef, double Coefficients::*>;
  static ArrayRef<Entry> getEntries();
  /// The built-in value stands in for each that `measurements` lacks.
  static Coefficients from(const Measurements &measurements);
};

struct Gpu {
  Target target;
  /// Those that the kernel may use.
  int64_t sms;
  std::optional<int64_t> maxSharedMemory;
  const Measurements *measurements;

  /// As the kernel's `tile.target` describes it.
  static Gpu of(func::FuncOp kernel);
  /// The SMs that clusters of this many CTAs can reach.
  int64_t countUsableSms(int64_t clusterSize) const;
};

struct Candidate {
  Sizes sizes;
  /// The author's requests and the search's choices. It has at least `warpgroups`, `cluster`,
  /// `split_k`, `swap` and `ctas_per_sm`.
  tile::Schedule schedule;
};

/// Why a candidate cannot be compiled, or would surely be slow.
struct Misfit {
  enum class Kind : uint8_t { Shape, Registers, SharedMemory, Cluster } kind;
  int64_t needed = 0, available = 0;
};

struct Demand {
  /// What one load asks of L2, less what multicast saves.
  struct Request {
    int view;
    unsigned axes;
    double bytes;
    /// Rows of under 16 bytes that TMA takes, each in a request of its own.
    double shortRows = 0;
  };

  /// One iteration of one of the workload's bodies. Instructions are counted for one thread.
  struct Iteration {
    double tensorNs = 0, operandRows = 0, groups = 0;
    double promotions = 0, columnScales = 0, columnReads = 0, blockScales = 0, instructions = 0;
    double exchanges = 0, exchangedBytes = 0;
    double ringBytes = 0, boxes = 0, threadNs = 0, smallCopies = 0, directBytes = 0;
    /// What it asks for in rows that straddle two lines, and in rows that also split sectors.
    double straddlingBytes = 0, splitSectorBytes = 0;
    SmallVector<Request, 4> requests;
    double storedBytes = 0, narrowBytes = 0, raggedBytes = 0;
    double slots = 1, unroll = 1;
    /// How many more rows of an operand it takes to fill 128 bytes.
    double shallow = 0;
    bool isWide = false, isMulticast = false;
    /// Whether threads convert a dot's 64-row operand in their registers.
    bool converts = false;
    /// Whether the loop chains dots, and whether it will be rotated so that its arithmetic runs
    /// under MMAs.
    bool isChain = false, isRotated = false;
    /// Whether one warpgroup runs the chain's first dot alone.
    bool hasLead = false;
    /// The operands that a converter makes, and the instructions of each of its threads.
    double convertedBytes = 0, converting = 0;
  };

  /// The same in a kernel with no dots.
  struct Stream {
    /// In each thread. A vector is one load or store.
    double instructions = 0, vectors = 0, stagedVectors = 0, shuffles = 0, registers = 0;
    /// What a reduction waits for in turn: rounds of shuffles, and meetings of all warps.
    double shuffleSteps = 0, meetings = 0;
    /// For the whole CTA. A warp's access takes a turn for each line of 128 bytes that it touches.
    double bytes = 0, loadedBytes = 0, narrowRows = 0, lines = 0, partialSectors = 0, bankTurns = 0;
  };

  SmallVector<Iteration, 3> bodies;
  /// Empty if the kernel has dots.
  SmallVector<Stream, 3> streams;
  /// Whether threads must transpose an operand, only because of its tile's size.
  bool isTooNarrowForTma = false;
  /// In each thread: for accumulators, and for all that the model can foresee.
  int64_t sumRegisters = 0, registers = 0;
  /// With one slot in each ring.
  int64_t sharedMemory = 0;
  int64_t slots = 1, inFlight = 1;
  /// A `piece` that would read the columns' scales less often; 0 if there is none.
  int64_t widerPiece = 0;
  /// The views with many rows of under 16 bytes, which TMA would take if the schedule asked.
  SmallVector<int, 2> shortRowViews;
  double splitElements = 0;
  /// The part of an item's results that does not fit in its staging memory at once.
  double unstaged = 0;
  /// How many chunks the results are cut into, beyond those that a usual staging memory needs.
  double cramped = 0;
  /// From 0 to 1, as the last few registers are taken. ptxas then has no room to load ahead.
  double pressure = 0;
  /// The same in the epilogue, where the registers of partial sums are free.
  double epiloguePressure = 0;
  bool overlapsEpilogue = false;

  static std::variant<Demand, Misfit> of(const Workload &workload, const Candidate &candidate,
                                         const Gpu &gpu);
};

struct Launch {
  /// What goes between memory and L2 for one view.
  struct Traffic {
    double bytes = 0;
    /// How many CTAs read each byte, and in how many turns that lie far apart in time.
    double readers = 1, turns = 1;
    /// The bytes that pass through L2 from one turn to the next.
    double reuseDistance = 0;
    double rowBytes = 128;
    bool isWritten = false, isEvictedFirst = false, isWeight = false;
  };

  /// For each body: its iterations in a mean item, and TMA's rows outside a view in each.
  SmallVector<double, 3> iterations, missingRows;
  /// The longest item, against the mean.
  double imbalance = 1;
  /// Items of work, with those that only fill a cluster.
  double items = 0, sms = 0;
  /// The part of the tiles' elements that lies inside the problem.
  double filled = 1;
  SmallVector<double, 3> clustersAlong;
  /// The axis of the work loop along which the items of neighbouring clusters lie.
  size_t fastestAxis = 0;
  SmallVector<Traffic, 8> traffic;
  bool hasConstants = false;

  static Launch of(const Workload &workload, const Candidate &candidate, const Extents &extents,
                   const Gpu &gpu);
};

struct Estimate {
  double nanoseconds;
  /// What takes longest, in the user's terms.
  StringRef bound;
};

Estimate estimate(const tile::Schedule &schedule, const Demand &demand, const Launch &launch,
                  const Gpu &gpu, const Coefficients &coefficients);

} // namespace gemmc::model
