#include "gemmc/Analysis/Protocols.h"

#include "gemmc/Analysis/Effects.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace gemmc;
using namespace gemmc::pipe;

SmallVector<RoleOp> gemmc::getProducers(RingOp ring) {
  return llvm::filter_to_vector(tile::getKernel(ring).getOps<RoleOp>(), [&](RoleOp role) {
    return role.getFillingNumber() && ring.getProducers() &&
           llvm::is_contained(*ring.getProducers(), int64_t(*role.getFillingNumber()));
  });
}

SmallVector<RoleOp> gemmc::getConsumers(RingOp ring) {
  return llvm::filter_to_vector(tile::getKernel(ring).getOps<RoleOp>(), [&](RoleOp role) {
    return role.getReadingNumber() && ring.getConsumers() &&
           llvm::is_contained(*ring.getConsumers(), int64_t(*role.getReadingNumber()));
  });
}

int64_t gemmc::countFullArrivals(RingOp ring) {
  int64_t threads = 0;
  for (RoleOp role : getProducers(ring))
    threads += role.getThreads();
  return threads;
}

int64_t gemmc::countEmptyArrivals(RingOp ring) {
  int64_t warps = 0;
  for (RoleOp role : getConsumers(ring))
    warps += role.getWarps();
  return warps * (ring.getMulticast() ? computeProduct(tile::Schedule::of(ring).cluster) : 1);
}

bool gemmc::readsIntoRegisters(Operation *op) {
  return !usesTensorCores(op) && llvm::any_of(op->getOperands(), [&](Value operand) {
    return isa<BufferType>(operand.getType()) && hasEffect<MemoryEffects::Read>(op, operand);
  });
}

bool gemmc::needsWritersFence(RingOp ring) {
  llvm::SmallDenseSet<uint64_t> written, multiplied;
  for (Operation *user : llvm::make_filter_range(ring->getUsers(), llvm::IsaPred<FieldOp>)) {
    if (llvm::any_of(user->getUsers(), llvm::IsaPred<WriteOp>))
      written.insert(cast<FieldOp>(user).getIndex());
    if (llvm::any_of(user->getUsers(), usesTensorCores))
      multiplied.insert(cast<FieldOp>(user).getIndex());
  }
  return llvm::any_of(written, [&](uint64_t field) { return multiplied.contains(field); });
}

/// TMA's loads are not among these: the consumer waits for them on a full barrier.
static bool outlivesItsThread(Operation *op) {
  if (auto store = dyn_cast<StagedStoreOp>(op))
    return store.getMap() != nullptr;
  auto copy = dyn_cast<CopyOp>(op);
  return isa<PrefetchOp>(op) || (copy && copy.getTransfer() == tile::Transfer::CpAsync);
}

Operation *gemmc::findUnflushedCopy(RoleOp role) {
  Operation *latest = nullptr;
  role.walk([&](Operation *op) {
    if (outlivesItsThread(op))
      latest = op;
    else if (isa<FlushOp>(op) && op->getParentOp() == role)
      latest = nullptr;
  });
  return latest;
}

bool gemmc::mayHoldBaton(Operation *op) {
  return op->getNumRegions() == 0 &&
         (isMovable(op) || usesTensorCores(op) || isa<WaitOp, ReadOp, PinOp, RecordOp>(op));
}
