// Splits the sequential program into producers and a consumer that run at once.
// Needs: rings formed. Leaves: pipe.role regions, each a copy of the program with only its own
// effects and what they need. Scalars that both need are computed twice rather than sent.

#include "Rewriting.h"

#include "gemmc/Analysis/Transfers.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <map>

namespace gemmc {
#define GEN_PASS_DEF_SPLITROLES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// The producer that acquired `slot`; none if it is the consumer's.
static std::optional<int64_t> getHolder(Value slot) {
  std::optional<int64_t> producer;
  dependsOn(slot, [&](Operation *op) {
    if (auto acquire = dyn_cast<AcquireOp>(op))
      producer = acquire.getProducer();
    return producer.has_value();
  });
  return producer;
}

/// The producer that runs `op`; none for the consumer.
static std::optional<int64_t> getProducer(Operation *op) {
  return llvm::TypeSwitch<Operation *, std::optional<int64_t>>(op)
      .Case<AcquireOp, PrefetchOp>([](auto own) { return own.getProducer(); })
      .Case([](PublishOp publish) { return getHolder(publish.getSlot()); })
      .Case([](CopyOp copy) { return getHolder(copy.getBuffer()); })
      .Default(std::nullopt);
}

/// Enough threads to give each a few vectors of the largest copy. Every one arrives on the barrier.
static int64_t countThreads(ArrayRef<Operation *> ops, int64_t maxWarps) {
  constexpr int64_t vectorsPerThread = 8;
  int64_t vectors = 1;
  for (Operation *op : ops) {
    if (auto copy = dyn_cast<CopyOp>(op); copy && !copy.usesTma()) {
      BufferType buffer = copy.getBuffer().getType();
      int64_t width = getCopyVectorWidth(copy.getAccess(), buffer, copy.getTransfer());
      vectors = std::max(vectors, computeProduct(buffer.getShape()) / width);
    }
  }
  if (vectors > kWarpThreads * vectorsPerThread)
    return kWarpThreads * llvm::bit_floor(uint64_t(maxWarps));
  return llvm::any_of(ops, llvm::IsaPred<PrefetchOp>) ? kWarpThreads
                                                      : std::min(vectors, kWarpThreads);
}

static bool needsForwarder(ArrayRef<Operation *> ops) {
  return llvm::any_of(ops, [](Operation *op) {
    return isa<CopyOp>(op) && cast<CopyOp>(op).getTransfer() == tile::Transfer::Dsm;
  });
}

/// Whether `op` belongs above the roles: a declaration, or a scalar that depends on no role.
static bool staysAbove(Operation *op, const DenseSet<Operation *> &above) {
  if (isa<RingOp, StagingOp, TensorMapOp, GridOp, tile::RequireOp>(op))
    return true;
  auto isAbove = [&](Value value) {
    return isa<BlockArgument>(value) || above.contains(value.getDefiningOp());
  };
  return op->getNumResults() == 1 && op->getResult(0).getType().isIntOrFloat() &&
         isMemoryEffectFree(op) && op->getNumRegions() == 0 && !isa<OwnsSumOp>(op) &&
         llvm::all_of(op->getOperands(), isAbove);
}

/// Moves a producer's wait into its work loop, so that it finds its first item before the wait.
static void waitLate(RoleOp role) {
  for (GridWaitOp wait : llvm::to_vector(role.getOps<GridWaitOp>())) {
    auto loop = dyn_cast_or_null<scf::ForOp>(wait->getNextNode());
    if (!loop || loop->getNextNode())
      continue;
    wait->moveBefore(&*llvm::find_if(*loop.getBody(), [](Operation &op) {
      return !isMemoryEffectFree(&op) || op.getNumRegions() > 0 || isa<scf::YieldOp>(op);
    }));
  }
}

namespace {
struct SplitRoles : gemmc::impl::SplitRolesBase<SplitRoles> {
  void runOnOperation() override {
    if (failed(expectDone<tile::WorkOp>(getOperation(), "tile-distribute-work")))
      return signalPassFailure();
    func::FuncOp kernel = getOperation();
    if (contains<RoleOp>(kernel))
      return;
    DenseSet<Operation *> above;
    SmallVector<Operation *> program, waits;
    for (Operation &op : kernel.front().without_terminator())
      if (staysAbove(&op, above))
        above.insert(&op);
      else
        program.push_back(&op);

    std::map<std::optional<int64_t>, SmallVector<Operation *>> effects{{std::nullopt, {}}};
    for (Operation *top : program)
      for (Operation *op : collect<Operation *>(top))
        if (isa<GridWaitOp>(op))
          waits.push_back(op);
        else if (op->getNumRegions() == 0 && !isa<scf::YieldOp, DrainOp>(op) &&
                 !wouldOpBeTriviallyDead(op))
          effects[getProducer(op)].push_back(op);

    ImplicitLocOpBuilder builder(kernel.getLoc(), kernel.front().getTerminator());
    // The producers keep within one warpgroup, which is what the schedule's registers allow for.
    int64_t spareWarps = 4 - (int64_t(effects.size()) - 1) -
                         llvm::count_if(llvm::make_second_range(effects), needsForwarder);
    for (auto &[producer, own] : effects) {
      ProgramSlice unwaited(own);
      auto needsWait = [&](Operation *op) {
        return unwaited.contains(op) && needsPreviousKernel(op);
      };
      // The consumer always waits, or this kernel could end before the previous one.
      if (!producer || llvm::any_of(collect<Operation *>(kernel), needsWait))
        llvm::append_range(own, waits);

      int64_t threads = producer ? countThreads(own, std::max<int64_t>(spareWarps, 0) + 1)
                                 : tile::Schedule::of(kernel).getConsumerWarps() * kWarpThreads;
      auto role = RoleOp::create(builder, nullptr, threads, nullptr, nullptr);
      role.setProducer(producer);
      spareWarps -= producer ? role.getWarps() - 1 : 0;
      role.setForwards(needsForwarder(own));
      OpBuilder body = OpBuilder::atBlockEnd(&role.getRegion().emplaceBlock());
      ProgramSlice slice(own);
      IRMapping mapping;
      for (Operation *op : program)
        slice.clone(body, op, mapping);
      if (producer)
        waitLate(role);
    }
    for (Operation *op : program)
      for (Operation *user : op->getUsers())
        if (above.contains(user)) {
          user->emitError("the host cannot compute this; use only sizes and scalar arguments");
          return signalPassFailure();
        }
    for (Operation *op : llvm::reverse(program))
      op->erase();
  }
};
} // namespace
