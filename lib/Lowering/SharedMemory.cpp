#include "SharedMemory.h"

#include "Arithmetic.h"
#include "Tiles.h"

#include "gemmc/Analysis/Layouts.h"
#include "gemmc/Analysis/Operands.h"
#include "gemmc/Analysis/Scalars.h"

#include <numeric>

using namespace gemmc;
using namespace gemmc::pipe;

/// Named barrier 0 is the whole CTA's.
static constexpr int64_t kConsumerBarrier = 1;

Int gemmc::getBufferOffset(Emitter &emitter, BufferType buffer, ArrayRef<Int> coordinates) {
  Int row = emitter.integer(0);
  for (int64_t dim = 0; dim < buffer.getRank(); ++dim)
    if (dim != buffer.getMinor())
      row = row * buffer.getShape()[dim] + coordinates[dim];
  Int column = coordinates[buffer.getMinor()] * tile::getElementBytes(buffer.getElementType());
  int64_t panel = buffer.getPanelBytes();
  if (buffer.getSwizzle() == 0)
    return row * panel + column;
  // The number of a row's 16-byte chunk is XORed with that of its 128-byte line.
  Int plain = row * panel + column % panel;
  Int swizzled = plain ^ (plain / 128 % (panel / 16) * 16);
  return panel == buffer.getRowBytes() ? swizzled
                                       : swizzled + column / panel * (buffer.getRows() * panel);
}

namespace {
/// Addresses in a buffer at a thread's own coordinates plus constants. Whole repeats of the swizzle
/// pattern become constant offsets, so a tile needs only a few addresses.
class Addresses {
public:
  Addresses(Site &site, BufferType buffer, Int base, ArrayRef<Int> own)
      : site(site), buffer(buffer), base(base), own(own) {}

  Int at(ArrayRef<int64_t> offsets) {
    SmallVector<int64_t> inPattern;
    SmallVector<Int> repeats, varying;
    for (auto [dim, offset] : llvm::enumerate(offsets)) {
      int64_t elementBytes = tile::getElementBytes(buffer.getElementType());
      int64_t period = buffer.getSwizzle() == 0            ? 1
                       : int64_t(dim) == buffer.getMinor() ? buffer.getSwizzle() / elementBytes
                                                           : 8;
      inPattern.push_back(offset % period);
      repeats.push_back(site.integer(offset - offset % period));
    }
    Value &start = starts[inPattern];
    if (!start) {
      for (auto [coordinate, offset] : llvm::zip_equal(own, inPattern))
        varying.push_back(coordinate + offset);
      start = base + getBufferOffset(site, buffer, varying);
    }
    return site.integer(start) + getBufferOffset(site, buffer, repeats);
  }

private:
  Site &site;
  BufferType buffer;
  Int base;
  SmallVector<Int> own;
  DenseMap<SmallVector<int64_t>, Value> starts;
};
} // namespace

/// The most neighbours along the buffer's rows that a thread can move at once.
static int64_t getRunWidth(const Layout &layout, BufferType buffer) {
  int64_t elementBytes = tile::getElementBytes(buffer.getElementType());
  return std::gcd(layout.getRun(buffer.getMinor()),
                  std::gcd<int64_t>(16, buffer.getRowBytes()) / elementBytes);
}

namespace {
/// A tile as the matrices that ldmatrix and stmatrix move. Each has 8 rows of 16 bytes, and gives
/// each thread one word: 4 bytes of row lane / 4 or, if transposed, 2 bytes of each of two rows.
struct Matrices {
  bool transposed;
  /// The dimension along which the rows lie, and how many neighbours a thread has along it.
  int64_t rowDim, run;
  /// For each matrix, its first element and the registers of the thread's word.
  SmallVector<Coordinates> corners;
  SmallVector<SmallVector<int64_t, 4>> registers;

  static std::optional<Matrices> find(const Layout &layout, BufferType buffer);

  /// Visits up to four matrices at a time, with the address that this lane gives for them.
  void forEachGroup(Site &site, BufferType buffer, Int base, ArrayRef<Int> starts,
                    function_ref<void(Int address, size_t first, size_t count)> visit) const;
};
} // namespace

