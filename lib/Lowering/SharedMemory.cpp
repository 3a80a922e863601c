#include "SharedMemory.h"

#include "Arithmetic.h"
#include "Tiles.h"

#include "gemmc/Analysis/Layouts.h"
#include "gemmc/Analysis/Operands.h"
#include "gemmc/Analysis/Scalars.h"

#include "llvm/ADT/SetVector.h"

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

/// The bits that may be set in a thread's coordinate, from the arithmetic that made it.
static uint32_t getPossibleBits(Value value) {
  if (std::optional<int64_t> known = getConstantIntValue(value))
    return *known;
  Operation *op = value.getDefiningOp();
  if (auto select = dyn_cast_or_null<arith::SelectOp>(op))
    return getPossibleBits(select.getTrueValue()) | getPossibleBits(select.getFalseValue());
  if (isa_and_nonnull<arith::AddIOp>(op)) {
    uint32_t a = getPossibleBits(op->getOperand(0)), b = getPossibleBits(op->getOperand(1));
    return (a & b) == 0 ? a | b : ~0U;
  }
  if (!isa_and_nonnull<arith::MulIOp, arith::DivUIOp, arith::RemUIOp>(op))
    return ~0U;
  uint32_t bits = getPossibleBits(op->getOperand(0));
  auto by = uint32_t(getConstantIntValue(op->getOperand(1)).value_or(0));
  if (!llvm::isPowerOf2_32(by))
    return ~0U;
  return isa<arith::MulIOp>(op) ? bits * by : isa<arith::DivUIOp>(op) ? bits / by : bits % by;
}

namespace {
/// Addresses in a buffer at a thread's own coordinates plus constants. Whole repeats of the swizzle
/// pattern become constant offsets, so a tile needs only a few addresses.
class Addresses {
public:
  /// With `staysInChunks`, a thread's coordinate and a constant never carry into the next 16 bytes,
  /// which the swizzle moves together. Steps within those are then constant offsets too.
  Addresses(Site &site, BufferType buffer, Int base, ArrayRef<Int> own, ArrayRef<int64_t> origin,
            bool staysInChunks = false)
      : site(site), buffer(buffer), base(base), own(own), origin(origin),
        staysInChunks(staysInChunks) {}

  Int at(ArrayRef<int64_t> offsets) {
    SmallVector<int64_t> inPattern;
    SmallVector<Int> repeats;
    for (auto [dim, relative] : llvm::enumerate(offsets)) {
      int64_t offset = relative + (origin.empty() ? 0 : origin[dim]);
      int64_t elementBytes = tile::getElementBytes(buffer.getElementType());
      int64_t period = buffer.getSwizzle() == 0            ? 1
                       : int64_t(dim) == buffer.getMinor() ? buffer.getSwizzle() / elementBytes
                                                           : 8;
      int64_t chunk = staysInChunks && int64_t(dim) == buffer.getMinor() ? 16 / elementBytes : 1;
      inPattern.push_back(offset % period / chunk * chunk);
      repeats.push_back(site.integer(offset - inPattern.back()));
    }
    return getStart(inPattern) + getBufferOffset(site, buffer, repeats);
  }

private:
  Int getStart(const SmallVector<int64_t> &inPattern) {
    if (Value known = starts.lookup(inPattern))
      return site.integer(known);
    SmallVector<Int> offsets, sums;
    bool isApart = true;
    for (auto [coordinate, offset] : llvm::zip_equal(own, inPattern)) {
      isApart &= (getPossibleBits(coordinate) & offset) == 0;
      offsets.push_back(site.integer(offset));
      sums.push_back(coordinate + offset);
    }
    // ptxas would keep each start in a register for the whole loop, and a converter has few. A
    // swizzle is linear in the bits, so one start gives the others by an XOR.
    bool flips = isApart && buffer.getSwizzle() != 0 && buffer.getRank() == 2 &&
                 site.getRole().isConverter();
    Int start =
        flips ? (base + getBufferOffset(site, buffer, own)) ^ getBufferOffset(site, buffer, offsets)
              : base + getBufferOffset(site, buffer, sums);
    starts[inPattern] = start;
    return start;
  }

  Site &site;
  BufferType buffer;
  Int base;
  SmallVector<Int> own;
  /// Added to every offset; none is all zeros.
  Coordinates origin;
  bool staysInChunks;
  DenseMap<SmallVector<int64_t>, Value> starts;
};
} // namespace

/// Whether no digit of a coordinate along the buffer's rows straddles the bound of 16 bytes.
static bool staysInChunks(const Layout &layout, BufferType buffer) {
  int64_t chunk = 16 / tile::getElementBytes(buffer.getElementType());
  return llvm::all_of(layout.getDigits(buffer.getMinor()), [&](Digit digit) {
    int64_t end = digit.step * digit.size;
    return digit.step % chunk == 0 || chunk % end == 0 ||
           (chunk % digit.step == 0 && end % chunk == 0);
  });
}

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
                    ArrayRef<int64_t> origin,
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
    bool isPlain = endsWith(layout, minor, fours, 4 / bytes) && endsWith(layout, dim, eights, run);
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
                            ArrayRef<int64_t> origin,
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
      own[rowDim] = own[rowDim] + (!transposed ? row * run
                                   : run > 2   ? row / 2 * run + row % 2
                                               : row);
      addresses = std::make_unique<Addresses>(site, buffer, base, own, origin);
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
static bool writeMatrices(Site &site, Value tile, BufferType buffer, Int address, Int warpInTeam,
                          ArrayRef<int64_t> origin) {
  Layout layout = getLayout(tile);
  std::optional<Matrices> matrices = Matrices::find(layout, buffer);
  if (!matrices)
    return false;
  Registers values = site.get(tile), words;
  for (ArrayRef<int64_t> registers : matrices->registers)
    words.push_back(Arithmetic(site).pack(pick(values, registers)).front());
  matrices->forEachGroup(site, buffer, address, getWarpParts(site, layout, warpInTeam), origin,
                         [&](Int rows, size_t first, size_t count) {
                           thread::StoreMatricesOp::create(site, rows,
                                                           ValueRange(words).slice(first, count),
                                                           matrices->transposed);
                         });
  return true;
}

