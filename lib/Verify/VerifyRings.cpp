// Proves, for every trip count, that the roles neither deadlock nor race on their rings.
// Needs: roles split, counts derived. Leaves: the same IR.
// Refuses: counts that do not match the copies and roles, multicast that differs among peers, and
// whatever Turns.cpp and Progress.cpp cannot prove.

#include "Rings.h"
#include "Roles.h"

#include "gemmc/Analysis/Scalars.h"
#include "gemmc/Passes.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/StringExtras.h"

namespace gemmc {
#define GEN_PASS_DEF_VERIFYRINGS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// The operations on `ring`, and the copies into it, in program order.
static SmallVector<Operation *> getUsers(RingOp ring) {
  SmallVector<Operation *> users;
  tile::getKernel(ring).walk([&](Operation *op) {
    Operation *user = isa<CopyOp>(op) ? cast<CopyOp>(op).getBuffer().getDefiningOp() : op;
    if (llvm::is_contained(user->getOperands(), ring.getResult()))
      users.push_back(op);
  });
  return users;
}

std::string gemmc::describe(RingOp ring) {
  SmallVector<std::string> names;
  for (Operation *user : getUsers(ring))
    if (auto copy = dyn_cast<CopyOp>(user)) {
      std::string name = "`" + tile::Argument(copy.getView()).getName() + "`";
      if (!llvm::is_contained(names, name))
        names.push_back(name);
    }
  return names.empty() ? "the ring" : "the ring of " + llvm::join(names, ", ");
}

std::string gemmc::describe(RoleOp role) {
  return role.isConsumer() ? "the consumer" : "producer " + std::to_string(*role.getProducer());
}

static RoleOp getRole(Operation *op) { return op->getParentOfType<RoleOp>(); }

static FailureOr<RingUse> survey(RingOp ring) {
  RingUse use;
  use.fills.resize(ring.getFields().size());
  for (Operation *user : getUsers(ring)) {
    if (isa<AcquireOp>(user))
      use.producers.insert(getRole(user));
    auto copy = dyn_cast<CopyOp>(user);
    if (!copy)
      continue;
    int64_t field = copy.getBuffer().getDefiningOp<FieldOp>().getIndex();
    CopyOp &first = use.fills[field];
    first = first ? first : copy;
    if (getRole(first) != getRole(copy) || first.usesTma() != copy.usesTma()) {
      InFlightDiagnostic error = copy.emitError("field ") << field;
      error << " must always be filled by one producer, and either by TMA or by threads";
      error.attachNote(first.getLoc()) << "it is also filled here";
      return error;
    }
    auto getDsmAxis = [](CopyOp each) {
      return each.getTransfer() == tile::Transfer::Dsm ? each.getAxis() : std::nullopt;
    };
    if (getDsmAxis(first) != getDsmAxis(copy)) {
      InFlightDiagnostic error = copy.emitError("field ") << field;
      error << " must be filled by dsm along one axis every time, or never";
      error.attachNote(first.getLoc()) << "it is also filled here";
      return error;
    }
  }
  if (use.producers.empty())
    for (Operation *user : ring->getUsers())
      if (isa<WaitOp>(user))
        return user->emitError(
            "deadlock: the consumer waits here on a ring that no producer fills");
  if (CopyOp *missing = llvm::find(use.fills, CopyOp());
      !use.producers.empty() && missing != use.fills.end())
    return ring.emitError("no producer fills field ") << missing - use.fills.begin();
  return use;
}

static LogicalResult verifyCount(Operation *op, StringRef name, std::optional<int64_t> given,
                                 int64_t needed, StringRef meaning) {
  if (given == needed)
    return success();
  InFlightDiagnostic error = op->emitError("`")
                             << name << "` must be " << needed << ", " << meaning;
  if (given)
    error << "; with " << *given << " the barrier "
          << (*given > needed ? "never opens" : "opens too early");
  return error;
}

static LogicalResult verifyCounts(RingOp ring, const RingUse &use) {
  if (!ring.getDepth())
    return ring.emitError("this ring has no `depth`");
  if (use.producers.empty())
    return success();
  tile::Schedule schedule = tile::Schedule::of(ring);
  int64_t threads = 0, peers = ring.getMulticast() ? computeProduct(schedule.cluster) : 1;
  for (RoleOp role : use.producers)
    threads += role.getThreads();
  if (failed(verifyCount(ring, "full_arrivals", ring.getFullArrivals(), threads,
                         "one for each thread of the ring's producers")) ||
      failed(verifyCount(ring, "empty_arrivals", ring.getEmptyArrivals(),
                         schedule.getConsumerWarps() * peers,
                         "one for each consumer warp of each CTA that shares the ring")))
    return failure();
  for (Operation *user : getUsers(ring)) {
    auto acquire = dyn_cast<AcquireOp>(user);
    if (!acquire)
      continue;
    int64_t bytes = 0;
    for (CopyOp fill : use.fills)
      if (fill.usesTma() && getRole(fill) == getRole(acquire))
        bytes += fill.getBuffer().getType().getBytes();
    if (failed(verifyCount(acquire, "bytes", acquire.getBytes(), bytes,
                           "the size of the fields that this producer's TMA copies fill")))
      return failure();
  }
  return success();
}

static LogicalResult verifyMulticast(RingOp ring) {
  SmallVector<int64_t> cluster = tile::Schedule::of(ring).cluster;
  auto differsAmongPeers = [&](Operation *op) {
    auto rank = dyn_cast<ClusterRankOp>(op);
    return rank && rank.getAxis() < cluster.size() && cluster[rank.getAxis()] > 1;
  };
  for (Operation *user : getUsers(ring)) {
    auto copy = dyn_cast<CopyOp>(user);
    std::optional<int64_t> axis = copy ? copy.getAxis() : std::nullopt;
    if (axis && !ring.getMulticast())
      return copy.emitError("a multicast copy needs a `multicast` ring, or it could overwrite a "
                            "slot that another CTA is reading");
    if (ring.getMulticast() && !isa<FieldOp>(user) && (!copy || axis) &&
        controlDependsOn(user, differsAmongPeers))
      return user->emitError(
          "deadlock: the CTAs that share a multicast ring must make the same "
          "trips, but a loop or branch around this depends on pipe.cluster_rank");
    auto differs = [&](Value index) {
      return dependsOn(index, [&](Operation *op) { return isClusterRank(op, *axis); });
    };
    if (axis && cluster[*axis] > 1 && llvm::any_of(copy.getIndices(), differs))
      return copy.emitError("the CTAs along axis ")
             << *axis << " each send a part of this tile to all, so its indices cannot depend on "
             << "pipe.cluster_rank " << *axis;
  }
  return success();
}

static LogicalResult verifyDrains(RingOp ring, const RingUse &use) {
  SmallVector<Operation *> drains = llvm::filter_to_vector(getUsers(ring), llvm::IsaPred<DrainOp>);
  if (drains.empty() && ring.getMulticast() && !use.producers.empty())
    return ring.emitError("a multicast ring needs a pipe.drain at the end of one of its producers, "
                          "or a CTA could exit while its peers still arrive on its barriers");
  for (Operation *drain : drains) {
    Operation *next = drain;
    while (isa_and_nonnull<DrainOp>(next))
      next = next->getNextNode();
    if (next || !use.producers.contains(getRole(drain)) || drain != drains.front())
      return drain->emitError("a ring is drained once, at the end of one of its producers");
  }
  return success();
}

static LogicalResult verifyRings(func::FuncOp kernel) {
  FailureOr<RoleOp> consumer = verifyRoles(kernel);
  if (failed(consumer))
    return failure();
  RingUses uses;
  for (RingOp ring : kernel.getOps<RingOp>()) {
    FailureOr<RingUse> use = survey(ring);
    if (failed(use) || failed(verifyCounts(ring, *use)) || failed(verifyMulticast(ring)) ||
        failed(verifyDrains(ring, *use)))
      return failure();
    uses[ring] = std::move(*use);
  }

  FailureOr<SlotCounts> consuming = verifyTurns(*consumer, uses);
  if (failed(consuming))
    return failure();
  for (RoleOp role : kernel.getOps<RoleOp>()) {
    if (role.isConsumer())
      continue;
    FailureOr<SlotCounts> producing = verifyTurns(role, uses);
    if (failed(producing))
      return failure();
    SmallVector<RingOp> rings = llvm::filter_to_vector(
        kernel.getOps<RingOp>(), [&](RingOp ring) { return uses[ring].producers.contains(role); });
    // On a single ring both roles can wait at once only if, between them, they hold every slot.
    bool cannotBlock =
        rings.size() == 1 &&
        producing->lookup(rings[0]) + consuming->lookup(rings[0]) < int64_t(*rings[0].getDepth());
    if (failed(verifyProgress(role, *consumer, rings, cannotBlock)))
      return failure();
  }
  return success();
}

namespace {
struct VerifyRings : gemmc::impl::VerifyRingsBase<VerifyRings> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    if (failed(verifyRings(getOperation())))
      signalPassFailure();
  }
};
} // namespace
