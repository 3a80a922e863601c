// Verifiers and folders of the operations on tiles.

#include "dialects/Tile/Tile.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::tile;

Type tile::getSumType(Type operand) {
  Builder builder(operand.getContext());
  return getElementTypeOrSelf(operand).isInteger() ? Type(builder.getI32Type())
                                                   : builder.getF32Type();
}

LogicalResult tile::verifyMmaElements(Operation *op, Type lhs, Type rhs, int64_t depth) {
  auto isFp8 = [](Type type) { return isa<Float8E4M3FNType, Float8E5M2Type>(type); };
  bool isTaken = lhs.isBF16() || lhs.isF16() || lhs.isF32() || lhs.isSignlessInteger(8);
  if (!(isFp8(lhs) && isFp8(rhs)) && !(lhs == rhs && isTaken))
    return op->emitOpError("cannot multiply ")
           << lhs << " by " << rhs << "; both must be FP8, or both one of bf16, f16, f32 and i8";
  int64_t step = 32 / getElementBytes(lhs);
  if (depth < step || depth % step != 0)
    return op->emitOpError("sums over ")
           << depth << " elements, but wgmma takes " << lhs << " in multiples of " << step;
  return success();
}

static LogicalResult verifyDot(Operation *op, RankedTensorType lhs, RankedTensorType rhs,
                               ArrayRef<int64_t> result) {
  if (lhs.getDimSize(1) != rhs.getDimSize(1) ||
      result != ArrayRef<int64_t>{lhs.getDimSize(0), rhs.getDimSize(0)})
    return op->emitOpError("needs operands of M x K and N x K, and a result of M x N");
  return verifyMmaElements(op, lhs.getElementType(), rhs.getElementType(), lhs.getDimSize(1));
}

static LogicalResult verifySumType(Operation *op, Type operand, RankedTensorType result) {
  if (result.getElementType() != getSumType(operand))
    return op->emitOpError("accumulates in ") << getSumType(operand);
  return success();
}

LogicalResult DotOp::verify() {
  return success(
      succeeded(verifyDot(*this, getLhs().getType(), getRhs().getType(), getType().getShape())) &&
      succeeded(verifySumType(*this, getLhs().getType(), getType())));
}

LogicalResult DotStartOp::verify() {
  RankedTensorType tile = getType().getTile();
  if (failed(verifySumType(*this, getLhs().getType(), tile)))
    return failure();
  if (getAcc() && getAcc().getType() != tile && getAcc().getType() != getType())
    return emitOpError("needs an accumulator of its result's type");
  return verifyDot(*this, getLhs().getType(), getRhs().getType(), tile.getShape());
}

LogicalResult ScaledDotOp::verify() {
  RankedTensorType lhs = getLhs().getType(), rhs = getRhs().getType();
  if (failed(verifyDot(*this, lhs, rhs, getType().getShape())))
    return failure();
  if (getFastAccum() && lhs.getElementType().isInteger())
    return emitOpError("takes `fast_accum` only for floats");
  ArrayRef<int64_t> left = getShape(getLhsScale().getType());
  ArrayRef<int64_t> right = getShape(getRhsScale().getType());
  if (left[0] != lhs.getDimSize(0) || right[0] != rhs.getDimSize(0))
    return emitOpError("needs one row of scales for each row of an operand");
  auto [fewer, more] = std::minmax(left[1], right[1]);
  if (fewer < 1 || more % fewer != 0 || lhs.getDimSize(1) % more != 0)
    return emitOpError("cannot cut K into both ") << left[1] << " and " << right[1] << " blocks";
  return verifyMmaElements(*this, lhs.getElementType(), rhs.getElementType(),
                           lhs.getDimSize(1) / more);
}

static LogicalResult verifyDim(Operation *op, uint64_t dim, Type type) {
  if (dim >= getShape(type).size())
    return op->emitOpError("names a dimension that the tile does not have");
  return success();
}

/// Checks that `result` is `source` with `size` elements along `dim`.
static LogicalResult verifyResized(Operation *op, Type source, Type result, uint64_t dim,
                                   int64_t size) {
  SmallVector<int64_t> expected(getShape(source));
  expected[dim] = size;
  if (getShape(result) != ArrayRef(expected))
    return op->emitOpError("must have a result of shape [") << expected << "]";
  return success();
}

LogicalResult UnpackOp::verify() {
  Type source = getSource().getType();
  if (getType().getElementType().isF32() != (getPacking() == Packing::E2M1))
    return emitOpError("gives f32 for e2m1, and i32 for i4 and u4");
  if (failed(verifyDim(*this, getDim(), source)))
    return failure();
  return verifyResized(*this, source, getType(), getDim(), 2 * getShape(source)[getDim()]);
}

LogicalResult IotaOp::verify() { return verifyDim(*this, getDim(), getType()); }

LogicalResult BroadcastOp::verify() {
  ArrayRef<int64_t> from = getShape(getSource().getType()), to = getShape(getType());
  if (from.size() != to.size() || !llvm::all_of_zip(from, to, [](int64_t has, int64_t gets) {
        return has == 1 || has == gets;
      }))
    return emitOpError("keeps the rank, and changes only dimensions of size 1");
  return success();
}

LogicalResult ReshapeOp::verify() {
  if (getSource().getType().getNumElements() != getType().getNumElements())
    return emitOpError("must keep the number of elements");
  return success();
}