void gemmc::writeTile(Site &site, Value tile, BufferType buffer, Int address, Int warpInTeam,
                      ArrayRef<int64_t> origin) {
  Layout layout = getLayout(tile);
  auto write = [&] {
    if (writeMatrices(site, tile, buffer, address, warpInTeam, origin))
      return;
    SmallVector<Int> own;
    for (int64_t dim = 0; dim < layout.getRank(); ++dim)
      own.push_back(getThreadPart(site, layout.getDigits(dim), warpInTeam, site.lane()));
    Addresses addresses(site, buffer, address, own, origin);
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

/// Whether all that comes of `read` is written before its slot is released, as in a converter.
static bool isWrittenBeforeRelease(ReadOp read, Value slot) {
  auto release = llvm::find_if(slot.getUsers(), llvm::IsaPred<ReleaseOp>);
  if (release == slot.getUsers().end() || release->getBlock() != read->getBlock())
    return false;
  SetVector<Operation *> users(read->user_begin(), read->user_end());
  for (size_t next = 0; next < users.size(); ++next) {
    Operation *user = users[next];
    if (user->getBlock() != read->getBlock() || isYield(user) ||
        !(isa<WriteOp>(user) ? user->isBeforeInBlock(*release) : isPure(user)))
      return false;
    users.insert_range(user->getUsers());
  }
  return true;
}

/// The ring whose release must wait for this read. There is none if only MMAs that borrow the same
/// slot use the tile: they have it before they start, and end before the release. Nor is there if
/// the release follows stores that need the tile.
static Operation *findWaitingRing(ReadOp op) {
  auto field = op.getBuffer().getDefiningOp<FieldOp>();
  auto borrowsSlot = [&](MmaStartOp mma) {
    auto other = mma.getColumnOperand().get().getDefiningOp<FieldOp>();
    return other && other.getSlot() == field.getSlot();
  };
  if (!field || feedsOnlyPackedOperands(op, borrowsSlot) ||
      isWrittenBeforeRelease(op, field.getSlot()))
    return nullptr;
  return field.getRingOp();
}

/// Adds a read's variable offsets to `starts`, and gives its constant ones. Kept apart from the
/// swizzle, those let the reads of a buffer's parts share their addresses.
static Coordinates splitOffsets(ReadOp op, Site &site, MutableArrayRef<Int> starts) {
  Coordinates origin;
  for (auto [start, offset] : llvm::zip_equal(starts, op.getOffsets())) {
    std::optional<int64_t> known = getConstantIntValue(offset);
    origin.push_back(known.value_or(0));
    start = known ? start : start + site.getInt(offset);
  }
  return origin;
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
  Coordinates origin = splitOffsets(op, site, starts);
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
  matrices->forEachGroup(site, buffer, site.getBuffer(op.getBuffer()).address, starts, origin,
                         load);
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
  for (auto [dim, granule] : llvm::enumerate(granules))
    starts.push_back(getThreadPart(site, layout, dim, granule));
  Coordinates origin = splitOffsets(op, site, starts);
  int64_t minor = buffer.getMinor();
  int64_t width = blocks[minor] == 1
                      ? std::gcd(getRunWidth(layout, buffer), getDivisor(op.getOffsets()[minor]))
                      : 1;
  bool isBlocked = llvm::any_of(blocks, [](int64_t block) { return block != 1; });
  Int base = site.getBuffer(op.getBuffer()).address;
  bool startsAligned =
      getDivisor(op.getOffsets()[minor]) * tile::getElementBytes(op.getType()) % 16 == 0;
  Addresses addresses(site, buffer, base, starts, origin,
                      startsAligned && staysInChunks(layout, buffer));
  auto locateBlock = [&](ArrayRef<int64_t> offsets) {
    SmallVector<Int> place;
    for (auto [start, first, offset, block] : llvm::zip_equal(starts, origin, offsets, blocks))
      place.push_back((start + (first + offset)) / block);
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
  Int barrier = warps == getConsumerWarps(site.getRole())
                    ? site.integer(kConsumerBarrier)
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

static void lowerWrite(WriteOp op, Site &site) {
  writeTile(site, op.getValue(), op.getBuffer().getType(), site.getBuffer(op.getBuffer()).address,
            site.warp(), op.getOffsets());
}

void gemmc::addSharedMemoryPatterns(Patterns &patterns) {
  patterns.add(lowerWrite);
  patterns.add(lowerRead);
  patterns.add(lowerShare);
}
