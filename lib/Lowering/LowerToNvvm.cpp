// Replaces each pipe kernel with the code of one thread.
// Needs: a verified kernel. Leaves: an llvm.func of scalar arith, scf, LLVM and NVVM operations,
// with its launch plan as an attribute.

#include "KernelLowering.h"

#include "gemmc/Lowering/Backend.h"
#include "gemmc/Passes.h"

#include "llvm/ADT/StringExtras.h"

namespace gemmc {
#define GEN_PASS_DEF_LOWERTONVVM
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

/// A PTX identifier, whatever the kernel is called. The plan keeps the real name.
static std::string getEntryName(StringRef name) {
  constexpr size_t maxLength = 100;
  std::string entry = "gemmc_";
  for (char letter : name.take_front(maxLength))
    entry += llvm::isAlnum(letter) ? letter : '_';
  return entry;
}

/// PTX has no escape for a quote in the name of a source file.
static void unquoteFileNames(ModuleOp module) {
  AttrTypeReplacer replacer;
  replacer.addReplacement([](FileLineColRange loc) -> Attribute {
    std::string name = loc.getFilename().str();
    llvm::replace(name, '"', '\'');
    return FileLineColLoc::get(loc.getContext(), name, loc.getStartLine(), loc.getStartColumn());
  });
  replacer.recursivelyReplaceElementsIn(module, /*replaceAttrs=*/false, /*replaceLocs=*/true);
}

namespace {
struct LowerToNvvm : gemmc::impl::LowerToNvvmBase<LowerToNvvm> {
  void getDependentDialects(DialectRegistry &registry) const override {
    LowerToNvvmBase::getDependentDialects(registry);
    Gpu::loadDialect(registry);
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    unquoteFileNames(module);
    SymbolTable symbols(module);
    ImplicitLocOpBuilder builder(module.getLoc(), &getContext());
    auto sharedMemory = LLVM::GlobalOp::create(
        builder, LLVM::LLVMArrayType::get(builder.getI8Type(), 0), /*isConstant=*/false,
        LLVM::Linkage::External, "shared_memory", Attribute(), /*alignment=*/1024, /*addrSpace=*/3);
    symbols.insert(sharedMemory);
    for (func::FuncOp kernel : llvm::to_vector(module.getOps<func::FuncOp>())) {
      OpPassManager check(func::FuncOp::getOperationName());
      check.addPass(createVerifyLowerable());
      if (kernel.isExternal() || kernel.getOps<pipe::RoleOp>().empty()) {
        kernel.emitError("this kernel has no roles; run --tile-to-pipe first");
        return signalPassFailure();
      }
      if (failed(runPipeline(check, kernel)))
        return signalPassFailure();
      auto entry = LLVM::LLVMFuncOp::create(
          builder, kernel.getLoc(), getEntryName(kernel.getName()),
          LLVM::LLVMFunctionType::get(builder.getType<LLVM::LLVMVoidType>(), {}));
      symbols.insert(entry);
      FailureOr<std::string> plan = KernelLowering(kernel, entry, sharedMemory).run();
      if (failed(plan))
        return signalPassFailure();
      entry->setAttr(kLaunchPlanAttr, builder.getStringAttr(*plan));
      symbols.erase(kernel);
    }
  }
};
} // namespace
