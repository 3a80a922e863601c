// Chooses how each tile travels from global memory: by what is legal, and then by estimated time.
//
//     %w = tile.load %b[%n, %k]   =>   %w = tile.load %b[%n, %k] by multicast
//
// Needs: dots expanded.
// Leaves: a transfer on every tile.load of a tile.
// Refuses: a requested transfer that cannot carry its tile.
// Warns: where a matrix goes a slow way.

#include "Buffers.h"
#include "Converter.h"
#include "Rewriting.h"
#include "TransferCosts.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Gathers.h"
#include "gemmc/Analysis/Transfers.h"

namespace gemmc {
#define GEN_PASS_DEF_PLANTRANSFERS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using tile::Transfer;

/// A transfer must be estimated this many times as fast to displace one that is preferred.
static constexpr double kMargin = 1.03;

/// Why `transfer` cannot carry this load; empty if it can.
static std::string findObstacle(tile::LoadOp load, Transfer transfer) {
  tile::Access access = load.getAccess();
  if (transfer == Transfer::Direct)
    return feedsConverter(load) ? "the converter takes its tiles from a ring" : "";
  if (load->getParentOfType<pipe::RoleOp>())
    return "the kernel is already split into roles";
  auto isOutOfReach = [](Value index) {
    return isa<TensorType>(index.getType()) && !canComputePointwise(index);
  };
  if (access.isGather() && (usesTma(transfer) || gathersBlocks(access)))
    return "it is indexed by a tile";
  if (llvm::any_of(access.indices, isOutOfReach))
    return "a producer cannot compute its index tile, which needs more than loads and elementwise "
           "work";
  if (isWritten(access.view))
    return "the kernel also writes it";
  auto isExtract = llvm::IsaPred<tile::ExtractOp>;
  if (controlDependsOn(load, isExtract) ||
      llvm::any_of(access.indices, [&](Value index) { return dependsOn(index, isExtract); }))
    return "a scalar that was taken from a tile steers it, and no producer knows that scalar";
  if (access.isBlocked() && feedsMma(load))
    return "it repeats its elements";
  if (transfer == Transfer::Staged)
    return "";
  Fetch fetch(load);
  if (transfer == Transfer::CpAsync) {
    int64_t bytes = getCopyVectorWidth(fetch.access, fetch.buffer, transfer) *
                    tile::getElementBytes(load.getType());
    return bytes >= 4 ? "" : "it has no aligned runs of 4 bytes along the tile's rows";
  }
  int64_t ctas = 1;
  if (sharesAmongPeers(transfer)) {
    std::optional<int64_t> axis = findSharedAxis(load);
    if (!axis)
      return "no other CTA of the cluster loads the same tile";
    ctas = tile::Schedule::of(load).cluster[*axis];
  }
  return toString(planTensorMap(fetch.access, fetch.buffer, ctas, /*isStore=*/false).takeError());
}

/// Whether a tile for registers is needed while MMAs run, so that a ring should fetch it ahead.
static bool isNeededAmongMmas(tile::LoadOp load) {
  Block *block = load->getBlock();
  auto mmas = block->getOps<pipe::MmaStartOp>();
  if (mmas.empty() || isa<func::FuncOp>(block->getParentOp()))
    return false;
  return !isa<pipe::WorkOp>(block->getParentOp()) ||
         llvm::any_of(mmas, [&](pipe::MmaStartOp mma) { return load->isBeforeInBlock(mma); });
}

/// Whether a row or a column, such as a bias, is loaded after a loop of MMAs. A ring for it takes
/// little room, and saves each item a wait for memory while the tensor cores are idle.
static bool isVectorInEpilogue(tile::LoadOp load) {
  auto isEarlierProduct = [&](scf::ForOp loop) {
    return loop->isBeforeInBlock(load) && contains<pipe::MmaStartOp>(loop);
  };
  tile::Access access = load.getAccess();
  return isa<pipe::WorkOp>(load->getParentOp()) && !access.isGather() &&
         llvm::count_if(access.shape, [](int64_t size) { return size > 1; }) == 1 &&
         llvm::any_of(load->getBlock()->getOps<scf::ForOp>(), isEarlierProduct);
}

/// All transfers, in the order that settles a tie: the least traffic, threads and shared memory
/// first.
static SmallVector<Transfer> getPreferences(tile::LoadOp load) {
  using enum Transfer;
  if (loadsMatrix(load) && load.getAccess().isGather())
    return {Tma, CpAsync, Direct, Staged, Multicast, Dsm};
  if (loadsMatrix(load))
    return {Multicast, Tma, Dsm, CpAsync, Staged, Direct};
  if (isNeededAmongMmas(load) ||
      (isVectorInEpilogue(load) && !tile::fallsBack(load, tile::Fallback::PreferredTransfers)))
    return {Tma, Multicast, Dsm, CpAsync, Direct, Staged};
  return {Direct, Tma, Multicast, Dsm, CpAsync, Staged};
}

static std::optional<Transfer> getRequest(tile::LoadOp load) {
  // For a view that is written, the schedule speaks of the stores.
  if (load.getTransfer() || isWritten(load.getView()))
    return load.getTransfer();
  return tile::Schedule::of(load).getTransfer(load.getView());
}

/// The legal transfers, in order of preference. A legal request leaves no other.
static SmallVector<Transfer> getCandidates(tile::LoadOp load) {
  auto isLegal = [&](Transfer transfer) { return findObstacle(load, transfer).empty(); };
  if (std::optional<Transfer> requested = getRequest(load); requested && isLegal(*requested))
    return {*requested};
  SmallVector<Transfer> legal = llvm::filter_to_vector(getPreferences(load), isLegal);
  // An operand that is loaded directly would bring back the barriers that other roles have spared.
  tile::Schedule schedule = tile::Schedule::of(load);
  if (legal.size() > 1 && feedsMma(load) &&
      (schedule.converterWarps > 0 || schedule.splitConsumers == true))
    llvm::erase(legal, Transfer::Direct);
  return legal;
}

static std::string getName(tile::LoadOp load) { return tile::Argument(load.getView()).getName(); }

static LogicalResult refuse(tile::LoadOp load, Transfer transfer, StringRef obstacle) {
  return gemmc::refuse(load, Refusal::ofField("transfers"))
         << "`" << getName(load) << "` cannot be loaded by " << stringifyEnum(transfer) << ": "
         << obstacle;
}

namespace {
struct Option {
  Transfer transfer;
  Estimate estimate;
};
} // namespace

static void explainChoice(tile::LoadOp load, const Option &chosen, ArrayRef<Option> options) {
  auto isChosen = [&](const Option &option) { return option.transfer == chosen.transfer; };
  SmallVector<Option> others = llvm::filter_to_vector(options, std::not_fn(isChosen));
  std::string text = "no other transfer can take it";
  if (!others.empty()) {
    Option next = *llvm::min_element(others, [](const Option &a, const Option &b) {
      return a.estimate.nanoseconds < b.estimate.nanoseconds;
    });
    double own = chosen.estimate.nanoseconds, other = next.estimate.nanoseconds;
    if (std::isinf(other))
      text = llvm::formatv("there is no room for {0}", stringifyEnum(next.transfer));
    else
      text = llvm::formatv("{0}, at {1:f0} ns {4} against {2:f0} by {3}",
                           own * kMargin < other    ? "it is the fastest"
                           : own <= other * kMargin ? "it is preferred in a tie"
                                                    : "it takes the least room",
                           own, other, stringifyEnum(next.transfer),
                           load->getParentOfType<scf::ForOp>() ? "an iteration" : "an item");
    if (!std::isinf(other) && own * kMargin < other)
      text += llvm::formatv(", which waits for {0}", next.estimate.bound);
    if (const Option &first = options.front(); !isChosen(first) &&
                                               first.transfer != next.transfer &&
                                               !std::isinf(first.estimate.nanoseconds))
      text += llvm::formatv(", and {0:f0} by {1}", first.estimate.nanoseconds,
                            stringifyEnum(first.transfer));
  }
  // Why it is not TMA or, if it is, why it is not shared.
  std::string excuse;
  for (Transfer transfer : getPreferences(load)) {
    if (transfer == chosen.transfer)
      break;
    std::string obstacle = findObstacle(load, transfer);
    bool matters = !sharesAmongPeers(transfer) || chosen.transfer == Transfer::Tma;
    if (!obstacle.empty() && matters && excuse.empty())
      excuse = llvm::formatv("; {0} cannot take it, as {1}", stringifyEnum(transfer), obstacle);
  }
  if (!usesTma(chosen.transfer) && tile::Schedule::of(load).getEviction(load.getView()))
    excuse += "; only TMA takes its eviction hint";
  explain(load, "`{0}` loads by {1}: {2}{3}", getName(load), stringifyEnum(chosen.transfer), text,
          excuse);
}

static void warnIfSlow(tile::LoadOp load) {
  Transfer fast = load.getAccess().isGather() ? Transfer::CpAsync : Transfer::Tma;
  bool isMatrix = feedsMma(load) || (loadsMatrix(load) && !load.getAccess().isBlocked());
  if (!isMatrix || llvm::is_contained(load.getView().getType().getShape(), 0))
    return;
  if (std::string obstacle = findObstacle(load, fast); !obstacle.empty())
    emitWarning(load.getLoc(), "`") << getName(load) << "` is loaded the slow way, without "
                                    << (usesTma(fast) ? "TMA" : "cp.async") << ", as " << obstacle;
}

static LogicalResult plan(tile::LoadOp load, TransferCosts &costs) {
  if (std::optional<Transfer> requested = getRequest(load)) {
    if (std::string obstacle = findObstacle(load, *requested); !obstacle.empty())
      return refuse(load, *requested, obstacle);
    bool isAuthors =
        load.getTransfer() || tile::Schedule::requested(load).getTransfer(load.getView());
    load.setTransfer(requested);
    explain(load, "`{0}` loads by {1}, {2}", getName(load), stringifyEnum(*requested),
            isAuthors ? "as requested" : "chosen with the rest of the schedule");
    return success();
  }

  SmallVector<Option> options;
  for (Transfer transfer : getCandidates(load)) {
    costs.assume(load, transfer);
    options.push_back({transfer, costs.estimate(load)});
  }
  const Option *chosen = options.begin();
  // A ring that has no room is refused later. Smaller tiles serve far better than no ring would.
  bool isSettled = tile::fallsBack(load, tile::Fallback::PreferredTransfers) ||
                   std::isinf(chosen->estimate.nanoseconds);
  for (const Option &option : options)
    if (!isSettled && option.estimate.nanoseconds * kMargin < chosen->estimate.nanoseconds)
      chosen = &option;
  costs.assume(load, chosen->transfer);
  load.setTransfer(chosen->transfer);
  explainChoice(load, *chosen, options);
  warnIfSlow(load);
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

/// The loads that a transfer carries, in program order. The rest read scalars, or address a gather.
static SmallVector<tile::LoadOp> findTransferredLoads(func::FuncOp kernel) {
  DenseSet<Operation *> addressing = findAddressOps(kernel);
  return llvm::filter_to_vector(collect<tile::LoadOp>(kernel), [&](tile::LoadOp load) {
    return isa<TensorType>(load.getType()) && !addressing.contains(load);
  });
}

/// Weighing one load takes a pass over the kernel. So once a long kernel has had many loads that
/// are alike, as from a loop that Python unrolled, the rest take the transfer of one of those:
/// their model.
static DenseMap<Operation *, tile::LoadOp> findModels(ArrayRef<tile::LoadOp> loads) {
  constexpr size_t maxWeighed = 32;
  DenseMap<std::tuple<Value, Type, int64_t, int>, SmallVector<tile::LoadOp>> alike;
  DenseMap<Operation *, tile::LoadOp> models;
  // Planning a gather may erase earlier loads, which could be models.
  if (llvm::any_of(loads, [](tile::LoadOp load) { return load.getAccess().isGather(); }))
    return models;
  for (tile::LoadOp load : loads) {
    if (load.getTransfer())
      continue;
    auto &earlier = alike[{load.getView(), load.getType(), countLoopsAround(load), feedsMma(load)}];
    if (earlier.size() < maxWeighed)
      earlier.push_back(load);
    else
      models[load] = earlier.back();
  }
  return models;
}

/// Refuses a request for a view of which nothing could go through a ring.
static LogicalResult checkRequestsApply(func::FuncOp kernel) {
  DenseSet<Operation *> transferred(llvm::from_range, findTransferredLoads(kernel));
  auto takesTransfer = [&](Operation *op) {
    return transferred.contains(op) || !isa<tile::LoadOp, tile::DimOp>(op);
  };
  for (tile::LoadOp load : collect<tile::LoadOp>(kernel)) {
    std::optional<Transfer> requested = tile::Schedule::of(load).getTransfer(load.getView());
    if (requested.value_or(Transfer::Direct) != Transfer::Direct &&
        llvm::none_of(load.getView().getUsers(), takesTransfer))
      return refuse(load, *requested, "it gives only scalars or a gather's indices");
  }
  return success();
}

namespace {
struct PlanTransfers : gemmc::impl::PlanTransfersBase<PlanTransfers> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    const Measurements &measured = getMeasurements(kernel);
    StringRef target = getTarget(kernel).name;
    explain(kernel, "transfers are weighed by times measured on {0}{1}", measured.card,
            measured.target == target ? "" : ("; " + target + " was not measured").str());

    // Each load is weighed with the later ones going their preferred way.
    TransferCosts costs;
    DenseMap<Operation *, tile::LoadOp> models = findModels(findTransferredLoads(kernel));
    for (tile::LoadOp load : findTransferredLoads(kernel))
      if (!models.contains(load))
        costs.assume(load, getCandidates(load).front());

    // Gathers come first, from the last, as each may leave earlier loads with nothing to do.
    DenseSet<Operation *> gathers;
    auto findGather = [&] {
      tile::LoadOp last;
      for (tile::LoadOp load : findTransferredLoads(kernel))
        if (load.getAccess().isGather() && !pipe::getRole(load) && !gathers.contains(load))
          last = load;
      return last;
    };
    while (tile::LoadOp load = findGather()) {
      if (failed(plan(load, costs)))
        return signalPassFailure();
      gathers.insert(load);
      OpBuilder builder(load);
      IRMapping copies;
      if (load.getTransfer() != Transfer::Direct)
        for (OpOperand &index : load.getIndicesMutable())
          index.set(privatize(builder, index.get(), copies));
      eraseDeadCode(kernel);
      costs.prune(kernel);
    }
    for (tile::LoadOp load : findTransferredLoads(kernel)) {
      tile::LoadOp model = models.lookup(load);
      std::optional<Transfer> same = model ? model.getTransfer() : std::nullopt;
      if (same && findObstacle(load, *same).empty())
        load.setTransfer(same);
      else if (!gathers.contains(load) && failed(plan(load, costs)))
        return signalPassFailure();
    }
    if (failed(checkRequestsApply(kernel)))
      signalPassFailure();
  }
};
} // namespace
