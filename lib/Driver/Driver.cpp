// Searches for settings under which a kernel fits.
//
// Planning makes the fastest choices that it expects to fit, but only ptxas knows how many
// registers the code takes. Each refusal therefore leads to the next attempt, which gives up one
// more of the compiler's own choices. The author's requests are never given up.

#include "Attempt.h"
#include "Pipeline.h"

#include "dialects/Thread/Thread.h"
#include "gemmc/Analysis/Padding.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace gemmc;
using tile::Fallback;

/// A kernel that has `tile.chosen` and pipe's MMAs is a dump, in which the compiler wrote them.
static bool startsOwnMmas(func::FuncOp kernel) {
  bool isDump = kernel->hasAttr(tile::kChosenAttr);
  auto stopAtStart = [&](Operation *op) {
    bool isOwn = isa<tile::DotStartOp>(op) || (isa<pipe::MmaStartOp>(op) && !isDump);
    return isOwn ? WalkResult::interrupt() : WalkResult::advance();
  };
  return kernel.walk(stopAtStart).wasInterrupted();
}

namespace {
class Search {
public:
  Search(ModuleOp module, const CompileOptions &options)
      : module(module), kernel(*module.getOps<func::FuncOp>().begin()), options(options) {
    initial.chosen = tile::Schedule::chosenFor(kernel);
    if (auto fallback = kernel->getAttrOfType<tile::FallbackAttr>(tile::kFallbackAttr))
      initial.fallback = fallback.getValue();
    initial.hasOwnMmas = startsOwnMmas(kernel);
    // With no ptxas to say whether they are needed, the copies are made to be safe.
    if (initial.hasOwnMmas && options.stage == Stage::Ptx && !options.skipVerifiers) {
      initial = isolateSums(initial, "ptxas might add a wait");
      // ptxas would make the copies of every unrolled iteration at once, and spill them.
      if (!tile::Schedule::requested(kernel).unroll && !kernel.getOps<tile::WorkOp>().empty())
        initial.chosen.unroll = 1;
    }
  }

  FailureOr<Compiled> run() {
    ArrayRef<std::string> driverReports = options.driverReports;
    Attempt latest(module, options, initial);
    latest.plan();
    latest.finish(driverReports);

    SmallVector<tile::Transfer> fastest = latest.planned.transfers;
    bool triedOtherSplit = false;
    while (latest.hasFailed()) {
      std::optional<Step> step = getNextStep(latest, triedOtherSplit);
      if (!step)
        break;
      Attempt next(module, options, step->settings);
      next.plan();
      if (step->kind == Step::PreferTransfers && next.planned.transfers == fastest)
        break;
      next.finish(driverReports);
      // The other split is a side step: if it fails, the search goes on from the usual one.
      triedOtherSplit = step->kind == Step::SplitOtherwise;
      if (!triedOtherSplit || !next.hasFailed())
        latest = std::move(next);
    }
    return latest.report();
  }

private:
  struct Step {
    enum Kind : uint8_t { IsolateSums, SplitOtherwise, GiveUpChoice, PreferTransfers } kind;
    Settings settings;
  };

  Step makeStep(Step::Kind kind, Settings settings, const Twine &explanation) {
    settings.steps += formatChoice(kernel.getLoc(), explanation.str());
    return {kind, std::move(settings)};
  }

  /// ptxas waits (C7517) if it sees an accumulator's register read under another MMA, ahead of the
  /// register's own first MMA. Copies into and out of the accumulators leave it no such register.
  Settings isolateSums(Settings settings, StringRef otherwise) {
    settings.fallback = settings.fallback | Fallback::IsolatedSums;
    settings.steps += formatChoice(
        kernel.getLoc(),
        ("sums are copied into and out of accumulators: otherwise " + otherwise).str());
    return settings;
  }

  /// Makes the next of the compiler's choices in the way that takes fewer registers.
  std::optional<Step> saveRegisters(const Attempt &failed) {
    Settings settings = failed.settings;
    tile::Schedule requested = tile::Schedule::requested(kernel);
    const tile::Schedule &planned = failed.planned.schedule;
    StringRef change;
    auto lower = [&](auto field, auto modest, StringRef spelling) {
      if (!change.empty() || requested.*field || settings.chosen.*field == modest ||
          (planned.*field).value_or(modest) == modest)
        return;
      settings.chosen.*field = modest;
      change = spelling;
    };
    if (failed.planned.hasIrregularRows) {
      initial.fallback = initial.fallback | Fallback::ScalarRows;
      settings.fallback = settings.fallback | Fallback::ScalarRows;
      change = "irregular rows get no faster code";
    }
    // With no MMAs, only pipe-hoist-loads leaves an anchor.
    if (change.empty() && failed.planned.hasAnchor && !failed.planned.hasMmas &&
        !settings.has(Fallback::LateLoads)) {
      settings.fallback = settings.fallback | Fallback::LateLoads;
      change = "loads stay where they are written";
    }
    lower(&tile::Schedule::rotate, false, "rotate = false");
    lower(&tile::Schedule::skipMasks, false, "skip_masks = false");
    lower(&tile::Schedule::overlapEpilogue, false, "overlap_epilogue = false");
    lower(&tile::Schedule::inFlight, 1, "in_flight = 1");
    lower(&tile::Schedule::unroll, 1, "unroll = 1");
    int64_t fewer = llvm::divideCeil(planned.ctasPerSm.value_or(1), 2);
    std::string crowd = "ctas_per_sm = " + std::to_string(fewer);
    lower(&tile::Schedule::ctasPerSm, fewer, crowd);
    lower(&tile::Schedule::balance, false, "balance = false");
    lower(&tile::Schedule::converterWarps, 0, "converter_warps = 0");
    lower(&tile::Schedule::splitConsumers, false, "split_consumers = false");
    if (change.empty() && planned.piece && !settings.has(Fallback::FreshSums)) {
      settings.fallback = settings.fallback | Fallback::FreshSums;
      change = "partial sums do not share registers";
    }
    if (change.empty() && failed.planned.packsOperands) {
      settings = initial;
      settings.fallback = failed.settings.fallback | Fallback::SharedOperands;
      change = "every operand goes through shared memory";
    }
    if (change.empty())
      return std::nullopt;
    return makeStep(Step::GiveUpChoice, settings,
                    change + ": otherwise ptxas runs out of registers");
  }

