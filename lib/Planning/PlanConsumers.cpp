// Prepares a chain of dots for consumers with different jobs.
//
//     %s = pipe.mma.start %q, %k               %s = pipe.mma.start %q, %k {replicated}
//     %p = f(await %s)                    =>   %p = pipe.pack f(await %s)
//     %o = pipe.mma.start %p, %v, %acc         %o = pipe.mma.start %p, %v, %acc packed
//
// Needs: dots expanded.
// Leaves: `replicated` on the MMAs that pipe-split-consumers will leave to the first warpgroup, and
// `split_consumers` in the schedule.
// Refuses: a requested split where there is no such chain.
//
// A sum of 64 rows that is too wide for one warpgroup is shared out by columns, and every warpgroup
// then needs all of `p`. Were the first dot shared out too, each warpgroup would read all of `q`
// for a few columns, and they would meet at barriers for every reduction of a row and again for
// `p`.

#include "Parts.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Conversions.h"

#include "llvm/ADT/SetVector.h"

namespace gemmc {
#define GEN_PASS_DEF_PLANCONSUMERS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// The MMAs from whose results `tile` is computed, in this iteration or an earlier one.
static SetVector<MmaStartOp> findSourceMmas(Value tile) {
  SetVector<MmaStartOp> found;
  dependsOn(tile, [&](Operation *op) {
    if (auto mma = dyn_cast<MmaStartOp>(op))
      found.insert(mma);
    return false;
  });
  return found;
}

static bool hasOneBlockOfRows(MmaStartOp mma) {
  return !mma.getSwap() && tile::getShape(mma.getType())[0] == kMmaRows && mma.getParts() == 1 &&
         mma.getKGroups() == 1;
}

/// The MMAs that the first warpgroup would run alone, to make the 64-row operand of `wide`.
static SetVector<MmaStartOp> findLeadMmas(MmaStartOp wide) {
  int64_t bytes = int64_t(wide.getDepth()) * tile::getElementBytes(wide.getLhs().getType());
  if (!isa<scf::ForOp>(wide->getParentOp()) || !hasOneBlockOfRows(wide) || wide.getPacked() ||
      wide.getLhsTransposed() || !isTile(wide.getLhs()) || bytes > kMostHandedRowBytes ||
      !llvm::all_of(wide->getUsers(), [&](Operation *user) {
        return isa<MmaAwaitOp>(user) && user->getBlock() == wide->getBlock();
      }))
    return {};
  SetVector<MmaStartOp> lead = findSourceMmas(wide.getLhs());
  auto isNarrow = [&](MmaStartOp mma) {
    return mma != wide && wide->getParentOp()->isAncestor(mma) && hasOneBlockOfRows(mma) &&
           tile::getShape(mma.getType())[1] <= kMostLeadColumns;
  };
  // Those of an earlier loop, such as one whose ragged end this is, are decided by themselves.
  lead.remove_if([&](MmaStartOp mma) { return !wide->getParentOp()->isAncestor(mma); });
  return llvm::all_of(lead, isNarrow) ? lead : SetVector<MmaStartOp>();
}

static void packRows(MmaStartOp mma) {
  TileBuilder builder(mma);
  ArrayRef<int64_t> offsets = mma.getLhsOffsets();
  Value rows = builder.slice(builder.slice(mma.getLhs(), 0, offsets[0], kMmaRows), 1, offsets[1],
                             int64_t(mma.getDepth()));
  mma.setPacked(getElementTypeOrSelf(rows));
  mma.getLhsMutable().assign(builder.pack(rows));
  mma.setLhsOffsets({0, 0});
}

/// Why no chain of this kernel is given to several consumers; empty if one may be.
static StringRef findObstacle(WorkOp work) {
  tile::Schedule schedule = tile::Schedule::of(work);
  if (schedule.warpgroups.value_or(1) == 1)
    return "it takes two or more `warpgroups`";
  if (schedule.splitK > 1 || schedule.pingPong == true)
    return "it goes with neither `split_k` nor `ping_pong`";
  if (tile::fallsBack(work, tile::Fallback::SharedOperands))
    return "no operand fits in registers";
  return "";
}

namespace {
struct PlanConsumers : gemmc::impl::PlanConsumersBase<PlanConsumers> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    WorkOp work = getWorkLoop(kernel);
    SmallVector<MmaStartOp> mmas = collect<MmaStartOp>(kernel);
    if (!work || tile::Schedule::of(kernel).splitConsumers == false || contains<RingOp>(kernel) ||
        llvm::any_of(mmas, std::mem_fn(&MmaStartOp::getReplicated)))
      return;
    StringRef obstacle = findObstacle(work);
    bool found = false;
    for (MmaStartOp wide : obstacle.empty() ? ArrayRef(mmas) : ArrayRef<MmaStartOp>()) {
      SetVector<MmaStartOp> lead = findLeadMmas(wide);
      for (MmaStartOp mma : lead)
        mma.setReplicated(true);
      if (!lead.empty())
        packRows(wide);
      found |= !lead.empty();
    }
    if (found) {
      tile::Schedule chosen = tile::Schedule::chosenFor(kernel);
      chosen.splitConsumers = true;
      chosen.attachTo(kernel);
    } else if (tile::Schedule::requested(kernel).splitConsumers) {
      refuse(work, Refusal::ofField("split_consumers"))
          << "`split_consumers` cannot be met: "
          << (obstacle.empty() ? "no loop chains dots of 64 rows, the first with up to 128 columns"
                               : obstacle);
      signalPassFailure();
    }
  }
};
} // namespace
