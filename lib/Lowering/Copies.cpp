// Lowers copies between views and shared memory, by TMA or by threads.

#include "KernelLowering.h"

#include "gemmc/Analysis/Transfers.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::pipe;
using tile::Transfer;

SmallVector<Int> KernelLowering::getIndices(const tile::Access &access) {
  return llvm::map_to_vector(access.indices, [&](Value index) { return getInt(index); });
}

/// Visits this CTA's boxes with their offset in the buffer and their coordinates for TMA.
void KernelLowering::forEachBox(const tile::Access &access, ArrayRef<Int> starts, BufferType buffer,
                                Value map, std::optional<uint64_t> axis,
                                function_ref<void(Int, ValueRange)> visit) {
  auto mapOp = map.getDefiningOp<TensorMapOp>();
  SmallVector<SmallVector<Box>> shares =
      getBoxes(access, buffer, mapOp, axis ? schedule.cluster[*axis] : 1);
  // The shares are evenly spaced.
  Int rank = axis ? getClusterRank(*axis) : gpu.integer(0);
  for (auto [box, next] : llvm::zip_equal(shares[0], shares[shares.size() > 1])) {
    Registers coordinates;
    for (int64_t dim : mapOp.getOrder())
      coordinates.push_back(starts[dim] + rank * (next.viewOffsets[dim] - box.viewOffsets[dim]) +
                            box.viewOffsets[dim]);
    visit(rank * (next.bufferOffset - box.bufferOffset) + box.bufferOffset, coordinates);
  }
}

/// Where vector `number` starts in `buffer`, which is cut into vectors of `width` elements.
static SmallVector<Int> getVectorPlace(BufferType buffer, int64_t width, Int number) {
  int64_t minor = buffer.getMinor(), perRow = buffer.getShape()[minor] / width;
  SmallVector<Int> place(buffer.getRank(), number % perRow * width);
  Int row = number / perRow;
  for (int64_t dim = buffer.getRank() - 1; dim >= 0; --dim) {
    if (dim == minor)
      continue;
    place[dim] = row % buffer.getShape()[dim];
    row = row / buffer.getShape()[dim];
  }
  return place;
}

/// Deals a buffer's vectors out to `threads`, and visits those of thread `number` with their offset
/// in the buffer, and their place and coordinates in the view. The buffer starts at `origin` in the
/// access's tile; none is all zeros.
void KernelLowering::forEachVector(const tile::Access &access, ArrayRef<Int> origin,
                                   BufferType buffer, int64_t width, Int number, int64_t threads,
                                   VectorVisitor visit) {
  SmallVector<const HeldIndex *> held =
      llvm::map_to_vector(access.indices, [&](Value index) { return findHeld(index, buffer); });
  // Where the threads cover whole swizzle patterns, each one's vectors lie a fixed distance apart.
  int64_t perRow = buffer.getShape()[buffer.getMinor()] / width;
  bool isRegular = threads % (perRow * (buffer.getSwizzle() ? 8 : 1)) == 0;
  auto visitVector = [&](Int first, int64_t turn, Value exists = nullptr) {
    SmallVector<Int> place = getVectorPlace(buffer, width, first + turn * threads), inTile = place;
    Int offset = isRegular ? getBufferOffset(gpu, buffer, getVectorPlace(buffer, width, first)) +
                                 turn * threads / perRow * buffer.getPanelBytes()
                           : getBufferOffset(gpu, buffer, place);
    for (auto [coordinate, start] : llvm::zip(inTile, origin))
      coordinate = coordinate + start;
    SmallVector<Value> fetched = llvm::map_to_vector(held, [&](const HeldIndex *index) {
      return index ? Value(fetchHeld(*index, place)) : nullptr;
    });
    gpu.when(exists, [&] {
      SmallVector<Int> starts;
      for (auto [index, start] : llvm::zip_equal(access.indices, fetched))
        starts.push_back(gpu.integer(start ? start : computeAt(index, inTile)));
      SmallVector<Int> coordinates = getCoordinatesAt(access, starts, inTile);
      visit(offset, locate(access, coordinates, SmallVector<int64_t>(coordinates.size(), 0)),
            coordinates);
    });
  };

  // Few enough at a time for a producer's registers. But unrolled, a vector fetches a held index
  // from a fixed register, in a third of the instructions.
  int64_t batch = llvm::any_of(held, [](const HeldIndex *index) { return index; }) ? 16 : 4;
  int64_t vectors = computeProduct(buffer.getShape()) / width;
  int64_t looped = vectors > batch * threads ? vectors / (batch * threads) * batch * threads : 0;
  if (looped > 0)
    gpu.loop(gpu.integer(0), gpu.integer(looped), gpu.integer(batch * threads), {},
             [&](Value first, ValueRange) {
               for (int64_t index = 0; index < batch; ++index)
                 visitVector(number + first, index);
               return Registers();
             });
  for (int64_t first = looped; first < vectors; first += threads)
    visitVector(number + looped, (first - looped) / threads,
                first + threads > vectors ? Value(number < vectors - first) : nullptr);
}

