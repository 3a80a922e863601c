#include "Roles.h"

#include "gemmc/Analysis/Gathers.h"
#include "gemmc/Analysis/Scalars.h"

using namespace gemmc;
using namespace gemmc::pipe;

static bool isTile(Type type) { return isa<TensorType, tile::InFlightType>(type); }

static bool touchesTiles(Operation *op) {
  return llvm::any_of(op->getOperandTypes(), isTile) || llvm::any_of(op->getResultTypes(), isTile);
}

static bool mayStandAbove(Operation *op) {
  if (isa<arith::ArithDialect, math::MathDialect>(op->getDialect()))
    return isa<arith::ConstantOp>(op) || !touchesTiles(op);
  return isa<ClusterIdOp, ClusterCountOp, ClusterRankOp, tile::DimOp, tile::RequireOp, RingOp,
             StagingOp, TensorMapOp, GridOp>(op);
}

static LogicalResult verifyPlace(Operation *op, RoleOp role) {
  if (isa<tile::WorkOp, tile::DotOp, tile::ScaledDotOp, tile::DotStartOp, tile::DotAwaitOp,
          tile::ReduceOp>(op))
    return op->emitOpError("cannot stand in a role; write it with pipe operations");
  if (op->getNumRegions() > 0 && !isa<scf::ForOp, scf::IfOp>(op))
    return op->emitOpError("is not part of the tile language");
  bool addresses = op->getNumResults() == 1 && isPointwise(op) && isAddressTile(op->getResult(0));
  bool consumes = isa<WaitOp, ReleaseOp, MmaRetireOp, OwnsSumOp, BarrierOp>(op) ||
                  (touchesTiles(op) && !isa<arith::ConstantOp, CopyOp>(op) && !addresses);
  if (consumes && !role.isConsumer())
    return op->emitOpError("can run only in the consumer");
  if (isa<PublishOp, CopyOp, DrainOp>(op) && role.isConsumer())
    return op->emitOpError("can run only in a producer");
  if (isa<AcquireOp, PrefetchOp>(op)) {
    uint64_t own =
        isa<AcquireOp>(op) ? cast<AcquireOp>(op).getProducer() : cast<PrefetchOp>(op).getProducer();
    if (role.getProducer() != own)
      return op->emitOpError("can run only in producer ") << own;
  }
  return success();
}

static LogicalResult verifyResults(Operation *op) {
  if (isa<PipeDialect>(op->getDialect()))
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

/// wgmma needs a whole warpgroup, whose warps may have different owners.
static LogicalResult verifyConvergence(Operation *op) {
  if (isa<MmaStartOp, MmaAwaitOp, MmaRetireOp>(op) &&
      controlDependsOn(op, llvm::IsaPred<OwnsSumOp>))
    return op->emitOpError("needs every consumer warp, but a loop or branch around it depends on "
                           "pipe.owns_sum");
  return success();
}

FailureOr<RoleOp> gemmc::verifyRoles(func::FuncOp kernel) {
  if (!kernel.getBody().hasOneBlock())
    return kernel.emitError("a kernel has a body of one block");
  llvm::SmallDenseMap<int64_t, RoleOp> roles;
  constexpr int64_t consumerKey = -1;
  for (Operation &op : kernel.front().without_terminator()) {
    auto role = dyn_cast<RoleOp>(op);
    if (!role && !mayStandAbove(&op))
      return op.emitOpError("must be inside a role");
    if (!role && !roles.empty())
      return op.emitOpError("must come before the roles");
    if (failed(verifyResults(&op)))
      return failure();
    if (role && !roles.try_emplace(role.getProducer().value_or(consumerKey), role).second)
      return role.emitError(role.isConsumer() ? "a kernel has only one consumer role"
                                              : "two roles have this producer number");
  }
  RoleOp consumer = roles.lookup(consumerKey);
  if (!consumer)
    return kernel.emitError("this kernel has no consumer role");
  int64_t threads = tile::Schedule::of(kernel).getConsumerWarps() * kWarpThreads;
  if (int64_t(consumer.getThreads()) != threads)
    return consumer.emitError("the consumer needs ")
           << threads << " threads, 128 for each of the schedule's `warpgroups`";

  for (RoleOp role : kernel.getOps<RoleOp>()) {
    auto verify = [&](Operation *op) -> WalkResult {
      return success(succeeded(verifyPlace(op, role)) && succeeded(verifyResults(op)) &&
                     succeeded(verifyConvergence(op)));
    };
    if (role.getRegion().walk<WalkOrder::PreOrder>(verify).wasInterrupted())
      return failure();
  }
  return consumer;
}

int64_t gemmc::countWarps(func::FuncOp kernel) {
  int64_t packed = 0, warps = 1;
  for (RoleOp role : kernel.getOps<RoleOp>()) {
    packed += role.getWarps();
    int64_t end = std::max<int64_t>(packed, role.getFirstWarp().value_or(0) + role.getWarps());
    // setmaxnreg acts on whole warpgroups.
    warps = std::max<int64_t>(warps, llvm::alignTo(end, role.getRegisters() ? 4 : 1));
  }
  return warps;
}
