// Works out the numbers that barriers and waits need, so that no one writes them by hand.
// Needs: roles split. Leaves: arrival, byte and wait counts where there were none, proxy fences,
// and a drain for each multicast ring. The verifiers then check them in the IR that holds them.

#include "Buffers.h"
#include "Rewriting.h"

#include "gemmc/Verify/WaitCounts.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/SetVector.h"

namespace gemmc {
#define GEN_PASS_DEF_DERIVECOUNTS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// The most that an mbarrier can count. A slot that large fails the budget anyway.
static constexpr int64_t kMaxBarrierCount = (1 << 20) - 1;

static void deriveCounts(RingOp ring) {
  SetVector<RoleOp> producers;
  llvm::SmallDenseSet<int64_t> writtenByThreads, readByMmas;
  DenseMap<std::pair<Operation *, int64_t>, int64_t> tmaBytesByField;
  for (Operation *user : ring->getUsers()) {
    auto role = user->getParentOfType<RoleOp>();
    if (isa<AcquireOp>(user) && role)
      producers.insert(role);
    auto field = dyn_cast<FieldOp>(user);
    if (!field)
      continue;
    if (feedsMma(field))
      readByMmas.insert(field.getIndex());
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
    if (auto acquire = dyn_cast<AcquireOp>(user); acquire && !acquire.getBytes()) {
      int64_t bytes = 0;
      for (size_t field = 0; field < ring.getFields().size(); ++field)
        bytes += tmaBytesByField.lookup({user->getParentOfType<RoleOp>(), field});
      acquire.setBytes(std::min<int64_t>(bytes, kMaxBarrierCount));
    }
  }
  int64_t threads = 0;
  for (RoleOp role : producers)
    threads += role.getThreads();
  tile::Schedule schedule = tile::Schedule::of(ring);
  int64_t peers = ring.getMulticast() ? computeProduct(schedule.cluster) : 1;
  ring.setFullArrivals(ring.getFullArrivals().value_or(std::max<int64_t>(threads, 1)));
  ring.setEmptyArrivals(ring.getEmptyArrivals().value_or(schedule.getConsumerWarps() * peers));

  if (isOurs && ring.getMulticast() && !producers.empty() &&
      llvm::none_of(ring->getUsers(), llvm::IsaPred<DrainOp>)) {
    RoleOp first =
        *llvm::min_element(producers, [](RoleOp a, RoleOp b) { return a->isBeforeInBlock(b); });
    OpBuilder builder = OpBuilder::atBlockEnd(first.getBody());
    DrainOp::create(builder, ring.getLoc(), ring);
  }
}

namespace {
struct DeriveCounts : gemmc::impl::DeriveCountsBase<DeriveCounts> {
  void runOnOperation() override {
    for (RingOp ring : getOperation().getOps<RingOp>())
      deriveCounts(ring);
    deriveWaitCounts(getOperation());
  }
};
} // namespace
