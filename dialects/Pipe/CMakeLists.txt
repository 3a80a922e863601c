gemmc_dialect_tables(Pipe pipe)
gemmc_mlir_library(GemmcPipe Dialect.cpp Footprints.cpp Layout.cpp Ops.cpp WorkOp.cpp LINK GemmcTile)
