// Chooses how each tile leaves for global memory. An accumulator's layout gives each thread only
// two neighbouring elements, so such a tile is first written to shared memory, and stored from
// there.
//
//     %d = arith.truncf %sum                  %left = arith.truncf (slice of %sum)
//     tile.store %d, %out[%m, %n]        =>   pipe.staged_store %left, %out[%m, %n] through
//     %staging
//                                             %right = arith.truncf (slice of %sum)
//                                             pipe.staged_store %right, %out[%m, %n + 64] ...
//
// Needs: layouts assigned, rings formed.
// Leaves: pipe.staged_store for tiles whose threads would write short runs, cut into chunks that
// fit the staging memory, and tile.store for the rest.
// Refuses: a requested transfer that cannot carry its tile.
//
// A *team* is one warp, or several, whose part of a chunk is a box: its *share*. A team of one warp
// stores without meeting any other, so it is preferred wherever its rows are long enough.

#include "Chains.h"
#include "Chunks.h"
#include "Handovers.h"
#include "Overlaps.h"
#include "Rewriting.h"
#include "SumOwners.h"
#include "TensorMaps.h"

#include "gemmc/Analysis/Footprint.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include <map>

namespace gemmc {
#define GEN_PASS_DEF_PLANSTORES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;
using tile::Transfer;

namespace {
struct StorePlan {
  int64_t teamWarps;
  Coordinates chunk;
  BufferType share;

