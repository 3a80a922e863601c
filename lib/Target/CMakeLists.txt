gemmc_mlir_library(GemmcTarget Target.cpp LINK LLVMSupport)
