// Lowers MMAs to groups of wgmma, with their shared-memory descriptors.

#include "KernelLowering.h"

using namespace gemmc;
using namespace gemmc::pipe;

namespace {
/// One operand of an MMA: a matrix of rows by K in a swizzled buffer.
struct Matrix {
  BufferType buffer;
  ArrayRef<int64_t> origin;

  /// Of an element at the start of a swizzle pattern, in the descriptor's units of 16 bytes.
  int64_t getOffset(int64_t row, int64_t k) const {
    std::array<int64_t, 2> place{origin[0] + row, origin[1] + k};
    int64_t panel = buffer.getSwizzle();
    int64_t column = place[buffer.getMinor()] * tile::getElementBytes(buffer.getElementType());
    return ((column / panel * buffer.getRows() + place[1 - buffer.getMinor()]) * panel +
            column % panel) /
           16;
  }

  WgmmaOperand describe(Int start) const {
    int64_t panel = buffer.getSwizzle();
    bool transposed = buffer.getMinor() == 0;
    // The leading offset is from panel to panel, which only a transposed operand crosses.
    int64_t leading = transposed ? buffer.getRows() * panel / 16 : 1, eightRows = 8 * panel / 16;
    uint32_t mode = panel == 128 ? 1 : panel == 64 ? 2 : 3;
    return {buffer.getElementType(), transposed, start + (leading << 16),
            mode << 30 | uint32_t(eightRows)};
  }
};
} // namespace

static MmaTiling getTiling(MmaStartOp op) {
  return *MmaTiling::get(tile::getShape(op.getType()), op.getSwap(),
                         tile::Schedule::of(op).warpgroups.value_or(1));
}

/// For each register of the group's accumulators, in wgmma's order, the register of the tile.
static SmallVector<int64_t> getFragmentOrder(MmaStartOp op) {
  MmaTiling tiling = getTiling(op);
  Layout layout = getLayout(op);
  bool swap = op.getSwap();
  SmallVector<int64_t> order;
  for (int64_t rowRepeat = 0; rowRepeat < tiling.rowRepeats; ++rowRepeat)
    for (int64_t columnRepeat = 0; columnRepeat < tiling.columnRepeats; ++columnRepeat)
      for (int64_t index = 0; index < tiling.width / 2; ++index) {
        int64_t row = rowRepeat * tiling.rowGroups * kMmaRows + index / 2 % 2 * 8;
        int64_t column =
            columnRepeat * tiling.columnGroups * tiling.width + index / 4 * 8 + index % 2;
        order.push_back(swap ? layout.getRegister({column, row})
                             : layout.getRegister({row, column}));
      }
  return order;
}

/// Whether the result of `await` is done with before another MMA can start.
static bool isUsedAtOnce(Operation *await) {
  size_t uses = llvm::range_size(await->getUses());
  for (Operation *op = await; op && uses > 0; op = op->getNextNode()) {
    if (isa<MmaStartOp>(op) || op->getNumRegions() > 0 || isa<scf::YieldOp>(op))
      return false;
    uses -= llvm::count(op->getOperands(), await->getResult(0));
  }
  return true;
}

/// An MMA that starts from zero ignores its accumulator. Yet given new registers each time, ptxas
/// keeps several sets of them and spills, so it is handed those of an earlier, finished MMA.
Registers KernelLowering::takeSpareSum(MmaStartOp op, size_t count) {
  if (tile::fallsBack(op, tile::Fallback::FreshSums) || !op->hasOneUse() ||
      !isa<MmaAwaitOp>(*op->user_begin()) || !isUsedAtOnce(*op->user_begin()))
    return {};
  auto *spare = llvm::find_if(
      spareSums, [&](const SpareSum &sum) { return !sum.user && sum.variables.size() == count; });
  if (spare == spareSums.end()) {
    spare = &spareSums.emplace_back();
    for (size_t index = 0; index < count; ++index)
      spare->variables.push_back(makeVariable(gpu.getF32Type(), /*zeroed=*/false));
  }
  spare->user = op;
  return llvm::map_to_vector(spare->variables, [&](Value variable) -> Value {
    return LLVM::LoadOp::create(gpu, gpu.getF32Type(), variable);
  });
}

void KernelLowering::lower(MmaStartOp op) {
  bool swap = op.getSwap();
  MmaTiling tiling = getTiling(op);
  Value rowBuffer = op.getLhs(), columnBuffer = op.getRhs();
  Matrix rows{cast<BufferType>(rowBuffer.getType()), op.getLhsOffsets()};
  Matrix columns{cast<BufferType>(columnBuffer.getType()), op.getRhsOffsets()};
  if (swap) {
    std::swap(rows, columns);
    std::swap(rowBuffer, columnBuffer);
  }
  Int group = gpu.integer(warp) / 4;
  auto describe = [&](const Matrix &matrix, Value buffer, Int ownGroup, int64_t groupRows) {
    return matrix.describe(ownGroup * (matrix.getOffset(groupRows, 0) - matrix.getOffset(0, 0)) +
                           get(buffer)[1]);
  };
  Int rowGroup =
      tiling.columnGroups == 1 && tiling.rowGroups > 1 ? group : group % tiling.rowGroups;
  Int columnGroup = group / tiling.rowGroups % tiling.columnGroups;

  SmallVector<Wgmma> mmas;
  int64_t step = 32 / tile::getElementBytes(rows.buffer.getElementType());
  int64_t accumulators = tiling.rowRepeats * tiling.columnRepeats;
  for (int64_t accumulator = 0; accumulator < accumulators; ++accumulator)
    for (int64_t k = 0; k < int64_t(op.getDepth()); k += step) {
      int64_t row = accumulator / tiling.columnRepeats * tiling.rowGroups * kMmaRows;
      int64_t column = accumulator % tiling.columnRepeats * tiling.columnGroups * tiling.width;
      mmas.push_back({accumulator, rows.getOffset(row, k), columns.getOffset(column, k),
                      k > 0 || op.getAcc()});
    }

  SmallVector<int64_t> order = getFragmentOrder(op);
  Registers initial = op.getAcc() ? pick(get(op.getAcc()), order) : takeSpareSum(op, order.size());
  // Left to LLVM, the copy of a tile that is still needed can land where ptxas then waits (C7517).
  // ptxas drops this one wherever it is not needed.
  if (op.getAcc() && isa<TensorType>(op.getAcc().getType()))
    initial = gpu.copy(initial);
  Registers fragments =
      gpu.mmaGroup(mmas, tiling.width, accumulators, describe(rows, rowBuffer, rowGroup, kMmaRows),
                   describe(columns, columnBuffer, columnGroup, tiling.width), initial);
  Registers results(order.size());
  for (auto [index, fragment] : llvm::zip_equal(order, fragments))
    results[index] = fragment;
  define(op, results);
}

void KernelLowering::lower(MmaAwaitOp op) {
  Registers results = gpu.waitMmas(*op.getPending(), get(op.getMma()));
  define(op, results);
  auto start = op.getMma().getDefiningOp<MmaStartOp>();
  for (SpareSum &spare : spareSums) {
    if (!start || spare.user != start)
      continue;
    spare.user = nullptr;
    for (auto [index, variable] : llvm::zip_equal(getFragmentOrder(start), spare.variables))
      LLVM::StoreOp::create(gpu, results[index], variable);
  }
}

void KernelLowering::lower(MmaRetireOp) { gpu.waitMmas(1, {}); }
