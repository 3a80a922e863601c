# Finds MLIR 22 and sets up static linking and a precompiled header for the compiler's libraries.

find_package(MLIR REQUIRED CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "gemmc needs MLIR 22, but ${MLIR_DIR} holds ${LLVM_PACKAGE_VERSION}")
endif()
list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

# Distributions link MLIR's archives to libLLVM.so. Naming the few LLVM archives in use instead gives
# a gemm-opt that runs on machines with no LLVM.
add_library(GemmcLlvm INTERFACE IMPORTED)
target_link_libraries(GemmcLlvm INTERFACE
  LLVMNVPTXCodeGen LLVMNVPTXDesc LLVMNVPTXInfo LLVMPasses LLVMFrontendOpenMP)
foreach(target IN LISTS MLIR_EXPORTED_TARGETS)
  get_target_property(libraries ${target} INTERFACE_LINK_LIBRARIES)
  if(libraries)
    list(TRANSFORM libraries REPLACE "^LLVM$" GemmcLlvm)
    list(TRANSFORM libraries REPLACE "^\\$<LINK_ONLY:LLVM>$" GemmcLlvm)
    set_target_properties(${target} PROPERTIES INTERFACE_LINK_LIBRARIES "${libraries}")
  endif()
endforeach()
find_library(GEMMC_ZSTD NAMES libzstd.a zstd REQUIRED)
find_library(GEMMC_ZLIB NAMES libz.a z REQUIRED)
set_target_properties(LLVMSupport PROPERTIES
  INTERFACE_LINK_LIBRARIES "${GEMMC_ZSTD};${GEMMC_ZLIB};LLVMDemangle;dl;pthread")

add_library(GemmcMlirOptions INTERFACE)
target_include_directories(GemmcMlirOptions INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(GemmcMlirOptions SYSTEM INTERFACE
  ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS} ${PROJECT_BINARY_DIR})
# The compiler's time goes to LLVM and ptxas, so its own code is optimised for build time.
target_compile_options(GemmcMlirOptions INTERFACE -fno-exceptions
  $<$<CONFIG:Release>:$<IF:$<BOOL:${GEMMC_SANITIZE}>,-O0,-O1>>
  "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/Precompiled.cpp CONTENT "")
function(gemmc_precompile name)
  add_library(${name} OBJECT ${PROJECT_BINARY_DIR}/generated/Precompiled.cpp)
  target_link_libraries(${name} PRIVATE GemmcMlirOptions)
  target_precompile_headers(${name} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/Precompiled.h ${ARGN})
endfunction()
gemmc_precompile(GemmcPrecompiled)
# The dialects' own headers are most of what a pass's source would have left to parse.
gemmc_precompile(GemmcPrecompiledDialects ${PROJECT_SOURCE_DIR}/dialects/Pipe/Pipe.h)
add_dependencies(GemmcPrecompiledDialects GemmcTileIncGen GemmcPipeIncGen)

# BELOW_PIPE is for a library that does not use the pipe dialect.
function(gemmc_mlir_library name)
  cmake_parse_arguments(ARG "BELOW_PIPE" "" "LINK" ${ARGN})
  add_library(${name} STATIC ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PUBLIC GemmcMlirOptions ${ARG_LINK})
  if(ARG_BELOW_PIPE)
    target_precompile_headers(${name} REUSE_FROM GemmcPrecompiled)
  else()
    target_precompile_headers(${name} REUSE_FROM GemmcPrecompiledDialects)
  endif()
  add_dependencies(${name} GemmcTileIncGen GemmcPipeIncGen GemmcThreadIncGen GemmcPassesIncGen)
endfunction()