/// Whether the innermost factors along `dim` are `lanes`, and then `run` registers.
static bool endsWith(const Layout &layout, int64_t dim, Factor lanes, int64_t run) {
  ArrayRef<Factor> factors = layout.getFactors(dim);
  return layout.getRun(dim) == run &&
         factors.drop_back(run > 1 ? 1 : 0).take_back(1) == ArrayRef<Factor>(lanes);
}

std::optional<Matrices> Matrices::find(const Layout &layout, BufferType buffer) {
  constexpr Factor fours{4, 1}, eights{8, 4};
  int64_t bytes = tile::getElementBytes(buffer.getElementType()), minor = buffer.getMinor();
  if (bytes > 4 || buffer.getRowBytes() % 16 != 0 || buffer.getElementType().isInteger(1))
    return std::nullopt;
  for (int64_t dim = 0; dim < layout.getRank(); ++dim) {
    int64_t run = layout.getRun(dim);
    bool isPlain = endsWith(layout, minor, fours, 4 / bytes) && endsWith(layout, dim, eights, 1);
    bool transposed = bytes <= 2 && endsWith(layout, minor, eights, 2 / bytes) && run % 2 == 0 &&
                      endsWith(layout, dim, fours, run);
    if (!isPlain && !transposed)
      continue;
    Matrices matrices{transposed, dim, run, {}, {}};
    int64_t rows = transposed ? 2 : 1, width = 4 / rows / bytes;
    for (const Coordinates &corner : layout.getRegisterCoordinates()) {
      if (corner[minor] % width != 0 || corner[dim] % rows != 0)
        continue;
      matrices.corners.push_back(corner);
      SmallVector<int64_t, 4> &word = matrices.registers.emplace_back();
      for (int64_t index = 0; index < rows * width; ++index) {
        Coordinates place = corner;
        place[dim] += index / width;
        place[minor] += index % width;
        word.push_back(layout.getRegister(place));
      }
    }
    return matrices;
  }
  return std::nullopt;
}

// Lane l gives the address of row l % 8 of matrix l / 8. Groups spaced alike share addresses.
void Matrices::forEachGroup(Site &site, BufferType buffer, Int base, ArrayRef<Int> starts,
                            function_ref<void(Int, size_t, size_t)> visit) const {
  DenseMap<SmallVector<int64_t>, std::unique_ptr<Addresses>> bySpacing;
  for (size_t first = 0, count = 0; first < corners.size(); first += count) {
    count = llvm::bit_floor(std::min<size_t>(corners.size() - first, 4));
    SmallVector<int64_t> spacing;
    for (size_t dim = 0; dim < starts.size(); ++dim)
      for (size_t matrix = 0; matrix < count; ++matrix)
        spacing.push_back(corners[first + matrix][dim] - corners[first][dim]);
    std::unique_ptr<Addresses> &addresses = bySpacing[spacing];
    if (!addresses) {
      SmallVector<Int> own;
      for (auto [dim, start] : llvm::enumerate(starts)) {
        Int shift = site.integer(0);
        for (size_t matrix = 1; matrix < count; ++matrix)
          shift = (site.lane() / 8)
                      .equals(matrix)
                      .select(site.integer(spacing[dim * count + matrix]), shift);
        own.push_back(start + shift);
      }
      Int row = site.lane() % 8;
      own[rowDim] = own[rowDim] + (transposed && run > 2 ? row / 2 * run + row % 2 : row);
      addresses = std::make_unique<Addresses>(site, buffer, base, own);
    }
    visit(addresses->at(corners[first]), first, count);
  }
}

/// The first coordinates that the warp holds.
static SmallVector<Int> getWarpParts(Site &site, const Layout &layout, Int warp) {
  SmallVector<Int> parts;
  for (int64_t dim = 0; dim < layout.getRank(); ++dim)
    parts.push_back(getThreadPart(site, layout.getDigits(dim), warp, site.integer(0)));
  return parts;
}