  /// Leaves to planning a field that came with the kernel's `tile.chosen`, and led to `failed`.
  std::optional<Step> reopenField(const Attempt &failed) {
    SmallVector<StringRef> suspects{failed.refusal->field};
    if (failed.refusal->kind == Refusal::SharedMemory)
      suspects = {"stages", "staging", "ctas_per_sm"};
    Settings settings = failed.settings;
    for (StringRef field : suspects)
      if (tile::Schedule(initial.chosen).clear(field) && settings.chosen.clear(field))
        return makeStep(Step::GiveUpChoice, settings,
                        "`" + field + "` is chosen again, as otherwise: " + failed.cause);
    return std::nullopt;
  }

  /// Gives up a role, or a list, that has shared memory of its own.
  std::optional<Step> saveSharedMemory(const Attempt &failed) {
    Settings settings = failed.settings;
    tile::Schedule requested = tile::Schedule::requested(kernel);
    const tile::Schedule &planned = failed.planned.schedule;
    StringRef change;
    if (!requested.converterWarps && planned.converterWarps > 0) {
      settings.chosen.converterWarps = 0;
      change = "converter_warps = 0";
    } else if (!requested.splitConsumers && planned.splitConsumers == true) {
      settings.chosen.splitConsumers = false;
      change = "split_consumers = false";
    } else if (!requested.balance && planned.balance == true) {
      settings.chosen.balance = false;
      change = "balance = false";
    } else {
      return std::nullopt;
    }
    return makeStep(Step::GiveUpChoice, settings, change + ": otherwise " + failed.cause);
  }

  std::optional<Step> getNextStep(const Attempt &failed, bool triedOtherSplit) {
    Settings settings = failed.settings;
    if (failed.injectedWait && !settings.has(Fallback::IsolatedSums) && settings.hasOwnMmas)
      return Step{Step::IsolateSums, isolateSums(settings, "ptxas adds a wait")};
    // A kernel that comes already planned keeps its plan.
    if (!failed.refusal || !kernel.getOps<pipe::GridOp>().empty())
      return std::nullopt;
    bool lacksRegisters = failed.refusal->kind == Refusal::Registers;
    if (lacksRegisters && failed.planned.canReallocateRegisters && !triedOtherSplit) {
      settings.fallback = settings.fallback | Fallback::OtherRegisterSplit;
      return Step{Step::SplitOtherwise, settings};
    }
    if (std::optional<Step> step = lacksRegisters ? saveRegisters(failed) : reopenField(failed))
      return step;
    if (failed.refusal->kind == Refusal::SharedMemory)
      if (std::optional<Step> step = saveSharedMemory(failed))
        return step;
    // Padding adds up to an eighth to a tile whose other sizes had threads enough.
    if (!initial.has(Fallback::ExactSizes) && !findPaddableSizes(kernel).empty()) {
      initial.fallback = initial.fallback | Fallback::ExactSizes;
      return makeStep(Step::GiveUpChoice, initial, "no tile is padded: otherwise " + failed.cause);
    }
    // A faster transfer may have taken registers or shared memory that the kernel needs. With the
    // preferred ones, every choice that was given up gets another chance.
    if (settings.has(Fallback::PreferredTransfers))
      return std::nullopt;
    settings = initial;
    settings.fallback = settings.fallback | Fallback::PreferredTransfers;
    return makeStep(
        Step::PreferTransfers, settings,
        "each load keeps its preferred transfer, since an attempt with the fastest ones failed: " +
            failed.cause);
  }

  ModuleOp module;
  func::FuncOp kernel;
  const CompileOptions &options;
  Settings initial;
};
} // namespace

/// Whether `module` is a dump from after pipe-to-thread. Its one kernel then carries its plan.
static bool isLowered(ModuleOp module) {
  auto isKernel = [](Operation &op) { return op.getNumRegions() > 0 && !op.getRegion(0).empty(); };
  auto kernels = llvm::make_filter_range(module.getOps(), isKernel);
  return llvm::hasSingleElement(kernels) && kernels.begin()->hasAttr(thread::kPlanAttr) &&
         isa<thread::KernelOp, LLVM::LLVMFuncOp>(*kernels.begin()) &&
         llvm::hasSingleElement(llvm::make_filter_range(
             module.getOps(), [](Operation &op) { return !isa<LLVM::GlobalOp>(op); }));
}

FailureOr<Compiled> gemmc::compile(ModuleOp module, const CompileOptions &options) {
  if (isLowered(module)) {
    if (options.stage == Stage::Pipe)
      return module.emitError("this kernel is already lowered past the pipe dialect");
    Attempt only(module, options, {});
    ArrayRef<std::string> driverReports = options.driverReports;
    only.finish(driverReports);
    return only.report();
  }
  if (!llvm::hasSingleElement(module.getOps()) || module.getOps<func::FuncOp>().empty())
    return module.emitError("the input must hold one kernel, a func.func, and nothing else");
  module.getContext()->loadDialect<pipe::PipeDialect>();
  return Search(module, options).run();
}
