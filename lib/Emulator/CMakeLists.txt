add_library(GemmcEmulator STATIC
  BulkCopyOps.cpp
  ControlOps.cpp
  CopyOps.cpp
  Decoder.cpp
  Emulator.cpp
  FloatOps.cpp
  GlobalMemory.cpp
  GlobalRaces.cpp
  IntegerOps.cpp
  Joins.cpp
  Kernel.cpp
  Machine.cpp
  Mbarrier.cpp
  MbarrierOps.cpp
  MemoryOps.cpp
  MmaOps.cpp
  MmaTile.cpp
  MoveOps.cpp
  Numbers.cpp
  Report.cpp
  Scheduler.cpp
  SharedMemory.cpp
  Support.cpp
  TensorMap.cpp
  WarpOps.cpp)
target_link_libraries(GemmcEmulator PRIVATE GemmcPtx)
# Results must not depend on whether the host has a fused multiply-add.
target_compile_options(GemmcEmulator PRIVATE -ffp-contract=off)