/// Writes by stmatrix, if the layout allows.
static bool writeMatrices(Site &site, Value tile, BufferType buffer, Int address, Int warpInTeam) {
  Layout layout = getLayout(tile);
  std::optional<Matrices> matrices = Matrices::find(layout, buffer);
  if (!matrices)
    return false;
  Registers values = site.get(tile), words;
  for (ArrayRef<int64_t> registers : matrices->registers)
    words.push_back(Arithmetic(site).pack(pick(values, registers)).front());
  matrices->forEachGroup(site, buffer, address, getWarpParts(site, layout, warpInTeam),
                         [&](Int rows, size_t first, size_t count) {
                           thread::StoreMatricesOp::create(site, rows,
                                                           ValueRange(words).slice(first, count),
                                                           matrices->transposed);
                         });
  return true;
}

void gemmc::writeTile(Site &site, Value tile, BufferType buffer, Int address, Int warpInTeam) {
  Layout layout = getLayout(tile);
  auto write = [&] {
    if (writeMatrices(site, tile, buffer, address, warpInTeam))
      return;
    SmallVector<Int> own;
    for (int64_t dim = 0; dim < layout.getRank(); ++dim)
      own.push_back(getThreadPart(site, layout.getDigits(dim), warpInTeam, site.lane()));
    Addresses addresses(site, buffer, address, own);
    Registers values = site.get(tile);
    forEachRun(layout, buffer.getMinor(), getRunWidth(layout, buffer),
               [&](ArrayRef<int64_t> registers, const Coordinates &first) {
                 thread::StoreSharedOp::create(site, addresses.at(first),
                                               Arithmetic(site).pack(pick(values, registers)));
               });
  };
  site.when(holdsFirstCopy(site, layout), write);
}

/// A variable that depends on every load from `owner` since its memory was last handed back.
static Value getWitness(Site &site, Operation *owner) {
  return site.getVariable(owner, "witness", site.getI32Type());
}

static void note(Site &site, Operation *owner, Value word) {
  Value witness = getWitness(site, owner);
  if (!word.getType().isInteger(32))
    word = arith::ExtUIOp::create(site, site.getI32Type(), word);
  site.write(witness, site.read(witness) | word);
}

Registers gemmc::loadAndNote(Site &site, Operation *owner, Value address, int64_t bytes) {
  Registers words = site.loadShared(address, bytes);
  note(site, owner, words[0]);
  return words;
}

// An mbarrier arrive can overtake earlier shared loads, and the copy that it allows then overwrites
// what they have yet to read. A proxy fence would also wait for every global store. min(x, lane) is
// never above the lane, so the result is always the lane, but ptxas does not know that.
Int gemmc::getLaneAfterLoads(Site &site, Operation *owner) {
  Value witness = getWitness(site, owner);
  Value atMostLane = site.compute("min.u32", site.getI32Type(), {site.read(witness), site.lane()});
  site.write(witness, site.integer(0));
  return site.lane().within(atMostLane).select(site.integer(kWarpThreads), site.lane());
}

/// The ring whose release must wait for this read. There is none if only MMAs that borrow the same
/// slot use the tile: they have it before they start, and end before the release.
static Operation *findWaitingRing(ReadOp op) {
  auto field = op.getBuffer().getDefiningOp<FieldOp>();
  auto borrowsSlot = [&](MmaStartOp mma) {
    auto other = mma.getColumnOperand().get().getDefiningOp<FieldOp>();
    return other && other.getSlot() == field.getSlot();
  };
  return !field || feedsOnlyPackedOperands(op, borrowsSlot) ? nullptr : field.getRingOp();
}

/// Reads by ldmatrix, if the layout allows; otherwise gives nothing.
static Registers readMatrices(ReadOp op, Site &site) {
  BufferType buffer = op.getBuffer().getType();
  Layout layout = getLayout(op);
  std::optional<Matrices> matrices = Matrices::find(layout, buffer);
  int64_t alignment = getDivisor(op.getOffsets()[buffer.getMinor()]);
  if (!matrices || alignment * tile::getElementBytes(op.getType()) % 16 != 0 ||
      llvm::any_of(op.getBlock(), [](int64_t block) { return block != 1; }))
    return {};
  SmallVector<Int> starts = getWarpParts(site, layout, site.warp());
  for (auto [start, offset] : llvm::zip_equal(starts, op.getOffsets()))
    start = start + site.getInt(offset);
  Operation *ring = findWaitingRing(op);
  Registers results(layout.getRegisterCount());
  auto load = [&](Int address, size_t first, size_t count) {
    auto words = thread::LoadMatricesOp::create(site, SmallVector<Type>(count, site.getI32Type()),
                                                address, matrices->transposed);
    if (ring)
      note(site, ring, words.getResult(0));
    for (auto [matrix, word] : llvm::enumerate(words.getResults()))
      for (auto [index, element] : llvm::zip_equal(matrices->registers[first + matrix],
                                                   Arithmetic(site).unpack(word, op.getType())))
        results[index] = element;
  };
  matrices->forEachGroup(site, buffer, site.getBuffer(op.getBuffer()).address, starts, load);
  return results;
}

