gemmc_dialect_tables(Pipe pipe)
gemmc_mlir_library(GemmcPipe Dialect.cpp Layout.cpp Ops.cpp LINK GemmcTile)
