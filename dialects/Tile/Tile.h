// The tile dialect: what a kernel computes.
#pragma once

#include "dialects/Tile/Diagnostics.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/PatternMatch.h"

#include "dialects/Tile/Dialect.h.inc"
#include "dialects/Tile/Enums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/Tile/Attributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialects/Tile/Types.h.inc"

namespace gemmc {
using namespace mlir;
} // namespace gemmc

namespace gemmc::tile {

inline constexpr StringLiteral kNameAttr = "tile.name";
inline constexpr StringLiteral kAlignAttr = "tile.align";
inline constexpr StringLiteral kConstantAttr = "tile.constant";
inline constexpr StringLiteral kUnsignedAttr = "tile.unsigned";
inline constexpr StringLiteral kScheduleAttr = "tile.schedule";
inline constexpr StringLiteral kChosenAttr = "tile.chosen";
inline constexpr StringLiteral kTargetAttr = "tile.target";
inline constexpr StringLiteral kFallbackAttr = "tile.fallback";
inline constexpr StringLiteral kWhileAttr = "tile.while";

/// The most elements in one tile; far more than an SM can hold.
inline constexpr int64_t kMaxTileElements = 1 << 20;

/// Says something about the whole kernel and runs no code, so it stands above the roles.
template <typename Op> struct Declaration : OpTrait::TraitBase<Op, Declaration> {};
/// Multiplies two tiles on the tensor cores. Its accumulator, if it has one, is its last operand.
template <typename Op> struct Dot : OpTrait::TraitBase<Op, Dot> {};
/// May carry a `tile.schedule` and a `tile.chosen` for the code inside it, as a kernel does.
template <typename Op> struct HasSchedule : OpTrait::TraitBase<Op, HasSchedule> {};
/// Planning replaces it with pipe operations; it cannot be lowered as it is.
template <typename Op> struct NeedsPlanning : OpTrait::TraitBase<Op, NeedsPlanning> {};
/// Each element of its result comes from at most one element of each operand.
template <typename Op> struct Pointwise : OpTrait::TraitBase<Op, Pointwise> {};
/// Gives its operands' elements other coordinates. Once tiles have layouts it costs no instruction
/// and no register.
template <typename Op> struct Rearranges : OpTrait::TraitBase<Op, Rearranges> {};

/// The memory behind views.
struct GlobalMemory : SideEffects::Resource::Base<GlobalMemory> {
  StringRef getName() final { return "global memory"; }
};
/// How the host launches the kernel, and how it is ordered with its neighbours on the stream.
struct Launch : SideEffects::Resource::Base<Launch> {
  StringRef getName() final { return "launch"; }
};
/// A warpgroup's queue of asynchronous MMAs, which finish in the order in which they start.
struct TensorCores : SideEffects::Resource::Base<TensorCores> {
  StringRef getName() final { return "tensor cores"; }
};

/// A kernel argument and what its attributes say about it.
class Argument {
public:
  /// `value` must be an argument of a kernel, as every verified view is.
  explicit Argument(Value value) : argument(cast<BlockArgument>(value)) {}

  std::string getName() const;
  bool isConstant() const;
  bool isUnsigned() const;
  MemRefType getType() const { return cast<MemRefType>(argument.getType()); }
  int64_t getElementBytes() const;
  /// In elements; ShapedType::kDynamic where the caller chooses.
  SmallVector<int64_t> getStrides() const;
  /// The power of two that divides the address and the dynamic strides, in bytes.
  int64_t getAlignment() const;
  /// The same for the start of every run of elements along `dim`.
  int64_t getRowAlignment(int64_t dim) const;
  /// A dimension of stride 1, if there is one; the longest if there are several.
  std::optional<int64_t> getContiguousDim() const;

private:
  Attribute getAttr(StringRef name) const;
  BlockArgument argument;
};

/// How an operation addresses a view, with the defaults filled in. See tile.load.
struct Access {
  Value view;
  SmallVector<Value> indices;
  SmallVector<int64_t> along;
  SmallVector<int64_t> block;
  /// The tile's shape; empty for a scalar.
  SmallVector<int64_t> shape;
  /// Where the view ends along `untilDim`, if that is not just its size.
  Value until;
  std::optional<uint64_t> untilDim;

