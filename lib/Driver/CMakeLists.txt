gemmc_mlir_library(GemmcDriver Driver.cpp LINK GemmcLowering GemmcPlanning GemmcVerify)
