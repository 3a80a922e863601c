// Makes the choices that shape the whole kernel, where the author has not.
//
//     func.func @k(...)  =>  func.func @k(...) attributes {tile.chosen = #tile.schedule<
//                                warpgroups = 2, swap = false, piece = 128, in_flight = 1, ...>}
//
// Needs: a checked kernel.
// Leaves: a choice for every field but `stages`, `staging`, `unroll` and `overlap_epilogue`, which
// wait until the kernel's footprint is known.
// Refuses: dots that wgmma cannot tile.
//
// No tile has a layout yet, so registers are counted from the sizes of the dots alone.

#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Operands.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

namespace gemmc {
#define GEN_PASS_DEF_RESOLVESCHEDULE
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static bool isDot(Operation *op) { return op->hasTrait<tile::Dot>(); }

static ArrayRef<int64_t> getResultShape(Operation *dot) {
  return tile::getShape(dot->getResult(0).getType());
}

namespace {
class Resolver {
public:
  explicit Resolver(func::FuncOp kernel) : kernel(kernel), schedule(tile::Schedule::of(kernel)) {
    kernel.walk([&](Operation *op) {
      if (isDot(op))
        dots.push_back(op);
    });
  }

  LogicalResult run() {
    auto work = kernel.getOps<tile::WorkOp>();
    if (work.empty())
      return resolveHandWritten();
    size_t axes = (*work.begin()).getCounts().size();
    if (schedule.cluster.empty())
      schedule.cluster.assign(axes, 1);
    if (schedule.cluster.size() != axes)
      return kernel.emitError("`cluster` needs one entry for each of the work loop's ")
             << axes << " axes";
    if (schedule.piece && !hasScaledDot())
      return refuse(kernel, Refusal::ofField("piece"))
             << "`piece` is the width of a scaled dot's partial sum, and there is none";
    if (dots.empty())
      resolveWithoutDots();
    else if (failed(resolveDots()))
      return failure();
    choose(schedule.splitK, 1);
    choose(schedule.band, 8);
    choose(schedule.dependentLaunch, true);
    choose(schedule.prefetch, 0);
    if (*schedule.prefetch > 0 && !*schedule.dependentLaunch)
      return refuse(kernel, Refusal::ofField("prefetch")) << "`prefetch` needs `dependent_launch`";
    schedule.attachTo(kernel);
    return success();
  }

private:
  template <typename T> static void choose(std::optional<T> &field, std::type_identity_t<T> value) {
    field = field.value_or(value);
  }

  LogicalResult resolveHandWritten() {
    for (RoleOp role : kernel.getOps<RoleOp>())
      if (role.isConsumer())
        choose(schedule.warpgroups, std::max<int64_t>(role.getThreads() / kWarpgroupThreads, 1));
    choose(schedule.warpgroups, 1);
    choose(schedule.dependentLaunch, contains<GridWaitOp>(kernel));
    schedule.attachTo(kernel);
    return success();
  }

  void resolveWithoutDots() {
    int64_t largest = 1;
    kernel.walk([&](Operation *op) {
      for (Type type : op->getResultTypes())
        largest = std::max(largest, computeProduct(tile::getShape(type)));
    });
    constexpr int64_t elementsPerThread = 32;
    uint64_t wanted = std::clamp<int64_t>(largest / kWarpgroupThreads / elementsPerThread, 1, 4);
    choose(schedule.warpgroups, llvm::bit_floor(wanted));
    choose(schedule.ctasPerSm, 4 / *schedule.warpgroups);
    explain(kernel, "warpgroups = {0}, ctas_per_sm = {1}: the largest tile has {2} elements",
            *schedule.warpgroups, *schedule.ctasPerSm, largest);
  }

  std::optional<DotPlan> planDot(Operation *dot, int64_t warpgroups) {
    tile::Schedule trial = schedule;
    trial.warpgroups = warpgroups;
    return DotPlan::get(dot, trial);
  }

  std::optional<MmaTiling> tileDot(Operation *dot, int64_t warpgroups) {
    std::optional<DotPlan> plan = planDot(dot, warpgroups);
    return plan ? std::optional(plan->tiling) : std::nullopt;
  }

  bool isConverted(Operation *dot, int64_t warpgroups) {
    return planDot(dot, warpgroups)->rows == Origin::Converted;
  }

