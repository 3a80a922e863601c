# Puts in the wheel the licences of the code that is linked into it.

option(GEMMC_REQUIRE_NOTICES "Fail if a licence cannot be found, for a wheel to give to others" OFF)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
find_package(nlohmann_json 3.7 REQUIRED)

set(notices ${PROJECT_BINARY_DIR}/licenses)
file(REMOVE_RECURSE ${notices})
file(MAKE_DIRECTORY ${notices})
install(DIRECTORY ${notices} DESTINATION .)

# Takes a library's name, one of its installed files, and any headers with notices of their own.
function(gemmc_add_notice name)
  cmake_parse_arguments(ARG OPTIONAL "" "" ${ARGN})
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/wheel/notice.py ${notices}/${name}.txt
            ${ARG_UNPARSED_ARGUMENTS}
    RESULT_VARIABLE failed ERROR_VARIABLE cause)
  if(NOT failed OR ARG_OPTIONAL)
    return()
  elseif(GEMMC_REQUIRE_NOTICES)
    message(FATAL_ERROR "The wheel needs the licence of ${name}: ${cause}")
  else()
    message(WARNING "This wheel lacks the licence of ${name}, so do not pass it on: ${cause}")
  endif()
endfunction()

execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.a
  OUTPUT_VARIABLE libstdcxx OUTPUT_STRIP_TRAILING_WHITESPACE)
# GCC's runtime exception asks for no notice, and conda's package has none.
gemmc_add_notice(libstdc++ ${libstdcxx} OPTIONAL)

get_target_property(json_folders nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
find_file(GEMMC_JSON_HEADER nlohmann/json.hpp HINTS ${json_folders} REQUIRED)
gemmc_add_notice(nlohmann-json ${GEMMC_JSON_HEADER})

if(GEMMC_BUILD_COMPILER)
  get_target_property(llvm_archive LLVMSupport LOCATION)
  get_target_property(mlir_archive MLIRIR LOCATION)
  set(borrowed ConvertUTF.h MD5.h xxhash.h)
  list(TRANSFORM borrowed PREPEND ${LLVM_INCLUDE_DIR}/llvm/Support/)
  gemmc_add_notice(llvm ${llvm_archive} ${borrowed})
  gemmc_add_notice(mlir ${mlir_archive})
  gemmc_add_notice(zlib ${GEMMC_ZLIB})
  gemmc_add_notice(zstd ${GEMMC_ZSTD})
endif()
