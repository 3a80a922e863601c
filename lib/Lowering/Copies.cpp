// Lowers copies between views and shared memory, by TMA or by threads.

#include "Gathers.h"
#include "GlobalMemory.h"
#include "Rings.h"
#include "SharedMemory.h"
#include "Tiles.h"

#include "gemmc/Analysis/Transfers.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::pipe;
using tile::Transfer;

/// Visits this CTA's boxes with their offset in the buffer and their coordinates for TMA, where the
/// buffer starts at `starts` in the view. With no `starts`, there are no coordinates.
static void forEachBox(Site &site, const tile::Access &access, ArrayRef<Int> starts,
                       BufferType buffer, TensorMapOp map, std::optional<uint64_t> axis,
                       function_ref<void(Int, ValueRange)> visit) {
  SmallVector<SmallVector<Box>> boxesByRank =
      getBoxes(access, buffer, map, axis ? site.kernel.schedule.cluster[*axis] : 1);
  // The CTAs' boxes are evenly spaced.
  Int rank = axis ? site.getClusterRank(*axis) : site.integer(0);
  for (auto [box, next] : llvm::zip_equal(boxesByRank[0], boxesByRank[boxesByRank.size() > 1])) {
    Registers coordinates;
    for (int64_t dim : map.getOrder().take_front(starts.size()))
      coordinates.push_back(starts[dim] + rank * (next.viewOffsets[dim] - box.viewOffsets[dim]) +
                            box.viewOffsets[dim]);
    visit(rank * (next.bufferOffset - box.bufferOffset) + box.bufferOffset, coordinates);
  }
}