  int64_t getBytesPerWarp() const { return llvm::divideCeil(share.getAlignedBytes(), teamWarps); }
};
} // namespace

/// Every chunk shape whose sides are whole periods of the layout and divide the tile.
static SmallVector<Coordinates> getChunkShapes(const Layout &layout) {
  SmallVector<Coordinates> shapes(1);
  for (auto [dim, size] : llvm::enumerate(layout.getShape())) {
    SmallVector<Coordinates> longer;
    for (int64_t side = size; side > 0; side -= layout.getPeriod(dim))
      for (const Coordinates &shape : size % side == 0 ? ArrayRef(shapes) : ArrayRef<Coordinates>())
        longer.emplace_back(shape).push_back(side);
    shapes = std::move(longer);
  }
  return shapes;
}

static BufferType getShareType(ArrayRef<int64_t> shape, Type element, int64_t minor) {
  auto share = BufferType::swizzled(shape, element, minor);
  // Narrow panels would cost more TMA copies than their swizzle saves in bank conflicts.
  if (share.getSwizzle() == 32 && share.getRowBytes() > 32 && shape[minor] <= 256)
    return BufferType::get(element.getContext(), shape, element, minor, 0);
  return share;
}

/// For `view[i] = view[i] + x` in f32, the use of `x`; otherwise null.
static OpOperand *findAddend(tile::StoreOp store) {
  auto sum = store.getValue().getDefiningOp<arith::AddFOp>();
  if (!sum || !getElementTypeOrSelf(sum).isF32() || store.getUntil() || !sum->hasOneUse())
    return nullptr;
  for (OpOperand &term : sum->getOpOperands()) {
    auto load = term.get().getDefiningOp<tile::LoadOp>();
    auto isOtherAccess = [&](Operation *user) {
      return user != load && user != store && !isa<tile::DimOp>(user);
    };
    if (load && load.getView() == store.getView() && load->hasOneUse() &&
        load->getBlock() == store->getBlock() && Overlaps().haveSameElements(load, store) &&
        llvm::none_of(store.getView().getUsers(), isOtherAccess))
      return &sum->getOpOperand(1 - term.getOperandNumber());
  }
  return nullptr;
}

/// The best way to stage a store in at most `budget` bytes for each warp.
static std::optional<StorePlan> planStaging(tile::StoreOp store, int64_t budget) {
  tile::Access access = store.getAccess();
  tile::Schedule schedule = tile::Schedule::of(store);
  Layout layout = getLayout(store.getValue());
  int64_t minor = *access.getContiguousTileDim(), warps = getConsumerWarps(store);
  // Loads in the epilogue hold registers for a whole chunk.
  bool loads = llvm::count_if(findPrivateWork(store), llvm::IsaPred<tile::LoadOp>) >
               (findAddend(store) ? 1 : 0);
  constexpr int64_t maxRegistersWithLoads = 32;

  std::optional<StorePlan> best;
  auto rank = [&](const StorePlan &plan) {
    int64_t registers = computeProduct(plan.chunk) / layout.getDistinctThreads();
    // Under a split each warp's sum goes to its own CTA, unless warps must meet to store.
    bool keepsSplit = schedule.splitK.value_or(1) == 1 || plan.teamWarps == 1;
    // L2 is slow to merge the halves of a sector that two chunks share.
    bool fillsSectors = plan.share.getRowBytes() % 32 == 0;
    return std::tuple(keepsSplit, std::min<int64_t>(plan.share.getPanelBytes(), 64),
                      -plan.teamWarps, !loads || registers <= maxRegistersWithLoads, fillsSectors,
                      plan.share.getSwizzle() == 128, registers, plan.share.getRowBytes());
  };
  for (int64_t teamWarps : {int64_t(1), int64_t(4), warps})
    for (const Coordinates &chunk : getChunkShapes(layout)) {
      Layout cut = layout;
      for (auto [dim, side] : llvm::enumerate(chunk))
        cut = *cut.resized(dim, side);
      std::optional<Coordinates> share = cut.getTeamBox(teamWarps);
      if (!share)
        continue;
      StorePlan plan{teamWarps, chunk,
                     getShareType(*share, getElementTypeOrSelf(store.getValue()), minor)};
      if (plan.getBytesPerWarp() <= budget && plan.share.getRowBytes() >= 16 &&
          (!best || rank(*best) < rank(plan)))
        best = plan;
    }
  return best;
}

/// Why a store cannot pass through shared memory; empty if it can.
static StringRef findStagingObstacle(tile::StoreOp store) {
  tile::Access access = store.getAccess();
  int64_t threads = getConsumerWarps(store) * kWarpThreads;
  if (access.isGather())
    return "it is indexed by a tile";
  if (!access.getContiguousTileDim())
    return "it is not contiguous along the tile";
  if (getLayout(store.getValue()).getDistinctThreads() != threads)
    return "the tile is too small to give each thread its own elements";
  if (!planStaging(store, std::numeric_limits<int64_t>::max()))
    return "the tile's rows are shorter than 16 bytes";
  return "";
}

/// Whether each warp's own stores already fill whole sectors, or are too few to matter.
static bool isGoodAsItIs(tile::StoreOp store) {
  Layout layout = getLayout(store.getValue());
  int64_t minor = *store.getAccess().getContiguousTileDim();
  int64_t runBytes = layout.getRun(minor) * tile::getElementBytes(store.getValue().getType());
  int64_t lanes = 1;
  for (Digit digit : layout.getDigits(minor))
    if (digit.isLane() && digit.step == layout.getRun(minor))
      lanes = digit.size;
  return layout.getRegisterCount() <= 8 || runBytes * lanes >= (runBytes >= 8 ? 64 : 128);
}

/// How many of its tiles a store could keep on their way at once. In an inner loop the next comes
/// soon, while TMA may still hold the last behind the loads that it has queued.
static int64_t countUsefulTiles(tile::StoreOp store) {
  return store->getParentOfType<scf::ForOp>() ? 4 : 1;
}

namespace {
class Planner {
public:
  explicit Planner(func::FuncOp kernel) : kernel(kernel), schedule(tile::Schedule::of(kernel)) {}

