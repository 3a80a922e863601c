add_library(GemmcLint STATIC
  Calls.cpp
  Code.cpp
  CudaTools.cpp
  Explain.cpp
  Flights.cpp
  Lint.cpp
  MachineReport.cpp
  Registers.cpp
  Sass.cpp
  Stages.cpp
  Threads.cpp)
target_link_libraries(GemmcLint PUBLIC GemmcPtx)
