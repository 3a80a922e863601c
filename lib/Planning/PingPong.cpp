// Has the consumer's warpgroups start their MMAs one after another, so that each does its
// arithmetic while the tensor cores work for another (ping-pong).
//
//                                       pipe.baton.pass first
//     scf.for %j {                      scf.for %j {
//       %s = start; %o = start     =>     pipe.baton.take; %s = start; %o = start; pipe.baton.pass
//       arithmetic                        arithmetic
//     }                                 }
//                                       pipe.baton.take last
//
// Needs: MMAs in their final order, one sequential program.
// Leaves: the baton round each burst of MMAs in the innermost loops.
// Refuses: a requested ping-pong with one warpgroup, or with no such loop.
//
// Left alone, the warpgroups wake together when a slot fills and share the tensor cores. They then
// finish together, and do their arithmetic while the tensor cores are idle.

#include "Chains.h"
#include "Converter.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Protocols.h"

namespace gemmc {
#define GEN_PASS_DEF_PINGPONG
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

namespace {
/// MMAs that start with no wait for another in between.
struct Burst {
  Operation *first, *last;
};
} // namespace

static SmallVector<Burst> findBursts(scf::ForOp loop) {
  SmallVector<Burst> bursts;
  bool isOpen = false;
  for (Operation &op : *loop.getBody()) {
    if (isa<MmaStartOp>(op)) {
      if (!std::exchange(isOpen, true))
        bursts.push_back({&op, nullptr});
      bursts.back().last = &op;
    } else if (usesTensorCores(&op) || !(mayHoldBaton(&op) || feedsConsumer(&op))) {
      isOpen = false;
    }
  }
  return bursts;
}

/// Whether two warpgroups convert the operands of long 16-bit MMAs. Those of FP8 are too short to
/// cover the other's conversion, and lose by taking turns.
static bool convertsInPairs(scf::ForOp loop) {
  constexpr int64_t leastWidth = 64;
  auto isLong = [](MmaStartOp mma) {
    return mma.getPacked() && tile::getElementBytes(*mma.getPacked()) == 2 && mma.getTiling() &&
           mma.getTiling()->width >= leastWidth;
  };
  return tile::Schedule::of(loop).warpgroups == 2 &&
         llvm::all_of(loop.getOps<MmaStartOp>(), isLong);
}

/// With one burst in each iteration, a warpgroup has the whole of the others' bursts for its
/// arithmetic. A pair of warpgroups also gains with two. Barriers among the warpgroups would hold
/// them in step whatever the baton does.
static bool gains(scf::ForOp loop) {
  auto stopAtSync = [](Operation *op) {
    return WalkResult(failure(op->hasTrait<SyncsConsumer>()));
  };
  size_t mostBursts = tile::Schedule::of(loop).warpgroups == 2 ? 2 : 1;
  bool suits = isChain(loop) ? findBursts(loop).size() <= mostBursts : convertsInPairs(loop);
  return suits && !loop.walk(stopAtSync).wasInterrupted();
}

namespace {
struct PingPong : gemmc::impl::PingPongBase<PingPong> {
  void runOnOperation() override {
    WorkOp work = getWorkLoop(getOperation());
    if (!work || contains<BatonTakeOp>(work))
      return;
    tile::Schedule schedule = tile::Schedule::of(work);
    // Consumers with different jobs take turns by their rings.
    if (!schedule.pingPong.value_or(schedule.splitConsumers != true))
      return;
    SmallVector<scf::ForOp> loops =
        llvm::filter_to_vector(collect<scf::ForOp>(work), [&](scf::ForOp loop) {
          return !contains<scf::ForOp>(loop) && !findBursts(loop).empty() &&
                 !controlDependsOn(loop, llvm::IsaPred<OwnsSumOp>) &&
                 (schedule.pingPong || gains(loop));
        });
    bool isAlone = schedule.warpgroups.value_or(1) == 1;
    if (isAlone || loops.empty()) {
      if (!tile::Schedule::requested(work).pingPong)
        return;
      refuse(work, Refusal::ofField("ping_pong"))
          << "`ping_pong` cannot be met: "
          << (loops.empty() ? "no innermost loop has a dot" : "it takes two or more `warpgroups`");
      return signalPassFailure();
    }

    ImplicitLocOpBuilder builder(work.getLoc(), work);
    BatonPassOp::create(builder, /*first=*/true);
    builder.setInsertionPointAfter(work);
    BatonTakeOp::create(builder, /*last=*/true);
    for (scf::ForOp loop : loops) {
      explain(loop, "ping_pong = true: the {0} warpgroups start their MMAs one after another",
              *schedule.warpgroups);
      for (Burst burst : findBursts(loop)) {
        builder.setLoc(burst.first->getLoc());
        builder.setInsertionPoint(burst.first);
        BatonTakeOp::create(builder);
        builder.setInsertionPointAfter(burst.last);
        BatonPassOp::create(builder);
      }
    }
  }
};
} // namespace
