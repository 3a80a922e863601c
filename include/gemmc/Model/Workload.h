// What a kernel does, as a function of its block sizes. The cost model reads this, and not the IR.
//
// The kernel is written for one value of each block size, its *probe*. A dimension of a tile that
// runs along a loop's blocks is taken to grow in proportion to their size. So with a probe of 256,
//
//   %rows = arith.ceildivsi %M, %size
//   tile.work (%i) in (%rows) {
//     %x = tile.load %a[%i * 256, 0] : ... -> tensor<256x64xbf16>
//
// is a loop of length M whose body loads `size` x 64 elements.
#pragma once

#include "gemmc/Analysis/Edges.h"
#include "gemmc/Analysis/Operands.h"

namespace gemmc::model {

/// A value for each block size of a kernel.
using Sizes = SmallVector<int64_t, 4>;
/// A value for each of a kernel's variables.
using Point = SmallVector<int64_t, 2>;

inline constexpr int kNone = -1;

/// The size of the blocks that one or more loops run over.
struct BlockSize {
  std::string label;
  int64_t probe;
  /// Otherwise the author stated it.
  bool isOpen;
  SmallVector<int64_t> among;
  int64_t multipleOf = 1;
};

/// One dimension of a tile.
struct Extent {
  int64_t written;
  /// The block size that it grows with, and that size's probe.
  int size = kNone;
  int64_t probe = 1;

  int64_t at(const Sizes &sizes) const {
    return size == kNone ? written : std::max<int64_t>(written * sizes[size] / probe, 1);
  }
};

struct Shape : SmallVector<Extent, 2> {
  int64_t count(const Sizes &sizes) const {
    int64_t elements = 1;
    for (const Extent &extent : *this)
      elements *= extent.at(sizes);
    return elements;
  }
};

/// A load or a store of a tile.
struct Access {
  int view;
  /// Of the elements in memory, where a load repeats each over a block.
  Shape shape;
  int64_t elementBytes;
  /// The dimension of `shape` that is contiguous in memory.
  int contiguous = kNone;
  /// Bit i is set if items that differ along axis i of the work loop access different elements.
  unsigned axes = 0;
  /// For each dimension of `shape`, the work axis whose last tile may leave the view along it.
  SmallVector<int, 2> edges;
  bool isStore = false, feedsMma = false, isGather = false, isBlocked = false;
  /// Whether it is a store that stops at a row of its own, which TMA cannot do.
  bool isRagged = false;
  /// Whether the view's address and strides let TMA take it.
  bool isAligned = false;
  /// Whether its tiles also start at multiples of 16 bytes.
  bool startsAligned = false;
  /// The largest power of two, up to 128, that the bytes from row to row are known to be made of.
  int64_t pitchAlignment = 128;
};

struct Dot {
  /// The rows of the left and of the right operand.
  std::array<Extent, 2> sides;
  Extent depth;
  int64_t elementBytes;
  bool isScaled = false;
  /// The elements of K that share a scale; 0 for all of them.
  int64_t scaleDepth = 0;
  /// For each side, the rows that share a scale; 0 for all of them.
  std::array<int64_t, 2> scaleRows{};
  /// Whether the result takes registers of its own, beside those that the loops carry.
  bool isFresh = false;
  std::array<Origin, 2> origins{};
  /// Whether threads store that side in each iteration, for this dot and one that transposes it.
  std::array<bool, 2> isStoredForTwo{};
  /// Whether that side is loaded, but masked where its loop stops short of the view's end.
  std::array<bool, 2> isRagged{};
  /// For a converted operand, the instructions for each element.
  std::array<double, 2> conversion{};
  /// Whether a converter could make that side; see Conversions.h.
  std::array<bool, 2> suitsConverter{};
  /// Whether an operand is unpacked from 4 bits.
  bool isPacked = false;
  /// Whether its loop does nothing with the result but add to it.
  bool isAccumulated = false;

