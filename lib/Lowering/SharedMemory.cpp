// Lowers the movement of tiles between registers and shared memory.

#include "KernelLowering.h"

#include "gemmc/Analysis/Scalars.h"

#include <numeric>

using namespace gemmc;
using namespace gemmc::pipe;

/// Named barrier 0 is the whole CTA's.
static constexpr int64_t kConsumerBarrier = 1;

Int gemmc::getBufferOffset(Gpu &gpu, BufferType buffer, ArrayRef<Int> coordinates) {
  Int row = gpu.integer(0);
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
  Addresses(Gpu &gpu, BufferType buffer, Int base, ArrayRef<Int> own)
      : gpu(gpu), buffer(buffer), base(base), own(own) {}

  Int at(ArrayRef<int64_t> offsets) {
    SmallVector<int64_t> inPattern;
    SmallVector<Int> repeats, varying;
    for (auto [dim, offset] : llvm::enumerate(offsets)) {
      int64_t elementBytes = tile::getElementBytes(buffer.getElementType());
      int64_t period = buffer.getSwizzle() == 0            ? 1
                       : int64_t(dim) == buffer.getMinor() ? buffer.getSwizzle() / elementBytes
                                                           : 8;
      inPattern.push_back(offset % period);
      repeats.push_back(gpu.integer(offset - offset % period));
    }
    Value &start = starts[inPattern];
    if (!start) {
      for (auto [coordinate, offset] : llvm::zip_equal(own, inPattern))
        varying.push_back(coordinate + offset);
      start = base + getBufferOffset(gpu, buffer, varying);
    }
    return gpu.integer(start) + getBufferOffset(gpu, buffer, repeats);
  }

private:
  Gpu &gpu;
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

Registers KernelLowering::getBuffer(int64_t offset, Int index, int64_t stride) {
  return {index * stride + shared + offset, index * (stride / 16) + sharedDescriptor + offset / 16};
}

Int KernelLowering::getBarrier(Operation *owner, Int index) {
  return index * kBarrierBytes + (gpu.integer(shared) + memory.at(owner).barrierOffset);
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

bool KernelLowering::writeMatrices(Value tile, BufferType buffer, Int address, Int warpInTeam) {
  Layout layout = getLayout(tile);
  std::optional<std::pair<int64_t, int64_t>> dims = findMatrixDims(layout);
  if (!dims || tile::getElementBytes(tile.getType()) != 2 ||
      (buffer.getMinor() != dims->first && buffer.getMinor() != dims->second))
    return false;
  bool transposed = buffer.getMinor() == dims->second;
  int64_t rowDim = transposed ? dims->first : dims->second;

  Registers values = get(tile), words;
  SmallVector<Coordinates> corners;
  forEachRun(layout, dims->first, 2, [&](ArrayRef<int64_t> registers, const Coordinates &first) {
    words.push_back(arithmetic.pack(pick(values, registers)).front());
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
        Int shift = gpu.integer(0);
        for (size_t matrix = 1; matrix < count; ++matrix)
          shift = (gpu.integer(lane) / 8)
                      .equals(matrix)
                      .select(gpu.integer(spacing[dim * count + matrix]), shift);
        own.push_back(getThreadPart(layout.getDigits(dim), warpInTeam, gpu.integer(0)) + shift);
      }
      own[rowDim] = own[rowDim] + gpu.integer(lane) % 8;
      addresses = std::make_unique<Addresses>(gpu, buffer, address, own);
    }
    gpu.storeMatrices(addresses->at(corners[first]), ValueRange(words).slice(first, count),
                      transposed);
  }
  return true;
}

void KernelLowering::writeTile(Value tile, BufferType buffer, Int address, Int warpInTeam) {
  Layout layout = getLayout(tile);
  auto write = [&] {
    if (writeMatrices(tile, buffer, address, warpInTeam))
      return;
    SmallVector<Int> own;
    for (int64_t dim = 0; dim < layout.getRank(); ++dim)
      own.push_back(getThreadPart(layout.getDigits(dim), warpInTeam, gpu.integer(lane)));
    Addresses addresses(gpu, buffer, address, own);
    Registers values = get(tile);
    forEachRun(layout, buffer.getMinor(), getRunWidth(layout, buffer),
               [&](ArrayRef<int64_t> registers, const Coordinates &first) {
                 gpu.storeShared(addresses.at(first), arithmetic.pack(pick(values, registers)));
               });
  };
  gpu.when(holdsFirstCopy(layout), write);
}

Value KernelLowering::getLoadWitness(Operation *owner) {
  Value &witness = loadWitnesses[owner];
  return witness = witness ? witness : makeVariable(gpu.getI32Type(), /*zeroed=*/true);
}

Registers KernelLowering::loadShared(Operation *owner, Value address, int64_t bytes) {
  Registers words = gpu.loadShared(address, bytes);
  if (!owner)
    return words;
  Type i32 = gpu.getI32Type();
  Value witness = getLoadWitness(owner);
  Value word = bytes < 4 ? arith::ExtUIOp::create(gpu, i32, words[0]) : words[0];
  LLVM::StoreOp::create(gpu, gpu.integer(LLVM::LoadOp::create(gpu, i32, witness)) | word, witness);
  return words;
}

// An mbarrier arrive can overtake earlier shared loads, and the copy that it allows then overwrites
// what they have yet to read. A proxy fence would also wait for every global store.
Int KernelLowering::getLaneAfterLoads(Operation *owner) {
  Type i32 = gpu.getI32Type();
  Value witness = getLoadWitness(owner);
  Value atMostLane = gpu.compute("min.u32", i32, {LLVM::LoadOp::create(gpu, i32, witness), lane});
  LLVM::StoreOp::create(gpu, gpu.integer(0), witness);
  return gpu.integer(lane).within(atMostLane).select(gpu.integer(kWarpThreads), lane);
}

void KernelLowering::lower(ReadOp op) {
  auto field = op.getBuffer().getDefiningOp<FieldOp>();
  Operation *ring = field ? field.getRingOp() : nullptr;
  BufferType buffer = op.getBuffer().getType();
  Layout layout = getLayout(op);
  ArrayRef<int64_t> blocks = op.getBlock();
  SmallVector<Int> starts;
  SmallVector<int64_t> granules;
  for (auto [dim, offset] : llvm::enumerate(op.getOffsets())) {
    auto [start, granule] =
        getBlockedStart(layout, dim, getInt(offset), getDivisor(offset), blocks[dim]);
    starts.push_back(start);
    granules.push_back(granule);
  }
  int64_t minor = buffer.getMinor();
  int64_t width = blocks[minor] == 1
                      ? std::gcd(getRunWidth(layout, buffer), getDivisor(op.getOffsets()[minor]))
                      : 1;
  bool isBlocked = llvm::any_of(blocks, [](int64_t block) { return block != 1; });
  Int base = getInt(op.getBuffer());
  Addresses addresses(gpu, buffer, base, starts);
  auto locateBlock = [&](ArrayRef<int64_t> offsets) {
    SmallVector<Int> place;
    for (auto [start, offset, block] : llvm::zip_equal(starts, offsets, blocks))
      place.push_back((start + offset) / block);
    return base + getBufferOffset(gpu, buffer, place);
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
      run = arithmetic.unpack(
          loadShared(ring, address, width * tile::getElementBytes(op.getType())), op.getType());
    }
    for (auto [index, value] : llvm::zip_equal(registers, run))
      results[index] = value;
  });
  define(op, results);
}

void KernelLowering::syncTeam(int64_t warps) {
  if (warps == 1)
    return gpu.syncWarp();
  Int barrier = warps == role.getWarps() ? gpu.integer(kConsumerBarrier)
                                         : gpu.integer(warp) / warps + (kConsumerBarrier + 1);
  gpu.syncThreads(barrier, warps * kWarpThreads);
}

void KernelLowering::lower(ShareOp op) {
  // The first meeting lets every thread finish with the buffer's previous tile.
  syncTeam(role.getWarps());
  BufferType buffer = op.getType();
  if (ArrayRef<int64_t> shape = op.getValue().getType().getShape(); shape != buffer.getShape())
    buffer = BufferType::get(gpu.getContext(), shape, buffer.getElementType(), shape.size() - 1, 0);
  writeTile(op.getValue(), buffer, getAddress(op), gpu.integer(warp));
  if (llvm::any_of(op->getUsers(), llvm::IsaPred<MmaStartOp>))
    gpu.fenceAsyncProxy();
  syncTeam(role.getWarps());
  define(op, getBuffer(memory.at(op).offset, gpu.integer(0), 0));
}
