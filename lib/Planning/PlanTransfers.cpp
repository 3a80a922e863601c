// Chooses how each global tile reaches its consumer.
// Needs: dots expanded. Leaves: a transfer on every tile.load of a tile.
// Refuses: a requested transfer that cannot carry its tile. Warns: where a matrix goes a slow way.

#include "Buffers.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Gathers.h"
#include "gemmc/Analysis/Transfers.h"

namespace gemmc {
#define GEN_PASS_DEF_PLANTRANSFERS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using tile::Transfer;

/// Why `transfer` cannot carry this load; empty if it can.
static std::string findObstacle(tile::LoadOp load, Transfer transfer) {
  tile::Access access = load.getAccess();
  if (transfer == Transfer::Direct)
    return "";
  if (load->getParentOfType<pipe::RoleOp>())
    return "the kernel is already split into roles";
  auto isOutOfReach = [](Value index) {
    return isa<TensorType>(index.getType()) && !canComputePointwise(index);
  };
  if (access.isGather() && (usesTma(transfer) || access.isBlocked()))
    return "it is indexed by a tile";
  if (llvm::any_of(access.indices, isOutOfReach))
    return "a producer cannot compute its index tile, which needs more than loads and elementwise "
           "work";
  if (isWritten(access.view))
    return "the kernel also writes it";
  if (access.isBlocked() && feedsMma(load))
    return "it repeats its elements";
  pipe::BufferType buffer = getBufferType(load);
  access.shape.assign(buffer.getShape().begin(), buffer.getShape().end());
  // A start that is rounded down is as aligned as 0 is.
  OpBuilder detached(load.getContext());
  OwningOpRef<arith::ConstantIntOp> zero =
      arith::ConstantIntOp::create(detached, load.getLoc(), 0, 32);
  if (getFetchAlignment(load) > 1)
    access.indices[*access.getViewDim(buffer.getMinor())] = *zero;
  if (transfer == Transfer::Staged)
    return "";
  if (transfer == Transfer::CpAsync) {
    int64_t bytes =
        getCopyVectorWidth(access, buffer, transfer) * tile::getElementBytes(load.getType());
    return bytes >= 4 ? "" : "it has no aligned runs of 4 bytes along the tile's rows";
  }
  int64_t ctas = 1;
  if (sharesAmongPeers(transfer)) {
    std::optional<int64_t> axis = findSharedAxis(load);
    if (!axis)
      return "no other CTA of the cluster loads the same tile";
    ctas = tile::Schedule::of(load).cluster[*axis];
  }
  return toString(planTensorMap(access, buffer, ctas, /*isStore=*/false).takeError());
}

/// Whether a tile for registers is needed while MMAs run, so that a ring should fetch it ahead.
static bool isNeededAmongMmas(tile::LoadOp load) {
  Block *block = load->getBlock();
  auto mmas = block->getOps<pipe::MmaStartOp>();
  if (mmas.empty() || isa<func::FuncOp>(block->getParentOp()))
    return false;
  return block->getParentOp() != getWorkLoop(tile::getKernel(load)) ||
         llvm::any_of(mmas, [&](pipe::MmaStartOp mma) { return load->isBeforeInBlock(mma); });
}

static SmallVector<Transfer> getPreferences(tile::LoadOp load) {
  if (feedsMma(load) && load.getAccess().isGather())
    return {Transfer::Tma, Transfer::CpAsync, Transfer::Direct};
  if (feedsMma(load))
    return {Transfer::Multicast, Transfer::Tma, Transfer::CpAsync, Transfer::Staged,
            Transfer::Direct};
  // A staged copy would hold up its producer for a whole trip to memory, and gain nothing.
  if (isNeededAmongMmas(load))
    return {Transfer::Tma, Transfer::CpAsync, Transfer::Direct};
  return {Transfer::Direct};
}

static LogicalResult plan(tile::LoadOp load) {
  std::string name = tile::Argument(load.getView()).getName();
  std::optional<Transfer> requested = load.getTransfer();
  if (!requested)
    requested = tile::Schedule::of(load).getTransfer(load.getView());
  if (requested && !(isWritten(load.getView()) && !load.getTransfer())) {
    std::string obstacle = findObstacle(load, *requested);
    if (!obstacle.empty())
      return load.emitError("`") << name << "` cannot be loaded by " << stringifyEnum(*requested)
                                 << ": " << obstacle;
    load.setTransfer(requested);
    pipe::explain(load, "`{0}` loads by {1}, as requested", name, stringifyEnum(*requested));
    return success();
  }

  std::string reason = feedsMma(load)            ? "the CTAs of a cluster share the tile"
                       : isNeededAmongMmas(load) ? "the ring fetches it ahead of the MMAs"
                                                 : "no MMA waits for it";
  for (Transfer transfer : getPreferences(load)) {
    std::string obstacle = findObstacle(load, transfer);
    if (!obstacle.empty()) {
      reason = llvm::formatv("{0} cannot take it, as {1}", stringifyEnum(transfer), obstacle);
      continue;
    }
    load.setTransfer(transfer);
    if (!usesTma(transfer) && tile::Schedule::of(load).getEviction(load.getView()))
      reason += "; only TMA takes its eviction hint";
    pipe::explain(load, "`{0}` loads by {1}: {2}", name, stringifyEnum(transfer), reason);
    bool isEmpty = llvm::is_contained(load.getView().getType().getShape(), 0);
    Transfer fast = load.getAccess().isGather() ? Transfer::CpAsync : Transfer::Tma;
    if (feedsMma(load) && !usesTma(transfer) && transfer != fast && !isEmpty)
      emitWarning(load.getLoc(), "`")
          << name << "` is loaded the slow way, without " << (usesTma(fast) ? "TMA" : "cp.async")
          << ", as " << findObstacle(load, fast);
    break;
  }
  return success();
}

/// Gives a gather its own copy of the steps that make `index`, for its producer to run.
static Value privatize(OpBuilder &builder, Value index, IRMapping &copies) {
  if (!isa<TensorType>(index.getType()) || copies.contains(index))
    return copies.lookupOrDefault(index);
  for (Value operand : index.getDefiningOp()->getOperands())
    privatize(builder, operand, copies);
  Operation *copy = builder.clone(*index.getDefiningOp(), copies);
  if (auto load = dyn_cast<tile::LoadOp>(copy))
    load.setTransfer(Transfer::Direct);
  return copy->getResult(0);
}

namespace {
struct PlanTransfers : gemmc::impl::PlanTransfersBase<PlanTransfers> {
  void runOnOperation() override {
    // Gathers come first, as they may leave other loads with nothing to do.
    DenseSet<Operation *> gathers;
    SmallVector<tile::LoadOp> loads = collect<tile::LoadOp>(getOperation());
    for (tile::LoadOp load : llvm::reverse(loads)) {
      if (!load.getAccess().isGather() || load->getParentOfType<pipe::RoleOp>())
        continue;
      if (failed(plan(load)))
        return signalPassFailure();
      gathers.insert(load);
      OpBuilder builder(load);
      IRMapping copies;
      if (load.getTransfer() != Transfer::Direct)
        for (OpOperand &index : load.getIndicesMutable())
          index.set(privatize(builder, index.get(), copies));
    }
    if (!gathers.empty())
      eraseDeadCode(getOperation());
    for (tile::LoadOp load : collect<tile::LoadOp>(getOperation()))
      if (isa<TensorType>(load.getType()) && !gathers.contains(load) && !isAddressTile(load) &&
          failed(plan(load)))
        return signalPassFailure();
  }
};
} // namespace
