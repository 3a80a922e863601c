find_package(nlohmann_json 3.7 REQUIRED)
find_package(Threads REQUIRED)

add_library(GemmcRuntime STATIC
  Arguments.cpp
  CApi.cpp
  CudaDevice.cpp
  CudaDriver.cpp
  CudaKernel.cpp
  CudaModule.cpp
  EmulatedKernel.cpp
  Expression.cpp
  Overlap.cpp
  PlanReader.cpp
  RunPlan.cpp)
target_link_libraries(GemmcRuntime PRIVATE
  GemmcEmulator nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(GemmcRuntime PROPERTIES CXX_VISIBILITY_PRESET hidden)
# A plan is read once, and this file takes longest to compile.
set_source_files_properties(PlanReader.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

# Makes a library export only what `exports.map` beside its CMakeLists.txt names, and carry its own
# C++ library, so that it loads into a process built with any other.
function(gemmc_seal_library target)
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  gemmc_make_portable(${target})
  target_link_options(${target} PRIVATE LINKER:--gc-sections LINKER:--version-script=${exports})
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${exports})
endfunction()

add_library(GemmcShared SHARED $<TARGET_OBJECTS:GemmcRuntime>)
add_library(gemmc::runtime ALIAS GemmcShared)
target_link_libraries(GemmcShared PRIVATE GemmcRuntime)
target_include_directories(GemmcShared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
file(STRINGS ${PROJECT_SOURCE_DIR}/include/gemmc/gemmc.h major REGEX "^#define GEMMC_API_MAJOR ")
string(REGEX MATCH "[0-9]+" major "${major}")
set_target_properties(GemmcShared PROPERTIES SOVERSION ${major}
  OUTPUT_NAME gemmc EXPORT_NAME runtime LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
gemmc_seal_library(GemmcShared)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(gemmcConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
if(SKBUILD)
  # A wheel cannot hold a symbolic link, so there `-lgemmc` finds a linker script.
  file(CONFIGURE OUTPUT libgemmc.so CONTENT "INPUT(libgemmc.so.${major})\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/libgemmc.so DESTINATION lib)
  install(TARGETS GemmcShared EXPORT gemmc LIBRARY DESTINATION lib NAMELINK_SKIP)
else()
  install(TARGETS GemmcShared EXPORT gemmc LIBRARY DESTINATION lib)
endif()
install(FILES ${PROJECT_SOURCE_DIR}/include/gemmc/gemmc.h DESTINATION include/gemmc)
install(EXPORT gemmc NAMESPACE gemmc:: FILE gemmcConfig.cmake DESTINATION lib/cmake/gemmc)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/gemmcConfigVersion.cmake DESTINATION lib/cmake/gemmc)