void KernelLowering::copyByThreads(CopyOp op) {
  tile::Access access = op.getAccess();
  BufferType buffer = op.getBuffer().getType();
  int64_t width = getCopyVectorWidth(access, buffer, op.getTransfer());
  int64_t elementBytes = tile::getElementBytes(buffer.getElementType()),
          bytes = width * elementBytes;
  Int base = getInt(op.getBuffer());
  auto copy = [&](Int offset, const GlobalPlace &place, ArrayRef<Int> coordinates) {
    if (op.getTransfer() == Transfer::Staged)
      return gpu.storeShared(base + offset, gpu.loadGlobal(place.address, bytes, place.inside));
    Int valid = gpu.integer(bytes);
    if (width > getVectorWidth(access, buffer.getMinor())) {
      int64_t dim = *access.getViewDim(buffer.getMinor());
      valid = (getSize(access.view, dim) - coordinates[dim]).min(width) * elementBytes;
    }
    // Even a copy of no bytes is given an address inside the view.
    gpu.copyAsync(base + offset, place.inside.select(place.address, plan.getAddress(access.view)),
                  bytes, place.inside.select(valid, gpu.integer(0)));
  };
  // ptxas would hoist the addresses of every copy in an unrolled loop, and spill them. A zero that
  // it cannot see through ties them to the slot.
  Int zero = gpu.integer(0);
  if (role.getRegisters()) {
    Value slot = getInt(op.getBuffer().getDefiningOp<FieldOp>().getSlot());
    zero = gpu.integer(gpu.compute("shr.u32", gpu.getI32Type(), {slot, gpu.integer(5)}));
  }
  Int thread = gpu.integer(warp) * kWarpThreads + lane + zero;
  forEachVector(access, SmallVector<Int>(buffer.getRank(), zero), buffer, width,
                thread % int64_t(llvm::bit_ceil(role.getThreads())), role.getThreads(), copy);
}

void KernelLowering::lower(CopyOp op) {
  if (!op.usesTma())
    return copyByThreads(op);
  Value ctaMask;
  if (op.getTransfer() == Transfer::Multicast) {
    int64_t axis = *op.getAxis(), pattern = 0;
    for (int64_t peer = 0; peer < schedule.cluster[axis]; ++peer)
      pattern |= int64_t(1) << (peer * getClusterStride(axis));
    ctaMask = arith::TruncIOp::create(
        gpu, gpu.getI16Type(),
        arith::ShLIOp::create(gpu, gpu.integer(pattern), getFirstPeer(axis)));
  }
  auto field = op.getBuffer().getDefiningOp<FieldOp>();
  Int barrier = op.getTransfer() == Transfer::Dsm
                    ? expectLanding(op)
                    : getFullBarrier(field.getRingOp(), getInt(field.getSlot()));
  Value map = plan.getTensorMap(op.getMap().getDefiningOp<TensorMapOp>());
  tile::Access access = op.getAccess();
  forEachBox(access, getIndices(access), field.getType(), op.getMap(), op.getAxis(),
             [&](Int offset, ValueRange coordinates) {
               gpu.tmaLoad(getInt(field) + offset, map, coordinates, barrier, ctaMask,
                           op.getEviction());
             });
}

