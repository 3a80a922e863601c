# The built-in measurements are a file that gemmc.calibrate wrote, compiled in as a string.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS measurements.json)
file(READ measurements.json measurements)
file(CONFIGURE OUTPUT measurements.json.inc CONTENT "R\"json(@measurements@)json\"\n" @ONLY)

gemmc_mlir_library(GemmcTarget BELOW_PIPE Measurements.cpp Target.cpp LINK LLVMSupport)
target_include_directories(GemmcTarget PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
