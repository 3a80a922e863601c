// Gives each role its warps, and moves registers from the producers to the consumer if it needs
// them. Needs: roles split. Leaves: `first_warp` on every role, and the thread count on the
// pipe.grid.

#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"

namespace gemmc {
#define GEN_PASS_DEF_ALLOCATEREGISTERS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// Room for scales, addresses and an epilogue, beside the accumulators.
static constexpr int64_t kComfortableSpare = 64;

/// A lone thread that feeds TMA may do with fewer than usual, and threads that copy may need more.
static int64_t getProducerShare(func::FuncOp kernel) {
  if (!tile::fallsBack(kernel, tile::Fallback::OtherRegisterSplit))
    return RegisterPlan::kUsualProducer;
  bool onlyFeedsTma = llvm::all_of(kernel.getOps<RoleOp>(), [](RoleOp role) {
    return role.isConsumer() || role.getThreads() == 1;
  });
  return onlyFeedsTma ? 24 : 56;
}

namespace {
struct AllocateRegisters : gemmc::impl::AllocateRegistersBase<AllocateRegisters> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    tile::Schedule schedule = tile::Schedule::of(kernel);
    SmallVector<RoleOp> roles(kernel.getOps<RoleOp>());
    int64_t next = schedule.getConsumerWarps(), warps = next;
    for (RoleOp role : roles) {
      if (!role.getFirstWarp())
        role.setFirstWarp(role.isConsumer() ? 0 : std::min<int64_t>(next, 31));
      next += role.isConsumer() ? 0 : role.getWarps();
      warps = std::max<int64_t>(warps, *role.getFirstWarp() + role.getWarps());
    }

    if (llvm::none_of(roles, [](RoleOp role) { return role.getRegisters().has_value(); })) {
      auto plan = RegisterPlan::get(
          getTarget(kernel), schedule, warps - schedule.getConsumerWarps(),
          getAccumulatorRegisters(kernel) + kComfortableSpare, getProducerShare(kernel));
      for (RoleOp role : plan.traded ? roles : SmallVector<RoleOp>())
        role.setRegisters(role.isConsumer() ? plan.consumer : plan.producer);
      explain(kernel, "{0} consumer warps with up to {1} registers, {2} producer warps with {3}",
              schedule.getConsumerWarps(), plan.consumer, warps - schedule.getConsumerWarps(),
              plan.producer);
    }
    // setmaxnreg acts on whole warpgroups.
    if (!roles.empty() && roles.front().getRegisters())
      warps = llvm::alignTo(warps, 4);
    for (GridOp grid : kernel.getOps<GridOp>())
      grid.setThreads(warps * kWarpThreads);
  }
};
} // namespace
