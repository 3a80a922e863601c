// Lowers the second half of dsm copies.
//
// The thread that issues loads must not wait for them, so a second warp runs the same program a
// little behind it. At each dsm copy it waits for this CTA's part to land, and copies that to the
// peers. It never waits for an empty slot: a part lands only after every peer has handed the slot
// back. Nor can it miss a landing, as the slot is not full until it has arrived.

#include "KernelLowering.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::pipe;

static FieldOp getField(CopyOp copy) { return copy.getBuffer().getDefiningOp<FieldOp>(); }

static int64_t getOwnBytes(CopyOp copy) {
  return copy.getBuffer().getType().getBytes() / tile::Schedule::of(copy).cluster[*copy.getAxis()];
}

/// Which of its ring's forwarded fields `copy` fills.
static int64_t getPlace(CopyOp copy) {
  return llvm::count_if(getForwardedCopies(getField(copy).getRingOp()), [&](CopyOp other) {
    return getField(other).getIndex() < getField(copy).getIndex();
  });
}

int64_t KernelLowering::getForwardedBytes(RingOp ring) {
  int64_t bytes = 0;
  for (CopyOp copy : getForwardedCopies(ring))
    bytes += role->isAncestor(copy) ? getOwnBytes(copy) : 0;
  return bytes;
}

Int KernelLowering::expectLanding(CopyOp op) {
  FieldOp field = getField(op);
  Int barrier = getLandingBarrier(field.getRingOp(), getPlace(op), getInt(field.getSlot()));
  gpu.expectBytes(barrier, getOwnBytes(op), /*alsoArrive=*/true);
  return barrier;
}

void KernelLowering::forward(CopyOp op) {
  FieldOp field = getField(op);
  RingOp ring = field.getRingOp();
  Int slot = getInt(field.getSlot());
  Value &variable = landingParities[getForwardedCopies(ring)[getPlace(op)]];
  variable = variable ? variable : makeVariable(gpu.getI32Type(), /*zeroed=*/true);
  Int parities = gpu.integer(LLVM::LoadOp::create(gpu, gpu.getI32Type(), variable));
  gpu.waitBarrier(getLandingBarrier(ring, getPlace(op), slot),
                  gpu.integer(arith::ShRUIOp::create(gpu, parities, slot)) & 1);
  LLVM::StoreOp::create(gpu, parities ^ Value(arith::ShLIOp::create(gpu, gpu.integer(1), slot)),
                        variable);

  int64_t axis = *op.getAxis(), ctas = schedule.cluster[axis];
  int64_t boxBytes = computeProduct(op.getMap().getDefiningOp<TensorMapOp>().getBox()) *
                     tile::getElementBytes(field.getType().getElementType());
  tile::Access access = op.getAccess();
  for (int64_t distance = 1; distance < ctas; ++distance) {
    Int peer =
        getFirstPeer(axis) + (getClusterRank(axis) + distance) % ctas * getClusterStride(axis);
    forEachBox(access, getIndices(access), field.getType(), op.getMap(), axis,
               [&](Int offset, ValueRange) {
                 gpu.copyToPeer(getInt(field) + offset, boxBytes, getFullBarrier(ring, slot), peer);
               });
  }
}

bool KernelLowering::lowerInForwarder(Operation *op) {
  if (auto acquire = dyn_cast<AcquireOp>(op)) {
    define(acquire, {advance(acquire.getRingOp(), *acquire.getRingOp().getDepth()).first});
  } else if (auto copy = dyn_cast<CopyOp>(op); copy && copy.getTransfer() == tile::Transfer::Dsm) {
    forward(copy);
  } else if (auto publish = dyn_cast<PublishOp>(op);
             publish && getForwardedBytes(publish.getRingOp()) > 0) {
    gpu.arrive(getFullBarrier(publish.getRingOp(), getInt(publish.getSlot())),
               gpu.integer(1, /*bits=*/1));
  }
  return isa<AcquireOp, CopyOp, PublishOp, DrainOp, PrefetchOp>(op);
}
