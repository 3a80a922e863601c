// Gives each role its warps and, if the consumer needs more registers than an even share, moves
// some to it from the producers (register reallocation, by setmaxnreg).
//
//     pipe.role threads 256            =>   ... attributes {first_warp = 0, registers = 232}
//     pipe.role producer 0 threads 1   =>   ... attributes {first_warp = 8, registers = 40}
//
// Needs: roles split, layouts assigned.
// Leaves: `first_warp` on every role, `registers` on all or none, and the thread count on the
// pipe.grid.

#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Liveness.h"

namespace gemmc {
#define GEN_PASS_DEF_ALLOCATEREGISTERS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// Room for scales, addresses and an epilogue, beside the accumulators.
static constexpr int64_t kComfortableSpare = 64;

/// Whether an item hands the next one a large tile that it has computed from its sums, as an
/// overlapped epilogue with a bias does. ptxas then needs a few more registers than are live.
static bool carriesLargeResults(func::FuncOp kernel) {
  int64_t registers = 0;
  kernel.walk([&](WorkOp work) {
    for (Value carried : work.getYieldedValues())
      if (isa<TensorType>(carried.getType()) && !carried.getDefiningOp<scf::ForOp>())
        registers += getRegisterCount(carried.getType());
  });
  return registers >= 128;
}

/// A lone thread that feeds TMA may do with fewer than usual, and threads that copy may need more.
static int64_t getProducerRegisters(func::FuncOp kernel) {
  bool onlyFeedsTma = llvm::all_of(kernel.getOps<RoleOp>(), [](RoleOp role) {
    return role.isConsumer() || role.getThreads() == 1;
  });
  // The fallback takes whichever split the first attempt did not.
  bool startsLean = onlyFeedsTma && carriesLargeResults(kernel);
  if (tile::fallsBack(kernel, tile::Fallback::OtherRegisterSplit) == startsLean)
    return RegisterPlan::kUsualProducer;
  return onlyFeedsTma ? 24 : 56;
}

namespace {
struct AllocateRegisters : gemmc::impl::AllocateRegistersBase<AllocateRegisters> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    tile::Schedule schedule = tile::Schedule::of(kernel);
    SmallVector<RoleOp> roles(kernel.getOps<RoleOp>());
    int64_t consumerWarps = getConsumerWarps(kernel), next = consumerWarps, warps = next;
    for (RoleOp role : roles) {
      if (!role.getFirstWarp())
        role.setFirstWarp(role.isConsumer() ? 0 : std::min<int64_t>(next, 31));
      next += role.isConsumer() ? 0 : role.getWarps();
      warps = std::max<int64_t>(warps, *role.getFirstWarp() + role.getWarps());
    }

    if (llvm::none_of(roles, [](RoleOp role) { return role.getRegisters().has_value(); })) {
      Liveness liveness(kernel);
      live += liveness.getPeak().registers;
      int64_t wanted = std::max(liveness.getSumPeak().registers + kComfortableSpare,
                                liveness.getPeak().registers + kSpareRegisters);
      // After a spill, the consumer gets all that the producers can spare.
      if (tile::fallsBack(kernel, tile::Fallback::OtherRegisterSplit))
        wanted = getTarget(kernel).getRegisterLimit(1);
      auto plan = RegisterPlan::get(getTarget(kernel), schedule, warps - consumerWarps, wanted,
                                    getProducerRegisters(kernel));
      for (RoleOp role : plan.traded ? roles : SmallVector<RoleOp>())
        role.setRegisters(role.isConsumer() ? plan.consumer : plan.producer);
      explain(kernel, "{0} consumer warps with up to {1} registers, {2} producer warps with {3}",
              consumerWarps, plan.consumer, warps - consumerWarps, plan.producer);
    }
    // setmaxnreg acts on whole warpgroups.
    if (!roles.empty() && roles.front().getRegisters()) {
      warps = llvm::alignTo(warps, 4);
      kernel.walk([](CopyOp copy) { copy.setTiedToSlot(!copy.usesTma()); });
    }
    for (GridOp grid : kernel.getOps<GridOp>())
      grid.setThreads(warps * kWarpThreads);
  }
};
} // namespace
