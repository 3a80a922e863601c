// Lowers rings to mbarriers. Each role counts its own way round each ring, and a slot is its index.

#include "KernelLowering.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::pipe;
using tile::Transfer;

/// Whether `role` fills any field of `ring` by `transfer`.
static bool fillsBy(RoleOp role, RingOp ring, Transfer transfer) {
  bool found = false;
  role.walk([&](CopyOp copy) {
    found |= copy.getTransfer() == transfer &&
             copy.getBuffer().getDefiningOp<FieldOp>().getRingOp() == ring;
  });
  return found;
}

/// TMA reports its own bytes, so a producer that uses nothing else can arrive as it announces them.
static bool arrivesOnAcquire(RoleOp role, RingOp ring) {
  return role.getThreads() == 1 && !fillsBy(role, ring, Transfer::CpAsync) &&
         !fillsBy(role, ring, Transfer::Staged);
}

/// A ring's full barriers come first, and then its empty ones. Any other takes one arrival.
void KernelLowering::initialize(const Allocation &allocation) {
  SmallVector<int64_t> arrivals;
  if (auto ring = dyn_cast<RingOp>(allocation.owner)) {
    arrivals.append(*ring.getDepth(), *ring.getFullArrivals());
    arrivals.append(*ring.getDepth(), *ring.getEmptyArrivals());
  }
  arrivals.resize(allocation.barriers, 1);
  for (auto [index, count] : llvm::enumerate(arrivals))
    gpu.initBarrier(getBarrier(allocation.owner, gpu.integer(int64_t(index))), count);
}

void KernelLowering::lower(AcquireOp op) {
  RingOp ring = op.getRingOp();
  auto [slot, parity] = advance(ring, *ring.getDepth());
  // A new barrier counts as having finished the phase before its first, so the first round passes.
  gpu.waitBarrier(getEmptyBarrier(ring, slot), parity ^ 1);
  // What is forwarded lands on a barrier of its own, and the forwarder then arrives for the role.
  int64_t forwarded = getForwardedBytes(ring), bytes = *op.getBytes() - forwarded;
  bool arrives = arrivesOnAcquire(role, ring) && forwarded == 0;
  if (arrives || bytes > 0)
    gpu.expectBytes(getFullBarrier(ring, slot), bytes, arrives);
  define(op, {slot});
}

void KernelLowering::lower(PublishOp op) {
  RingOp ring = op.getRingOp();
  if (arrivesOnAcquire(role, ring))
    return;
  Int barrier = getFullBarrier(ring, getInt(op.getSlot()));
  bool isAsync = fillsBy(role, ring, Transfer::CpAsync);
  bool onlyAsync = isAsync && !fillsBy(role, ring, Transfer::Staged);
  if (isAsync)
    gpu.arriveAfterCopies(barrier, /*counted=*/onlyAsync);
  if (!onlyAsync)
    gpu.arrive(barrier, gpu.integer(1, /*bits=*/1));
}

void KernelLowering::lower(WaitOp op) {
  RingOp ring = op.getRingOp();
  auto [slot, parity] = advance(ring, *ring.getDepth());
  gpu.waitBarrier(getFullBarrier(ring, slot), parity);
  if (op.getFence())
    gpu.fenceAsyncProxy();
  define(op, {slot});
}

void KernelLowering::lower(ReleaseOp op) {
  RingOp ring = op.getRingOp();
  Int barrier = getEmptyBarrier(ring, getInt(op.getSlot()));
  bool isRead = llvm::any_of(ring->getUsers(), [](Operation *user) {
    return isa<FieldOp>(user) && llvm::any_of(user->getUsers(), llvm::IsaPred<ReadOp>);
  });
  Int speaker = isRead ? getLaneAfterLoads(ring) : gpu.integer(lane);
  // One lane speaks for the warp, once every lane has read what it needs.
  gpu.syncWarp();
  if (!ring.getMulticast() || schedule.getClusterSize() == 1)
    return gpu.arrive(barrier, speaker.equals(0));
  int64_t peers = computeProduct(schedule.cluster), split = schedule.splitK.value_or(1);
  Int peer = gpu.integer(lane) % peers * split + getClusterRank(schedule.cluster.size());
  gpu.arriveAtPeer(barrier, peer, speaker < peers);
}

void KernelLowering::lower(DrainOp op) {
  RingOp ring = op.getRingOp();
  int64_t depth = *ring.getDepth();
  gpu.loop(gpu.integer(0), gpu.integer(depth), gpu.integer(1), {}, [&](Value, ValueRange) {
    auto [slot, parity] = advance(ring, depth);
    gpu.waitBarrier(getEmptyBarrier(ring, slot), parity ^ 1);
    return Registers();
  });
}

void KernelLowering::lower(FieldOp op) {
  RingOp ring = op.getRingOp();
  define(op, getBuffer(memory.at(ring).offset + getFieldOffset(ring, op.getIndex()),
                       getInt(op.getSlot()), op.getType().getAlignedBytes()));
}