void KernelLowering::lower(PrefetchOp op) {
  tile::Access access = op.getAccess();
  forEachVector(access, {}, op.getBuffer(), getPrefetchWidth(access, op.getBuffer()),
                gpu.integer(warp) * kWarpThreads + lane, role.getThreads(),
                [&](Int, const GlobalPlace &place, ArrayRef<Int>) {
                  gpu.prefetchGlobal(place.address, place.inside);
                });
}

void KernelLowering::lower(StagedStoreOp op) {
  auto staging = op.getStaging().getDefiningOp<StagingOp>();
  int64_t warps = staging.getWarps(), buffers = staging.getBuffers();
  BufferType share = op.getShare();
  // Where any store uses TMA, each commits a group, so that groups and buffers stay in step.
  bool countsGroups = llvm::any_of(staging->getUsers(), [](Operation *user) {
    return cast<StagedStoreOp>(user).getMap() != nullptr;
  });

  waitForReaders(op.getView(), op.getValue());
  gpu.when(op.getWhen() ? Value(getInt(op.getWhen())) : nullptr, [&] {
    Int team = gpu.integer(warp) / warps, warpInTeam = gpu.integer(warp) % warps;
    Int turn = advance(staging, buffers).first;
    Int address = getAddress(staging) + (team * buffers + turn) * int64_t(staging.getBytes());
    if (countsGroups)
      gpu.waitUntilStoresRead(buffers - 1);
    syncTeam(warps);
    writeTile(op.getValue(), share, address, warpInTeam);
    if (op.getMap())
      gpu.fenceAsyncProxy();
    syncTeam(warps);

    tile::Access access = op.getAccess();
    access.shape.assign(share.getShape().begin(), share.getShape().end());
    SmallVector<Int> origin;
    for (int64_t dim = 0; dim < share.getRank(); ++dim)
      origin.push_back(
          getThreadPart(getLayout(op.getValue()).getDigits(dim), team * warps, gpu.integer(0)));
    SmallVector<Int> starts = getCoordinatesAt(access, origin);
    Int usesTma = gpu.integer(op.getMap() ? 1 : 0, /*bits=*/1);
    if (std::optional<uint64_t> dim = access.untilDim) {
      int64_t side = access.along[*dim] < 0 ? 1 : access.shape[access.along[*dim]];
      usesTma = usesTma & (starts[*dim] + (side - 1) < getInt(access.until));
    }
    gpu.when(usesTma ^ 1, [&] {
      int64_t width = getVectorWidth(access, share.getMinor());
      int64_t bytes = width * tile::getElementBytes(share.getElementType());
      forEachVector(access, origin, share, width, warpInTeam * kWarpThreads + lane,
                    warps * kWarpThreads, [&](Int offset, const GlobalPlace &place, ArrayRef<Int>) {
                      gpu.storeGlobal(place.address, gpu.loadShared(address + offset, bytes),
                                      place.inside);
                    });
    });
    if (!countsGroups)
      return;
    gpu.when(warpInTeam.equals(0) & gpu.elect(), [&] {
      gpu.when(usesTma, [&] {
        forEachBox(access, starts, share, op.getMap(), std::nullopt,
                   [&](Int offset, ValueRange coordinates) {
                     gpu.tmaStore(plan.getTensorMap(op.getMap().getDefiningOp<TensorMapOp>()),
                                  coordinates, address + offset, op.getEviction(), op.getAdds());
                   });
      });
      gpu.commitStores();
    });
  });
}
