// Replaces each pipe kernel with the code of one thread.
// Needs: a verified kernel. Leaves: an llvm.func of scalar arith, scf, LLVM and NVVM operations, with
// its launch plan as an attribute.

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

namespace {
struct LowerToNvvm : gemmc::impl::LowerToNvvmBase<LowerToNvvm> {
  void getDependentDialects(DialectRegistry &registry) const override {
    LowerToNvvmBase::getDependentDialects(registry);
    Gpu::loadDialect(registry);
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    ImplicitLocOpBuilder builder(module.getLoc(), &getContext());
    auto sharedMemory = LLVM::GlobalOp::create(
        builder, LLVM::LLVMArrayType::get(builder.getI8Type(), 0), /*isConstant=*/false,
        LLVM::Linkage::External, "shared_memory", Attribute(), /*alignment=*/1024, /*addrSpace=*/3);
    symbols.insert(sharedMemory);
    for (func::FuncOp kernel : llvm::to_vector(module.getOps<func::FuncOp>())) {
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
