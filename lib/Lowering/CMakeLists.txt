gemmc_mlir_library(GemmcLowering
  Arithmetic.cpp Backend.cpp ClusterSum.cpp Copies.cpp Emitter.cpp Gathers.cpp GlobalMemory.cpp
  Launch.cpp LaunchPlan.cpp Mmas.cpp NvvmInstructions.cpp PackedArithmetic.cpp
  PipeToThread.cpp Ptxas.cpp Rings.cpp
  Roles.cpp SharedMemory.cpp Site.cpp ThreadToNvvm.cpp Tiles.cpp Timeline.cpp
  Atomics.cpp Divisions.cpp Scans.cpp Sort.cpp
  LINK GemmcAnalysis GemmcLint GemmcLlvm GemmcThread GemmcVerify MLIRArithToLLVM
       MLIRBuiltinToLLVMIRTranslation MLIRControlFlowToLLVM MLIRLLVMIRTransforms
       MLIRLLVMToLLVMIRTranslation MLIRMathToLLVM MLIRNVVMDialect MLIRNVVMToLLVMIRTranslation
       MLIRSCFToControlFlow MLIRSCFTransforms MLIRTransforms)
