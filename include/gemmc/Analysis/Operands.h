// How the operands of a dot reach wgmma.
//
// wgmma reads its 64-row operand from shared memory or from registers, and the other only from
// shared memory. An operand that threads have to make is therefore best put on the 64-row side,
// where it needs no store to shared memory and no barrier.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// What stands behind one matrix of a dot.
enum class Origin : uint8_t {
  /// A tile that wgmma can read as it is loaded, or that is made once, outside the dot's loop.
  Stored,
  /// Loads that threads must unpack, convert or transpose. Any part can be made in any layout.
  Converted,
  /// Anything else, such as the result of another dot. It already has a layout.
  Computed,
};

/// The left and the right operand.
std::array<Value, 2> getMatrices(Operation *dot);
Origin getOrigin(Operation *dot, bool isRight);

/// Whether wgmma can take this slice of a matrix by moving its descriptor.
bool isDescriptorOffset(tile::SliceOp slice);

/// Whether `matrix` is a 16-bit tile, or the transpose of one, that dots take both as it is and
/// transposed. If threads compute it, they then store it once, and it counts as Stored.
bool isReadBothWays(Value matrix);

/// The operations that make `matrix`, back to its loads; none if it needs more than loads and work
/// on each element.
SmallVector<Operation *> findConversion(Value matrix);

/// The one load behind `matrix`, if it is contiguous across K rather than along it.
tile::LoadOp findTransposedLoad(Value matrix);

/// The rows of an operand that share each of a dot's `scales`; 0 for all of them.
int64_t countRowsSharing(Value scales);

/// The registers that a rotated chain of dots needs beyond its tiles and the usual spare ones. With
/// fewer, ptxas computes addresses in the threads' own registers, and rotation no longer pays.
inline constexpr int64_t kRegistersBetweenDots = 32;
/// How many rows of under 16 bytes TMA takes in one tile, unless the schedule asks it for more.
inline constexpr int64_t kMostShortRows = 8;
/// The most elements of K that threads convert for one MMA.
inline constexpr int64_t kConversionDepth = 128;

/// How many blocks of scales, each `block` deep, one such MMA of `width` columns keeps apart.
int64_t countParts(int64_t width, int64_t block);

/// The registers that a converted operand takes in each thread, beyond one partial sum for each MMA
/// in flight. `block` is 0 if the dot has no scales.
int64_t countConversionRegisters(int64_t elementBytes, int64_t width, int64_t block,
                                 int64_t inFlight);

/// Where a converted operand has fewer blocks of 64 rows than there are warpgroups, and the columns
/// are few, the warpgroups share out K. Returns into how many parts.
int64_t countKGroups(int64_t rows, int64_t columns, int64_t depth, int64_t warpgroups);

struct DotPlan {
  /// Whether the right operand is on wgmma's 64-row side.
  bool swap;
  /// That side's origin, or Stored if it goes through shared memory anyway.
  Origin rows;
  /// Groups of warpgroups that take the same rows, and different parts of K. Each has sums of its
  /// own, so `tiling` is for that many times the rows.
  int64_t kGroups;
  pipe::MmaTiling tiling;

  /// `schedule` gives the warpgroups, and the `swap` that a dot takes unless it needs the other.
  /// Nothing if wgmma cannot cover the dot.
  static std::optional<DotPlan> get(Operation *dot, const tile::Schedule &schedule);
};

/// The `swap` that puts a dot's converted operand in registers; nothing if either does as well.
std::optional<bool> getPreferredSwap(Operation *dot);

/// Whether the loop round `dot` carries a sum to which it only adds this dot.
bool isOnlyAccumulated(Operation *dot);

/// Whether the tile goes, through operations on registers alone, only to MMAs that `accepts`.
bool feedsOnlyPackedOperands(Value tile, function_ref<bool(pipe::MmaStartOp)> accepts = nullptr);

} // namespace gemmc