  /// The registers of each thread that hold the dots' running sums.
  int64_t getSumRegisters(int64_t warpgroups) {
    llvm::SmallDenseMap<Block *, int64_t> elements;
    int64_t most = 0;
    for (Operation *dot : dots) {
      Operation *previous = dot->getOperands().back().getDefiningOp();
      if (previous && isDot(previous))
        continue;
      int64_t own = computeProduct(getResultShape(dot)) * planDot(dot, warpgroups)->kGroups;
      most = std::max(most, elements[dot->getBlock()] += own);
    }
    return most / (warpgroups * kWarpgroupThreads);
  }

  int64_t getRegisterLimit(int64_t warpgroups) {
    tile::Schedule trial = schedule;
    trial.warpgroups = warpgroups;
    return RegisterPlan::get(getTarget(kernel), trial, /*producerWarps=*/4, /*wanted=*/255)
        .consumer;
  }

  /// With partial sums `piece` wide.
  int64_t getRegisterNeed(int64_t warpgroups, int64_t piece, int64_t inFlight) {
    int64_t partial =
        hasScaledDot() ? inFlight * piece / 2 + (hasColumnScales() ? piece / 4 : 0) : 0;
    int64_t converting = 0;
    for (Operation *dot : dots)
      if (isConverted(dot, warpgroups))
        converting = std::max(converting, countConverting(dot, warpgroups, piece, inFlight));
    return getSumRegisters(warpgroups) + partial + converting + kSpareRegisters;
  }

  int64_t countConverting(Operation *dot, int64_t warpgroups, int64_t piece, int64_t inFlight) {
    Type matrix = dot->getOperand(0).getType();
    int64_t block = 0, scales = 0;
    if (auto scaled = dyn_cast<tile::ScaledDotOp>(dot)) {
      block = tile::getShape(matrix)[1] / std::max(scaled.getLhsScale().getType().getDimSize(1),
                                                   scaled.getRhsScale().getType().getDimSize(1));
      // The pieces take turns along K, so the scales of all their columns are held at once.
      scales = hasColumnScales() ? (tileDot(dot, warpgroups)->width - piece) / 4 : 0;
    }
    return scales + countConversionRegisters(tile::getElementBytes(matrix),
                                             std::max<int64_t>(piece, 8), block, inFlight);
  }

  /// Whether a dot has a scale for each of wgmma's columns, rather than for blocks of them.
  bool hasColumnScales() {
    return llvm::any_of(dots, [&](Operation *op) {
      auto dot = dyn_cast<tile::ScaledDotOp>(op);
      if (!dot)
        return false;
      Value scales = *schedule.swap ? dot.getLhsScale() : dot.getRhsScale();
      auto isBlockedLoad = [](Operation *source) {
        auto load = dyn_cast<tile::LoadOp>(source);
        return load && load.getAccess().isBlocked();
      };
      return countRowsSharing(scales) != 0 && !dependsOn(scales, isBlockedLoad);
    });
  }

  bool hasScaledDot() { return llvm::any_of(dots, llvm::IsaPred<tile::ScaledDotOp>); }

  LogicalResult chooseWarpgroups() {
    Operation *first = dots.front();
    int64_t rowBlocks = getResultShape(first)[*schedule.swap] / kMmaRows;
    // Two warpgroups keep the tensor cores busy while one of them promotes.
    SmallVector<int64_t> candidates{rowBlocks == 1 || rowBlocks == 3 ? rowBlocks : 2, 2, 4, 3, 1};
    if (schedule.warpgroups)
      candidates = {*schedule.warpgroups};
    llvm::erase_if(candidates, [&](int64_t warpgroups) {
      auto *misfit = llvm::find_if(dots, [&](Operation *dot) { return !tileDot(dot, warpgroups); });
      first = misfit == dots.end() ? first : *misfit;
      return misfit != dots.end();
    });
    if (candidates.empty()) {
      ArrayRef<int64_t> shape = getResultShape(first);
      return refuse(first, {Refusal::Tiling})
             << "wgmma cannot cover this " << shape[0] << " x " << shape[1]
             << " dot: it needs a multiple of 64 "
             << (*schedule.swap ? "columns (the schedule has `swap`)" : "rows")
             << ", and a multiple of 8 the other way for each of "
             << schedule.warpgroups.value_or(1) << " warpgroups";
    }
    auto fits = [&](int64_t warpgroups) {
      int64_t piece = std::min<int64_t>(tileDot(first, warpgroups)->width, 64);
      return getRegisterNeed(warpgroups, piece, 1) <= getRegisterLimit(warpgroups);
    };
    auto *best = llvm::find_if(candidates, fits);
    choose(schedule.warpgroups, best == candidates.end() ? candidates.front() : *best);
    return success();
  }

