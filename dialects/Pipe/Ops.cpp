// What each pipe operation can check by itself. lib/Verify checks how they fit together.

#include "dialects/Pipe/Pipe.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::pipe;

LogicalResult ClusterRankOp::verify() {
  if (getAxis() >= tile::Schedule::of(*this).getClusterShape().size())
    return emitOpError("names an axis that the schedule's cluster does not have");
  return success();
}

LogicalResult RoleOp::verify() {
  if (bool(getProducer()) + bool(getForwarder()) + bool(getConsumerAttr()) > 1)
    return emitOpError("is one of a producer, a forwarder and a consumer");
  if (getForwarder() && getThreads() != 1)
    return emitOpError("needs 1 thread to be a forwarder");
  if ((getFills() && !isConsumer()) || (getReads() && !getProducer()))
    return emitOpError("takes `fills` only as a consumer, and `reads` only as a producer");
  if (isConverter() && getThreads() % kWarpThreads != 0)
    return emitOpError("needs whole warps to be a converter");
  return success();
}

std::string RoleOp::describe() {
  if (isConsumer())
    return getWarps() == getConsumerWarps(*this) ? "the consumer"
                                                 : "consumer " + std::to_string(getConsumer());
  if (isConverter())
    return "the converter";
  return getProducer() ? "producer " + std::to_string(*getProducer())
                       : "the forwarder of producer " + std::to_string(*getForwarder());
}

LogicalResult RecordOp::verify() {
  if (!isa<BlockArgument>(getLog()) || !getLog().getType().isStrided())
    return emitOpError("needs a log that is a strided argument of the kernel");
  return success();
}

StringRef AcquireOp::getEventName() { return "wait for an empty slot"; }
StringRef WaitOp::getEventName() { return "wait for a full slot"; }
StringRef MmaStartOp::getEventName() { return "start MMAs"; }
StringRef MmaAwaitOp::getEventName() { return "wait for MMAs"; }
StringRef MmaRetireOp::getEventName() { return "wait for MMAs"; }
StringRef ShareOp::getEventName() { return "exchange"; }
StringRef ClusterSumOp::getEventName() { return "cluster sum"; }

RingOp RingStepOpInterface::getRingOp() { return getRing().getDefiningOp<RingOp>(); }

LogicalResult RingOp::verify() {
  if (!getReuses())
    return success();
  auto owner = getReuses().getDefiningOp<RingOp>();
  if (!owner || owner.getReuses() || getDepth() || owner.getMulticast() != getMulticast())
    return emitOpError("can reuse only a ring that has its own slots, whose `depth` and "
                       "`multicast` it takes");
  return success();
}

LogicalResult FieldOp::verify() {
  if (getIndex() >= getRingOp().getFields().size() || getRingOp().getField(getIndex()) != getType())
    return emitOpError("does not match a field of its ring");
  return success();
}

LogicalResult TensorMapOp::verify() {
  size_t rank = getView().getType().getRank();
  if (!isa<BlockArgument>(getView()) || !getView().getType().isStrided())
    return emitOpError("needs a view that is a strided argument of the kernel");
  if (rank < 1 || rank > 5 || getOrder().size() != rank || getBox().size() != rank ||
      !isPermutationVector(getOrder()))
    return emitOpError("needs an `order` and a `box` over a view of 1 to 5 dimensions");
  tile::Argument view(getView());
  int64_t inner = getOrder().front(), rowBytes = getBox()[inner] * view.getElementBytes();
  if (view.getStrides()[inner] != 1 || view.getRowAlignment(inner) % 16 != 0)
    return emitOpError("needs contiguous rows that start on multiples of 16 bytes");
  if (llvm::any_of(getBox(), [](int64_t size) { return size < 1 || size > 256; }) ||
      rowBytes % 16 != 0)
    return emitOpError("needs a box of 1 to 256 a side, whose rows are multiples of 16 bytes");
  if (getSwizzle() != 0 &&
      (int64_t(getSwizzle()) != rowBytes || !llvm::is_contained({32, 64, 128}, rowBytes)))
    return emitOpError("needs a swizzle of 0, or of 32, 64 or 128 that equals the box's rows");
  return success();
}

