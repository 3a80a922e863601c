// Proves, for every iteration count, that the roles neither deadlock nor race on shared memory.
//
//     %f = pipe.mma.start %x[0, 0], ...
//     pipe.release %ring[%slot]           error: this releases a slot that an MMA may still be
//     reading %d = pipe.mma.await %f
//
// Needs: roles split, counts derived.
// Leaves: the same IR.
// Refuses: counts that do not match the copies and roles, multicast that differs among the CTAs of
// a cluster, and whatever Turns.cpp (one role), Progress.cpp (each pair of roles) and Cycles.cpp
// (more) cannot prove.

#include "Rings.h"
#include "Roles.h"

#include "gemmc/Analysis/Protocols.h"
#include "gemmc/Analysis/Scalars.h"
#include "gemmc/Passes.h"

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
    Operation *user = isa<CopyOp>(op)    ? cast<CopyOp>(op).getField()
                      : isa<WriteOp>(op) ? cast<WriteOp>(op).getField()
                                         : op;
    if (!isa<RingOp>(op) && llvm::is_contained(user->getOperands(), ring.getResult()))
      users.push_back(op);
  });
  return users;
}

std::string gemmc::describe(RingOp ring) {
  SmallVector<std::string> names = llvm::map_to_vector(
      ring.getViews(), [](Value view) { return "`" + tile::Argument(view).getName() + "`"; });
  if (names.empty())
    return "the ring";
  bool isConverted = llvm::any_of(getProducers(ring), std::mem_fn(&RoleOp::isConverter));
  return (isConverted ? "the ring of converted " : "the ring of ") + llvm::join(names, ", ");
}

/// Checks that the roles that use a ring are those that it names.
static LogicalResult verifyRolesOf(RingOp ring) {
  if (!ring.getProducers() || !ring.getConsumers())
    return ring.emitError("this ring needs its `producers` and `consumers`");
  SmallVector<RoleOp> producers = getProducers(ring), consumers = getConsumers(ring);
  DenseSet<Operation *> active;
  for (Operation *user : getUsers(ring)) {
    RoleOp role = getRole(user);
    if (!isa<RingStepOpInterface>(user) || role.getForwarder())
      continue;
    bool reads = user->hasTrait<InConsumer>();
    if (auto publish = dyn_cast<PublishOp>(user); publish && !publish.getFence() &&
                                                  needsWritersFence(ring) &&
                                                  (role.isConsumer() || role.isConverter()))
      return user->emitError("this needs a `fence`, or wgmma may not see what threads wrote");
    if (llvm::is_contained(consumers, role) && llvm::is_contained(producers, role))
      return user->emitError("a role cannot both fill and read one ring");
    if (!llvm::is_contained(reads ? consumers : producers, role))
      return user->emitError("the ring does not name ") << role.describe() << " among its roles";
    if (reads && ring.getProducers()->empty())
      return user->emitError("deadlock: ")
             << role.describe() << " waits here on a ring that no producer fills";
    active.insert(role);
  }
  if (producers.size() != ring.getProducers()->size() ||
      consumers.size() != ring.getConsumers()->size() ||
      llvm::any_of(producers, [&](RoleOp role) { return !active.contains(role); }))
    return ring.emitError("deadlock: this ring names a role that never uses it");
  if (consumers.empty() && !producers.empty())
    return ring.emitError("deadlock: no role reads this ring");
  RingOp owner = ring.getOwner();
  if (owner != ring && (producers != getProducers(owner) || consumers != getConsumers(owner) ||
                        !ring.getForwardedFills().empty() || !owner.getForwardedFills().empty()))
    return ring.emitError("rings that share their slots need the same roles, and no dsm copy");
  return success();
}

static bool usesTma(Operation *fill) { return isa<CopyOp>(fill) && cast<CopyOp>(fill).usesTma(); }

