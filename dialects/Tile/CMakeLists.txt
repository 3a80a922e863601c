gemmc_dialect_tables(Tile tile)
gemmc_mlir_library(GemmcTile Dialect.cpp MemoryOps.cpp Schedule.cpp ValueOps.cpp
  LINK MLIRArithDialect MLIRFuncDialect MLIRMathDialect MLIRSCFDialect)
