// Lowers MMAs to groups of wgmma, with their shared-memory descriptors.

#include "Arithmetic.h"
#include "PackedArithmetic.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Layouts.h"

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
    return site.getVariable(nullptr, "sum", getRegisterType(op.getType()), set << 32 | index);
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
      return thread::GetOp::create(site, getRegisterType(op.getType()), variable);
    });
  if (!op.getAcc())
    return {};
  Registers initial = pick(site.get(op.getAcc()), order);
  // Left to LLVM, the copy of a tile that is still needed can land where ptxas then waits (C7517).
  // ptxas drops this one wherever it is not needed.
  return isa<TensorType>(op.getAcc().getType()) ? copy(site, initial, op.getIsolated()) : initial;
}

/// Of each 16 columns of an accumulator, lane t of each four holds pairs t and t + 4. A fragment
/// needs pairs 2t and 2t + 1. Two words change hands at once, so that each shuffle moves a whole
/// one.
static void shufflePairs(Site &site, Value &x, Value &y) {
  auto choose = [&](Int condition, int64_t ifTrue, int64_t ifFalse) {
    return condition.select(site.integer(ifTrue), site.integer(ifFalse));
  };
  Int lane = site.lane(), isEven = (lane & 1).equals(0), isLow = (lane & 2).equals(0);
  Int partner = (lane & ~3) | (lane & 1) * 2 | (lane & 2) / 2;
  Value first = thread::ShuffleOp::create(
      site, permuteBytes(site, x, y, choose(isEven, 0x5410, 0x7632)), partner);
  Value second = thread::ShuffleOp::create(
      site, permuteBytes(site, x, y, choose(isEven, 0x7632, 0x5410)), partner ^ 1);
  x = permuteBytes(site, first, second, choose(isLow, 0x5410, 0x1054));
  y = permuteBytes(site, first, second, choose(isLow, 0x7632, 0x3276));
}

static Registers lowerPack(PackOp op, Site &site) {
  // In either layout that the source may have, the elements of each word are adjacent registers.
  Registers elements = site.get(op.getSource());
  Registers words = PackedArithmetic(site).packScaledCodes(elements);
  if (words.empty())
    words = Arithmetic(site).pack(elements);
  if (packsByShuffles(op))
    for (size_t index = 0; index < words.size(); index += 2)
      shufflePairs(site, words[index], words[index + 1]);
  return words;
}

/// The four words that one wgmma reads, of the 32 bytes of K from `byte`.
static Registers getFragment(Site &site, Value words, int64_t row, int64_t byte) {
  Layout layout = getLayout(words);
  SmallVector<int64_t> indices;
  for (int64_t index = 0; index < 4; ++index)
    indices.push_back(layout.getRegister({row + index % 2 * 8, byte / 4 + index / 2 * 4}));
  return pick(site.get(words), indices);
}

static Registers lowerMmaStart(MmaStartOp op, Site &site) {
  MmaTiling tiling = *op.getTiling();
  Value rowOperand = op.getRowOperand().get(), columnOperand = op.getColumnOperand().get();
  Matrix rows{dyn_cast<BufferType>(op.getMatrixType(op.getRowOperand())), op.getLhsOffsets()};
  Matrix columns{cast<BufferType>(op.getMatrixType(op.getColumnOperand())), op.getRhsOffsets()};
  if (op.getSwap())
    std::swap(rows.origin, columns.origin);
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
  Int rowLow = rows.buffer ? getLowWord(rows, rowOperand, rowGroup, kMmaRows) : site.integer(0);
  Int columnLow = getLowWord(columns, columnOperand, columnGroup, tiling.width);
  // ptxas would compute the many descriptors of a deep operand that stays, such as the queries,
  // ahead of the loop, and spill them. A ring has at most 32 slots, so this adds a zero.
  constexpr int64_t manyDescriptors = 16;
  if (rows.buffer && rowOperand.getParentBlock() != op->getBlock() &&
      int64_t(op.getDepth()) * tile::getElementBytes(rows.buffer.getElementType()) >=
          32 * manyDescriptors)
    rowLow = rowLow + site.compute("shr.u32", site.getI32Type(),
                                   {site.getBuffer(columnOperand).slot, site.integer(5)});
  auto depth = int64_t(op.getDepth()), parts = int64_t(op.getParts());
  if (auto groups = int64_t(op.getKGroups()); groups > 1) {
    // A group may start within a panel of the swizzle, so the offsets are not in proportion.
    Int own = rowGroup / (tiling.rowGroups / groups), offset = site.integer(0);
    for (int64_t other = 1; other < groups; ++other)
      offset = own.equals(other).select(
          site.integer(columns.getOffset(0, other * depth) - columns.getOffset(0, 0)), offset);
    columnLow = columnLow + offset;
  }

  Type element = columns.buffer.getElementType();
  int64_t elementBytes = tile::getElementBytes(element), step = 32 / elementBytes;
  // For integers, wgmma has no widths above 32 that are odd multiples of 8.
  int64_t width = element.isInteger() && tiling.width > 32 && tiling.width % 16 != 0
                      ? 8
                      : getInstructionWidth(op);
  Registers descriptors, fragments;
  for (int64_t rowRepeat = 0; rowRepeat < tiling.rowRepeats; ++rowRepeat)
    for (int64_t repeat = 0; repeat < tiling.columnRepeats; ++repeat) {
      int64_t row = rowRepeat * tiling.rowGroups * kMmaRows;
      // The repeats of an MMA in parts take the same columns, and the next part of K.
      int64_t first = parts > 1 ? 0 : repeat * tiling.columnGroups * tiling.width;
      int64_t firstK = parts > 1 ? repeat * depth / parts : 0;
      for (int64_t column = first; column < first + tiling.width; column += width)
        for (int64_t k = firstK; k < firstK + depth / parts; k += step) {
          if (rows.buffer)
            descriptors.push_back(rows.getDescriptor(site, rowLow, row, k));
          else
            llvm::append_range(fragments, getFragment(site, rowOperand, row, k * elementBytes));
          descriptors.push_back(columns.getDescriptor(site, columnLow, column, k));
        }
    }

  auto wgmma = thread::WgmmaOp::create(
      site, SmallVector<Type>(order.size(), getRegisterType(op.getType())), descriptors, fragments,
      initial, width, rows.buffer ? rows.buffer.getElementType() : *op.getPacked(), element,
      rows.buffer && rows.isTransposed(), columns.isTransposed(), /*from_zero=*/!op.getAcc());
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
  patterns.add(lowerPack);
  patterns.add(lowerMmaStart);
  patterns.add(lowerMmaAwait);
  patterns.add(lowerMmaRetire);
}
