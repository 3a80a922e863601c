gemmc_dialect_tables(Tile tile)
gemmc_mlir_library(GemmcTile BELOW_PIPE Diagnostics.cpp Dialect.cpp MemoryOps.cpp Schedule.cpp ValueOps.cpp
  LINK GemmcTarget MLIRArithDialect MLIRFuncDialect MLIRMathDialect MLIRSCFDialect)
