#include "gemmc/Driver/Driver.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Lowering/Backend.h"
#include "gemmc/Passes.h"
#include "gemmc/Planning/Transfers.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace gemmc;

namespace {
#define GEN_PASS_REGISTRATION
#include "include/gemmc/Passes.h.inc"

struct SetOptions : DialectExtension<SetOptions, pipe::PipeDialect> {
  explicit SetOptions(pipe::CompileOptions options) : options(std::move(options)) {}
  void apply(MLIRContext *, pipe::PipeDialect *dialect) const override {
    dialect->options = options;
  }
  pipe::CompileOptions options;
};
} // namespace

void gemmc::registerDialects(DialectRegistry &registry, const pipe::CompileOptions &options) {
  registry.insert<arith::ArithDialect, func::FuncDialect, math::MathDialect, scf::SCFDialect,
                  tile::TileDialect, pipe::PipeDialect>();
  registry.addExtension(TypeID::get<pipe::PipeDialect>(), std::make_unique<SetOptions>(options));
  registerBackendDialects(registry);
}

static void addPlanning(OpPassManager &passes) {
  // Equal indices must be one value before loads are checked against stores.
  passes.addPass(createCSEPass());
  passes.addPass(createCheckKernel());
  passes.addPass(createSimplifyTiles());
  passes.addPass(createResolveSchedule());
  passes.addPass(createDistributeWork());
  passes.addPass(createSplitK());
  passes.addPass(createExpandDots());
  passes.addPass(createVerifyAccumulators());
  passes.addPass(createPlanTransfers());
  passes.addPass(createFormRings());
  passes.addPass(createPlanTma());
  passes.addPass(createAssignLayouts());
  passes.addPass(createPlanStores());
  passes.addPass(createPlanDependentLaunch());
  passes.addPass(createOverlapEpilogue());
  passes.addPass(createPipelineMmas());
  passes.addPass(createSplitRoles());
  passes.addPass(createAllocateSharedMemory());
  passes.addPass(createAllocateRegisters());
  passes.addPass(createDeriveCounts());
  passes.addPass(createVerifyBudget());
  passes.addPass(createVerifyLowerable());
  passes.addPass(createVerifyAccumulators());
  passes.addPass(createVerifyRings());
}

void gemmc::registerPasses() {
  registerGemmcPasses();
  registerCanonicalizerPass();
  registerCSEPass();
  PassPipelineRegistration<>(
      "tile-to-pipe", "Plan and verify each kernel",
      [](OpPassManager &passes) { addPlanning(passes.nest<func::FuncOp>()); });
}

std::string gemmc::formatChoice(Location loc, StringRef choice) {
  auto place = loc->findInstanceOf<FileLineColLoc>();
  if (!place)
    return (choice + "\n").str();
  return llvm::formatv("{0}:{1}: {2}\n", llvm::sys::path::filename(place.getFilename()),
                       place.getLine(), choice);
}

static LogicalResult runPasses(ModuleOp module, function_ref<void(OpPassManager &)> add) {
  PassManager passes(module.getContext());
  if (failed(applyPassManagerCLOptions(passes)))
    return failure();
  applyDefaultTimingPassManagerCLOptions(passes);
  // Once at the end, as verifying after each pass would take longer than the passes.
  passes.enableVerifier(false);
  add(passes);
  return success(succeeded(passes.run(module)) && succeeded(verify(module)));
}

namespace {
/// What planning settled, for a later attempt to settle otherwise.
struct Planned {
  tile::Schedule schedule;
  bool weighedTransfers = false;
};
} // namespace

/// Compiles `module` in place, short of running ptxas.
static FailureOr<Compiled> translate(ModuleOp module, Stage stage, Planned &planned) {
  Compiled result;
  auto &options = module.getContext()->getOrLoadDialect<pipe::PipeDialect>()->options;
  llvm::SaveAndRestore<decltype(options.explain)> collect(
      options.explain,
      [&](Location loc, StringRef choice) { result.explanation += formatChoice(loc, choice); });
  LogicalResult planning =
      runPasses(module, [](OpPassManager &passes) { addPlanning(passes.nest<func::FuncOp>()); });
  func::FuncOp kernel = *module.getOps<func::FuncOp>().begin();
  planned.weighedTransfers |= kernel->removeAttr(kWeighedTransfersAttr) != nullptr;
  kernel->removeAttr(kPreferredTransfersAttr);
  if (failed(planning))
    return failure();
  planned.schedule = tile::Schedule::of(kernel);
  if (stage == Stage::Pipe) {
    llvm::raw_string_ostream stream(result.text);
    module->print(stream);
    return result;
  }
  auto lower = [](OpPassManager &passes) {
    passes.addPass(createLowerToNvvm());
    addLlvmConversion(passes);
  };
  if (failed(runPasses(module, lower)))
    return failure();
  LLVM::LLVMFuncOp entry = *module.getOps<LLVM::LLVMFuncOp>().begin();
  result.plan = cast<StringAttr>(entry->removeAttr(kLaunchPlanAttr)).str();
  FailureOr<std::string> text =
      translateToAssembly(module, stage == Stage::Llvm ? Assembly::Llvm : Assembly::Ptx);
  if (failed(text))
    return failure();
  result.text = std::move(*text);
  return result;
}

