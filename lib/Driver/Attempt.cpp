#include "Attempt.h"

#include "Pipeline.h"

#include "dialects/Thread/Thread.h"
#include "gemmc/Analysis/Footprint.h"
#include "gemmc/Analysis/Layouts.h"
#include "gemmc/Analysis/Liveness.h"
#include "gemmc/Analysis/Transfers.h"
#include "gemmc/Lowering/Backend.h"
#include "gemmc/Passes.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/Remarks.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/StringSet.h"

using namespace gemmc;

/// Null once the kernel is lowered.
static func::FuncOp getKernel(ModuleOp module) {
  auto kernels = module.getOps<func::FuncOp>();
  return kernels.empty() ? nullptr : *kernels.begin();
}

static pipe::RoleOp getConsumer(func::FuncOp kernel) {
  return *llvm::find_if(kernel.getOps<pipe::RoleOp>(),
                        [](pipe::RoleOp role) { return role.isConsumer(); });
}

static bool movesIrregularRows(Operation *op) {
  if (!isa<tile::LoadOp, tile::StoreOp>(op))
    return false;
  auto access = cast<tile::ViewAccessOpInterface>(op);
  Value moved = isa<tile::LoadOp>(op) ? op->getResult(0) : op->getOperand(0);
  std::optional<int64_t> minor = access.getAccess().getContiguousTileDim();
  return minor && pipe::getLayoutAttr(moved.getType()) &&
         (getInnerTileWidth(access, pipe::getLayout(moved).getRun(*minor)) ||
          getRunBytes(op, access.getAccess()) < 16);
}

Attempt::Attempt(ModuleOp input, const CompileOptions &options, Settings settings)
    : settings(std::move(settings)), options(&options), module(input.clone()) {
  func::FuncOp kernel = getKernel(*module);
  if (!kernel)
    return;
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
  // Unrolling and rotation copy operations, and with them their choices.
  llvm::StringSet<> lines;
  listenToChoices(*context, [&](StringRef line) {
    if (lines.insert(line).second)
      result.explanation += line;
  });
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
      addPlanning(passes, options->skipVerifiers,
                  /*leavesSumsToPtxas=*/settings.hasOwnMmas && options->stage == Stage::Cubin);
      if (settings.hasOwnMmas && options->stage == Stage::Ptx && !options->skipVerifiers)
        passes.addNestedPass<func::FuncOp>(
            createVerifyHeadroom({/*onlyWarn=*/options->isForDriver}));
    });
  });
  func::FuncOp kernel = getKernel(*module);
  planned.schedule = getWholeSchedule(kernel);
  kernel.walk([&](Operation *op) {
    if (auto load = dyn_cast<tile::LoadOp>(op); load && load.getTransfer())
      planned.transfers.push_back(*load.getTransfer());
    if (auto copy = dyn_cast<pipe::CopyOp>(op))
      planned.transfers.push_back(copy.getTransfer());
    planned.hasIrregularRows |= movesIrregularRows(op);
    planned.packsOperands |= isa<pipe::PackOp>(op);
    planned.hasMmas |= isa<pipe::MmaStartOp>(op);
    planned.hasAnchor |= isa<pipe::AnchorOp>(op);
    if (auto role = dyn_cast<pipe::RoleOp>(op))
      planned.canReallocateRegisters |=
          !role.isConsumer() && getRegisterLimit(role) < getTarget(role).getRegisterLimit(1);
  });
  if (hasFailed())
    return;
  planned.liveRegisters = Liveness(kernel).getPeak().registers;
  planned.registerLimit = getRegisterLimit(getConsumer(kernel));
}

LogicalResult Attempt::refuseSpill(const Assembled &assembled, func::FuncOp kernel) {
  pipe::RoleOp consumer = getConsumer(kernel);
  RegisterPeak peak = Liveness(kernel).getPeak();
  int64_t limit = getRegisterLimit(consumer);
  int64_t needed = limit + std::max<int64_t>(assembled.spilledBytes / 4, 1);
  InFlightDiagnostic error = refuse(peak.op ? peak.op : kernel, {Refusal::Registers, needed, limit})
                             << assembled.fault;
  error.attachNote() << "tiles take the most registers here: " << peak.registers
                     << " of each consumer thread's " << limit;
  noteLiveTiles(error, peak);
  error.attachNote() << adviseOnRegisters(consumer);
  return error;
}

LogicalResult Attempt::translate(ArrayRef<std::string> &driverReports) {
  if (options->stage == Stage::Pipe) {
    llvm::raw_string_ostream stream(result.text);
    module->print(stream);
    return success();
  }
  // Kept to say which tiles are live, should ptxas spill.
  func::FuncOp kernel = getKernel(*module);
  bool isAssembled = options->stage == Stage::Cubin,
       isJudged = isAssembled || !driverReports.empty();
  OwningOpRef<func::FuncOp> plannedKernel = kernel && isJudged ? kernel.clone() : nullptr;
  if (failed(runPasses(addLowering)))
    return failure();
  LLVM::LLVMFuncOp entry = *module->getOps<LLVM::LLVMFuncOp>().begin();
  result.plan = cast<thread::PlanAttr>(entry->removeAttr(thread::kPlanAttr)).getText().str();
  FailureOr<std::string> text =
      translateToAssembly(*module, options->stage == Stage::Llvm ? Assembly::Llvm : Assembly::Ptx);
  if (failed(text))
    return failure();
  result.text = std::move(*text);
  if (!isJudged)
    return success();

  Assembled assembled =
      isAssembled ? assemble(result.text) : judgeReport(driverReports.consume_front());
  result.cubin = std::move(assembled.cubin);
  injectedWait = assembled.injectedWait;
  if (assembled.fault.empty())
    return success();
  if (assembled.lacksRegisters && plannedKernel)
    return refuseSpill(assembled, *plannedKernel);
  return entry.emitError(assembled.fault);
}

void Attempt::finish(ArrayRef<std::string> &driverReports) {
  if (!hasFailed())
    collect([&] { return translate(driverReports); });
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