  LogicalResult choosePiece() {
    int64_t warpgroups = *schedule.warpgroups, limit = getRegisterLimit(warpgroups), widest = 0;
    for (Operation *dot : llvm::make_filter_range(dots, llvm::IsaPred<tile::ScaledDotOp>))
      widest = std::max(widest, tileDot(dot, warpgroups)->width);
    if (widest == 0)
      return success();
    if (schedule.piece && (*schedule.piece % 8 != 0 || widest % *schedule.piece != 0))
      return refuse(kernel, Refusal::ofField("piece"))
             << "`piece` must be a multiple of 8 that divides " << widest;
    int64_t piece = widest;
    while (piece > 8 && (widest % piece != 0 ||
                         getRegisterNeed(warpgroups, piece, schedule.inFlight.value_or(1)) > limit))
      piece -= 8;
    choose(schedule.piece, piece);
    return success();
  }

  /// A second MMA in flight needs registers for its sum, and holds a second slot.
  bool affordsTwoInFlight() {
    int64_t operandBytes = 0;
    for (Operation *dot : dots)
      for (Type type : dot->getOperands().drop_back(isa<tile::DotStartOp>(dot) ? 0 : 1).getTypes())
        if (isa<TensorType>(type))
          operandBytes += computeProduct(tile::getShape(type)) * tile::getElementBytes(type);
    int64_t slots = schedule.stages.value_or(getSharedMemoryLimit(kernel) / operandBytes);
    // The MMAs of a converted operand overlap within one slot.
    bool staysInSlot =
        llvm::all_of(dots, [&](Operation *dot) { return isConverted(dot, *schedule.warpgroups); });
    return (slots >= 4 || staysInSlot) && !contains<tile::DotStartOp>(kernel) &&
           getRegisterNeed(*schedule.warpgroups, schedule.piece.value_or(0), 2) <=
               getRegisterLimit(*schedule.warpgroups);
  }

  LogicalResult resolveDots() {
    auto hasWholeRows = [](Operation *dot) { return getResultShape(dot)[0] % kMmaRows == 0; };
    auto hasWholeColumns = [](Operation *dot) { return getResultShape(dot)[1] % kMmaRows == 0; };
    auto prefersSwap = [](Operation *dot) { return getPreferredSwap(dot) == true; };
    bool gains =
        llvm::all_of(dots, prefersSwap) && !tile::fallsBack(kernel, tile::Fallback::SharedOperands);
    choose(schedule.swap,
           (gains || !llvm::all_of(dots, hasWholeRows)) && llvm::all_of(dots, hasWholeColumns));
    choose(schedule.ctasPerSm, 1);
    if (failed(chooseWarpgroups()) || failed(choosePiece()))
      return failure();
    choose(schedule.inFlight, affordsTwoInFlight() ? 2 : 1);

    Operation *dot = dots.front();
    int64_t warpgroups = *schedule.warpgroups;
    if (planDot(dot, warpgroups)->swap)
      explain(dot, "swap = true: the second operand fills wgmma's 64 rows");
    MmaTiling tiling = *tileDot(dot, warpgroups);
    explain(dot, "warpgroups = {0}: {1} along wgmma's rows and {2} along its columns", warpgroups,
            tiling.rowGroups, tiling.columnGroups);
    if (schedule.piece)
      explain(dot,
              "piece = {0}, in_flight = {1}: with the running sums they need {2} of {3} registers",
              *schedule.piece, *schedule.inFlight,
              getRegisterNeed(warpgroups, *schedule.piece, *schedule.inFlight),
              getRegisterLimit(warpgroups));
    return success();
  }

  func::FuncOp kernel;
  tile::Schedule schedule;
  SmallVector<Operation *> dots;
};

struct ResolveSchedule : gemmc::impl::ResolveScheduleBase<ResolveSchedule> {
  void runOnOperation() override {
    if (failed(Resolver(getOperation()).run()))
      signalPassFailure();
  }
};
} // namespace