/// Checks that boxes of `map` tile `buffer` in the order of its memory, each where TMA can reach
/// it.
static LogicalResult verifyBoxes(Operation *op, Value map, const tile::Access &access,
                                 BufferType buffer) {
  auto mapOp = map.getDefiningOp<TensorMapOp>();
  if (!mapOp || mapOp.getView() != access.view)
    return op->emitOpError("needs a pipe.tensor_map of its own view");
  ArrayRef<int64_t> box = mapOp.getBox(), order = mapOp.getOrder();
  int64_t elementBytes = tile::getElementBytes(buffer.getElementType());
  bool fits = access.along[order[0]] == buffer.getMinor() &&
              int64_t(mapOp.getSwizzle()) == buffer.getSwizzle() &&
              box[order[0]] * elementBytes == buffer.getPanelBytes();
  int64_t covered = 1, inner = buffer.getRank();
  bool cut = false;
  for (int64_t dim : order.drop_front()) {
    int64_t tileDim = access.along[dim], size = tileDim < 0 ? 1 : buffer.getShape()[tileDim];
    fits &= size % box[dim] == 0 && (size == 1 || tileDim < inner) && (!cut || box[dim] == 1);
    cut |= box[dim] < size;
    inner = size == 1 ? inner : tileDim;
    covered *= size;
  }
  int64_t boxBytes = computeProduct(box) * elementBytes;
  if (!fits || covered != buffer.getRows() ||
      (boxBytes != buffer.getBytes() && boxBytes % buffer.getAlignment() != 0))
    return op->emitOpError("has a tensor map whose boxes do not tile ") << buffer;
  return success();
}

tile::Access CopyOp::getAccess() {
  return tile::Access::get(getView(), getIndices(), getAlong(), std::nullopt,
                           getBuffer().getType().getShape());
}

FieldOp CopyOp::getField() { return getBuffer().getDefiningOp<FieldOp>(); }

LogicalResult ConvertOp::verify() {
  if (getTiles().empty() || !llvm::equal(getOperandTypes(), getResultTypes()))
    return emitOpError("gives one or more tiles, of its operands' types");
  return success();
}

FieldOp WriteOp::getField() { return getBuffer().getDefiningOp<FieldOp>(); }

LogicalResult WriteOp::verify() {
  BufferType buffer = getBuffer().getType();
  RankedTensorType part = getValue().getType();
  if (!getField() || part.getElementType() != buffer.getElementType() ||
      part.getRank() != buffer.getRank() || int64_t(getOffsets().size()) != buffer.getRank())
    return emitOpError("must fill a pipe.field of the tile's rank and elements");
  for (auto [offset, size, whole] :
       llvm::zip_equal(getOffsets(), part.getShape(), buffer.getShape()))
    if (size < 1 || offset < 0 || offset % size != 0 || offset > whole - size)
      return emitOpError("needs offsets that are multiples of the tile's sizes, inside the field");
  return success();
}

FieldOp ForwardOp::getField() { return getBuffer().getDefiningOp<FieldOp>(); }

LogicalResult ForwardOp::verify() {
  return getField() ? success() : emitOpError("must forward a pipe.field");
}

LogicalResult CopyOp::verify() {
  BufferType buffer = getBuffer().getType();
  if (failed(getAccess().verify(*this)))
    return failure();
  if (buffer.getElementType() != getView().getType().getElementType() || !getField())
    return emitOpError("must fill a pipe.field that holds the view's elements");
  if (getTransfer() == tile::Transfer::Direct)
    return emitOpError("cannot be direct; use tile.load");
  bool shares = tile::sharesAmongPeers(getTransfer());
  if (shares != getAxis().has_value() ||
      (shares && *getAxis() >= tile::Schedule::of(*this).cluster.size()))
    return emitOpError("takes an `axis` of the schedule's cluster if, and only if, it multicasts "
                       "or goes by dsm");
  if (getMap() && !usesTma())
    return emitOpError("takes a tensor map only for TMA");
  return getMap() ? verifyBoxes(*this, getMap(), getAccess(), buffer) : success();
}

tile::Access PrefetchOp::getAccess() {
  return tile::Access::get(getView(), getIndices(), getAlong(), std::nullopt,
                           getBuffer().getShape());
}

LogicalResult PrefetchOp::verify() { return getAccess().verify(*this); }

tile::Access StagedStoreOp::getAccess() {
  tile::Access access = tile::Access::get(getView(), getIndices(), getAlong(), std::nullopt,
                                          getValue().getType().getShape());
  access.until = getUntil();
  access.untilDim = getUntilDim();
  return access;
}

void StagedStoreOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  effects.emplace_back(MemoryEffects::Write::get(), &getStagingMutable(), SharedMemory::get());
  effects.emplace_back(MemoryEffects::Write::get(), &getViewMutable(), tile::GlobalMemory::get());
  if (getAdds())
    effects.emplace_back(MemoryEffects::Read::get(), &getViewMutable(), tile::GlobalMemory::get());
}

