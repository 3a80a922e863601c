// Lowers the operations by which a thread learns its place, and waits for other threads and
// kernels.

#include "GlobalMemory.h"
#include "SharedMemory.h"

using namespace gemmc;
using namespace gemmc::pipe;

/// The last four of the 16 named barriers. The CTA, the consumer and its teams of warps use the
/// first.
static constexpr int64_t kFirstBatonBarrier = 12;

static Registers lowerDim(tile::DimOp op, Site &site) {
  return {getSize(site, op.getView(), op.getDim())};
}

static Registers lowerClusterId(ClusterIdOp, Site &site) {
  return {site.cta() / site.kernel.schedule.getClusterSize()};
}

static Registers lowerClusterCount(ClusterCountOp, Site &site) {
  return {site.integer(thread::CtaCountOp::create(site)) / site.kernel.schedule.getClusterSize()};
}

static Registers lowerClusterRank(ClusterRankOp op, Site &site) {
  return {site.getClusterRank(op.getAxis())};
}

static void lowerBarrier(BarrierOp op, Site &site) {
  if (op.getAfterTmaStores()) {
    thread::TmaWaitOp::create(site, /*pending=*/0, /*only_reads=*/false);
    thread::FenceOp::create(site, thread::Fence::AsyncGlobal);
  }
  syncTeam(site, site.getRole().getWarps());
}

/// A warpgroup waits for the baton on a named barrier of its own, at which the one before it
/// arrives.
static Int getBatonBarrier(Int group) { return group + kFirstBatonBarrier; }

static void lowerBatonTake(BatonTakeOp op, Site &site) {
  Int group = site.warp() / 4;
  site.when(op.getLast() ? Value(group.equals(0)) : nullptr, [&] {
    thread::SyncThreadsOp::create(site, getBatonBarrier(group), 2 * kWarpgroupThreads);
  });
}

static void lowerBatonPass(BatonPassOp op, Site &site) {
  Int next = (site.warp() / 4 + 1) % (site.getRole().getWarps() / 4);
  site.when(op.getFirst() ? Value(next.equals(0)) : nullptr, [&] {
    thread::ArriveThreadsOp::create(site, getBatonBarrier(next), 2 * kWarpgroupThreads);
  });
}

static void lowerAnchor(AnchorOp, Site &site) { thread::AnchorOp::create(site); }

/// Asks L2 for the tiles that are loaded straight after `wait`, as far as their places are known.
static void prefetchLoads(GridWaitOp wait, Site &site) {
  auto isKnown = [&](Value index) {
    Operation *source = index.getDefiningOp();
    return !isa<TensorType>(index.getType()) &&
           (!source || source->getBlock() != wait->getBlock() || source->isBeforeInBlock(wait));
  };
  for (Operation *op = wait; op && op->getNumRegions() == 0; op = op->getNextNode())
    if (auto load = dyn_cast<tile::LoadOp>(op);
        load && isa<TensorType>(load.getType()) && llvm::all_of(load.getIndices(), isKnown))
      forEachGlobalRun(site, load.getAccess(), getLayout(load),
                       [&](ArrayRef<int64_t>, const GlobalPlace &place) {
                         thread::PrefetchOp::create(site, place.address, place.inside);
                       });
}

static void lowerGridWait(GridWaitOp op, Site &site) {
  auto wait = [&] {
    thread::GridWaitOp::create(site);
    if (!op.getThenLaunch())
      return;
    // The next kernel reads what the previous one wrote with no wait of its own. The signal to
    // launch it orders no memory, so a fence must release those writes first.
    thread::FenceOp::create(site, thread::Fence::Gpu);
    thread::LaunchDependentsOp::create(site);
  };
  if (!op.getOnce())
    return wait();
  Value hasWaited = site.getVariable(op, "has waited", site.getI1Type());
  site.when(site.integer(thread::GetOp::create(site, site.getI1Type(), hasWaited)) ^ 1, [&] {
    if (site.getRole().isConsumer())
      prefetchLoads(op, site);
    wait();
  });
  site.write(hasWaited, site.always());
}

void gemmc::addLaunchPatterns(Patterns &patterns) {
  patterns.add(lowerDim);
  patterns.add(lowerClusterId);
  patterns.add(lowerClusterCount);
  patterns.add(lowerClusterRank);
  patterns.add(lowerBarrier);
  patterns.add(lowerBatonTake);
  patterns.add(lowerBatonPass);
  patterns.add(lowerAnchor);
  patterns.add(lowerGridWait);
}
