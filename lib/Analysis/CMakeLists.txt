gemmc_mlir_library(GemmcAnalysis Footprint.cpp Scalars.cpp Transfers.cpp
  LINK GemmcPipe GemmcTarget MLIRPass)