  LogicalResult run() {
    for (tile::StoreOp store : collect<tile::StoreOp>(kernel))
      if (failed(classify(store)))
        return failure();
    if (staged.empty())
      return success();
    // The budget depends on the memory that split sums take.
    chooseSumOwners(kernel);
    schedule.staging = schedule.staging ? *schedule.staging : chooseBudget();
    schedule.attachTo(kernel);

    SmallVector<std::pair<tile::StoreOp, StorePlan>> plans;
    std::map<int64_t, int64_t> bytesByTeam, chunksByTeam;
    for (tile::StoreOp store : staged) {
      std::optional<StorePlan> plan = planStaging(store, *schedule.staging);
      if (!plan && schedule.getTransfer(store.getView()))
        return refuse(store, "no chunk of it fits in the staging memory");
      if (!plan) {
        explain(store, "`{0}` stores directly: there is no room to stage it", getName(store));
        continue;
      }
      plans.emplace_back(store, *plan);
      int64_t &bytes = bytesByTeam[plan->teamWarps];
      bytes = std::max(bytes, plan->share.getAlignedBytes());
      chunksByTeam[plan->teamWarps] += countUsefulTiles(store) *
                                       store.getValue().getType().getNumElements() /
                                       computeProduct(plan->chunk);
      alignment = std::max(alignment, plan->share.getAlignment());
    }
    auto builder = ImplicitLocOpBuilder::atBlockBegin(kernel.getLoc(), &kernel.front());
    std::map<int64_t, Value> stagingByTeam;
    for (auto [teamWarps, bytes] : bytesByTeam) {
      int64_t aligned = llvm::alignTo(bytes, alignment);
      int64_t buffers = std::min(*schedule.staging * teamWarps / aligned, chunksByTeam[teamWarps]);
      stagingByTeam[teamWarps] = StagingOp::create(
          builder, teamWarps, std::clamp<int64_t>(buffers, 1, 8), aligned, nullptr);
    }
    for (auto &[store, plan] : plans)
      if (failed(stage(store, plan, stagingByTeam[plan.teamWarps])))
        return failure();
    return success();
  }

private:
  static std::string getName(tile::StoreOp store) {
    return tile::Argument(store.getView()).getName();
  }

  LogicalResult refuse(tile::StoreOp store, StringRef why) {
    return gemmc::refuse(store, Refusal::ofField("transfers"))
           << "`" << getName(store) << "` cannot be stored by "
           << stringifyEnum(*schedule.getTransfer(store.getView())) << ": " << why;
  }

  LogicalResult classify(tile::StoreOp store) {
    if (!getLayoutAttr(store.getValue().getType()))
      return store.emitError("this tile has no layout; run --pipe-assign-layouts first");
    std::optional<Transfer> requested = schedule.getTransfer(store.getView());
    if (requested && (sharesAmongPeers(*requested) || requested == Transfer::CpAsync))
      return refuse(store, "a store goes by tma, staged or direct");
    StringRef reason = findStagingObstacle(store);
    if (requested == Transfer::Direct)
      reason = "the schedule says so";
    else if (requested && !reason.empty())
      return refuse(store, reason);
    else if (!requested && reason.empty() && isGoodAsItIs(store))
      reason = "its threads write long runs, or little";
    if (reason.empty())
      staged.push_back(store);
    else
      explain(store, "`{0}` stores directly: {1}", getName(store), reason);
    return success();
  }

  /// Staging gets what the rings can spare, and gives way until they have the slots that they need.
  int64_t chooseBudget() {
    constexpr int64_t usual = 4096, least = 512, neededSlots = 3, shortRing = 5, usefulSlots = 6;
    int64_t slotBytes = 0, innermostBytes = 0, deepest = 0, whole = 0;
    kernel.walk([&](WaitOp wait) { deepest = std::max(deepest, countLoopsAround(wait)); });
    for (RingOp ring : kernel.getOps<RingOp>()) {
      auto isInnermost = [&](Operation *user) { return countLoopsAround(user) == deepest; };
      int64_t bytes = ring.getDepth() ? 0 : ring.getSlotBytes();
      slotBytes += bytes;
      innermostBytes += llvm::any_of(ring->getUsers(), isInnermost) ? bytes : 0;
    }
    for (tile::StoreOp store : staged)
      whole += countUsefulTiles(store) * store.getValue().getType().getNumElements() *
               tile::getElementBytes(store.getValue().getType());
    int64_t warps = getConsumerWarps(kernel);
    whole = llvm::alignTo(whole / warps, 1024);
    int64_t free = getSharedMemoryLimit(kernel) - SharedMemoryMap(kernel).layOut() -
                   Handovers(kernel).countBytes();
    // Where not every ring can have the slots that it needs, the innermost ones still may. A
    // chain's need only two.
    int64_t more = llvm::any_of(collect<scf::ForOp>(kernel), isChain) ? 1 : neededSlots - 1;
    if (free < more * slotBytes + least * warps)
      slotBytes = innermostBytes;
    // The map counts one slot already.
    free += slotBytes;
    auto spare = [&](int64_t slots) { return (free - slots * slotBytes) / warps; };

    int64_t budget = std::min(usual, whole);
    // In a short ring, one more slot is worth more than half of the staging.
    int64_t fewSlots = slotBytes ? (free - budget * warps) / slotBytes : usefulSlots;
    bool halfServes = llvm::all_of(
        staged, [&](tile::StoreOp store) { return planStaging(store, budget / 2).has_value(); });
    if (!schedule.stages && fewSlots < shortRing && halfServes && budget / 2 <= spare(fewSlots + 1))
      budget /= 2;
    // A ring of one slot hides no load, which costs more than storing directly.
    if (!schedule.stages && slotBytes > 0 && free >= 2 * slotBytes && spare(2) < least)
      return 0;
    // Staging does not give way for a slot that cannot be had anyway.
    int64_t needed = neededSlots;
    while (needed > 1 && spare(needed) < least)
      --needed;
    while (budget >= least && budget > spare(schedule.stages.value_or(needed)))
      budget /= 2;
    if (budget < least)
      return least <= spare(schedule.stages.value_or(1)) ? least : 0;
    int64_t slots = slotBytes ? std::min((free - budget * warps) / slotBytes, usefulSlots) : 0;
    return std::max(budget, std::min(whole, spare(schedule.stages.value_or(slots)) / 1024 * 1024));
  }

