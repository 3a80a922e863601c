// Lowers a kernel's prologue, its roles and its control flow, and hands out the other operations.

#include "KernelLowering.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace gemmc;
using namespace gemmc::pipe;

KernelLowering::KernelLowering(func::FuncOp kernel, LLVM::LLVMFuncOp entry,
                               LLVM::GlobalOp sharedMemory)
    : kernel(kernel), entry(entry), sharedMemory(sharedMemory),
      schedule(tile::Schedule::of(kernel)), memory(kernel), plan(kernel, entry),
      gpu(kernel.getLoc(), kernel.getContext()) {}

FailureOr<std::string> KernelLowering::run() {
  if (failed(checkTimeline()))
    return failure();
  gpu.setInsertionPointToStart(entry.addEntryBlock(gpu));
  shared =
      LLVM::PtrToIntOp::create(gpu, gpu.getI32Type(), LLVM::AddressOfOp::create(gpu, sharedMemory));
  constexpr int64_t descriptorAddressMask = 0x3FFFF;
  sharedDescriptor = (gpu.integer(shared) & descriptorAddressMask) / 16;
  // The shuffle tells ptxas that the warp's number is uniform, which keeps descriptors in its
  // uniform registers.
  warp = gpu.readFromLane(gpu.threadId() / kWarpThreads, gpu.integer(0));
  lane = gpu.threadId() % kWarpThreads;
  initializeBarriers();
  lowerRoles();
  LLVM::ReturnOp::create(gpu, ValueRange());

  int64_t warps = 0;
  for (RoleOp each : kernel.getOps<RoleOp>())
    warps = std::max<int64_t>(
        warps, llvm::alignTo(*each.getFirstWarp() + each.getWarps(), each.getRegisters() ? 4 : 1));
  gpu.declareKernel(entry, warps * kWarpThreads, schedule.ctasPerSm.value_or(1));
  return plan.finish(warps * kWarpThreads, memory.bytes);
}

void KernelLowering::initializeBarriers() {
  gpu.when(gpu.integer(warp).equals(1) & gpu.integer(lane).equals(0), [&] {
    for (TensorMapOp map : kernel.getOps<TensorMapOp>())
      gpu.prefetchTensorMap(plan.getTensorMap(map));
  });
  if (llvm::all_of(memory.allocations, [](const Allocation &each) { return each.barriers == 0; }))
    return;
  // Given an address for each lane, ptxas makes a loop with a fence in every trip.
  gpu.when(gpu.integer(warp).equals(0), [&] {
    gpu.when(gpu.elect(), [&] {
      llvm::for_each(memory.allocations, [&](const Allocation &each) { initialize(each); });
      gpu.fenceBarrierInit();
    });
  });
  gpu.syncCta();
}

/// The consumer and the producers each compute the kernel's scalars, as ptxas spills what they
/// share.
void KernelLowering::enterSide(RoleOp first) {
  if (first.getRegisters())
    gpu.setRegisters(*first.getRegisters(), /*increase=*/first.isConsumer());
  cta = gpu.ctaId();
  lane = gpu.laneId();
  lowerBlock(kernel.front());
}

void KernelLowering::lowerRoles() {
  // No CTA may signal a peer before that peer's barriers exist. Only under multicast do producers
  // signal peers, so otherwise they start at once.
  bool inCluster = schedule.getClusterSize() > 1;
  bool multicasts =
      llvm::any_of(kernel.getOps<RingOp>(), [](RingOp ring) { return ring.getMulticast(); });
  if (inCluster)
    gpu.arriveCluster();
  if (inCluster && multicasts)
    gpu.waitCluster();
  if (schedule.dependentLaunch.value_or(false) && schedule.launchAfterWait != true)
    gpu.launchDependents();

  SmallVector<RoleOp> producers(kernel.getOps<RoleOp>());
  RoleOp *found = llvm::find_if(producers, [](RoleOp each) { return each.isConsumer(); });
  RoleOp consumer = *found;
  producers.erase(found);
  auto consume = [&] {
    enterSide(consumer);
    if (inCluster && !multicasts)
      gpu.waitCluster();
    lowerRole(consumer);
    return Registers();
  };
  auto produce = [&] {
    enterSide(producers.front());
    llvm::for_each(producers, [&](RoleOp producer) { lowerRole(producer); });
    if (inCluster && !multicasts) {
      gpu.syncWarp();
      gpu.waitCluster();
    }
    return Registers();
  };
  if (producers.empty())
    consume();
  else
    gpu.choose(gpu.integer(warp) < consumer.getWarps(), consume, produce);
}

