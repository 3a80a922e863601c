// A forward walk gives each value its *cells*: one for each distinct register, or one for the
// shared memory behind a slot or a buffer. A backward walk then finds the live cells. MLIR's own
// liveness is of whole values, which would count a tile and each of its slices separately.

#include "gemmc/Analysis/Liveness.h"

#include "gemmc/Analysis/Layouts.h"
#include "gemmc/Analysis/Scalars.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

using namespace gemmc;
using namespace gemmc::pipe;

namespace {
using CellId = int32_t;
using Cells = SmallVector<CellId, 4>;
/// For an element that needs no register of its own, such as a constant.
constexpr CellId kNoCell = -1;

struct Cell {
  Value origin;
  /// Of a register; narrow elements are packed. 0 for shared memory.
  int8_t bytes;
  /// See Liveness::getSumPeak.
  bool isSum;
  /// Of shared memory.
  Operation *owner;
};

struct Contents {
  /// One for each register of the layout. Empty for a tile that is *deferred*: one that is cheaper
  /// to compute at each use, like the product of a row of scales and a column of them.
  Cells registers;
  /// What else its uses need: the sources of a deferred tile, or shared memory.
  Cells needs;
};

/// The cells that an operation makes, and those that it uses, as ranges of the forward walk's
/// lists.
struct Extent {
  CellId firstCell, endCell;
  size_t firstUse, endUse;
};

struct LiveSet {
  DenseSet<CellId> registers, memory;
  int64_t bytes = 0, sumBytes = 0;
};
} // namespace

static size_t countDistinct(Cells cells) {
  llvm::erase(cells, kNoCell);
  llvm::sort(cells);
  return llvm::unique(cells) - cells.begin();
}

/// Its tiles are in other threads' registers than the consumers'.
static bool isConverter(Operation &op) { return isa<RoleOp>(op) && cast<RoleOp>(op).isConverter(); }

class gemmc::LivenessWalk {
public:
  explicit LivenessWalk(Liveness &result) : result(result) {}

  void run(Block &block) {
    define(block);
    LiveSet live;
    scan(block, live);
  }

private:
  CellId makeCell(Value origin, bool isSum) {
    auto tile = dyn_cast<RankedTensorType>(origin.getType());
    cells.push_back({origin, int8_t(tile ? tile::getElementBytes(tile) : 4), isSum, nullptr});
    return cells.size() - 1;
  }

  Contents makeRegisters(Value value, bool isSum) {
    Contents made;
    for (int64_t index = getRegisterCount(value.getType()); index > 0; --index)
      made.registers.push_back(makeCell(value, isSum));
    return made;
  }

  Contents makeMemory(Value value, Operation *owner) {
    cells.push_back({value, 0, false, owner});
    return {{}, {CellId(cells.size() - 1)}};
  }

  /// Registers with equal `keys` get one cell.
  Contents makeDistinct(Value value, ArrayRef<size_t> keys, bool isSum) {
    DenseMap<size_t, CellId> known;
    Contents made;
    for (size_t key : keys) {
      auto [entry, isNew] = known.try_emplace(key >> 1, kNoCell);
      made.registers.push_back(entry->second = isNew ? makeCell(value, isSum) : entry->second);
    }
    return made;
  }

  /// A load holds each stored element once, however often its `block` repeats it.
  Contents makeLoaded(Value value, ArrayRef<int64_t> granules) {
    SmallVector<size_t> keys;
    for (Coordinates place : getLayout(value).getRegisterCoordinates()) {
      for (auto [coordinate, granule] : llvm::zip_equal(place, granules))
        coordinate /= granule;
      keys.push_back(llvm::hash_combine_range(place));
    }
    return makeDistinct(value, keys, /*isSum=*/false);
  }

  Cells getNeeds(ValueRange values, bool withRegisters) {
    llvm::SmallSetVector<CellId, 4> needs;
    for (Value value : values) {
      needs.insert_range(contents[value].needs);
      if (withRegisters)
        needs.insert_range(contents[value].registers);
    }
    needs.remove(kNoCell);
    return needs.takeVector();
  }

