gemmc_mlir_library(GemmcAnalysis Effects.cpp Footprint.cpp Gathers.cpp Layouts.cpp Liveness.cpp
  Protocols.cpp  Scalars.cpp Transfers.cpp
  LINK GemmcPipe GemmcTarget MLIRPass)
