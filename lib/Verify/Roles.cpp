#include "Roles.h"

#include "gemmc/Analysis/Gathers.h"
#include "gemmc/Analysis/Scalars.h"

#include "llvm/ADT/StringSet.h"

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
  bool consumes = op->hasTrait<InConsumer>() || (!namesRole(op) && touchesTiles(op) &&
                                                 !isa<arith::ConstantOp>(op) && !makesAddresses);
  if (consumes && !role.isConsumer())
    return op->emitOpError("can run only in the consumer");
  bool suitsRole = (op->hasTrait<InProducer>() && role.getProducer()) ||
                   (op->hasTrait<InForwarder>() && role.getForwarder());
  if (namesRole(op) && !consumes && !suitsRole)
    return op->emitOpError("can run only in a ")
           << (op->hasTrait<InProducer>() ? "producer" : "forwarder");
  if (auto named = dyn_cast<NamesProducerOpInterface>(op);
      named && role.getProducer() != named.getProducer())
    return op->emitOpError("can run only in producer ") << named.getProducer();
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
  llvm::StringSet<> names;
  RoleOp consumer;
  for (Operation &op : kernel.front().without_terminator()) {
    auto role = dyn_cast<RoleOp>(op);
    if (!role && !mayStandAbove(&op))
      return op.emitOpError("must be inside a role");
    if (!role && !names.empty())
      return op.emitOpError("must come before the roles");
    if (failed(verifyResults(&op)))
      return failure();
    if (!role)
      continue;
    if (!names.insert(role.describe()).second || role.getConsumer() != 0)
      return role.emitError(role.isConsumer() ? "a kernel has only one consumer role, number 0"
                                              : "two roles have this producer number");
    consumer = role.isConsumer() ? role : consumer;
  }
  if (!consumer)
    return kernel.emitError("this kernel has no consumer role");
  int64_t threads = tile::Schedule::of(kernel).getConsumerWarps() * kWarpThreads;
  if (int64_t(consumer.getThreads()) != threads)
    return consumer.emitError("the consumer needs ")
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