/// Null for L2's usual one.
static Value makeCachePolicy(Site &site, std::optional<tile::Eviction> eviction) {
  if (eviction.value_or(tile::Eviction::Normal) == tile::Eviction::Normal)
    return nullptr;
  return site.compute("createpolicy.fractional.L2::evict_" + stringifyEnum(*eviction) + ".b64",
                      site.getI64Type(), {});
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
static void forEachVector(Site &site, const tile::Access &access, ArrayRef<Int> origin,
                          BufferType buffer, int64_t width, Int number, int64_t threads,
                          function_ref<void(Int, const GlobalPlace &, ArrayRef<Int>)> visit) {
  SmallVector<HoldOp> held = llvm::map_to_vector(
      access.indices, [](Value index) { return index.getDefiningOp<HoldOp>(); });
  // Where the threads cover whole swizzle patterns, each one's vectors lie a fixed distance apart.
  int64_t perRow = buffer.getShape()[buffer.getMinor()] / width;
  bool isRegular = threads % (perRow * (buffer.getSwizzle() ? 8 : 1)) == 0;
  auto visitVector = [&](Int first, int64_t turn, Value exists = nullptr) {
    SmallVector<Int> place = getVectorPlace(buffer, width, first + turn * threads), inTile = place;
    Int offset = isRegular ? getBufferOffset(site, buffer, getVectorPlace(buffer, width, first)) +
                                 turn * threads / perRow * buffer.getPanelBytes()
                           : getBufferOffset(site, buffer, place);
    for (auto [coordinate, start] : llvm::zip(inTile, origin))
      coordinate = coordinate + start;
    SmallVector<Value> fetched = llvm::map_to_vector(
        held, [&](HoldOp hold) { return hold ? Value(fetchHeld(site, hold, place)) : nullptr; });
    site.when(exists, [&] {
      SmallVector<Int> starts;
      for (auto [index, start] : llvm::zip_equal(access.indices, fetched))
        starts.push_back(site.integer(start ? start : computeAt(site, index, inTile)));
      SmallVector<Int> coordinates = getCoordinatesAt(access, starts, inTile);
      visit(offset, locate(site, access, coordinates), coordinates);
    });
  };

  // Few enough at a time for a producer's registers. But unrolled, a vector fetches a held index
  // from a fixed register, in a third of the instructions.
  int64_t batch = llvm::any_of(held, [](HoldOp hold) { return hold; }) ? 16 : 4;
  int64_t vectors = computeProduct(buffer.getShape()) / width;
  int64_t looped = vectors > batch * threads ? vectors / (batch * threads) * batch * threads : 0;
  if (looped > 0)
    site.loop(looped, batch * threads, [&](Int first) {
      for (int64_t index = 0; index < batch; ++index)
        visitVector(number + first, index);
    });
  for (int64_t first = looped; first < vectors; first += threads)
    visitVector(number + looped, (first - looped) / threads,
                first + threads > vectors ? Value(number < vectors - first) : nullptr);
}

static void copyByThreads(CopyOp op, Site &site) {
  tile::Access access = op.getAccess();
  BufferType buffer = op.getBuffer().getType();
  int64_t width = getCopyVectorWidth(access, buffer, op.getTransfer());
  int64_t elementBytes = tile::getElementBytes(buffer.getElementType()),
          bytes = width * elementBytes;
  Buffer target = site.getBuffer(op.getBuffer());
  auto copy = [&](Int offset, const GlobalPlace &place, ArrayRef<Int> coordinates) {
    if (op.getTransfer() == Transfer::Staged) {
      Int address = target.address + offset;
      thread::StoreSharedOp::create(site, address,
                                    site.loadGlobal(place.address, bytes, place.inside));
      return;
    }
    Int valid = site.integer(bytes);
    if (width > getVectorWidth(access, buffer.getMinor())) {
      int64_t dim = *access.getViewDim(buffer.getMinor());
      valid = (getSize(site, access.view, dim) - coordinates[dim]).min(width) * elementBytes;
    }
    // Even a copy of no bytes is given an address inside the view.
    Int address = target.address + offset;
    Int source = place.inside.select(place.address, site.kernel.plan.getAddress(access.view));
    thread::CopyAsyncOp::create(site, address, source, place.inside.select(valid, site.integer(0)),
                                bytes);
  };
  // A ring has at most 32 slots, so this is a zero that ptxas cannot see through.
  Int zero = site.integer(0);
  if (op.getTiedToSlot())
    zero = site.integer(site.compute("shr.u32", site.getI32Type(), {target.slot, site.integer(5)}));
  Int number = site.thread() + zero;
  uint64_t threads = site.getRole().getThreads();
  forEachVector(site, access, SmallVector<Int>(buffer.getRank(), zero), buffer, width,
                number % int64_t(llvm::bit_ceil(threads)), threads, copy);
}

static void lowerCopy(CopyOp op, Site &site) {
  if (!op.usesTma())
    return copyByThreads(op, site);
  std::optional<uint64_t> axis = op.getAxis();
  int64_t ctas = axis ? site.kernel.schedule.cluster[*axis] : 1;
  Value ctaMask;
  if (op.getTransfer() == Transfer::Multicast) {
    int64_t pattern = 0;
    for (int64_t rank = 0; rank < ctas; ++rank)
      pattern |= int64_t(1) << (rank * site.getClusterStride(*axis));
    ctaMask = arith::TruncIOp::create(
        site, site.getI16Type(),
        arith::ShLIOp::create(site, site.integer(pattern), site.getFirstInLine(*axis)));
  }
  FieldOp field = op.getField();
  Buffer buffer = site.getBuffer(field);
  bool isForwarded = op.getTransfer() == Transfer::Dsm;
  Int barrier = isForwarded ? getLandingBarrier(site, field, buffer.slot)
                            : getFullBarrier(site, field.getRingOp(), buffer.slot);
  if (isForwarded)
    thread::BarrierExpectOp::create(site, barrier, field.getType().getBytes() / ctas,
                                    /*arrives=*/true);
  auto map = op.getMap().getDefiningOp<TensorMapOp>();
  SmallVector<Int> starts =
      llvm::map_to_vector(op.getIndices(), [&](Value index) { return site.getInt(index); });
  forEachBox(site, op.getAccess(), starts, field.getType(), map, axis,
             [&](Int offset, ValueRange coordinates) {
               Int address = buffer.address + offset;
               thread::TmaLoadOp::create(site, address, site.kernel.plan.getTensorMap(map),
                                         coordinates, barrier, ctaMask,
                                         makeCachePolicy(site, op.getEviction()));
             });
}

static void lowerForward(ForwardOp op, Site &site) {
  FieldOp field = op.getField();
  RingOp ring = field.getRingOp();
  Buffer buffer = site.getBuffer(field);
  // One bit for each slot: the parity of its next landing.
  Value variable = site.getVariable(ring, "landings", site.getI32Type(), field.getIndex());
  Int parities = site.read(variable), landing = getLandingBarrier(site, field, buffer.slot);
  thread::BarrierWaitOp::create(
      site, landing, site.integer(arith::ShRUIOp::create(site, parities, buffer.slot)) & 1);
  site.write(variable, parities ^ Value(arith::ShLIOp::create(site, site.integer(1), buffer.slot)));

  CopyOp fill = ring.getFills()[field.getIndex()];
  auto map = fill.getMap().getDefiningOp<TensorMapOp>();
  int64_t axis = *fill.getAxis(), ctas = site.kernel.schedule.cluster[axis];
  int64_t boxBytes =
      computeProduct(map.getBox()) * tile::getElementBytes(field.getType().getElementType());
  for (int64_t distance = 1; distance < ctas; ++distance) {
    Int rank = site.getFirstInLine(axis) +
               (site.getClusterRank(axis) + distance) % ctas * site.getClusterStride(axis);
    forEachBox(site, fill.getAccess(), {}, field.getType(), map, axis, [&](Int offset, ValueRange) {
      Int source = buffer.address + offset, full = getFullBarrier(site, ring, buffer.slot);
      Value destination = thread::MapAddressOp::create(site, source, rank);
      thread::CopyRemoteOp::create(site, destination, source,
                                   thread::MapAddressOp::create(site, full, rank), boxBytes);
    });
  }
}

static void lowerFlush(FlushOp, Site &site) {
  if (site.getRole().isConsumer())
    thread::TmaWaitOp::create(site, /*pending=*/0, /*only_reads=*/true);
  else
    thread::WaitCopiesOp::create(site);
}

static void lowerPrefetch(PrefetchOp op, Site &site) {
  tile::Access access = op.getAccess();
  Int sink = site.getAddress(op) + site.lane() * 4;
  forEachVector(site, access, {}, op.getBuffer(), getPrefetchWidth(access, op.getBuffer()),
                site.thread(), site.getRole().getThreads(),
                [&](Int, const GlobalPlace &place, ArrayRef<Int>) {
                  Int aligned = place.address & int64_t(-4);
                  thread::TouchOp::create(site, sink, aligned, place.inside);
                });
}

static void lowerStagedStore(StagedStoreOp op, Site &site) {
  auto staging = op.getStaging().getDefiningOp<StagingOp>();
  int64_t warps = staging.getWarps(), buffers = staging.getBuffers();
  BufferType share = op.getShare();
  // Where any store uses TMA, each commits a group, so that groups and buffers stay in step.
  bool countsGroups = llvm::any_of(staging->getUsers(), [](Operation *user) {
    return cast<StagedStoreOp>(user).getMap() != nullptr;
  });

  site.when(op.getWhen() ? Value(site.getInt(op.getWhen())) : nullptr, [&] {
    Int team = site.warp() / warps, warpInTeam = site.warp() % warps;
    Int turn = site.advance(staging, buffers).first;
    Int address = site.getAddress(staging) + (team * buffers + turn) * int64_t(staging.getBytes());
    if (countsGroups)
      thread::TmaWaitOp::create(site, buffers - 1, /*only_reads=*/true);
    syncTeam(site, warps);
    writeTile(site, op.getValue(), share, address, warpInTeam);
    if (op.getMap())
      thread::FenceOp::create(site, thread::Fence::AsyncShared);
    syncTeam(site, warps);

    tile::Access access = op.getAccess();
    access.shape.assign(share.getShape().begin(), share.getShape().end());
    SmallVector<Int> origin;
    for (int64_t dim = 0; dim < share.getRank(); ++dim)
      origin.push_back(getThreadPart(site, getLayout(op.getValue()).getDigits(dim), team * warps,
                                     site.integer(0)));
    SmallVector<Int> starts = getCoordinatesAt(site, access, origin);
    Int usesTma = site.integer(op.getMap() ? 1 : 0, /*bits=*/1);
    if (std::optional<uint64_t> dim = access.untilDim) {
      int64_t side = access.along[*dim] < 0 ? 1 : access.shape[access.along[*dim]];
      usesTma = usesTma & (starts[*dim] + (side - 1) < site.getInt(access.until));
    }
    site.when(usesTma ^ 1, [&] {
      int64_t width = getVectorWidth(access, share.getMinor());
      int64_t bytes = width * tile::getElementBytes(share.getElementType());
      forEachVector(site, access, origin, share, width, warpInTeam * kWarpThreads + site.lane(),
                    warps * kWarpThreads, [&](Int offset, const GlobalPlace &place, ArrayRef<Int>) {
                      thread::StoreGlobalOp::create(site, place.address, place.inside,
                                                    site.loadShared(address + offset, bytes));
                    });
    });
    if (!countsGroups)
      return;
    site.when(warpInTeam.equals(0) & site.elect(), [&] {
      site.when(usesTma, [&] {
        auto map = op.getMap().getDefiningOp<TensorMapOp>();
        forEachBox(site, access, starts, share, map, std::nullopt,
                   [&](Int offset, ValueRange coordinates) {
                     Int source = address + offset;
                     thread::TmaStoreOp::create(
                         site, source, site.kernel.plan.getTensorMap(map), coordinates,
                         makeCachePolicy(site, op.getEviction()), op.getAdds());
                   });
      });
      thread::TmaCommitOp::create(site);
    });
  });
}

void gemmc::addCopyPatterns(Patterns &patterns) {
  patterns.add(lowerCopy);
  patterns.add(lowerForward);
  patterns.add(lowerFlush);
  patterns.add(lowerPrefetch);
  patterns.add(lowerStagedStore);
}
