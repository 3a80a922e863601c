// Lowers MMAs to groups of wgmma, with their shared-memory descriptors.

#include "Site.h"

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

  bool isTransposed() const { return buffer.getMinor() == 0; }

  /// The low word of a descriptor is its start address, and this: the leading byte offset. That is
  /// from panel to panel, which only a transposed operand crosses.
  int64_t getLowFields() const {
    return (isTransposed() ? buffer.getRows() * buffer.getSwizzle() / 16 : 1) << 16;
  }

  /// The high word has the swizzle mode, and the stride from 8 rows to the next.
  int64_t getHighFields() const {
    int64_t panel = buffer.getSwizzle();
    uint64_t mode = panel == 128 ? 1 : panel == 64 ? 2 : 3, eightRows = 8 * panel / 16;
    return int64_t((mode << 30 | eightRows) << 32);
  }

  /// Of the part at (row, k), given the low word for (0, 0).
  Value getDescriptor(Emitter &emitter, Int low, int64_t row, int64_t k) const {
    Value wide = arith::ExtUIOp::create(emitter, emitter.getI64Type(), low + getOffset(row, k));
    return emitter.integer(wide) | getHighFields();
  }
};
} // namespace

/// For each register of the group's accumulators, in wgmma's order, the register of the tile.
static SmallVector<int64_t> getFragmentOrder(MmaStartOp op) {
  MmaTiling tiling = *op.getTiling();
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

/// The variables of an MMA's `register_set`, in wgmma's order.
static Registers getRegisterSet(Site &site, MmaStartOp op) {
  int64_t count = getRegisterCount(op.getType()), set = *op.getRegisterSet();
  return llvm::map_to_vector(llvm::seq(count), [&](int64_t index) {
    return site.getVariable(nullptr, "sum", site.getF32Type(), set << 32 | index);
  });
}

static Registers copy(Site &site, ValueRange values, bool salted) {
  IntegerAttr salt = salted ? site.getI32IntegerAttr(site.kernel.salts + 1) : nullptr;
  site.kernel.salts += salted ? values.size() : 0;
  return thread::CopyOp::create(site, values.getTypes(), values, salt).getResults();
}

/// The registers that the group runs in, in wgmma's order; none if it may have any.
static Registers getInitial(Site &site, MmaStartOp op, ArrayRef<int64_t> order) {
  if (op.getRegisterSet())
    return llvm::map_to_vector(getRegisterSet(site, op), [&](Value variable) -> Value {
      return thread::GetOp::create(site, site.getF32Type(), variable);
    });
  if (!op.getAcc())
    return {};
  Registers initial = pick(site.get(op.getAcc()), order);
  // Left to LLVM, the copy of a tile that is still needed can land where ptxas then waits (C7517).
  // ptxas drops this one wherever it is not needed.
  return isa<TensorType>(op.getAcc().getType()) ? copy(site, initial, op.getIsolated()) : initial;
}

static Registers lowerMmaStart(MmaStartOp op, Site &site) {
  MmaTiling tiling = *op.getTiling();
  Value rowBuffer = op.getLhs(), columnBuffer = op.getRhs();
  Matrix rows{cast<BufferType>(rowBuffer.getType()), op.getLhsOffsets()};
  Matrix columns{cast<BufferType>(columnBuffer.getType()), op.getRhsOffsets()};
  if (op.getSwap()) {
    std::swap(rows, columns);
    std::swap(rowBuffer, columnBuffer);
  }
  Int group = site.warp() / 4;
  Int rowGroup =
      tiling.columnGroups == 1 && tiling.rowGroups > 1 ? group : group % tiling.rowGroups;
  Int columnGroup = group / tiling.rowGroups % tiling.columnGroups;
  SmallVector<int64_t> order = getFragmentOrder(op);
  Registers initial = getInitial(site, op, order);

  // Each warpgroup starts at its own rows and columns.
  auto getLowWord = [&](const Matrix &matrix, Value buffer, Int ownGroup, int64_t groupRows) {
    return ownGroup * (matrix.getOffset(groupRows, 0) - matrix.getOffset(0, 0)) +
           site.getBuffer(buffer).descriptor + matrix.getLowFields();
  };
  Int rowLow = getLowWord(rows, rowBuffer, rowGroup, kMmaRows);
  Int columnLow = getLowWord(columns, columnBuffer, columnGroup, tiling.width);
  Registers descriptors;
  int64_t step = 32 / tile::getElementBytes(rows.buffer.getElementType());
  for (int64_t rowRepeat = 0; rowRepeat < tiling.rowRepeats; ++rowRepeat)
    for (int64_t columnRepeat = 0; columnRepeat < tiling.columnRepeats; ++columnRepeat)
      for (int64_t k = 0; k < int64_t(op.getDepth()); k += step) {
        int64_t row = rowRepeat * tiling.rowGroups * kMmaRows;
        int64_t column = columnRepeat * tiling.columnGroups * tiling.width;
        descriptors.push_back(rows.getDescriptor(site, rowLow, row, k));
        descriptors.push_back(columns.getDescriptor(site, columnLow, column, k));
      }

  auto wgmma = thread::WgmmaOp::create(
      site, SmallVector<Type>(order.size(), site.getF32Type()), descriptors, initial, tiling.width,
      rows.buffer.getElementType(), columns.buffer.getElementType(), rows.isTransposed(),
      columns.isTransposed(), /*from_zero=*/!op.getAcc());
  Registers results(order.size());
  for (auto [index, fragment] : llvm::zip_equal(order, wgmma.getResults()))
    results[index] = fragment;
  return results;
}

static Registers lowerMmaAwait(MmaAwaitOp op, Site &site) {
  Registers running = site.get(op.getMma());
  Registers results =
      thread::WgmmaWaitOp::create(site, ValueRange(running).getTypes(), running, *op.getPending())
          .getResults();
  if (auto start = op.getMma().getDefiningOp<MmaStartOp>(); start && start.getRegisterSet())
    for (auto [index, variable] :
         llvm::zip_equal(getFragmentOrder(start), getRegisterSet(site, start)))
      site.write(variable, results[index]);
  return op.getIsolated() ? copy(site, results, /*salted=*/false) : results;
}

static void lowerMmaRetire(MmaRetireOp, Site &site) {
  thread::WgmmaWaitOp::create(site, TypeRange(), ValueRange(), /*pending=*/1);
}

void gemmc::addMmaPatterns(Patterns &patterns) {
  patterns.add(lowerMmaStart);
  patterns.add(lowerMmaAwait);
  patterns.add(lowerMmaRetire);
}