static Registers lowerRead(ReadOp op, Site &site) {
  if (Registers results = readMatrices(op, site); !results.empty())
    return results;
  Operation *ring = findWaitingRing(op);
  BufferType buffer = op.getBuffer().getType();
  Layout layout = getLayout(op);
  ArrayRef<int64_t> blocks = op.getBlock();
  SmallVector<Int> starts;
  Coordinates granules = *getLoadGranules(op);
  for (auto [dim, offset] : llvm::enumerate(op.getOffsets()))
    starts.push_back(site.getInt(offset) + getThreadPart(site, layout, dim, granules[dim]));
  int64_t minor = buffer.getMinor();
  int64_t width = blocks[minor] == 1
                      ? std::gcd(getRunWidth(layout, buffer), getDivisor(op.getOffsets()[minor]))
                      : 1;
  bool isBlocked = llvm::any_of(blocks, [](int64_t block) { return block != 1; });
  Int base = site.getBuffer(op.getBuffer()).address;
  Addresses addresses(site, buffer, base, starts);
  auto locateBlock = [&](ArrayRef<int64_t> offsets) {
    SmallVector<Int> place;
    for (auto [start, offset, block] : llvm::zip_equal(starts, offsets, blocks))
      place.push_back((start + offset) / block);
    return base + getBufferOffset(site, buffer, place);
  };

  Registers results(layout.getRegisterCount());
  DenseMap<SmallVector<int64_t>, Registers> loaded;
  forEachRun(layout, minor, width, [&](ArrayRef<int64_t> registers, const Coordinates &first) {
    SmallVector<int64_t> offsets;
    for (auto [offset, granule] : llvm::zip_equal(first, granules))
      offsets.push_back(offset / granule * granule);
    Registers &run = loaded[offsets];
    if (run.empty()) {
      Int address = isBlocked ? locateBlock(offsets) : addresses.at(offsets);
      int64_t bytes = width * tile::getElementBytes(op.getType());
      run = Arithmetic(site).unpack(ring ? loadAndNote(site, ring, address, bytes)
                                         : site.loadShared(address, bytes),
                                    op.getType());
    }
    for (auto [index, value] : llvm::zip_equal(registers, run))
      results[index] = value;
  });
  return results;
}

void gemmc::syncTeam(Site &site, int64_t warps) {
  if (warps == 1) {
    thread::SyncWarpOp::create(site);
    return;
  }
  Int barrier = warps == site.getRole().getWarps() ? site.integer(kConsumerBarrier)
                                                   : site.warp() / warps + (kConsumerBarrier + 1);
  thread::SyncThreadsOp::create(site, barrier, warps * kWarpThreads);
}

static Registers lowerShare(ShareOp op, Site &site) {
  // The first barrier lets every thread finish with the tile that was in this memory before.
  int64_t warps = site.getRole().getWarps();
  syncTeam(site, warps);
  BufferType buffer = op.getType();
  if (ArrayRef<int64_t> shape = op.getValue().getType().getShape(); shape != buffer.getShape())
    buffer = BufferType::get(op.getContext(), shape, buffer.getElementType(), shape.size() - 1, 0);
  if (op.getCounts())
    countValues(site, op.getValue(), op.getType().getShape()[0], site.getAddress(op));
  else
    writeTile(site, op.getValue(), buffer, site.getAddress(op), site.warp());
  if (op.getFence())
    thread::FenceOp::create(site, thread::Fence::AsyncShared);
  syncTeam(site, warps);
  return site.makeBuffer(op.getPlaceAttr().getBuffers(), site.integer(0), 0);
}

void gemmc::addSharedMemoryPatterns(Patterns &patterns) {
  patterns.add(lowerRead);
  patterns.add(lowerShare);
}
