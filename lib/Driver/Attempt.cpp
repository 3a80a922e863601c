#include "Attempt.h"

#include "Pipeline.h"

#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Lowering/Backend.h"

#include "mlir/IR/Remarks.h"
#include "mlir/IR/Verifier.h"

using namespace gemmc;

static func::FuncOp getKernel(ModuleOp module) { return *module.getOps<func::FuncOp>().begin(); }

Attempt::Attempt(ModuleOp input, const CompileOptions &options, Settings settings)
    : settings(std::move(settings)), options(&options), module(input.clone()) {
  func::FuncOp kernel = getKernel(*module);
  this->settings.chosen.attachTo(kernel);
  if (this->settings.fallback != tile::Fallback::None)
    kernel->setAttr(tile::kFallbackAttr,
                    tile::FallbackAttr::get(input.getContext(), this->settings.fallback));
}

void Attempt::collect(function_ref<LogicalResult()> step) {
  MLIRContext *context = module->getContext();
  ScopedDiagnosticHandler hold(context, [&](Diagnostic &diagnostic) {
    if (diagnostic.getSeverity() == DiagnosticSeverity::Error && !hasFailed()) {
      cause = StringRef(diagnostic.str()).split('\n').first.str();
      refusal = Refusal::of(diagnostic);
    }
    diagnostics.push_back(std::move(diagnostic));
  });
  listenToChoices(*context, [&](StringRef line) { result.explanation += line; });
  if (failed(step()) && !hasFailed())
    llvm::reportFatalInternalError("a pass failed and gave no reason");
  context->setRemarkEngine(nullptr);
}

LogicalResult Attempt::runPasses(function_ref<void(OpPassManager &)> add) {
  PassManager passes(module->getContext());
  if (failed(applyPassManagerCLOptions(passes)))
    return module->emitError("the options for passes cannot be used together");
  applyDefaultTimingPassManagerCLOptions(passes);
  passes.enableVerifier(options->verifyEach);
  add(passes);
  return success(succeeded(passes.run(*module)) && succeeded(verify(*module)));
}

void Attempt::plan() {
  collect([&] {
    return runPasses([&](OpPassManager &passes) {
      passes.addPass(createSetTarget(options->target));
      addPlanning(passes, options->skipVerifiers);
    });
  });
  func::FuncOp kernel = getKernel(*module);
  planned.schedule = tile::Schedule::of(kernel);
  kernel.walk([&](Operation *op) {
    if (auto load = dyn_cast<tile::LoadOp>(op); load && load.getTransfer())
      planned.transfers.push_back(*load.getTransfer());
    if (auto copy = dyn_cast<pipe::CopyOp>(op))
      planned.transfers.push_back(copy.getTransfer());
    if (auto role = dyn_cast<pipe::RoleOp>(op))
      planned.reallocatesRegisters |= role.getRegisters().has_value();
  });
}

static int64_t getConsumerRegisters(func::FuncOp kernel) {
  int64_t warps = *(*kernel.getOps<pipe::GridOp>().begin()).getThreads() / pipe::kWarpThreads;
  int64_t even =
      getTarget(kernel).getRegisterLimit(warps * tile::Schedule::of(kernel).ctasPerSm.value_or(1));
  for (pipe::RoleOp role : kernel.getOps<pipe::RoleOp>())
    if (role.isConsumer())
      return role.getRegisters().value_or(even);
  llvm_unreachable("a verified kernel has a consumer");
}

LogicalResult Attempt::translate() {
  if (options->stage == Stage::Pipe) {
    llvm::raw_string_ostream stream(result.text);
    module->print(stream);
    return success();
  }
  Location loc = getKernel(*module).getLoc();
  int64_t registers = getConsumerRegisters(getKernel(*module));
  if (failed(runPasses(addLowering)))
    return failure();
  LLVM::LLVMFuncOp entry = *module->getOps<LLVM::LLVMFuncOp>().begin();
  result.plan = cast<StringAttr>(entry->removeAttr(kLaunchPlanAttr)).str();
  FailureOr<std::string> text =
      translateToAssembly(*module, options->stage == Stage::Llvm ? Assembly::Llvm : Assembly::Ptx);
  if (failed(text))
    return failure();
  result.text = std::move(*text);
  if (options->stage != Stage::Cubin)
    return success();

  Assembled assembled = assemble(result.text);
  result.cubin = std::move(assembled.cubin);
  if (assembled.fault.empty())
    return success();
  if (!assembled.lacksRegisters)
    return emitError(loc, assembled.fault);
  int64_t missing = std::max<int64_t>(assembled.spilledBytes / 4, 1);
  return refuse(emitError(loc, assembled.fault),
                {Refusal::Registers, registers + missing, registers});
}

void Attempt::finish() {
  if (!hasFailed())
    collect([&] { return translate(); });
}

FailureOr<Compiled> Attempt::report() {
  for (Diagnostic &diagnostic : diagnostics)
    module->getContext()->getDiagEngine().emit(std::move(diagnostic));
  diagnostics.clear();
  if (hasFailed())
    return failure();
  result.explanation += settings.steps;
  return std::move(result);
}
