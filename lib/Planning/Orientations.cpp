#include "Orientations.h"

#include "Buffers.h"
#include "Rewriting.h"

using namespace gemmc;
using namespace gemmc::pipe;

/// The narrowest panel of a swizzle, in 16-bit elements. A transposed read starts on a whole one.
static constexpr int64_t kNarrowestPanel = 16;

static bool areTransposes(tile::LoadOp a, tile::LoadOp b) {
  tile::Access x = a.getAccess(), y = b.getAccess();
  auto isOther = [](int64_t one, int64_t other) { return other == (one < 0 ? one : 1 - one); };
  return llvm::equal(x.shape, llvm::reverse(y.shape)) && llvm::equal(x.along, y.along, isOther) &&
         a.getTransfer() == b.getTransfer();
}

/// For each load whose transpose an earlier load of its block brings to shared memory, that load.
static DenseMap<Value, Value> findTwins(func::FuncOp kernel) {
  DenseMap<Value, Value> twins;
  DenseMap<std::pair<Block *, SmallVector<Value>>, tile::LoadOp> first;
  for (tile::LoadOp load : collect<tile::LoadOp>(kernel)) {
    if (!feedsMma(load) || load.getAccess().isGather() || load.getAccess().isBlocked())
      continue;
    auto [earlier, isNew] =
        first.try_emplace({load->getBlock(), SmallVector<Value>(load->getOperands())}, load);
    if (!isNew && areTransposes(earlier->second, load) && !isWritten(load.getView()))
      twins[load] = earlier->second;
  }
  return twins;
}

static bool readInPlace(MmaStartOp mma, bool isRight, const DenseMap<Value, Value> &twins) {
  OpOperand &operand = isRight ? mma.getRhsMutable() : mma.getLhsMutable();
  std::optional<MmaTiling> tiling = mma.getTiling();
  if (!isMmaOperand(operand) || !isTile(operand.get()) || !tiling || mma.isTransposed(operand) ||
      tile::getElementBytes(operand.get().getType()) != 2)
    return false;
  Value source = twins.lookup(operand.get());
  if (auto transpose = operand.get().getDefiningOp<tile::TransposeOp>();
      transpose && transpose.getOrder()[0] == 1)
    source = transpose.getSource();
  if (!source)
    return false;

  auto isWhole = [](int64_t elements) { return elements % kNarrowestPanel == 0; };
  SmallVector<int64_t, 2> offsets(isRight ? mma.getRhsOffsets() : mma.getLhsOffsets());
  while (auto slice = source.getDefiningOp<tile::SliceOp>()) {
    if (!isWhole(slice.getOffset()) ||
        !llvm::all_of(slice.getSource().getType().getShape(), isWhole))
      break;
    offsets[1 - slice.getDim()] += slice.getOffset();
    source = slice.getSource();
  }
  if (!llvm::all_of(offsets, isWhole) || !llvm::all_of(tile::getShape(source.getType()), isWhole) ||
      (isRight != mma.getSwap() && !isWhole(tiling->width)))
    return false;
  operand.set(source);
  if (isRight) {
    mma.setRhsOffsets(offsets);
    mma.setRhsTransposed(true);
  } else {
    mma.setLhsOffsets(offsets);
    mma.setLhsTransposed(true);
  }
  explain(mma, "transpose_in_place = true: wgmma reads a tile's transpose from its own buffer");
  return true;
}

int64_t gemmc::transposeInPlace(func::FuncOp kernel) {
  DenseMap<Value, Value> twins = findTwins(kernel);
  int64_t changed = 0;
  for (MmaStartOp mma : collect<MmaStartOp>(kernel))
    for (bool isRight : {false, true})
      changed += readInPlace(mma, isRight, twins);
  return changed;
}
