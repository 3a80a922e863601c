// Warns where a loop with MMAs is correct, but much slower than the author would expect.
//
//     %ring = pipe.ring [!k] depth 1   =>   warning: the ring of `k` has room for only one stage...
//
// Needs: planning done.
// Leaves: the same IR.

#include "Masks.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Conversions.h"
#include "gemmc/Analysis/Protocols.h"

#include "llvm/ADT/SetVector.h"

namespace gemmc {
#define GEN_PASS_DEF_WARNOFSLOWPATHS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// Whether `op` may run more than once for each item of work.
static bool repeats(Operation *op) {
  auto loop = op->getParentOfType<scf::ForOp>();
  return loop && ((getTripCount(loop).value_or(2) > 1 && !isRaggedTail(loop)) || repeats(loop));
}

static SmallVector<Value> findViews(FieldOp field) {
  CopyOp copy = field.getRingOp().getFills()[field.getIndex()];
  return copy ? SmallVector<Value>{copy.getView()} : field.getRingOp().getViews();
}

/// The views from which threads compute `tile`, and whether they use an MMA's result too.
static std::pair<SetVector<Value>, bool> findSources(Value tile) {
  SetVector<Value> views, needed;
  bool usesMma = false;
  needed.insert(tile);
  for (size_t next = 0; next < needed.size(); ++next) {
    Operation *op = needed[next].getDefiningOp();
    needed.insert_range(getIncomingValues(needed[next]));
    if (!op)
      continue;
    if (auto load = dyn_cast<tile::LoadOp>(op))
      views.insert(load.getView());
    else if (auto field = dyn_cast<FieldOp>(op))
      views.insert_range(findViews(field));
    else if (isa<MmaAwaitOp>(op))
      usesMma = true;
    else
      needed.insert_range(llvm::make_filter_range(op->getOperands(), [](Value operand) {
        return isTile(operand) || isa<BufferType>(operand.getType());
      }));
  }
  return {views, usesMma};
}

/// A copy costs little if it is small, by itself or beside the MMA's other operand, or if an inner
/// loop uses it many times.
static bool isCostlyOperand(ShareOp share) {
  int64_t bytes = share.getType().getBytes();
  auto isMuchLarger = [&](Type type) {
    return isa<BufferType>(type) && cast<BufferType>(type).getBytes() > 4 * bytes;
  };
  return bytes > kSmallOperandBytes && llvm::any_of(share->getUsers(), [&](Operation *user) {
           return isa<MmaStartOp>(user) && countLoopsAround(user) == countLoopsAround(share) &&
                  llvm::none_of(user->getOperandTypes(), isMuchLarger);
         });
}

/// If `share` lies along wgmma's columns and faces a tile that is only loaded, the `swap` that
/// would put it on the side of the rows, which can come from registers.
static std::optional<bool> findSwapForRegisters(ShareOp share) {
  auto mma = dyn_cast<MmaStartOp>(*share->user_begin());
  if (!mma)
    return std::nullopt;
  Value rows = mma.getSwap() ? mma.getRhs() : mma.getLhs();
  if (!isa<BufferType>(rows.getType()) || rows.getDefiningOp<ShareOp>())
    return std::nullopt;
  return !mma.getSwap();
}

namespace {
struct WarnOfSlowPaths : gemmc::impl::WarnOfSlowPathsBase<WarnOfSlowPaths> {
  /// Unrolling and rotation copy an operation, so each warning is kept to one for each line.
  void warn(Location loc, const std::string &text) {
    if (given.insert({loc, StringAttr::get(&getContext(), text)}).second)
      emitWarning(loc, text);
  }

  void checkOperand(ShareOp share) {
    // The choice of a transfer has its own warning.
    if (!repeats(share) || !isCostlyOperand(share) ||
        share.getValue().getDefiningOp<tile::LoadOp>())
      return;
    auto [views, usesMma] = findSources(share.getValue());
    std::string origin = usesMma ? "another dot's result" : spellViews(views.getArrayRef());
    std::string advice = "compute only one operand of a dot, with a multiple of 64 rows, or store "
                         "this one in the form that the dot takes";
    if (tile::fallsBack(share, tile::Fallback::SharedOperands))
      advice = "use smaller tiles, so that it fits in registers";
    else if (usesMma)
      advice = "make it the left operand, with 64 rows for each warpgroup";
    else if (std::optional<bool> swap = findSwapForRegisters(share))
      advice = llvm::formatv("to keep it in registers, set `swap` to {0} in the schedule, and give "
                             "its tile a multiple of 64 rows",
                             *swap);
    warn(share.getLoc(),
         llvm::formatv("threads copy this operand{0}{1} to shared memory in every iteration, which "
                       "is slow; {2}",
                       origin.empty() ? "" : ", made from ", origin.empty() ? "" : origin + ",",
                       advice));
  }

  /// An exchange holds all warpgroups at two barriers, while no MMA runs.
  void checkExchange(ShareOp share) {
    constexpr int64_t fewBytes = 16384;
    Operation *loop = share->getParentOfType<scf::ForOp>();
    if (!repeats(share) || contains<scf::ForOp>(loop) || !contains<MmaStartOp>(loop) ||
        share.getType().getBytes() <= fewBytes ||
        llvm::none_of(share->getUsers(), llvm::IsaPred<ReadOp>))
      return;
    warn(share.getLoc(),
         llvm::formatv("a tile of {0} bytes moves between threads, through shared memory, in every "
                       "iteration, which is slow; reshape, transpose, slice or join it outside the "
                       "loop, or after a reduction",
                       share.getType().getBytes()));
  }

  void checkDepth(RingOp ring) {
    if (ring.getOwner().getDepth() != 1 || tile::Schedule::requested(ring).stages)
      return;
    auto isInInnermostLoop = [](Operation *user) {
      return isa<WaitOp>(user) && repeats(user) && !contains<scf::ForOp>(user->getParentOp()) &&
             contains<MmaStartOp>(user->getParentOp());
    };
    // One slot is all that a consumer needs to hand its results to another.
    if (llvm::none_of(ring->getUsers(), isInInnermostLoop) ||
        llvm::any_of(getProducers(ring), std::mem_fn(&RoleOp::isConsumer)))
      return;
    warn(ring.getLoc(),
         llvm::formatv("shared memory has room for only one stage of {0}, so the loop waits for "
                       "each load; use smaller tiles, or set `stages` to 1 to accept that",
                       spellViews(ring.getViews())));
  }

  void runOnOperation() override {
    markAllAnalysesPreserved();
    given.clear();
    getOperation().walk([&](RingOp ring) { checkDepth(ring); });
    getOperation().walk([&](ShareOp share) {
      checkOperand(share);
      checkExchange(share);
    });
  }

  DenseSet<std::pair<Location, StringAttr>> given;
};
} // namespace
