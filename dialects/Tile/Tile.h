// The tile dialect: what a kernel computes.
#pragma once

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
inline constexpr StringLiteral kScheduleAttr = "tile.schedule";

/// The most elements in one tile; far more than an SM can hold.
inline constexpr int64_t kMaxTileElements = 1 << 20;

/// A kernel argument and what its attributes say about it.
class Argument {
public:
  /// `value` must be an argument of a kernel, as every verified view is.
  explicit Argument(Value value) : argument(cast<BlockArgument>(value)) {}

  std::string getName() const;
  bool isConstant() const;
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

  /// The schedule of the kernel that is, or holds, `op`.
  static Schedule of(Operation *op);
  void attachTo(func::FuncOp kernel) const;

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
int64_t getElementBytes(Type type);
/// The shape of a tile or of an MMA in flight; empty for anything else.
ArrayRef<int64_t> getShape(Type type);
/// Checks that a tensor core can multiply `depth` columns of such elements.
LogicalResult verifyMmaElements(Operation *op, Type lhs, Type rhs, int64_t depth);

ParseResult parseIndices(OpAsmParser &parser,
                         SmallVectorImpl<OpAsmParser::UnresolvedOperand> &indices,
                         SmallVectorImpl<Type> &types);
void printIndices(OpAsmPrinter &printer, Operation *op, OperandRange indices, TypeRange types);

} // namespace gemmc::tile

#define GET_OP_CLASSES
#include "dialects/Tile/Ops.h.inc"