LogicalResult StagedStoreOp::verify() {
  BufferType share = getShare();
  if (failed(getAccess().verify(*this)))
    return failure();
  auto staging = getStaging().getDefiningOp<StagingOp>();
  if (!staging || share.getAlignedBytes() > int64_t(staging.getBytes()))
    return emitOpError("needs a pipe.staging whose buffers hold its share");
  if (share.getElementType() != getView().getType().getElementType() ||
      share.getElementType() != getValue().getType().getElementType() ||
      share.getRank() != getValue().getType().getRank())
    return emitOpError("needs a tile, share and view of one element type");
  if (tile::Argument(getView()).isConstant())
    return emitOpError("writes a view that is declared constant");
  if (getAdds() && (!getMap() || getUntil() || !share.getElementType().isF32()))
    return emitOpError("can add only f32, by TMA, and with no `until`");
  return getMap() ? verifyBoxes(*this, getMap(), getAccess(), share) : success();
}

LogicalResult ReadOp::verify() {
  BufferType buffer = getBuffer().getType();
  size_t rank = buffer.getRank();
  if (getOffsets().size() != rank || getBlock().size() != rank ||
      size_t(getType().getRank()) != rank || getType().getElementType() != buffer.getElementType())
    return emitOpError(
        "needs the buffer's rank and elements, and an offset and block for each dim");
  for (size_t dim = 0; dim < rank; ++dim) {
    int64_t offset = getConstantIntValue(getOffsets()[dim]).value_or(0), block = getBlock()[dim];
    if (block < 1 || offset < 0 ||
        (offset + getType().getDimSize(dim) - 1) / block >= buffer.getShape()[dim])
      return emitOpError("reads outside its buffer");
  }
  return success();
}

LogicalResult ShareOp::verify() {
  BufferType buffer = getType();
  RankedTensorType tile = getValue().getType();
  if (getCounts()) {
    if (!tile.getElementType().isInteger(32) || !buffer.getElementType().isInteger(32) ||
        buffer.getRank() != 1 || buffer.getSwizzle() != 0)
      return emitOpError("counts i32 elements, into a row of i32 with no swizzle");
    return success();
  }
  bool reshapes = buffer.getSwizzle() == 0 && buffer.getMinor() == buffer.getRank() - 1 &&
                  computeProduct(buffer.getShape()) == tile.getNumElements();
  if ((buffer.getShape() != tile.getShape() && !reshapes) ||
      buffer.getElementType() != tile.getElementType())
    return emitOpError("needs a buffer of the tile's shape and elements");
  return success();
}

static LogicalResult verifyMmaOperand(MmaStartOp op, Type type, ArrayRef<int64_t> offsets,
                                      int64_t rows, int64_t depth) {
  auto buffer = dyn_cast<BufferType>(type);
  ArrayRef<int64_t> shape = buffer ? buffer.getShape() : tile::getShape(type);
  if (shape.size() != 2 || offsets.size() != 2 || offsets[0] < 0 || offsets[1] < 0 ||
      offsets[0] > shape[0] - rows || offsets[1] > shape[1] - depth)
    return op.emitOpError("reaches outside an operand");
  if (!buffer)
    return success();
  int64_t elementBytes = tile::getElementBytes(buffer.getElementType());
  if (buffer.getSwizzle() == 0 || buffer.getRows() % 8 != 0)
    return op.emitOpError("needs swizzled buffers with a multiple of 8 rows");
  if (buffer.getMinor() == 0 && elementBytes != 2)
    return op.emitOpError("needs ")
           << (elementBytes == 1 ? "8-bit" : "f32") << " operands that are contiguous along K";
  int64_t rowStep = buffer.getMinor() == 0 ? buffer.getSwizzle() / elementBytes : 8;
  if (offsets[0] % rowStep != 0 || offsets[1] * elementBytes % 32 != 0)
    return op.emitOpError("starts inside a swizzle pattern");
  return success();
}

Type MmaStartOp::getMatrixType(OpOperand &operand) {
  Type type = operand.get().getType();
  if (!isTransposed(operand))
    return type;
  auto reverse = [](ArrayRef<int64_t> shape) { return llvm::to_vector(llvm::reverse(shape)); };
  if (auto buffer = dyn_cast<BufferType>(type))
    return BufferType::get(getContext(), reverse(buffer.getShape()), buffer.getElementType(),
                           buffer.getRank() - 1 - buffer.getMinor(), buffer.getSwizzle());
  return RankedTensorType::get(reverse(tile::getShape(type)), getElementTypeOrSelf(type));
}

