#include "Roles.h"

#include "gemmc/Analysis/Gathers.h"
#include "gemmc/Analysis/Scalars.h"

using namespace gemmc;
using namespace gemmc::pipe;

static bool touchesTiles(Operation *op) {
  return llvm::any_of(op->getOperands(), isTile) || llvm::any_of(op->getResults(), isTile);
}

static bool namesRole(Operation *op) {
  return op->hasTrait<InConsumer>() || op->hasTrait<InProducer>() || op->hasTrait<InForwarder>();
}

static bool mayStandAbove(Operation *op) {
  if (op->hasTrait<tile::Declaration>() || isa<arith::ConstantOp>(op))
    return true;
  return op->getNumRegions() == 0 && isMemoryEffectFree(op) && !touchesTiles(op) &&
         !namesRole(op) && !isa<FieldOp>(op);
}

static LogicalResult verifyPlace(Operation *op, RoleOp role, bool makesAddresses) {
  if (op->hasTrait<tile::NeedsPlanning>())
    return op->emitOpError("cannot stand in a role; write it with pipe operations");
  if (op->getNumRegions() > 0 && !isa<scf::ForOp, scf::IfOp, WorkOp>(op))
    return op->emitOpError("is not part of the tile language");
  bool worksOnTiles = isa<WriteOp>(op) || (!namesRole(op) && touchesTiles(op) &&
                                           !isa<arith::ConstantOp>(op) && !makesAddresses);
  // A converter reads, computes and writes. What involves other warps or a view is the consumer's.
  bool mayConvert = isa<WaitOp, ReleaseOp, ReadOp, WriteOp>(op) || op->getNumRegions() > 0 ||
                    (isPure(op) && !namesRole(op));
  if ((worksOnTiles || op->hasTrait<InConsumer>()) && !role.isConsumer() &&
      !(role.isConverter() && mayConvert))
    return op->emitOpError(isa<WriteOp>(op) ? "can run only in a consumer or a converter"
                                            : "can run only in the consumer");
  bool copies = op->hasTrait<InProducer>() && !isa<AcquireOp, PublishOp, WriteOp, DrainOp>(op);
  bool suitsRole = op->hasTrait<InConsumer>() ||
                   (op->hasTrait<InForwarder>() && role.getForwarder()) ||
                   (op->hasTrait<InProducer>() && role.getFillingNumber() &&
                    !(copies && role.getReadingNumber()));
  if (namesRole(op) && !suitsRole)
    return op->emitOpError("can run only in a ")
           << (op->hasTrait<InProducer>() ? "producer" : "forwarder");
  if (auto named = dyn_cast<NamesProducerOpInterface>(op);
      named && role.getFillingNumber() != named.getProducer())
    return op->emitOpError("can run only in producer ") << named.getProducer();
  auto store = dyn_cast<StagedStoreOp>(op);
  if (role.isConsumer() && role.getWarps() != getConsumerWarps(role) &&
      (op->hasTrait<SyncsConsumer>() || isa<BatonTakeOp, BatonPassOp, ClusterSumOp>(op) ||
       (store && 4 % store.getStaging().getDefiningOp<StagingOp>().getWarps() != 0)))
    return op->emitOpError(
        "needs all the consumer warps in one role; consumers meet only at rings");
  return success();
}

static LogicalResult verifyResults(Operation *op) {
  if (isa<PipeDialect>(op->getDialect()) && op->getNumRegions() == 0)
    return success();
  for (Type type : op->getResultTypes()) {
    if (type.isIntOrFloat() || isa<RankedTensorType>(type))
      continue;
    if (op->getNumRegions() == 0)
      return op->emitOpError("works only on scalars and tiles, not ") << type;
    if (!isa<SlotType, tile::InFlightType>(type))
      return op->emitOpError("can carry only scalars, tiles, slots and MMAs, not ") << type;
  }
  return success();
}

/// wgmma and barriers need whole warpgroups, whose warps may have different owners.
static LogicalResult verifyConvergence(Operation *op) {
  if ((usesTensorCores(op) || isa<BarrierOp>(op)) && controlDependsOn(op, llvm::IsaPred<OwnsSumOp>))
    return op->emitOpError("needs every consumer warp, but a loop or branch around it depends on "
                           "pipe.owns_sum");
  return success();
}

FailureOr<RoleOp> gemmc::verifyRoles(func::FuncOp kernel) {
  if (!kernel.getBody().hasOneBlock())
    return kernel.emitError("a kernel has a body of one block");
  DenseSet<uint64_t> filling, reading, forwarding;
  SmallVector<RoleOp> consumers;
  bool rolesHaveBegun = false;
  for (Operation &op : kernel.front().without_terminator()) {
    auto role = dyn_cast<RoleOp>(op);
    if (!role && !mayStandAbove(&op))
      return op.emitOpError("must be inside a role");
    if (!role && rolesHaveBegun)
      return op.emitOpError("must come before the roles");
    if (failed(verifyResults(&op)))
      return failure();
    if (!role)
      continue;
    rolesHaveBegun = true;
    auto isNew = [](DenseSet<uint64_t> &numbers, std::optional<uint64_t> number) {
      return !number || numbers.insert(*number).second;
    };
    if (!isNew(filling, role.getFillingNumber()) || !isNew(forwarding, role.getForwarder()))
      return role.emitError("two roles have this producer number");
    if (!isNew(reading, role.getReadingNumber()) ||
        (role.isConsumer() && role.getConsumer() != consumers.size()))
      return role.emitError("consumers are numbered from 0, in order, and no two alike");
    if (role.isConsumer())
      consumers.push_back(role);
  }
  if (consumers.empty())
    return kernel.emitError("this kernel has no consumer role");
  RoleOp consumer = consumers.front();
  int64_t threads = tile::Schedule::of(kernel).getConsumerWarps() * kWarpThreads;
  if (getTileThreads(consumer) != threads || llvm::any_of(consumers, [](RoleOp role) {
        return role.getThreads() % kWarpgroupThreads != 0;
      }))
    return consumer.emitError(consumers.size() == 1 ? "the consumer needs "
                                                    : "the consumers need whole warpgroups, and ")
           << threads << " threads, 128 for each of the schedule's `warpgroups`";

  for (RoleOp role : kernel.getOps<RoleOp>()) {
    DenseSet<Operation *> addressing = findAddressOps(role);
    auto verify = [&](Operation *op) -> WalkResult {
      bool makesAddresses = addressing.contains(op) && isPointwise(op);
      return success(succeeded(verifyPlace(op, role, makesAddresses)) &&
                     succeeded(verifyResults(op)) && succeeded(verifyConvergence(op)));
    };
    if (role.getRegion().walk<WalkOrder::PreOrder>(verify).wasInterrupted())
      return failure();
  }
  return consumer;
}