/// Makes the next choice that the author left open, and that `planned` made greedily, in the way
/// that takes fewer registers. Returns which.
static std::optional<StringRef> retreat(func::FuncOp kernel, const tile::Schedule &planned) {
  tile::Schedule schedule = tile::Schedule::of(kernel);
  std::optional<StringRef> step;
  auto settle = [&](auto field, auto modest, StringRef name) {
    if (step || schedule.*field || (planned.*field).value_or(modest) == modest)
      return;
    schedule.*field = modest;
    step = name;
  };
  settle(&tile::Schedule::overlapEpilogue, false, "overlap_epilogue = false");
  settle(&tile::Schedule::inFlight, 1, "in_flight = 1");
  settle(&tile::Schedule::unroll, 1, "unroll = 1");
  settle(&tile::Schedule::ctasPerSm, 1, "ctas_per_sm = 1");
  schedule.attachTo(kernel);
  if (!step && planned.piece && !kernel->hasAttr(kFreshSumsAttr)) {
    kernel->setAttr(kFreshSumsAttr, UnitAttr::get(kernel.getContext()));
    return "partial sums do not share registers";
  }
  return step;
}

/// The same plan with registers shared out differently among the roles, if ptxas accepts that.
static std::optional<Compiled> tradeOtherwise(ModuleOp module) {
  ScopedDiagnosticHandler silence(module.getContext(), [](Diagnostic &) { return success(); });
  OwningOpRef<ModuleOp> copy = module.clone();
  copy->getBody()->front().setAttr(kOtherTradeAttr, UnitAttr::get(module.getContext()));
  Planned planned;
  FailureOr<Compiled> result = translate(*copy, Stage::Cubin, planned);
  if (failed(result))
    return std::nullopt;
  Assembled assembled = assemble(result->text);
  if (!assembled.fault.empty())
    return std::nullopt;
  result->cubin = std::move(assembled.cubin);
  return result;
}

static FailureOr<Compiled> compileWithRetreats(ModuleOp module, Stage stage, Planned &planned) {
  func::FuncOp kernel = *module.getOps<func::FuncOp>().begin();
  std::string retreats;
  for (bool isRetry = false;; isRetry = true) {
    ScopedDiagnosticHandler warnOnce(module.getContext(), [&](Diagnostic &diagnostic) {
      return success(isRetry && diagnostic.getSeverity() == DiagnosticSeverity::Warning);
    });
    OwningOpRef<ModuleOp> copy = module.clone();
    FailureOr<Compiled> result = translate(*copy, stage, planned);
    if (failed(result) || stage != Stage::Cubin)
      return result;
    Assembled assembled = assemble(result->text);
    if (assembled.fault.empty()) {
      result->cubin = std::move(assembled.cubin);
      result->explanation += retreats;
      return result;
    }
    bool isPlanned = !kernel.getOps<pipe::GridOp>().empty();
    if (assembled.mayRetreat && !isPlanned && StringRef(result->text).contains("setmaxnreg"))
      if (std::optional<Compiled> other = tradeOtherwise(module)) {
        other->explanation += retreats;
        return std::move(*other);
      }
    std::optional<StringRef> step =
        assembled.mayRetreat && !isPlanned ? retreat(kernel, planned.schedule) : std::nullopt;
    if (!step)
      return kernel.emitError(assembled.fault);
    retreats +=
        formatChoice(kernel.getLoc(), (*step + ": otherwise ptxas runs out of registers").str());
  }
}

FailureOr<Compiled> gemmc::compile(ModuleOp module, Stage stage) {
  if (!llvm::hasSingleElement(module.getOps()) || module.getOps<func::FuncOp>().empty())
    return module.emitError("the input must hold one kernel, a func.func, and nothing else");
  MLIRContext *context = module.getContext();
  Planned planned;
  FailureOr<Compiled> result;
  std::vector<Diagnostic> diagnostics;
  {
    ScopedDiagnosticHandler hold(
        context, [&](Diagnostic &diagnostic) { diagnostics.push_back(std::move(diagnostic)); });
    result = compileWithRetreats(*OwningOpRef<ModuleOp>(module.clone()), stage, planned);
  }
  if (succeeded(result) || !planned.weighedTransfers) {
    for (Diagnostic &diagnostic : diagnostics)
      context->getDiagEngine().emit(std::move(diagnostic));
    return result;
  }

  // A faster transfer may take registers or shared memory that the kernel or its schedule needs.
  func::FuncOp kernel = *module.getOps<func::FuncOp>().begin();
  kernel->setAttr(kPreferredTransfersAttr, UnitAttr::get(context));
  result = compileWithRetreats(module, stage, planned);
  auto isError = [](const Diagnostic &diagnostic) {
    return diagnostic.getSeverity() == DiagnosticSeverity::Error;
  };
  if (auto error = llvm::find_if(diagnostics, isError);
      succeeded(result) && error != diagnostics.end())
    result->explanation += formatChoice(
        kernel.getLoc(), "each load keeps its preferred transfer, as with the fastest: " +
                             StringRef(error->str()).split('\n').first.str());
  return result;
}
