add_library(GemmcLint STATIC
  CudaTools.cpp
  MachineReport.cpp
  Sass.cpp)
target_link_libraries(GemmcLint PUBLIC GemmcPtx)