  Contents makeElementwise(Operation *op) {
    SmallVector<size_t> keys(getRegisterCount(op->getResult(0).getType()), 0);
    size_t widest = 0;
    bool isSum = false, hasDeferred = false;
    for (Value operand : llvm::make_filter_range(op->getOperands(), isTile)) {
      ArrayRef<CellId> registers = contents[operand].registers;
      hasDeferred |= registers.empty();
      widest = std::max(widest, countDistinct(Cells(registers)));
      for (auto [key, cell] : llvm::zip(keys, registers)) {
        key = llvm::hash_combine(key, cell);
        isSum |= cell != kNoCell && cells[cell].isSum;
      }
    }
    if (widest == 0 && !hasDeferred)
      return {Cells(keys.size(), kNoCell), {}};
    size_t distinct =
        hasDeferred ? keys.size()
                    : DenseSet<size_t>(llvm::from_range,
                                       llvm::map_range(keys, [](size_t key) { return key >> 1; }))
                          .size();
    if (distinct > 2 * widest)
      return {{}, getNeeds(op->getOperands(), /*withRegisters=*/true)};
    return makeDistinct(op->getResult(0), keys, isSum);
  }

  Contents makeRearranged(Operation *op) {
    Cells sources;
    for (Value operand : op->getOperands()) {
      if (contents[operand].registers.empty())
        return {{}, getNeeds(op->getOperands(), /*withRegisters=*/true)};
      llvm::append_range(sources, contents[operand].registers);
    }
    Contents made;
    // Layouts that do not agree are refused later, and until then must do no harm.
    for (size_t index : getSourceRegisters(op))
      made.registers.push_back(index < sources.size() ? sources[index] : kNoCell);
    return made;
  }

  Contents makeResult(Operation *op, Value value) {
    if (auto step = dyn_cast<RingStepOpInterface>(op))
      return makeMemory(value, step.getRingOp());
    if (isa<BufferType>(value.getType()))
      return isa<SharedMemoryOpInterface>(op) ? makeMemory(value, op)
                                              : Contents{{}, getNeeds(op->getOperands(), false)};
    if (auto mma = dyn_cast<MmaStartOp>(op)) {
      // It borrows its operands, and the buffers of the MMA that it adds to.
      Contents made = makeRegisters(value, /*isSum=*/true);
      made.needs = llvm::filter_to_vector<4>(getNeeds(op->getOperands(), false), [&](CellId cell) {
        return isa_and_nonnull<ShareOp>(cells[cell].owner);
      });
      if (mma.getPacked())
        llvm::append_range(made.needs, getNeeds(mma.getRowOperand().get(), /*withRegisters=*/true));
      return made;
    }
    if (!getLayoutAttr(value.getType()))
      return {};
    if (isa<MmaAwaitOp, PinOp>(op) && !contents[op->getOperand(0)].registers.empty())
      return {contents[op->getOperand(0)].registers, {}};
    if (op->hasTrait<tile::Rearranges>())
      return makeRearranged(op);
    if (op->hasTrait<OpTrait::Elementwise>() || isa<arith::ConstantOp, tile::SplatOp>(op))
      return makeElementwise(op);
    if (isa<tile::IotaOp, tile::UnpackOp>(op))
      return {{}, getNeeds(op->getOperands(), /*withRegisters=*/true)};
    if (std::optional<Coordinates> granules = getLoadGranules(op))
      return makeLoaded(value, *granules);
    return makeRegisters(value, /*isSum=*/op->getNumRegions() > 0 || isa<PackOp>(op));
  }

  void use(Operation *op) {
    for (CellId cell : getNeeds(op->getOperands(), /*withRegisters=*/true)) {
      uses.push_back(cell);
      if (cells[cell].owner && (isYield(op) || op->getNumRegions() > 0))
        result.escaping.insert(cells[cell].owner);
    }
  }

  void define(Block &block) {
    for (Value carried : block.getArguments())
      contents[carried] = makeRegisters(carried, /*isSum=*/true);
    for (Operation &op : block) {
      if (isConverter(op))
        continue;
      Extent extent{CellId(cells.size()), 0, uses.size(), 0};
      for (Region &region : op.getRegions())
        for (Block &body : region)
          define(body);
      bool isFree = op.hasTrait<tile::Rearranges>();
      for (Value value : op.getResults()) {
        Contents made = makeResult(&op, value);
        isFree |= op.hasTrait<OpTrait::Elementwise>() && made.registers.empty();
        contents[value] = std::move(made);
      }
      if (!isFree)
        use(&op);
      extent.endCell = cells.size();
      extent.endUse = uses.size();
      extents[&op] = extent;
    }
  }

  void setLive(LiveSet &live, CellId id, bool isLive) const {
    const Cell &cell = cells[id];
    DenseSet<CellId> &set = cell.owner ? live.memory : live.registers;
    if (!(isLive ? set.insert(id).second : set.erase(id)))
      return;
    live.bytes += isLive ? cell.bytes : -cell.bytes;
    live.sumBytes += !cell.isSum ? 0 : isLive ? cell.bytes : -cell.bytes;
  }