  /// The groups of warpgroups that share out K; see DotPlan.
  int64_t countKGroups(const Sizes &sizes, bool swap, int64_t warpgroups) const {
    return origins[swap] == Origin::Converted && isAccumulated
               ? gemmc::countKGroups(sides[swap].at(sizes), sides[!swap].at(sizes), depth.at(sizes),
                                     warpgroups)
               : 1;
  }
};

/// Arithmetic on tiles of one shape.
struct Arithmetic {
  Shape shape;
  /// For each element.
  double instructions = 0;
  /// Those of them that compare coordinates or select, which most iterations of a chain skip.
  double masking = 0;
  /// The dimension of each reduction, across whose threads the partial results must meet.
  SmallVector<int, 0> reduced;
};

/// How far a loop runs.
struct Length {
  /// In elements if the loop runs over blocks, and otherwise in iterations.
  Value elements;
  int64_t factor = 1;
  int size = kNone;
  /// A view whose dimension the loop runs along, which bounds a length that is read from memory.
  Value view;
  int64_t viewDim = 0;
  /// The work axes on which the length depends.
  unsigned axes = 0;
};

/// What one iteration of a loop, or one item of work, does outside the loops in it.
struct Body {
  int parent = kNone;
  Length length;
  SmallVector<Access> accesses;
  SmallVector<Dot, 2> dots;
  SmallVector<Arithmetic> arithmetic;
  SmallVector<Shape, 2> carried;
  /// Whether `split_k` can share the loop out: it only adds dots, is a running softmax, or is the
  /// one reduction of its kernel.
  bool canSplit = false;
  /// Whether the search tries that unasked.
  bool offersSplit = false;
  /// Whether it has a running softmax and dots.
  bool isSoftmax = false;
  bool hasLoops = false;
};

struct Axis {
  Length length;
  std::optional<StartAlignment> shift;
};

struct View {
  Value value;
  std::string name;
  bool isConstant;
  /// A view whose size never changes is most likely a weight, which no cache holds yet.
  bool isStatic;
};

/// A dimension or a scalar argument on which the amount of work depends.
struct Variable {
  Value argument;
  /// kNone for a scalar.
  int64_t dim;

  /// "a.0" for a dimension, and the argument's name for a scalar.
  std::string getName() const;
  bool operator==(const Variable &) const = default;
};

/// A workload's lengths at one point.
struct Extents {
  /// A length that differs from item to item is sampled at these quantiles of the items.
  static constexpr std::array<double, 4> kQuantiles{0.125, 0.375, 0.625, 0.875};

  SmallVector<double, 3> axes;
  SmallVector<std::array<double, kQuantiles.size()>, 3> bodies;
  SmallVector<double, 8> viewBytes;
};

struct Workload {
  func::FuncOp kernel;
  /// What the author asked for.
  tile::Schedule schedule;
  SmallVector<BlockSize> sizes;
  SmallVector<Axis> axes;
  /// The item's own body is first, and each loop follows the body that holds it.
  SmallVector<Body, 3> bodies;
  SmallVector<View> views;
  SmallVector<Variable> variables;
  /// Whether the result's rounding can depend on the tiles' sizes or on their layout, apart from
  /// how dots step along K.
  bool sumsAcrossTiles = false;
  /// Whether the scales of some dot were moved out of its loop.
  bool hasLateScales = false;
  /// The constants that tell it from the kernel's other variants, as in "BN = 128".
  std::string constants;

  /// `kernel` must be checked, and outlive the workload.
  static FailureOr<Workload> read(func::FuncOp kernel);

  Extents evaluate(const Point &point) const;
  Sizes getProbes() const;
  bool hasDots() const;
  /// The loop that `split_k` can share out, if that is `body` or lies round it; otherwise null.
  const Body *findSplitLoop(const Body &body) const;
};

} // namespace gemmc::model
