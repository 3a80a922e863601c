// Lowers rings to mbarriers. Each role counts its own way round each ring, and a slot is its index.

#include "Rings.h"

#include "SharedMemory.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::pipe;

/// The barrier of `slot` in the ring's `row`th row of them.
static Int getBarrier(Site &site, RingOp ring, int64_t row, Int slot) {
  RingOp owner = ring.getOwner();
  return site.getBarrier(owner, slot + row * int64_t(*owner.getDepth()));
}

Int gemmc::getFullBarrier(Site &site, RingOp ring, Int slot) {
  return getBarrier(site, ring, 0, slot);
}

static Int getEmptyBarrier(Site &site, RingOp ring, Int slot) {
  return getBarrier(site, ring, 1, slot);
}

Int gemmc::getLandingBarrier(Site &site, FieldOp field, Int slot) {
  int64_t earlier = llvm::count_if(field.getRingOp().getForwardedFills(), [&](CopyOp other) {
    return other.getField().getIndex() < field.getIndex();
  });
  return getBarrier(site, field.getRingOp(), 2 + earlier, slot);
}

static std::pair<Int, Int> takeNextSlot(Site &site, RingOp ring) {
  return site.advance(ring.getOwner(), *ring.getOwner().getDepth());
}

static Int waitForEmptySlot(Site &site, RingOp ring) {
  auto [slot, parity] = takeNextSlot(site, ring);
  // A new barrier counts as having finished the phase before its first, so the first round passes.
  thread::BarrierWaitOp::create(site, getEmptyBarrier(site, ring, slot), parity ^ 1);
  return slot;
}

static Filling getFilling(Site &site, RingOp ring) {
  return site.kernel.fillings.lookup({site.getRole(), ring});
}

/// TMA reports its own bytes, so a producer that uses nothing else can arrive as it announces them.
static bool usesOnlyTma(Site &site, RingOp ring) {
  Filling filling = getFilling(site, ring);
  return site.getRole().getThreads() == 1 && !filling.byCpAsync && !filling.byStores;
}

static Registers lowerAcquire(AcquireOp op, Site &site) {
  RingOp ring = op.getRingOp();
  Int slot = waitForEmptySlot(site, ring);
  // What is forwarded lands on a barrier of its own, and the forwarder then arrives for the role.
  int64_t forwarded = getFilling(site, ring).forwardedBytes, bytes = *op.getBytes() - forwarded;
  bool arrives = usesOnlyTma(site, ring) && forwarded == 0;
  if (arrives || bytes > 0)
    thread::BarrierExpectOp::create(site, getFullBarrier(site, ring, slot), bytes, arrives);
  return {slot};
}

static void lowerPublish(PublishOp op, Site &site) {
  RingOp ring = op.getRingOp();
  if (!site.getRole().getForwarder() && usesOnlyTma(site, ring))
    return;
  Int barrier = getFullBarrier(site, ring, site.getInt(op.getSlot()));
  if (op.getFence())
    thread::FenceOp::create(site, thread::Fence::AsyncShared);
  Filling filling = getFilling(site, ring);
  bool onlyAsync = filling.byCpAsync && !filling.byStores;
  if (filling.byCpAsync)
    thread::BarrierTrackOp::create(site, barrier, /*counted=*/onlyAsync);
  if (!onlyAsync)
    thread::BarrierArriveOp::create(site, barrier, site.always());
}

static Registers lowerFollow(FollowOp op, Site &site) {
  return {takeNextSlot(site, op.getRingOp()).first};
}

static Registers lowerWait(WaitOp op, Site &site) {
  auto [slot, parity] = takeNextSlot(site, op.getRingOp());
  thread::BarrierWaitOp::create(site, getFullBarrier(site, op.getRingOp(), slot), parity);
  if (op.getFence())
    thread::FenceOp::create(site, thread::Fence::AsyncShared);
  return {slot};
}

static void lowerRelease(ReleaseOp op, Site &site) {
  RingOp ring = op.getRingOp();
  const tile::Schedule &schedule = site.kernel.schedule;
  Int barrier = getEmptyBarrier(site, ring, site.getInt(op.getSlot()));
  Int speaker = op.getAfterReads() ? getLaneAfterLoads(site, ring) : site.lane();
  // One lane speaks for the warp to each CTA, once every lane has read what it needs.
  thread::SyncWarpOp::create(site);
  if (!ring.getMulticast() || schedule.getClusterSize() == 1) {
    thread::BarrierArriveOp::create(site, barrier, speaker.equals(0));
    return;
  }
  int64_t ctas = computeProduct(schedule.cluster), split = schedule.splitK.value_or(1);
  Int rank = site.lane() % ctas * split + site.getClusterRank(schedule.cluster.size());
  Int speaks = speaker < ctas;
  thread::BarrierArriveOp::create(site, thread::MapAddressOp::create(site, barrier, rank), speaks,
                                  /*remote=*/true);
}

static void lowerDrain(DrainOp op, Site &site) {
  RingOp ring = op.getRingOp();
  site.loop(*ring.getOwner().getDepth(), 1, [&](Int) { waitForEmptySlot(site, ring); });
}

static Registers lowerField(FieldOp op, Site &site) {
  RingOp ring = op.getRingOp();
  auto [offset, stride] = ring.getFieldOffsetAndStride(op.getIndex());
  return site.makeBuffer(ring.getOwner().getPlaceAttr().getBuffers() + offset,
                         site.getInt(op.getSlot()), stride);
}

void gemmc::addRingPatterns(Patterns &patterns) {
  patterns.add(lowerAcquire);
  patterns.add(lowerPublish);
  patterns.add(lowerFollow);
  patterns.add(lowerWait);
  patterns.add(lowerRelease);
  patterns.add(lowerDrain);
  patterns.add(lowerField);
}
