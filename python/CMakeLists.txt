option(GEMMC_BUILD_PYTHON "Build the Python extension, which needs Python's headers" ON)
if(NOT GEMMC_BUILD_PYTHON)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
add_subdirectory(native)

# The wheel holds the tools, which are defined after this folder is read.
function(gemmc_bundle_tools)
  foreach(tool gemm-opt gemm-lint)
    if(TARGET ${tool})
      install(TARGETS ${tool} RUNTIME DESTINATION bin)
    endif()
  endforeach()
endfunction()
if(SKBUILD)
  cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL gemmc_bundle_tools)
endif()