static FailureOr<SmallVector<Operation *>> findFills(RingOp ring) {
  SmallVector<Operation *> fills(ring.getFields().size());
  for (Operation *fill : llvm::filter_to_vector(getUsers(ring), llvm::IsaPred<CopyOp, WriteOp>)) {
    int64_t field =
        (isa<CopyOp>(fill) ? cast<CopyOp>(fill).getField() : cast<WriteOp>(fill).getField())
            .getIndex();
    Operation *&first = fills[field];
    first = first ? first : fill;
    if (getRole(first) != getRole(fill) || usesTma(first) != usesTma(fill)) {
      InFlightDiagnostic error = fill->emitError("field ") << field;
      error << " must always be filled by one producer, and either by TMA or by threads";
      error.attachNote(first->getLoc()) << "it is also filled here";
      return error;
    }
    auto getDsmAxis = [](Operation *each) {
      auto copy = dyn_cast<CopyOp>(each);
      return copy && copy.getTransfer() == tile::Transfer::Dsm ? copy.getAxis() : std::nullopt;
    };
    if (getDsmAxis(first) != getDsmAxis(fill)) {
      InFlightDiagnostic error = fill->emitError("field ") << field;
      error << " must be filled by dsm along one axis every time, or never";
      error.attachNote(first->getLoc()) << "it is also filled here";
      return error;
    }
  }
  if (Operation **missing = llvm::find(fills, nullptr);
      !ring.getProducers()->empty() && missing != fills.end())
    return ring.emitError("no producer fills field ") << missing - fills.begin();
  return fills;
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

static LogicalResult verifyCounts(RingOp ring, ArrayRef<Operation *> fills) {
  if (!ring.getOwner().getDepth())
    return ring.emitError("this ring has no `depth`");
  if (ring.getProducers()->empty())
    return success();
  if (failed(verifyCount(ring, "full_arrivals", ring.getFullArrivals(), countFullArrivals(ring),
                         "one for each thread of the ring's producers")) ||
      failed(verifyCount(ring, "empty_arrivals", ring.getEmptyArrivals(), countEmptyArrivals(ring),
                         "one for each consumer warp of each CTA that shares the ring")))
    return failure();
  for (Operation *user : getUsers(ring)) {
    auto acquire = dyn_cast<AcquireOp>(user);
    if (!acquire)
      continue;
    int64_t bytes = 0;
    for (Operation *fill : fills)
      if (usesTma(fill) && getRole(fill) == getRole(acquire))
        bytes += cast<CopyOp>(fill).getBuffer().getType().getBytes();
    if (failed(verifyCount(acquire, "bytes", acquire.getBytes(), bytes,
                           "the size of the fields that this producer's TMA copies fill")))
      return failure();
  }
  return success();
}

static LogicalResult verifyMulticast(RingOp ring) {
  SmallVector<int64_t> cluster = tile::Schedule::of(ring).cluster;
  auto differsAmongCtas = [&](Operation *op) {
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
        controlDependsOn(user, differsAmongCtas))
      return user->emitError(
          "deadlock: the CTAs that share a multicast ring must make the same "
          "iterations, but a loop or branch around this depends on pipe.cluster_rank");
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

static LogicalResult verifyDrains(RingOp ring) {
  SmallVector<Operation *> drains = llvm::filter_to_vector(getUsers(ring), llvm::IsaPred<DrainOp>);
  SmallVector<RoleOp> producers = getProducers(ring);
  if (drains.empty() && ring.getMulticast() && !ring.getReuses() && !producers.empty())
    return ring.emitError("a multicast ring needs a pipe.drain at the end of one of its producers, "
                          "or a CTA could exit while others still arrive on its barriers");
  for (Operation *drain : drains) {
    Operation *next = drain;
    while (isa_and_nonnull<DrainOp, FlushOp, RecordOp>(next))
      next = next->getNextNode();
    if (next || !llvm::is_contained(producers, getRole(drain)) || drain != drains.front() ||
        ring.getReuses())
      return drain->emitError("a ring is drained once, at the end of one of its producers");
  }
  return success();
}

/// Checks that a producer with dsm copies has a forwarder, which takes the same turns.
static LogicalResult verifyForwarder(RoleOp producer, ArrayRef<RingOp> rings) {
  SmallVector<RingOp> forwarded = llvm::filter_to_vector(rings, [&](RingOp ring) {
    return llvm::any_of(ring.getForwardedFills(),
                        [&](CopyOp fill) { return producer->isAncestor(fill); });
  });
  for (RoleOp role : tile::getKernel(producer).getOps<RoleOp>()) {
    if (role.getForwarder() != producer.getProducer())
      continue;
    auto isStray = [&](FollowOp follow) {
      return WalkResult(success(llvm::is_contained(forwarded, follow.getRingOp())));
    };
    if (role.walk(isStray).wasInterrupted())
      return role.emitError("a forwarder follows only rings that its producer fills by dsm");
    return verifyProgress(producer, role, forwarded, /*cannotBlock=*/true);
  }
  if (!forwarded.empty())
    return producer.emitError("a producer with dsm copies needs a forwarder");
  return success();
}

static LogicalResult verifyRings(func::FuncOp kernel) {
  FailureOr<RoleOp> first = verifyRoles(kernel);
  if (failed(first) || failed(verifyBaton(*first)))
    return failure();
  RingFills fills;
  for (RingOp ring : kernel.getOps<RingOp>()) {
    if (failed(verifyRolesOf(ring)))
      return failure();
    FailureOr<SmallVector<Operation *>> own = findFills(ring);
    if (failed(own) || failed(verifyCounts(ring, *own)) || failed(verifyMulticast(ring)) ||
        failed(verifyDrains(ring)))
      return failure();
    fills[ring] = std::move(*own);
  }

  DenseMap<Operation *, SlotCounts> held;
  for (RoleOp role : kernel.getOps<RoleOp>()) {
    FailureOr<SlotCounts> counts = verifyTurns(role, fills);
    if (failed(counts))
      return failure();
    held[role] = std::move(*counts);
    if (Operation *copy = findUnflushedCopy(role))
      return copy->emitError("this copy may still be using shared memory when its CTA exits; end "
                             "the role with a pipe.flush");
    auto isFollowed = [&](RoleOp other) { return other.getProducer() == role.getForwarder(); };
    if (role.getForwarder() && llvm::none_of(kernel.getOps<RoleOp>(), isFollowed))
      return role.emitError("this forwarder has no producer");
  }
  for (RoleOp role : kernel.getOps<RoleOp>()) {
    SmallVector<RingOp> filled = llvm::filter_to_vector(kernel.getOps<RingOp>(), [&](RingOp ring) {
      return !ring.getReuses() && llvm::is_contained(getProducers(ring), role);
    });
    for (RoleOp consumer : kernel.getOps<RoleOp>()) {
      SmallVector<RingOp> rings = llvm::filter_to_vector(
          filled, [&](RingOp ring) { return llvm::is_contained(getConsumers(ring), consumer); });
      // On a single ring both roles can wait at once only if, between them, they hold every slot.
      bool cannotBlock =
          rings.size() == 1 && held.at(role).lookup(rings[0]) + held.at(consumer).lookup(rings[0]) <
                                   int64_t(*rings[0].getDepth());
      if (!rings.empty() && failed(verifyProgress(role, consumer, rings, cannotBlock)))
        return failure();
    }
    if (role.getProducer() && failed(verifyForwarder(role, filled)))
      return failure();
  }
  return verifyCycles(kernel);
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
