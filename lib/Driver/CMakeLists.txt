gemmc_mlir_library(GemmcDriver Attempt.cpp Driver.cpp Pipeline.cpp
  LINK GemmcLowering GemmcPlanning GemmcVerify)
