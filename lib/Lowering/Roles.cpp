// Gives a kernel the outline that all its threads share:
//
//     one thread initialises the mbarriers, and the CTA (and its cluster) meets
//     scf.if (warp < the consumer's warps) {
//       setmaxnreg.inc; the kernel's scalars; the consumer
//     } else {
//       setmaxnreg.dec; the kernel's scalars again
//       scf.if (this is producer 0's warp) { producer 0 }
//       ...
//     }

#include "Roles.h"

#include "mlir/IR/IRMapping.h"

using namespace gemmc;
using namespace gemmc::pipe;

/// A ring's full barriers come first, and then its empty ones. Any other takes one arrival.
static SmallVector<int64_t> getArrivals(SharedMemoryOpInterface owner) {
  SmallVector<int64_t> arrivals;
  if (auto ring = dyn_cast<RingOp>(*owner); ring && !ring.getReuses()) {
    arrivals.append(*ring.getDepth(), *ring.getFullArrivals());
    arrivals.append(*ring.getDepth(), *ring.getEmptyArrivals());
  }
  arrivals.resize(owner.getFootprint().barriers, 1);
  return arrivals;
}

/// This is read from the roles before their operations leave them.
static void findFillings(KernelState &kernel) {
  SmallVector<RoleOp> roles(kernel.source.getOps<RoleOp>());
  kernel.source.walk([&](CopyOp copy) {
    Filling &filling = kernel.fillings[{getRole(copy), copy.getField().getRingOp()}];
    filling.byCpAsync |= copy.getTransfer() == tile::Transfer::CpAsync;
    filling.byStores |= copy.getTransfer() == tile::Transfer::Staged;
  });
  for (RingOp ring : kernel.source.getOps<RingOp>())
    for (CopyOp copy : ring.getForwardedFills())
      kernel.fillings[{getRole(copy), ring}].forwardedBytes +=
          copy.getBuffer().getType().getBytes() / kernel.schedule.cluster[*copy.getAxis()];
}

namespace {
class Outline : Emitter {
public:
  explicit Outline(KernelState &kernel)
      : Emitter(kernel.source.getLoc(), kernel.source.getContext()), kernel(kernel) {}

  DenseSet<Operation *> write() {
    setInsertionPointToStart(kernel.entry.getBody());
    kernel.shared = thread::SharedBaseOp::create(*this);
    constexpr int64_t descriptorAddressMask = 0x3FFFF;
    kernel.sharedDescriptor = (integer(kernel.shared) & descriptorAddressMask) / 16;
    // The shuffle tells ptxas that the warp's number is uniform, which keeps descriptors in its
    // uniform registers.
    Int thread = integer(thread::ThreadIdOp::create(*this));
    warp = thread::ShuffleOp::create(*this, thread / kWarpThreads, integer(0));
    initializeBarriers(thread % kWarpThreads);
    branchOnRoles();
    return std::move(moved);
  }

private:
  void initializeBarriers(Int lane) {
    when(integer(warp).equals(1) & lane.equals(0), [&] {
      for (TensorMapOp map : kernel.source.getOps<TensorMapOp>())
        thread::TmaPrefetchOp::create(*this, kernel.plan.getTensorMap(map));
    });
    std::map<int64_t, int64_t> arrivalsByOffset;
    kernel.source.walk([&](SharedMemoryOpInterface owner) {
      for (auto [index, count] : llvm::enumerate(getArrivals(owner)))
        arrivalsByOffset[owner.getPlaceAttr().getBarriers() + index * kBarrierBytes] = count;
    });
    if (arrivalsByOffset.empty())
      return;
    // Given an address for each lane, ptxas makes a loop with a fence in every iteration.
    when(integer(warp).equals(0), [&] {
      when(elect(), [&] {
        for (auto [offset, count] : arrivalsByOffset)
          thread::BarrierInitOp::create(*this, integer(kernel.shared) + offset, count);
        thread::FenceOp::create(*this, thread::Fence::BarrierInit);
      });
    });
    thread::SyncCtaOp::create(*this);
  }

