#include "Pipeline.h"

#include "gemmc/Lowering/Backend.h"
#include "gemmc/Passes.h"

#include "mlir/IR/Remarks.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/Path.h"

using namespace gemmc;

void gemmc::addPlanning(OpPassManager &module, bool skipVerifiers, bool leavesSumsToPtxas) {
  OpPassManager &passes = module.nest<func::FuncOp>();
  auto addVerifier = [&](std::unique_ptr<Pass> verifier) {
    if (!skipVerifiers)
      passes.addPass(std::move(verifier));
  };
  // Equal indices must be one value before loads are checked against stores.
  passes.addPass(createMergeDuplicates());
  passes.addPass(createCheckKernel());
  passes.addPass(createHoistScales());
  passes.addPass(createPadTiles());
  passes.addPass(createSimplifyTiles());
  passes.addPass(createShiftEdges());
  passes.addPass(createReassociate());
  passes.addPass(createSkipMasks());
  passes.addPass(createResolveSchedule());
  passes.addPass(createDistributeWork());
  passes.addPass(createSplitK());
  passes.addPass(createExpandDots());
  addVerifier(createVerifyAccumulators());
  passes.addPass(createPlanConsumers());
  passes.addPass(createPlanConversions());
  passes.addPass(createPlanTransfers());
  passes.addPass(createFormRings());
  passes.addPass(createReuseRings());
  passes.addPass(createPlanTma());
  passes.addPass(createAssignLayouts());
  passes.addPass(createPlanStores());
  passes.addPass(createOrderStores());
  passes.addPass(createPlanDependentLaunch());
  passes.addPass(createRotateLoops());
  passes.addPass(createOverlapEpilogue());
  passes.addPass(createPipelineMmas());
  passes.addPass(createPingPong());
  passes.addPass(createHoistLoads());
  passes.addPass(createSplitRoles());
  passes.addPass(createCutConversions());
  passes.addPass(createAddForwarders());
  passes.addPass(createHoldIndices());
  passes.addPass(createPlaceSums());
  passes.addPass(createOrderUpdates());
  passes.addPass(createSplitConsumers());
  passes.addPass(createAllocateSharedMemory());
  passes.addPass(createAllocateRegisters());
  passes.addPass(createDeriveCounts());
  passes.addPass(createRecordTimeline());
  addVerifier(createVerifyBudget({leavesSumsToPtxas}));
  passes.addPass(createVerifyLowerable());
  addVerifier(createVerifyAccumulators());
  addVerifier(createVerifyRings());
  passes.addPass(createCheckRequests());
  addVerifier(createWarnOfSlowPaths());
}

void gemmc::addLowering(OpPassManager &module) {
  module.addPass(createPipeToThread());
  module.addPass(createThreadToNvvm());
  addLlvmConversion(module);
}

void gemmc::registerDialects(DialectRegistry &registry) {
  registry.insert<arith::ArithDialect, func::FuncDialect, math::MathDialect, scf::SCFDialect,
                  tile::TileDialect, pipe::PipeDialect>();
  registerBackendDialects(registry);
}

namespace {
#define GEN_PASS_REGISTRATION
#include "include/gemmc/Passes.h.inc"

struct SetTarget : PassWrapper<SetTarget, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(SetTarget)

  explicit SetTarget(TargetFlags flags) : flags(std::move(flags)) {}
  StringRef getArgument() const override { return "tile-set-target"; }
  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<tile::TileDialect>();
  }

  void runOnOperation() override {
    if (!flags.name && !flags.maxSharedMemory)
      return;
    Builder builder(&getContext());
    for (func::FuncOp kernel : getOperation().getOps<func::FuncOp>()) {
      tile::TargetAttr own = tile::getTargetAttr(kernel);
      StringAttr name = flags.name ? builder.getStringAttr(*flags.name) : own.getName();
      // The kernel's measurements are of the GPU that it names.
      StringAttr measurements = name == own.getName() ? own.getMeasurements() : nullptr;
      if (flags.measurements)
        measurements = builder.getStringAttr(*flags.measurements);
      std::optional<int64_t> bytes =
          flags.maxSharedMemory ? flags.maxSharedMemory : own.getMaxSharedMemory();
      kernel->setAttr(tile::kTargetAttr,
                      tile::TargetAttr::get(&getContext(), name, bytes, measurements));
    }
  }

  TargetFlags flags;
};

struct ChoiceStreamer : remark::detail::MLIRRemarkStreamerBase {
  explicit ChoiceStreamer(std::function<void(StringRef)> sink) : sink(std::move(sink)) {}
  void streamOptimizationRemark(const remark::detail::Remark &remark) override {
    sink(formatChoice(remark.getLocation(), remark.getArgs().front().val));
  }

  std::function<void(StringRef)> sink;
};
} // namespace

void gemmc::registerPasses() {
  registerGemmcPasses();
  registerCanonicalizerPass();
  registerCSEPass();
  PassPipelineRegistration<>("tile-to-pipe", "Plan and verify each kernel",
                             [](OpPassManager &module) { addPlanning(module, false); });
}

std::unique_ptr<Pass> gemmc::createSetTarget(const TargetFlags &flags) {
  return std::make_unique<SetTarget>(flags);
}

void gemmc::listenToChoices(MLIRContext &context, std::function<void(StringRef)> sink) {
  remark::RemarkCategories categories;
  categories.analysis = kChoiceRemarks.str();
  (void)remark::enableOptimizationRemarks(
      context, std::make_unique<ChoiceStreamer>(std::move(sink)),
      std::make_unique<remark::RemarkEmittingPolicyAll>(), categories);
}

std::string gemmc::formatChoice(Location loc, StringRef choice) {
  auto place = loc->findInstanceOf<FileLineColLoc>();
  if (!place)
    return (choice + "\n").str();
  return llvm::formatv("{0}:{1}: {2}\n", llvm::sys::path::filename(place.getFilename()),
                       place.getLine(), choice);
}