LogicalResult TransposeOp::verify() {
  ArrayRef<int64_t> from = getShape(getSource().getType());
  if (getOrder().size() != from.size() || !isPermutationVector(getOrder()))
    return emitOpError("needs a permutation of the tile's dimensions");
  SmallVector<int64_t> expected = applyPermutation(from, getOrder());
  if (getShape(getType()) != ArrayRef(expected))
    return emitOpError("must have a result of shape [") << expected << "]";
  return success();
}

LogicalResult SliceOp::verify() {
  Type source = getSource().getType();
  if (failed(verifyDim(*this, getDim(), source)) || failed(verifyDim(*this, getDim(), getType())))
    return failure();
  int64_t size = getType().getDimSize(getDim()), whole = getShape(source)[getDim()];
  if (size > whole || getOffset() > uint64_t(whole - size))
    return emitOpError("reaches outside its source");
  return verifyResized(*this, source, getType(), getDim(), size);
}

LogicalResult ReduceOp::verify() {
  if (!getType().getElementType().isF32() && !getType().getElementType().isInteger(32))
    return emitOpError("takes f32 or i32; convert the tile first");
  if (failed(verifyDim(*this, getDim(), getSource().getType())))
    return failure();
  return verifyResized(*this, getSource().getType(), getType(), getDim(), 1);
}

LogicalResult ConcatOp::verify() {
  if (getParts().empty())
    return emitOpError("needs at least one part");
  int64_t size = 0;
  for (Type part : getParts().getTypes()) {
    if (failed(verifyDim(*this, getDim(), part)))
      return failure();
    size += getShape(part)[getDim()];
  }
  return success(llvm::all_of(getParts().getTypes(), [&](Type part) {
    return succeeded(verifyResized(*this, part, getType(), getDim(), size));
  }));
}

LogicalResult CumsumOp::verify() { return verifyDim(*this, getDim(), getType()); }

LogicalResult ExtractOp::verify() {
  if (getSource().getType().getNumElements() != 1)
    return emitOpError("takes a tile of one element; slice or reduce it first");
  return success();
}

/// Folds an operation that only rearranges `source`, where that changes nothing or it is a splat.
static OpFoldResult foldRearranged(Value source, Attribute constant, RankedTensorType result) {
  if (source.getType() == result)
    return source;
  if (auto splat = dyn_cast_or_null<SplatElementsAttr>(constant))
    return splat.resizeSplat(result);
  return {};
}

OpFoldResult SplatOp::fold(FoldAdaptor adaptor) {
  if (!isa_and_nonnull<IntegerAttr, FloatAttr>(adaptor.getSource()))
    return {};
  return DenseElementsAttr::get(getType(), adaptor.getSource());
}

OpFoldResult BroadcastOp::fold(FoldAdaptor adaptor) {
  return foldRearranged(getSource(), adaptor.getSource(), getType());
}

OpFoldResult ReshapeOp::fold(FoldAdaptor adaptor) {
  return foldRearranged(getSource(), adaptor.getSource(), getType());
}

OpFoldResult SliceOp::fold(FoldAdaptor adaptor) {
  if (auto concat = getSource().getDefiningOp<ConcatOp>(); concat && concat.getDim() == getDim()) {
    uint64_t start = 0;
    for (Value part : concat.getParts()) {
      if (start == getOffset() && part.getType() == getType())
        return part;
      start += getShape(part.getType())[getDim()];
    }
  }
  return foldRearranged(getSource(), adaptor.getSource(), getType());
}

OpFoldResult ReduceOp::fold(FoldAdaptor) { return foldRearranged(getSource(), {}, getType()); }

OpFoldResult ConcatOp::fold(FoldAdaptor) { return foldRearranged(getParts()[0], {}, getType()); }

OpFoldResult TransposeOp::fold(FoldAdaptor adaptor) {
  if (isIdentityPermutation(getOrder()) || isa_and_nonnull<SplatElementsAttr>(adaptor.getSource()))
    return foldRearranged(getSource(), adaptor.getSource(), getType());
  auto inner = getSource().getDefiningOp<TransposeOp>();
  if (inner && inner.getSource().getType() == getType() &&
      isIdentityPermutation(applyPermutation(inner.getOrder(), getOrder())))
    return inner.getSource();
  return {};
}

/// A transposed load is a load that runs along other dimensions.
LogicalResult TransposeOp::canonicalize(TransposeOp op, PatternRewriter &rewriter) {
  auto load = op.getSource().getDefiningOp<LoadOp>();
  if (!load || load.getTransfer() || load.getAccess().isGather())
    return failure();
  // An update in place must go on addressing its elements as the store does.
  if (llvm::any_of(load.getView().getUsers(), llvm::IsaPred<StoreOp>))
    return failure();
  SmallVector<int64_t> along = load.getAccess().along;
  SmallVector<int64_t> inverse = invertPermutationVector(op.getOrder());
  for (int64_t &dim : along)
    dim = dim < 0 ? dim : inverse[dim];
  rewriter.setInsertionPoint(load);
  auto turned = cast<LoadOp>(rewriter.clone(*load));
  rewriter.modifyOpInPlace(turned, [&] {
    turned.setAlong(along);
    turned.getResult().setType(op.getType());
  });
  rewriter.replaceOp(op, turned);
  return success();
}

OpFoldResult OpenSizeOp::fold(FoldAdaptor) { return getProbeAttr(); }

OpFoldResult ExpectOp::fold(FoldAdaptor) { return getValue(); }
