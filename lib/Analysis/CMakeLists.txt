gemmc_mlir_library(GemmcAnalysis Conversions.cpp Edges.cpp Effects.cpp Footprint.cpp Gathers.cpp Layouts.cpp Liveness.cpp Operands.cpp
  Padding.cpp Protocols.cpp Reductions.cpp RunningMaximum.cpp Scalars.cpp Transfers.cpp
  LINK GemmcPipe GemmcTarget MLIRPass)
