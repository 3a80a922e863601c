// Which thread and register hold each element of a tile.
//
// A coordinate along one dimension is a number in mixed radix. Each digit, a *factor*, is chosen
// either by the register or by the thread: a thread factor of size N and stride S has the value
// (thread / S) % N. So a coordinate is always a part fixed at compile time plus a part that depends
// on the thread alone, and code for any layout is the same loop over registers.
//
// Take the 64 x 16 accumulator of one wgmma, which the 4 warps of a warpgroup hold:
//
//     #pipe.layout<[warp:4, reg:2, lane:8/4], [reg:2, lane:4, reg:2]>
//
// Factors are written outermost first, as a number's digits are. One step of a factor moves the
// coordinate by the product of the sizes to its right:
//
//     row    = 16 * warp + 8 * a + lane / 4         a, b and c are each 0 or 1, and together
//     column =  8 * b + 2 * (lane % 4) + c          pick one of the thread's 8 registers
//
// Registers are numbered in row-major order of their coordinates, here 4a + 2b + c. Thread 38 is
// lane 6 of warp 1, so its own part is row 17 and column 4. Adding each register's part gives:
//
//     register           0       1       2       3       4       5       6       7
//     register's part   0, 0    0, 1    0, 8    0, 9    8, 0    8, 1    8, 8    8, 9
//     element          17, 4   17, 5   17,12   17,13   25, 4   25, 5   25,12   25,13
//
// The questions that passes ask have simple answers in these terms:
//
//   - A thread holds runs of 2 neighbouring columns (getRun), so it can store 2 elements at once.
//   - The columns repeat their pattern of threads every 8 (getPeriod). A slice that starts and ends
//     on multiples of 8 only picks registers; any other moves elements between threads.
//   - A 64 x 1 vector of scales for the rows has the same row factors and none for its columns
//     (projected). No factor then uses lane % 4, so those 4 lanes hold copies, and each thread has
//     just the 2 scales that its own elements need.
//   - A sum along each row adds up b and c in registers, then shuffles over lane % 4. It needs no
//     shared memory, as no warp factor lies along the columns (warpReduced).
//
// Sizes are arbitrary, which lets wgmma widths such as 112 be written, unlike in layouts made of
// bit matrices.
#pragma once

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/SmallVector.h"

#include <optional>

namespace gemmc::pipe {

inline constexpr int64_t kWarpThreads = 32;
inline constexpr int64_t kWarpgroupThreads = 128;
/// The rows of one wgmma, and the most columns.
inline constexpr int64_t kMmaRows = 64;
inline constexpr int64_t kMaxMmaColumns = 256;

using Coordinates = llvm::SmallVector<int64_t, 4>;

struct Factor {
  int64_t size;
  /// In threads; 0 for a register factor.
  int64_t stride = 0;

  bool isRegister() const { return stride == 0; }
  bool isWarp() const { return stride >= kWarpThreads; }
  bool isLane() const { return !isRegister() && !isWarp(); }
  bool operator==(const Factor &) const = default;
};
using Factors = llvm::SmallVector<Factor, 4>;

/// A factor, and what one step of it adds to the coordinate.
struct Digit : Factor {
  int64_t step;
};

/// How warpgroups and wgmma instructions cover the result of an MMA. "Rows" are wgmma's M side.
struct MmaTiling {
  int64_t rowGroups, columnGroups;
  int64_t rowRepeats, columnRepeats;
  /// The N of each instruction.
  int64_t width;

  static std::optional<MmaTiling> get(llvm::ArrayRef<int64_t> shape, bool swap, int64_t warpgroups);
};

class Layout {
public:
  Layout() = default;
  /// Each dimension's factors, outermost first. Equal layouts compare equal however they are spelt.
  explicit Layout(llvm::ArrayRef<Factors> dims);

  static Layout accumulator(const MmaTiling &tiling, bool swap);
  /// Gives each thread up to `vector` neighbours along `minor`, and neighbouring threads the next.
  static Layout coalesced(llvm::ArrayRef<int64_t> shape, int64_t minor, int64_t vector,
                          int64_t threads);

  int64_t getRank() const { return dims.size(); }
  llvm::ArrayRef<Factor> getFactors(int64_t dim) const { return dims[dim]; }
  /// Innermost first.
  llvm::SmallVector<Digit> getDigits(int64_t dim) const;
  Coordinates getShape() const;
  int64_t getRegisterCount() const;
  /// The compile-time part of each register's coordinates.
  llvm::SmallVector<Coordinates> getRegisterCoordinates() const;
  /// The register whose compile-time coordinates these are.
  int64_t getRegister(llvm::ArrayRef<int64_t> coordinates) const;
  /// How many neighbours along `dim` a thread holds.
  int64_t getRun(int64_t dim) const;
  /// The shortest slice along `dim` that takes the same registers from every thread.
  int64_t getPeriod(int64_t dim) const;
  /// How many threads hold different elements.
  int64_t getDistinctThreads() const;
  /// The fewest threads that the layout needs.
  int64_t getThreadSpan() const;
  /// The shape that each team of `warps` neighbouring warps holds, if that is a box.
  std::optional<Coordinates> getTeamBox(int64_t warps) const;

  /// With other factors along `dim`.
  Layout with(int64_t dim, llvm::ArrayRef<Factor> factors) const;
  /// With no factors where `shape` is 1: the layout of a broadcast's source.
  Layout projected(llvm::ArrayRef<int64_t> shape) const;
  /// With more or fewer periods along `dim`.
  std::optional<Layout> resized(int64_t dim, int64_t size) const;
  Layout permuted(llvm::ArrayRef<int64_t> order) const;
  /// The same registers under another shape.
  std::optional<Layout> reshaped(llvm::ArrayRef<int64_t> shape) const;
  /// With only the warp factors along `dim`: the result of pipe.warp_reduce.
  Layout warpReduced(int64_t dim) const;
  /// With all of `dim` in each thread's registers.
  Layout gathered(int64_t dim) const;

  bool operator==(const Layout &) const = default;
  friend llvm::hash_code hash_value(const Layout &layout) {
    llvm::hash_code code = llvm::hash_value(layout.getRank());
    for (const Factors &factors : layout.dims)
      for (Factor factor : factors)
        code = llvm::hash_combine(code, factor.size, factor.stride);
    return code;
  }

private:
  llvm::SmallVector<Factors, 2> dims;
};

} // namespace gemmc::pipe
