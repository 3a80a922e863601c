// Splits the sequential program into producers and a consumer that run at once, on warps of their
// own (warp specialization).
//
//     scf.for %k {                       pipe.role threads 256 {
//       acquire; copy; publish             scf.for %k { wait; MMA; release }
//       wait; MMA; release          =>   }
//     }                                  pipe.role producer 0 threads 1 {
//                                          scf.for %k { acquire; copy; publish }
//                                        }
//
// Needs: rings formed.
// Leaves: pipe.role regions, each a copy of the program with only its own effects and what they
// need. Scalars that several need are computed by each, rather than sent.

#include "Converter.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Transfers.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <map>

namespace gemmc {
#define GEN_PASS_DEF_SPLITROLES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// The producer that runs `op`; none for the consumer.
static std::optional<int64_t> getProducer(Operation *op) {
  if (readsForConverter(op))
    return kConverterFills;
  std::optional<int64_t> producer;
  auto namesProducer = [&](Operation *candidate) {
    if (auto named = dyn_cast<NamesProducerOpInterface>(candidate))
      producer = named.getProducer();
    return producer.has_value();
  };
  if (op->hasTrait<InProducer>() && !namesProducer(op))
    for (Value operand : op->getOperands())
      if (isa<SlotType, BufferType>(operand.getType()))
        dependsOn(operand, namesProducer);
  return producer;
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
  if (op->hasTrait<tile::Declaration>())
    return true;
  // Though it is a scalar, it comes from shared memory, which only roles read.
  if (isa<SortedAtOp>(op))
    return false;
  auto isAbove = [&](Value value) {
    return isa<BlockArgument>(value) || above.contains(value.getDefiningOp());
  };
  return op->getNumResults() == 1 && op->getResult(0).getType().isIntOrFloat() &&
         isMemoryEffectFree(op) && op->getNumRegions() == 0 && !op->hasTrait<InConsumer>() &&
         llvm::all_of(op->getOperands(), isAbove);
}

/// Moves a producer's wait into its work loop, so that it finds its first item before the wait.
/// ptxas would move a wait to the top of its block, above that arithmetic. With `once` the wait
/// stands under a branch, and so in a block of its own.
static void waitLate(RoleOp role) {
  for (GridWaitOp wait : llvm::to_vector(role.getOps<GridWaitOp>())) {
    auto loop = dyn_cast_or_null<WorkOp>(wait->getNextNode());
    if (!loop || loop->getNextNode())
      continue;
    wait->moveBefore(&*llvm::find_if(*loop.getBody(), [](Operation &op) {
      return !isMemoryEffectFree(&op) || op.getNumRegions() > 0 || isYield(&op);
    }));
    wait.setOnce(true);
  }
}

/// The same for a consumer that loads all its tiles itself, and can prefetch them as it waits.
static void prefetchAndWaitLate(RoleOp role) {
  auto waits = llvm::to_vector(role.getOps<GridWaitOp>());
  waitLate(role);
  for (GridWaitOp wait : llvm::make_filter_range(waits, [](auto wait) { return wait.getOnce(); })) {
    // A CTA with no item must not end before the previous kernel either.
    OpBuilder builder = OpBuilder::atBlockEnd(role.getBody());
    GridWaitOp::create(builder, wait.getLoc());
    for (tile::LoadOp load : llvm::to_vector(wait->getBlock()->getOps<tile::LoadOp>()))
      for (Value index : load.getIndices())
        if (Operation *source = index.getDefiningOp();
            source && source->getBlock() == wait->getBlock() && wait->isBeforeInBlock(source) &&
            !isa<TensorType>(index.getType()) &&
            !dependsOn(index, [](Operation *op) { return !isMemoryEffectFree(op); }))
          (void)hoistAbove(source, wait);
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
    bool mayPrefetch = getWholeSchedule(kernel, /*onlyRequests=*/true).prefetch != 0;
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
        else if (op->getNumRegions() == 0 && !isYield(op) && !isa<DrainOp>(op) &&
                 !wouldOpBeTriviallyDead(op))
          effects[getProducer(op)].push_back(op);

    ImplicitLocOpBuilder builder(kernel.getLoc(), kernel.front().getTerminator());
    // The producers keep within one warpgroup, which is what the schedule's registers allow for.
    // Only a converter makes them take a second.
    int64_t converterWarps =
        std::max<int64_t>(tile::Schedule::of(kernel).converterWarps.value_or(1), 1);
    int64_t taken = int64_t(effects.size()) - 1 +
                    llvm::count_if(llvm::make_second_range(effects), needsForwarder);
    bool converts = effects.contains(kConverterFills);
    taken += converts ? converterWarps - 1 : 0;
    int64_t spareWarps = (converts && taken > 4 ? 8 : 4) - taken;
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
      bool isConverter = producer == kConverterFills;
      auto role = RoleOp::create(builder, isConverter ? converterWarps * kWarpThreads : threads);
      role.setProducer(producer);
      if (isConverter)
        role.setReads(kConverterReads);
      ++roles;
      spareWarps -= producer && !isConverter ? role.getWarps() - 1 : 0;
      OpBuilder body = OpBuilder::atBlockEnd(role.getBody());
      ProgramSlice slice(own);
      IRMapping mapping;
      for (Operation *op : program)
        slice.clone(body, op, mapping);
      if (producer)
        waitLate(role);
      else if (tile::Schedule::of(kernel).launchAfterWait == true)
        role.walk([](GridWaitOp wait) { wait.setThenLaunch(true); });
      else if (effects.size() == 1 && mayPrefetch)
        prefetchAndWaitLate(role);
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
