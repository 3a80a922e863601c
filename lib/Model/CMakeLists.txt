gemmc_mlir_library(GemmcModel
  Blocks.cpp Demand.cpp Domains.cpp Estimate.cpp Fit.cpp Launch.cpp Refine.cpp Scalars.cpp Search.cpp
  ShortList.cpp Streams.cpp Workload.cpp
  LINK GemmcAnalysis MLIRDialectUtils)
# A search estimates some hundred thousand candidates while a first call waits.
if(NOT GEMMC_SANITIZE)
  set_source_files_properties(Estimate.cpp Streams.cpp PROPERTIES
    COMPILE_OPTIONS "-O2;-fno-math-errno" SKIP_PRECOMPILE_HEADERS ON)
endif()
