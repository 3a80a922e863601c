gemmc_mlir_library(GemmcDriver Attempt.cpp Choices.cpp Driver.cpp Pipeline.cpp Trials.cpp
  LINK GemmcLowering GemmcModel GemmcPlanning GemmcVerify)
