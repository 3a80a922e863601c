gemmc_mlir_library(GemmcAnalysis Footprint.cpp Gathers.cpp Scalars.cpp Transfers.cpp
  LINK GemmcPipe GemmcTarget MLIRPass)
