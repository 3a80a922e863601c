#include "SharedMemory.h"

#include "Arithmetic.h"
#include "Tiles.h"

#include "gemmc/Analysis/Layouts.h"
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

/// The dimensions along which a layout is made of stmatrix's 8 x 8 matrices: that of each thread's
/// pair of elements, and that of the eight groups of lanes.
static std::optional<std::pair<int64_t, int64_t>> findMatrixDims(const Layout &layout) {
  std::optional<int64_t> pairs, groups;
  for (int64_t dim = 0; dim < layout.getRank(); ++dim) {
    ArrayRef<Factor> factors = layout.getFactors(dim);
    if (factors.take_back(2) == ArrayRef<Factor>{{4, 1}, {2}})
      pairs = dim;
    if (factors.take_back(1) == ArrayRef<Factor>{{8, 4}})
      groups = dim;
  }
  return pairs && groups ? std::optional(std::pair(*pairs, *groups)) : std::nullopt;
}

/// Writes by stmatrix, if the layout allows.
static bool writeMatrices(Site &site, Value tile, BufferType buffer, Int address, Int warpInTeam) {
  Layout layout = getLayout(tile);
  std::optional<std::pair<int64_t, int64_t>> dims = findMatrixDims(layout);
  if (!dims || tile::getElementBytes(tile.getType()) != 2 ||
      (buffer.getMinor() != dims->first && buffer.getMinor() != dims->second))
    return false;
  bool transposed = buffer.getMinor() == dims->second;
  int64_t rowDim = transposed ? dims->first : dims->second;

  Registers values = site.get(tile), words;
  SmallVector<Coordinates> corners;
  forEachRun(layout, dims->first, 2, [&](ArrayRef<int64_t> registers, const Coordinates &first) {
    words.push_back(Arithmetic(site).pack(pick(values, registers)).front());
    corners.push_back(first);
  });
  // Lane l gives the address of row l % 8 of matrix l / 8. Groups spaced alike share addresses.
  DenseMap<SmallVector<int64_t>, std::unique_ptr<Addresses>> bySpacing;
  for (size_t first = 0, count = 0; first < words.size(); first += count) {
    count = llvm::bit_floor(std::min<size_t>(words.size() - first, 4));
    SmallVector<int64_t> spacing;
    for (int64_t dim = 0; dim < layout.getRank(); ++dim)
      for (size_t matrix = 0; matrix < count; ++matrix)
        spacing.push_back(corners[first + matrix][dim] - corners[first][dim]);
    std::unique_ptr<Addresses> &addresses = bySpacing[spacing];
    if (!addresses) {
      SmallVector<Int> own;
      for (int64_t dim = 0; dim < layout.getRank(); ++dim) {
        Int shift = site.integer(0);
        for (size_t matrix = 1; matrix < count; ++matrix)
          shift = (site.lane() / 8)
                      .equals(matrix)
                      .select(site.integer(spacing[dim * count + matrix]), shift);
        own.push_back(getThreadPart(site, layout.getDigits(dim), warpInTeam, site.integer(0)) +
                      shift);
      }
      own[rowDim] = own[rowDim] + site.lane() % 8;
      addresses = std::make_unique<Addresses>(site, buffer, address, own);
    }
    thread::StoreMatricesOp::create(site, addresses->at(corners[first]),
                                    ValueRange(words).slice(first, count), transposed);
  }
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

Registers gemmc::loadAndNote(Site &site, Operation *owner, Value address, int64_t bytes) {
  Registers words = site.loadShared(address, bytes);
  Value witness = getWitness(site, owner);
  Value word = bytes < 4 ? arith::ExtUIOp::create(site, site.getI32Type(), words[0]) : words[0];
  site.write(witness, site.read(witness) | word);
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

static Registers lowerRead(ReadOp op, Site &site) {
  auto field = op.getBuffer().getDefiningOp<FieldOp>();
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
      run = Arithmetic(site).unpack(field ? loadAndNote(site, field.getRingOp(), address, bytes)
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
