gemmc_dialect_tables(Thread thread)
gemmc_mlir_library(GemmcThread BELOW_PIPE Dialect.cpp LINK GemmcTile)