  void record(RegisterPeak &peak, Operation *op, const LiveSet &live, bool onlySums) const {
    int64_t registers = llvm::divideCeil(onlySums ? live.sumBytes : live.bytes, 4);
    // The walk goes backwards, so of equal peaks the first in the program wins.
    if (registers < std::max<int64_t>(peak.registers, 1))
      return;
    Cells sorted(live.registers.begin(), live.registers.end());
    llvm::sort(sorted);
    llvm::MapVector<Value, int64_t> bytes;
    for (CellId id : sorted)
      if (cells[id].isSum || !onlySums)
        bytes[cells[id].origin] += cells[id].bytes;
    peak = {op, registers, {}};
    for (auto [value, own] : bytes)
      peak.tiles.push_back({value, int64_t(llvm::divideCeil(own, 4))});
    llvm::stable_sort(peak.tiles, [](auto &a, auto &b) { return a.registers > b.registers; });
  }

  /// Turns what is live after `op` into what is live before it.
  void scanRegions(Operation *op, LiveSet &live) {
    Extent extent = extents[op];
    for (CellId id : Cells(live.registers.begin(), live.registers.end()))
      if (id >= extent.firstCell)
        setLive(live, id, false);
    // Whatever a loop uses from outside is needed again in its next iteration.
    if (isa<LoopLikeOpInterface>(op))
      for (size_t index = extent.firstUse; index < extents[&op->getRegion(0).front().back()].endUse;
           ++index)
        if (uses[index] < extent.firstCell)
          setLive(live, uses[index], true);
    const LiveSet after = live;
    for (Region &region : op->getRegions())
      for (Block &body : region) {
        LiveSet inside = after;
        scan(body, inside);
        for (CellId id : llvm::concat<CellId>(inside.registers, inside.memory))
          if (id < extent.firstCell)
            setLive(live, id, true);
      }
    for (CellId id : getNeeds(op->getOperands(), /*withRegisters=*/true))
      setLive(live, id, true);
  }

  void scan(Block &block, LiveSet &live) {
    for (Operation &op : llvm::reverse(block)) {
      if (isConverter(op))
        continue;
      if (op.getNumRegions() > 0) {
        scanRegions(&op, live);
        continue;
      }
      // ptxas interleaves a run of arithmetic element by element, so its temporaries do not count.
      if (!isMemoryEffectFree(&op))
        record(result.peak, &op, live, /*onlySums=*/false);
      if (isa<MmaStartOp>(op))
        record(result.sumPeak, &op, live, /*onlySums=*/true);
      Extent extent = extents[&op];
      for (CellId id = extent.firstCell; id < extent.endCell; ++id) {
        setLive(live, id, false);
        for (CellId other : cells[id].owner ? live.memory : DenseSet<CellId>())
          result.overlapping.insert({cells[id].owner, cells[other].owner});
      }
      for (size_t index = extent.firstUse; index < extent.endUse; ++index)
        setLive(live, uses[index], true);
    }
  }

  Liveness &result;
  std::vector<Cell> cells;
  std::vector<CellId> uses;
  DenseMap<Value, Contents> contents;
  DenseMap<Operation *, Extent> extents;
};

Liveness::Liveness(func::FuncOp kernel) {
  if (!kernel.isExternal())
    LivenessWalk(*this).run(kernel.front());
}

bool Liveness::overlap(Operation *owner, Operation *other) const {
  return escaping.contains(owner) || escaping.contains(other) ||
         overlapping.contains({owner, other}) || overlapping.contains({other, owner});
}

static std::string describe(Value value) {
  StringRef role = "a tile";
  if (isa<BlockArgument>(value))
    role = "a tile that this loop carries";
  else if (isa<tile::InFlightType>(value.getType()))
    role = "the result of this MMA";
  else if (isa<tile::LoadOp, ReadOp>(value.getDefiningOp()))
    role = "a loaded tile";
  ArrayRef<int64_t> shape = tile::getShape(value.getType());
  return llvm::formatv("{0}, of {1:$[ x ]}", role, llvm::make_range(shape.begin(), shape.end()));
}

void gemmc::noteLiveTiles(InFlightDiagnostic &error, const RegisterPeak &peak) {
  constexpr size_t maxListed = 6;
  int64_t rest = peak.registers;
  for (auto [value, registers] : ArrayRef(peak.tiles).take_front(maxListed)) {
    Operation *maker = value.getDefiningOp();
    maker = maker ? maker : value.getParentBlock()->getParentOp();
    error.attachNote(maker->getLoc()) << registers << " registers: " << describe(value);
    rest -= registers;
  }
  if (peak.tiles.size() > maxListed && rest > 0)
    error.attachNote() << rest << " registers: " << peak.tiles.size() - maxListed << " more tiles";
}
