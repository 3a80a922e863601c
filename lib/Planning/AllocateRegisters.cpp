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
#include "gemmc/Analysis/Operands.h"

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

/// Whether a rotated loop needs more registers than producers usually leave.
static bool rotatesTightly(func::FuncOp kernel) {
  if (!contains<AnchorOp>(kernel))
    return false;
  int64_t need = Liveness(kernel).getSumPeak().registers + kSpareRegisters + kRegistersBetweenDots;
  return need > RegisterPlan::get(getTarget(kernel), tile::Schedule::of(kernel), 4, need).consumer;
}

/// A lone thread that feeds TMA may do with fewer than usual, and threads that copy may need more.
static int64_t getProducerRegisters(func::FuncOp kernel) {
  bool onlyFeedsTma = llvm::all_of(kernel.getOps<RoleOp>(), [](RoleOp role) {
    return role.isConsumer() || role.getThreads() == 1;
  });
  // The fallback takes whichever split the first attempt did not.
  bool startsLean = onlyFeedsTma && (carriesLargeResults(kernel) || rotatesTightly(kernel));
  if (tile::fallsBack(kernel, tile::Fallback::OtherRegisterSplit) == startsLean)
    return RegisterPlan::kUsualProducer;
  return onlyFeedsTma ? RegisterPlan::kLeanProducer : 56;
}

/// A converter holds tiles, so it gets whatever the consumer can spare of `wanted`. After a spill,
/// which may have been either's, the fallback takes another split.
static int64_t getConverterRegisters(func::FuncOp kernel, int64_t producerWarps, int64_t wanted) {
  constexpr int64_t least = RegisterPlan::kUsualProducer;
  int64_t most = producerWarps > 4 ? 48 : 56;
  bool canSpare =
      RegisterPlan::get(getTarget(kernel), tile::Schedule::of(kernel), producerWarps, wanted, most)
          .consumer >= wanted;
  return canSpare != tile::fallsBack(kernel, tile::Fallback::OtherRegisterSplit) ? most : least;
}

namespace {
struct AllocateRegisters : gemmc::impl::AllocateRegistersBase<AllocateRegisters> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    tile::Schedule schedule = tile::Schedule::of(kernel);
    SmallVector<RoleOp> roles(kernel.getOps<RoleOp>());
    int64_t consumerWarps = getConsumerWarps(kernel), next = consumerWarps, warps = next;
    int64_t nextConsumer = 0;
    for (RoleOp role : roles) {
      int64_t &first = role.isConsumer() ? nextConsumer : next;
      if (!role.getFirstWarp())
        role.setFirstWarp(std::min<int64_t>(first, 31));
      first += role.getWarps();
      warps = std::max<int64_t>(warps, *role.getFirstWarp() + role.getWarps());
    }

    if (llvm::none_of(roles, [](RoleOp role) { return role.getRegisters().has_value(); })) {
      Liveness liveness(kernel);
      live += liveness.getPeak().registers;
      int64_t wanted = std::max(liveness.getSumPeak().registers + kComfortableSpare,
                                liveness.getPeak().registers + kSpareRegisters);
      int64_t producer = llvm::any_of(roles, std::mem_fn(&RoleOp::isConverter))
                             ? getConverterRegisters(kernel, warps - consumerWarps, wanted)
                             : getProducerRegisters(kernel);
      // After a spill, the consumer gets all that the producers can spare.
      if (tile::fallsBack(kernel, tile::Fallback::OtherRegisterSplit))
        wanted = getTarget(kernel).getRegisterLimit(1);
      auto plan =
          RegisterPlan::get(getTarget(kernel), schedule, warps - consumerWarps, wanted, producer);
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