void KernelLowering::lowerRole(RoleOp op) {
  role = op;
  cursors.clear();
  gpu.setLoc(op.getLoc());
  auto runBody = [&] {
    startTimeline();
    lowerBlock(*op.getBody());
    endTimeline();
    // Shared memory must outlive the copies that use it.
    bool stores = false, copies = false;
    op.walk([&](StagedStoreOp store) { stores |= bool(store.getMap()); });
    op.walk([&](CopyOp copy) { copies |= copy.getTransfer() == tile::Transfer::CpAsync; });
    if (stores)
      gpu.waitUntilStoresRead(0);
    if (copies)
      gpu.waitAsyncCopies();
  };
  if (op.isConsumer())
    return runBody();

  llvm::SaveAndRestore inRole(warp, Value(gpu.integer(warp) - int64_t(*op.getFirstWarp())));
  gpu.when(gpu.integer(warp).within(op.getWarps()), [&] {
    if (op.getThreads() == 1) {
      Int ownWarp = gpu.integer(warp);
      Value zero = gpu.integer(0);
      llvm::SaveAndRestore onlyWarp(warp, zero), onlyLane(lane, zero);
      if (!op.getForwards())
        return gpu.when(gpu.elect(), runBody);
      gpu.when(ownWarp.equals(0), [&] { gpu.when(gpu.elect(), runBody); });
      llvm::SaveAndRestore forwarding(isForwarder, true);
      return gpu.when(ownWarp.equals(1),
                      [&] { gpu.when(gpu.elect(), [&] { lowerBlock(*op.getBody()); }); });
    }
    Int thread = gpu.integer(warp) * kWarpThreads + lane;
    gpu.when(op.getThreads() % kWarpThreads ? Value(thread < int64_t(op.getThreads())) : nullptr,
             runBody);
  });
}

Registers KernelLowering::get(Value value) {
  if (auto known = lowered.find(value); known != lowered.end())
    return known->second;
  return {plan.getScalar(value)};
}

Registers KernelLowering::flatten(ValueRange values) {
  Registers flat;
  for (Value value : values)
    llvm::append_range(flat, get(value));
  return flat;
}

void KernelLowering::defineAll(ValueRange values, ValueRange flat) {
  for (Value value : values) {
    size_t count = std::max<int64_t>(getRegisterCount(value.getType()), 1);
    define(value, flat.take_front(count));
    flat = flat.drop_front(count);
  }
}

void KernelLowering::lower(scf::ForOp op) {
  llvm::SaveAndRestore untilLoopEnds(heldIndices);
  if (!isForwarder)
    holdIndices(op);
  auto body = [&](Value position, ValueRange carried) {
    define(op.getInductionVar(), {position});
    defineAll(op.getRegionIterArgs(), carried);
    lowerBlock(*op.getBody());
    return flatten(op.getYieldedValues());
  };
  defineAll(op.getResults(), gpu.loop(getInt(op.getLowerBound()), getInt(op.getUpperBound()),
                                      getInt(op.getStep()), flatten(op.getInitArgs()), body));
}

void KernelLowering::lower(scf::IfOp op) {
  auto branch = [&](Region &region) {
    if (region.empty())
      return Registers();
    lowerBlock(region.front());
    return flatten(region.front().getTerminator()->getOperands());
  };
  defineAll(op.getResults(),
            gpu.choose(
                getInt(op.getCondition()), [&] { return branch(op.getThenRegion()); },
                [&] { return branch(op.getElseRegion()); }));
}

void KernelLowering::lower(GridWaitOp op) {
  if (role.isConsumer() || !op->getParentOfType<scf::ForOp>()) {
    gpu.waitForPreviousGrid();
    if (role.isConsumer() && schedule.launchAfterWait == true)
      gpu.launchDependents();
    return;
  }
  // ptxas moves a wait to the top of its block, above the arithmetic that could have run meanwhile.
  // A branch that only the first item takes gives the wait a block of its own.
  Value hasWaited = makeVariable(gpu.getI1Type(), /*zeroed=*/true);
  Int isFirst = gpu.integer(LLVM::LoadOp::create(gpu, gpu.getI1Type(), hasWaited)) ^ 1;
  gpu.when(isFirst, [&] { gpu.waitForPreviousGrid(); });
  LLVM::StoreOp::create(gpu, gpu.integer(1, /*bits=*/1), hasWaited);
}

