gemmc_mlir_library(GemmcLowering
  Arithmetic.cpp Backend.cpp ClusterSum.cpp Copies.cpp Forwarding.cpp Gathers.cpp GlobalMemory.cpp Instructions.cpp Kernel.cpp
  LaunchPlan.cpp LowerToNvvm.cpp Mmas.cpp Ptxas.cpp Rings.cpp SharedMemory.cpp Tiles.cpp
  Timeline.cpp
  LINK GemmcAnalysis GemmcLint GemmcLlvm GemmcVerify MLIRArithToLLVM MLIRBuiltinToLLVMIRTranslation
       MLIRControlFlowToLLVM MLIRLLVMIRTransforms MLIRLLVMToLLVMIRTranslation MLIRNVVMDialect
       MLIRNVVMToLLVMIRTranslation MLIRSCFToControlFlow MLIRTransforms)
