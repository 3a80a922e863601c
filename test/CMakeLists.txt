if(SKBUILD)
  return()
endif()

# Tests put this folder on the loader's path, to stand in for NVIDIA's driver.
add_library(GemmcStubDriver MODULE Runtime/Inputs/StubDriver.cpp)
set_target_properties(GemmcStubDriver PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stub-driver)
