// Lowers the operations by which a thread learns its place, and waits for other threads and
// kernels.

#include "GlobalMemory.h"
#include "SharedMemory.h"

using namespace gemmc;
using namespace gemmc::pipe;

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
  site.when(site.integer(thread::GetOp::create(site, site.getI1Type(), hasWaited)) ^ 1, wait);
  site.write(hasWaited, site.always());
}

void gemmc::addLaunchPatterns(Patterns &patterns) {
  patterns.add(lowerDim);
  patterns.add(lowerClusterId);
  patterns.add(lowerClusterCount);
  patterns.add(lowerClusterRank);
  patterns.add(lowerBarrier);
  patterns.add(lowerGridWait);
}
