// Works out the counts, fences and final waits that the protocols need, so that no one writes them
// by hand.
//
//     %ring = pipe.ring [!x]             =>   ... {full_arrivals = 1, empty_arrivals = 8}
//     %slot = pipe.acquire %ring         =>   ... {bytes = 16384}
//     %part = pipe.mma.await %f          =>   ... pending 1
//     pipe.release %ring[%slot]          =>   ... after_reads
//
// Needs: roles split.
// Leaves: each ring's roles and its arrival, byte and wait counts where there were none; proxy
// fences; a drain for each multicast ring; and a flush at the end of each role with asynchronous
// copies. The verifiers then check all these in the IR that holds them.

#include "Buffers.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Protocols.h"
#include "gemmc/Verify/WaitCounts.h"

#include <set>

namespace gemmc {
#define GEN_PASS_DEF_DERIVECOUNTS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// The most that an mbarrier can count. A slot that large fails the budget anyway.
static constexpr int64_t kMaxBarrierCount = (1 << 20) - 1;

/// Names the roles that use a ring, if its author did not.
static void nameRoles(RingOp ring) {
  std::set<int64_t> producers;
  for (Operation *user : ring->getUsers())
    if (auto acquire = dyn_cast<AcquireOp>(user))
      producers.insert(acquire.getProducer());
  if (!ring.getProducers())
    ring.setProducers(llvm::to_vector(producers));
  if (!ring.getConsumers())
    ring.setConsumers(ArrayRef<int64_t>{0});
}

static void deriveCounts(RingOp ring) {
  llvm::SmallDenseSet<int64_t> writtenByThreads, readByMmas;
  DenseMap<std::pair<Operation *, int64_t>, int64_t> tmaBytesByField;
  DenseSet<Operation *> readingRoles;
  for (Operation *user : ring->getUsers()) {
    RoleOp role = getRole(user);
    auto field = dyn_cast<FieldOp>(user);
    if (!field)
      continue;
    if (feedsMma(field))
      readByMmas.insert(field.getIndex());
    if (llvm::any_of(field->getUsers(), readsIntoRegisters))
      readingRoles.insert(role);
    for (Operation *access : field->getUsers()) {
      if (auto copy = dyn_cast<CopyOp>(access); copy && copy.usesTma())
        tmaBytesByField[{role, field.getIndex()}] = field.getType().getBytes();
      else if (copy)
        writtenByThreads.insert(field.getIndex());
    }
  }

  // A ring with its counts written out is the author's, with its own fences and drain.
  bool isOurs = !ring.getFullArrivals();
  bool needsFence =
      llvm::any_of(writtenByThreads, [&](int64_t f) { return readByMmas.contains(f); });
  for (Operation *user : ring->getUsers()) {
    if (auto wait = dyn_cast<WaitOp>(user); wait && isOurs && needsFence)
      wait.setFence(true);
    if (auto publish = dyn_cast<PublishOp>(user); publish && isOurs && needsWritersFence(ring))
      publish.setFence(true);
    if (auto release = dyn_cast<ReleaseOp>(user); release && readingRoles.contains(getRole(user)))
      release.setAfterReads(true);
    if (auto acquire = dyn_cast<AcquireOp>(user); acquire && !acquire.getBytes()) {
      int64_t bytes = 0;
      for (size_t field = 0; field < ring.getFields().size(); ++field)
        bytes += tmaBytesByField.lookup({getRole(user), field});
      acquire.setBytes(std::min<int64_t>(bytes, kMaxBarrierCount));
    }
  }
  ring.setFullArrivals(
      ring.getFullArrivals().value_or(std::max<int64_t>(countFullArrivals(ring), 1)));
  ring.setEmptyArrivals(
      ring.getEmptyArrivals().value_or(std::max<int64_t>(countEmptyArrivals(ring), 1)));

  SmallVector<RoleOp> producers = getProducers(ring);
  if (isOurs && ring.getMulticast() && !ring.getReuses() && !producers.empty() &&
      llvm::none_of(ring->getUsers(), llvm::IsaPred<DrainOp>)) {
    OpBuilder builder = OpBuilder::atBlockEnd(producers.front().getBody());
    DrainOp::create(builder, ring.getLoc(), ring);
  }
}

namespace {
struct DeriveCounts : gemmc::impl::DeriveCountsBase<DeriveCounts> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    for (RingOp ring : kernel.getOps<RingOp>()) {
      nameRoles(ring);
      deriveCounts(ring);
    }
    kernel.walk([](ShareOp share) { share.setFence(share.getFence() || feedsMma(share)); });
    for (RoleOp role : kernel.getOps<RoleOp>())
      if (findUnflushedCopy(role)) {
        OpBuilder builder = OpBuilder::atBlockEnd(role.getBody());
        FlushOp::create(builder, role.getLoc());
      }
    deriveWaitCounts(kernel);
  }
};
} // namespace