  static Access get(Value view, ValueRange indices, std::optional<ArrayRef<int64_t>> along,
                    std::optional<ArrayRef<int64_t>> block, ArrayRef<int64_t> shape);
  LogicalResult verify(Operation *op) const;
  bool isGather() const;
  bool isBlocked() const;
  /// Whether one stored element serves all of `tileDim`, as a scale for a whole dimension does.
  bool repeatsAlong(int64_t tileDim) const { return !isGather() && !getViewDim(tileDim); }
  /// The view dimension that tile dimension `tileDim` runs along.
  std::optional<int64_t> getViewDim(int64_t tileDim) const;
  /// The tile dimension that runs along the view's contiguous dimension.
  std::optional<int64_t> getContiguousTileDim() const;
};

/// The fields of a #tile.schedule, in a form that can be edited.
struct Schedule {
  std::optional<int64_t> warpgroups;
  SmallVector<int64_t> cluster;
  std::optional<int64_t> splitK;
  std::optional<bool> swap;
  std::optional<int64_t> stages, piece, inFlight, unroll, band;
  std::optional<bool> overlapEpilogue;
  std::optional<int64_t> staging, ctasPerSm;
  std::optional<bool> dependentLaunch, launchAfterWait;
  std::optional<int64_t> prefetch;
  std::optional<bool> timeline;
  DictionaryAttr transfers, eviction;
  std::optional<bool> shiftEdges, lateScales;
  std::optional<bool> reassociate, skipMasks, balance, splitRings, rotate, pingPong,
      transposeInPlace;
  std::optional<int64_t> converterWarps;
  std::optional<bool> splitConsumers;
  std::optional<bool> splitTail;

  /// What holds at `op`: the author's requests and, where there is none, the compiler's choices.
  static Schedule of(Operation *op);
  /// The author's requests alone.
  static Schedule requested(Operation *op);
  /// The choices that `owner` itself carries. An owner is a kernel, or has the trait HasSchedule.
  static Schedule chosenFor(Operation *owner);
  /// Makes these fields the compiler's choices for `owner`, less those that the author requested.
  void attachTo(Operation *owner) const;
  /// Hands the requests and choices that concern only a work loop from `kernel` to `loop`.
  static void moveLoopFields(func::FuncOp kernel, Operation *loop);

  /// Unsets the field that #tile.schedule spells so. Returns whether it was set.
  bool clear(StringRef field);

  /// `cluster` followed by `splitK`; the last axis varies fastest in a CTA's rank.
  SmallVector<int64_t> getClusterShape() const;
  int64_t getClusterSize() const;
  int64_t getConsumerWarps() const { return 4 * warpgroups.value_or(1); }
  std::optional<Transfer> getTransfer(Value view) const;
  std::optional<Eviction> getEviction(Value view) const;
};

/// Whether the CTAs along an axis of the cluster each load a part of the tile, for all of them.
inline bool sharesAmongPeers(Transfer transfer) {
  return transfer == Transfer::Multicast || transfer == Transfer::Dsm;
}

inline bool usesTma(Transfer transfer) {
  return transfer == Transfer::Tma || sharesAmongPeers(transfer);
}

/// The kernel that is, or holds, `op`.
func::FuncOp getKernel(Operation *op);
/// The target of that kernel, or the default one.
TargetAttr getTargetAttr(Operation *op);
/// Whether that kernel's `tile.fallback` includes `fallback`.
bool fallsBack(Operation *op, Fallback fallback);
int64_t getElementBytes(Type type);
/// The shape of a tile or of an MMA in flight; empty for anything else.
ArrayRef<int64_t> getShape(Type type);
/// The type in which a tensor core sums products of such elements.
Type getSumType(Type operand);
/// Checks that a tensor core can multiply `depth` columns of such elements.
LogicalResult verifyMmaElements(Operation *op, Type lhs, Type rhs, int64_t depth);

ParseResult parseIndices(OpAsmParser &parser,
                         SmallVectorImpl<OpAsmParser::UnresolvedOperand> &indices,
                         SmallVectorImpl<Type> &types);
void printIndices(OpAsmPrinter &printer, Operation *op, OperandRange indices, TypeRange types);

} // namespace gemmc::tile

#include "dialects/Tile/Interfaces.h.inc"
#define GET_OP_CLASSES
#include "dialects/Tile/Ops.h.inc"