  void branchOnRoles() {
    // No CTA may signal another before that one's barriers exist. Only under multicast do producers
    // signal other CTAs, so otherwise they start at once.
    const tile::Schedule &schedule = kernel.schedule;
    bool inCluster = schedule.getClusterSize() > 1;
    bool multicasts = llvm::any_of(kernel.source.getOps<RingOp>(),
                                   [](RingOp ring) { return ring.getMulticast(); });
    if (inCluster)
      thread::ClusterArriveOp::create(*this);
    if (inCluster && multicasts)
      thread::ClusterWaitOp::create(*this);
    if (schedule.dependentLaunch.value_or(false) && schedule.launchAfterWait != true)
      thread::LaunchDependentsOp::create(*this);

    SmallVector<RoleOp> others(kernel.source.getOps<RoleOp>());
    SmallVector<RoleOp> consumers =
        llvm::filter_to_vector(others, std::mem_fn(&RoleOp::isConsumer));
    llvm::erase_if(others, std::mem_fn(&RoleOp::isConsumer));
    sortItems();
    auto consume = [&] {
      Frame frame = enterSide(consumers.front());
      if (inCluster && !multicasts)
        thread::ClusterWaitOp::create(*this);
      placeConsumers(consumers, frame);
      return Registers();
    };
    auto produce = [&] {
      placeProducers(others, enterSide(others.front()));
      if (inCluster && !multicasts) {
        thread::SyncWarpOp::create(*this);
        thread::ClusterWaitOp::create(*this);
      }
      return Registers();
    };
    if (others.empty())
      consume();
    else
      choose(integer(warp) < getConsumerWarps(kernel.source), consume, produce);
  }

  /// All the CTA's threads do this together, before they part.
  void sortItems() {
    for (SortOp sort : kernel.source.getOps<SortOp>()) {
      enterSide(nullptr);
      moved.insert(clone(*sort, scalars));
    }
  }

  /// Each keeps the numbers that its warps have in the CTA, which are those that layouts use.
  void placeConsumers(ArrayRef<RoleOp> roles, Frame frame) {
    RoleOp role = roles.front();
    if (roles.size() == 1)
      return moveRole(role, frame);
    auto placeFirst = [&] {
      moveRole(role, frame);
      return Registers();
    };
    choose(integer(warp) < int64_t(*role.getFirstWarp()) + role.getWarps(), placeFirst, [&] {
      placeConsumers(roles.drop_front(), frame);
      return Registers();
    });
  }

  /// The consumer and the producers each compute the kernel's scalars, as ptxas spills whatever
  /// lives across a setmaxnreg.
  Frame enterSide(RoleOp first) {
    if (first && first.getRegisters())
      thread::SetRegistersOp::create(*this, *first.getRegisters(), /*increase=*/first.isConsumer());
    Frame frame{nullptr, thread::SpecialOp::create(*this, getI32Type(), "ctaid.x"), warp,
                integer(thread::SpecialOp::create(*this, getI32Type(), "laneid")) % kWarpThreads};
    kernel.frames[getInsertionBlock()] = frame;
    scalars.clear();
    for (Operation &op : kernel.source.front().without_terminator())
      if (!op.hasTrait<tile::Declaration>() && !isa<RoleOp, thread::KernelOp>(op))
        moved.insert(clone(op, scalars));
    return frame;
  }

  /// The branches exclude one another. If a warp went on from one producer's to the next one's
  /// test, ptxas would keep TMA's operands out of its uniform registers.
  void placeProducers(ArrayRef<RoleOp> roles, Frame frame) {
    if (roles.empty())
      return;
    RoleOp role = roles.front();
    setLoc(role.getLoc());
    Int ownWarp = integer(warp) - int64_t(*role.getFirstWarp());
    auto placeFirst = [&] {
      Frame own = frame;
      own.warp = ownWarp;
      Value takesPart;
      if (role.getThreads() == 1) {
        own.warp = own.lane = integer(0);
        takesPart = elect();
      } else if (role.getThreads() % kWarpThreads != 0) {
        takesPart = ownWarp * kWarpThreads + own.lane < int64_t(role.getThreads());
      }
      when(takesPart, [&] { moveRole(role, own); });
      return Registers();
    };
    choose(ownWarp.within(role.getWarps()), placeFirst, [&] {
      placeProducers(roles.drop_front(), frame);
      return Registers();
    });
  }

  void moveRole(RoleOp role, Frame frame) {
    frame.role = role;
    if (!role.getOps<RecordOp>().empty())
      frame.timelineLane = kernel.plan.addTimelineLanes(role);
    kernel.frames[getInsertionBlock()] = frame;
    role.getRegion().walk([&](Operation *op) {
      moved.insert(op);
      for (OpOperand &operand : op->getOpOperands())
        operand.set(scalars.lookupOrDefault(operand.get()));
    });
    getInsertionBlock()->getOperations().splice(getInsertionPoint(),
                                                role.getBody()->getOperations());
  }

  KernelState &kernel;
  /// In the CTA.
  Value warp;
  /// From the scalars above the roles to the current side's copies.
  IRMapping scalars;
  DenseSet<Operation *> moved;
};
} // namespace

DenseSet<Operation *> gemmc::placeRoles(KernelState &kernel) {
  findFillings(kernel);
  return Outline(kernel).write();
}
