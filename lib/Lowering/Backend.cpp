// Runs LLVM's NVPTX back end.

#include "gemmc/Lowering/Backend.h"

#include "dialects/Thread/Thread.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/LLVMIR/Transforms/Passes.h"
#include "mlir/Rewrite/PatternApplicator.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Analysis/CFG.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/OptBisect.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;

void gemmc::registerBackendDialects(DialectRegistry &registry) {
  registry.insert<cf::ControlFlowDialect, thread::ThreadDialect>();
  registerBuiltinDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
}

namespace {
/// MLIR's patterns from scf to branches, applied from the last operation to the first. Each splits
/// its block and moves all that follows it, so MLIR's own pass, which goes forwards, is quadratic.
struct FlattenControlFlow : PassWrapper<FlattenControlFlow, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(FlattenControlFlow)

  StringRef getArgument() const override { return "flatten-control-flow"; }
  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<cf::ControlFlowDialect>();
  }

  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    populateSCFToControlFlowConversionPatterns(patterns);
    FrozenRewritePatternSet frozen(std::move(patterns));
    PatternApplicator applicator(frozen);
    applicator.applyDefaultCostModel();
    SmallVector<Operation *> ops;
    getOperation().walk([&](Operation *op) {
      if (isa<scf::SCFDialect>(op->getDialect()) && op->getNumRegions() > 0)
        ops.push_back(op);
    });
    PatternRewriter rewriter(&getContext());
    for (Operation *op : llvm::reverse(ops)) {
      rewriter.setInsertionPoint(op);
      if (failed(applicator.matchAndRewrite(op, rewriter)))
        return signalPassFailure();
    }
  }
};

/// Two of the back end's optional passes take time that is quadratic in a function's length. They
/// are skipped for one that is much longer than a usual kernel, which ptxas optimises all the same.
class LongKernelGate : public llvm::OptPassGate {
public:
  explicit LongKernelGate(llvm::Module &module) {
    DenseMap<llvm::Value *, size_t> sumsByBase;
    for (llvm::Function &function : module) {
      blocks += function.size();
      for (llvm::Instruction &instruction : llvm::instructions(function))
        if (instruction.getOpcode() == llvm::Instruction::Add) {
          ++sums;
          mostOnOneBase = std::max(mostOnOneBase, ++sumsByBase[instruction.getOperand(0)]);
        }
    }
  }

  bool isEnabled() const override { return true; }
  bool shouldRunPass(StringRef name, StringRef) const override {
    constexpr size_t maxSums = 1500, maxOnOneBase = 192, maxBlocks = 160;
    if (name == "slsr")
      return sums <= maxSums && mostOnOneBase <= maxOnOneBase;
    return name != "codegenprepare" || blocks <= maxBlocks;
  }

private:
  size_t sums = 0, mostOnOneBase = 0, blocks = 0;
};
} // namespace

void gemmc::addLlvmConversion(OpPassManager &passes) {
  passes.addPass(createCSEPass());
  passes.addPass(std::make_unique<FlattenControlFlow>());
  passes.addPass(createConvertMathToLLVMPass());
  passes.addPass(createArithToLLVMConversionPass());
  passes.addPass(createConvertControlFlowToLLVMPass());
  // Gives the PTX .loc lines, from which the emulator and the linter name the author's line.
  passes.addPass(LLVM::createDIScopeForLLVMFuncOpPass({LLVM::DIEmissionKind::DebugDirectivesOnly}));
}

static llvm::TargetMachine &getTargetMachine() {
  static std::unique_ptr<llvm::TargetMachine> machine = [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    // 32-bit shared pointers have no other switch.
    llvm::cl::getRegisteredOptions()["nvptx-short-ptr"]->addOccurrence(0, "nvptx-short-ptr",
                                                                       "true");
    llvm::Triple triple("nvptx64-nvidia-cuda");
    std::string error;
    const llvm::Target *target = llvm::TargetRegistry::lookupTarget(triple, error);
    return std::unique_ptr<llvm::TargetMachine>(target->createTargetMachine(
        triple, "sm_90a", "+ptx83", {}, std::nullopt, std::nullopt, llvm::CodeGenOptLevel::Less));
  }();
  return *machine;
}

static size_t countLoops(llvm::Module &module) {
  SmallVector<std::pair<const llvm::BasicBlock *, const llvm::BasicBlock *>> backEdges;
  for (llvm::Function &function : module)
    if (!function.empty())
      llvm::FindFunctionBackedges(function, backEdges);
  return backEdges.size();
}

/// Only tidies: ptxas optimises again, and LLVM's loop and vector passes would cost registers.
static void tidy(llvm::Module &module) {
  for (llvm::Function &function : module)
    for (llvm::Instruction &instruction : llvm::instructions(function))
      if (auto *call = dyn_cast<llvm::CallInst>(&instruction);
          call && call->isInlineAsm() && call->mayHaveSideEffects())
        call->setConvergent();

  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager callGraph;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&getTargetMachine());
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(callGraph);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, callGraph, modules);
  llvm::ModulePassManager passes;
  // Rotating a loop makes LLVM forget what it knew of all the others, which is quadratic.
  constexpr size_t maxRotatedLoops = 128;
  std::string pipeline =
      llvm::formatv("function(sroa,early-cse,instcombine<no-verify-fixpoint>,{0}simplifycfg,adce)",
                    countLoops(module) <= maxRotatedLoops ? "loop(loop-rotate)," : "");
  llvm::cantFail(builder.parsePassPipeline(passes, pipeline));
  passes.run(module, modules);
}

FailureOr<std::string> gemmc::translateToAssembly(ModuleOp module, Assembly kind) {
  llvm::TargetMachine &machine = getTargetMachine();
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> translated = translateModuleToLLVMIR(module, context);
  if (!translated)
    return failure();
  translated->setTargetTriple(machine.getTargetTriple());
  translated->setDataLayout(machine.createDataLayout());
  tidy(*translated);

  llvm::SmallString<0> text;
  llvm::raw_svector_ostream stream(text);
  if (kind == Assembly::Llvm) {
    translated->print(stream, nullptr);
    return text.str().str();
  }
  LongKernelGate gate(*translated);
  context.setOptPassGate(gate);
  llvm::legacy::PassManager passes;
  if (machine.addPassesToEmitFile(passes, stream, nullptr, llvm::CodeGenFileType::AssemblyFile))
    return module.emitError("this LLVM cannot write PTX");
  passes.run(*translated);
  return text.str().str();
}
