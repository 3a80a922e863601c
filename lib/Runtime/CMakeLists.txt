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
  target_link_options(${target} PRIVATE
    -static-libstdc++ LINKER:--gc-sections LINKER:--version-script=${exports})
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${exports})
endfunction()

add_library(GemmcShared SHARED $<TARGET_OBJECTS:GemmcRuntime>)
add_library(gemmc::runtime ALIAS GemmcShared)
target_link_libraries(GemmcShared PRIVATE GemmcRuntime)
target_include_directories(GemmcShared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
set_target_properties(GemmcShared PROPERTIES
  OUTPUT_NAME gemmc EXPORT_NAME runtime LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
gemmc_seal_library(GemmcShared)
if(NOT SKBUILD)
  # A wheel cannot hold the symbolic link that a versioned library needs.
  set_target_properties(GemmcShared PROPERTIES SOVERSION 1)
endif()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(gemmcConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS GemmcShared EXPORT gemmc LIBRARY DESTINATION lib)
install(FILES ${PROJECT_SOURCE_DIR}/include/gemmc/gemmc.h DESTINATION include/gemmc)
install(EXPORT gemmc NAMESPACE gemmc:: FILE gemmcConfig.cmake DESTINATION lib/cmake/gemmc)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/gemmcConfigVersion.cmake DESTINATION lib/cmake/gemmc)