int64_t KernelLowering::getClusterStride(int64_t axis) const {
  return computeStrides(schedule.getClusterShape())[axis];
}

Int KernelLowering::getClusterRank(int64_t axis) {
  return gpu.integer(cta) / getClusterStride(axis) % schedule.getClusterShape()[axis];
}

Int KernelLowering::getFirstPeer(int64_t axis) {
  return gpu.integer(cta) % schedule.getClusterSize() -
         getClusterRank(axis) * getClusterStride(axis);
}

Value KernelLowering::makeVariable(Type type, bool zeroed) {
  OpBuilder::InsertionGuard guard(gpu);
  gpu.setInsertionPointToStart(&entry.front());
  Value variable =
      LLVM::AllocaOp::create(gpu, gpu.getType<LLVM::LLVMPointerType>(), type, gpu.integer(1));
  if (zeroed)
    LLVM::StoreOp::create(gpu, LLVM::ZeroOp::create(gpu, type), variable);
  return variable;
}

std::pair<Int, Int> KernelLowering::advance(Operation *owner, int64_t length) {
  Type i32 = gpu.getI32Type();
  if (!cursors.contains(owner))
    cursors[owner] = {makeVariable(i32, /*zeroed=*/true), makeVariable(i32, /*zeroed=*/true)};
  Cursor cursor = cursors[owner];
  Int index =
      length == 1 ? gpu.integer(0) : gpu.integer(LLVM::LoadOp::create(gpu, i32, cursor.index));
  Int parity = gpu.integer(LLVM::LoadOp::create(gpu, i32, cursor.parity));
  Int wraps = index.equals(length - 1);
  LLVM::StoreOp::create(gpu, wraps.select(gpu.integer(0), index + 1), cursor.index);
  LLVM::StoreOp::create(gpu, wraps.select(parity ^ 1, parity), cursor.parity);
  return {index, parity};
}

void KernelLowering::lowerBlock(Block &block) {
  for (Operation &op : block) {
    gpu.setLoc(op.getLoc());
    recordAround(&op, [&] { lowerOperation(&op); });
  }
}

void KernelLowering::lowerOperation(Operation *op) {
  // A producer's tiles are indices, of which each copy computes what it needs.
  if (role && !role.isConsumer() && llvm::any_of(op->getResultTypes(), llvm::IsaPred<TensorType>))
    return;
  if (isForwarder && lowerInForwarder(op))
    return;
  auto give = [&](Value value) {
    int64_t count = std::max<int64_t>(getRegisterCount(op->getResult(0).getType()), 1);
    define(op->getResult(0), Registers(count, value));
  };
  llvm::TypeSwitch<Operation *>(op)
      .Case<scf::ForOp, scf::IfOp, tile::IotaOp, tile::LoadOp, tile::StoreOp, WarpReduceOp, ReadOp,
            ShareOp, CopyOp, PrefetchOp, StagedStoreOp, AcquireOp, PublishOp, WaitOp, ReleaseOp,
            DrainOp, GridWaitOp, FieldOp, OwnsSumOp, ClusterSumOp, MmaStartOp, MmaAwaitOp,
            MmaRetireOp>([&](auto own) { lower(own); })
      .Case<tile::BroadcastOp, tile::ReshapeOp, tile::TransposeOp, tile::SliceOp, tile::ConcatOp>(
          [&](Operation *) { lowerRearrangement(op); })
      .Case([&](BarrierOp) { syncTeam(role.getWarps()); })
      .Case([&](arith::ConstantOp constant) { give(arithmetic.constant(constant.getValue())); })
      .Case([&](tile::SplatOp splat) { give(get(splat.getSource()).front()); })
      .Case([&](tile::DimOp dim) { give(getSize(dim.getView(), dim.getDim())); })
      .Case([&](ClusterIdOp) { give(gpu.integer(cta) / schedule.getClusterSize()); })
      .Case([&](ClusterCountOp) { give(gpu.ctaCount() / schedule.getClusterSize()); })
      .Case([&](ClusterRankOp rank) { give(getClusterRank(rank.getAxis())); })
      .Case<RoleOp, RingOp, StagingOp, TensorMapOp, GridOp, tile::RequireOp, scf::YieldOp,
            func::ReturnOp>([](Operation *) {})
      .Default([&](Operation *) { lowerElementwise(op); });
}
