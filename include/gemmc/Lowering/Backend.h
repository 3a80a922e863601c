// From the LLVM dialect to PTX and machine code.
#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/PassManager.h"

namespace gemmc {

void registerBackendDialects(mlir::DialectRegistry &registry);

/// The passes from thread-to-nvvm's output to the LLVM and NVVM dialects alone.
void addLlvmConversion(mlir::OpPassManager &passes);

enum class Assembly : uint8_t { Llvm, Ptx };
mlir::FailureOr<std::string> translateToAssembly(mlir::ModuleOp module, Assembly kind);

struct Assembled {
  std::string cubin;
  /// Why the cubin must not be used; empty if it may.
  std::string fault;
  /// Whether the fault comes from how ptxas placed registers, which a lighter schedule may cure.
  bool lacksRegisters = false;
  /// Whether ptxas added a wait of its own (C7517).
  bool injectedWait = false;
  /// The bytes of each thread's stack frame, which holds what was spilled.
  int64_t spilledBytes = 0;
};

/// What a report of ptxas, or of the copy of it in the CUDA driver, says is wrong.
Assembled judgeReport(llvm::StringRef report);

/// Runs ptxas, and holds its report to the plan: no spill and no serialized wgmma.
Assembled assemble(llvm::StringRef ptx);

} // namespace gemmc