std::optional<MmaTiling> MmaStartOp::getTiling() {
  SmallVector<int64_t, 2> shape(tile::getShape(getType()));
  auto parts = int64_t(getParts()), groups = int64_t(getKGroups());
  shape[!getSwap()] /= parts;
  int64_t warpgroups = getReplicated() ? 1 : std::max<int64_t>(getConsumerWarps(*this) / 4, 1);
  std::optional<MmaTiling> tiling = MmaTiling::get(shape, getSwap(), warpgroups);
  if (!tiling || (parts > 1 && tiling->columnGroups * tiling->columnRepeats > 1) ||
      (groups > 1 && (tiling->rowRepeats > 1 || tiling->rowGroups % groups != 0)))
    return std::nullopt;
  tiling->columnRepeats *= parts;
  return tiling;
}

LogicalResult MmaStartOp::verify() {
  RankedTensorType result = getType().getTile();
  auto getElement = [&](OpOperand &operand) {
    if (readsRegisters(operand))
      return *getPacked();
    auto buffer = dyn_cast<BufferType>(operand.get().getType());
    return buffer ? buffer.getElementType() : getElementTypeOrSelf(operand.get());
  };
  Type element = getElement(getLhsMutable());
  if (result.getRank() != 2 || !result.hasStaticShape() ||
      result.getElementType() != tile::getSumType(element))
    return emitOpError("accumulates in a matrix of ") << tile::getSumType(element);
  if (getAcc() && getAcc().getType() != result && getAcc().getType() != getType())
    return emitOpError("needs an accumulator of its result's type");
  auto depth = int64_t(getDepth()), parts = int64_t(getParts()), groups = int64_t(getKGroups());
  int64_t rows = result.getDimSize(getSwap()), columns = result.getDimSize(!getSwap());
  if (depth % parts != 0 || columns % parts != 0 || (parts * groups > 1 && !getPacked()))
    return emitOpError("can have `parts` that divide its depth and columns, and `k_groups`, only "
                       "with `packed`");
  if (failed(tile::verifyMmaElements(*this, element, getElement(getRhsMutable()), depth / parts)))
    return failure();

  Type rowType = getMatrixType(getRowOperand());
  ArrayRef<int64_t> rowOffsets = getSwap() ? getRhsOffsets() : getLhsOffsets();
  if (getPacked()) {
    int64_t words = depth * tile::getElementBytes(element) / 4;
    if (isTransposed(getRowOperand()) || !getElementTypeOrSelf(rowType).isInteger(32) ||
        rowOffsets != ArrayRef<int64_t>{0, 0} ||
        tile::getShape(rowType) != ArrayRef<int64_t>{rows, words})
      return emitOpError("needs all of a ")
             << rows << " x " << words << " tile of words as its 64-row operand";
  } else if (failed(verifyMmaOperand(*this, rowType, rowOffsets, rows, depth))) {
    return failure();
  }
  return verifyMmaOperand(*this, getMatrixType(getColumnOperand()),
                          getSwap() ? getLhsOffsets() : getRhsOffsets(), columns / parts,
                          depth * groups);
}

LogicalResult PackOp::verify() {
  RankedTensorType source = getSource().getType();
  if (getType().getDimSize(0) != source.getDimSize(0) ||
      4 * getType().getDimSize(1) != source.getDimSize(1) * tile::getElementBytes(source))
    return emitOpError("gives a word for each four bytes of a row");
  return success();
}

LogicalResult WarpReduceOp::verify() {
  LayoutAttr source = getLayoutAttr(getSource().getType());
  if (!source || getDim() >= uint64_t(source.getLayout().getRank()) ||
      getType() != withLayout(getType(), source.getLayout().warpReduced(getDim())))
    return emitOpError("needs a result whose layout keeps only the source's warps along `dim`");
  if (!getType().getElementType().isF32() && !getType().getElementType().isInteger(32))
    return emitOpError("takes f32 or i32");
  return success();
}

LogicalResult WarpCumsumOp::verify() {
  LayoutAttr source = getLayoutAttr(getSource().getType());
  if (!source || getDim() >= uint64_t(source.getLayout().getRank()) ||
      llvm::any_of(source.getLayout().getFactors(getDim()), std::mem_fn(&Factor::isWarp)))
    return emitOpError("needs a layout that has no warps along `dim`");
  return success();
}
