option(GEMMC_BUILD_PYTHON "Build the Python extension, which needs Python's headers" ON)
if(NOT GEMMC_BUILD_PYTHON)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
add_subdirectory(native)