  LogicalResult stage(tile::StoreOp whole, const StorePlan &plan, Value staging) {
    tile::Access shareAccess = whole.getAccess();
    shareAccess.shape.assign(plan.share.getShape().begin(), plan.share.getShape().end());
    std::optional<Transfer> requested = schedule.getTransfer(whole.getView());
    llvm::Expected<TensorMapPlan> tma = planTensorMap(shareAccess, plan.share, 1, /*isStore=*/true);
    bool byTma = tma && requested != Transfer::Staged;
    std::string how = tile::Schedule::requested(kernel).getTransfer(whole.getView())
                          ? "by vector stores, as requested"
                          : "by vector stores";
    if (!tma) {
      std::string obstacle = toString(tma.takeError());
      if (requested == Transfer::Tma)
        return refuse(whole, obstacle);
      how = "by vector stores (tma cannot take it, as " + obstacle + ")";
    } else if (byTma) {
      how = "by tma";
    }
    OpOperand *addend = byTma ? findAddend(whole) : nullptr;
    if (addend) {
      how += ", which adds it to memory in place of a load";
      Operation *sum = addend->getOwner();
      Operation *load = sum->getOperand(1 - addend->getOperandNumber()).getDefiningOp();
      whole.getValueMutable().assign(addend->get());
      sum->erase();
      load->erase();
    }
    explain(whole,
            "`{0}` stores {1}, in chunks of [{2}]: each group of {3} warp(s) passes [{4}] through "
            "shared memory, "
            "within staging = {5}",
            getName(whole), how, llvm::iterator_range(plan.chunk), plan.teamWarps,
            llvm::iterator_range(plan.share.getShape()), *schedule.staging);

    for (tile::StoreOp store : cutIntoChunks(whole, plan.chunk)) {
      Value map =
          byTma ? getTensorMap(store, store.getView(), *tma, plan.share.getSwizzle()) : nullptr;
      ImplicitLocOpBuilder builder(store.getLoc(), store);
      StagedStoreOp::create(builder, store.getValue(), store.getView(), store.getIndices(),
                            store.getAccess().along, staging, TypeAttr::get(plan.share), map,
                            store.getWhen(), nullptr, store.getUntil(), store.getUntilDimAttr(),
                            addend != nullptr)
          .setEviction(schedule.getEviction(store.getView()));
      store.erase();
    }
    return success();
  }

  func::FuncOp kernel;
  tile::Schedule schedule;
  SmallVector<tile::StoreOp> staged;
  int64_t alignment = 128;
};

struct PlanStores : gemmc::impl::PlanStoresBase<PlanStores> {
  void runOnOperation() override {
    if (!contains<StagingOp>(getOperation()) && failed(Planner(getOperation()).run()))
      signalPassFailure();
  }
};
} // namespace
