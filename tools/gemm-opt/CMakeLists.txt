# The header of an export has one template, which Python fills in too.
set(template ${PROJECT_SOURCE_DIR}/python/gemmc/jit/header.h.in)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${template})
file(READ ${template} header)
file(CONFIGURE OUTPUT Header.inc CONTENT [[R"header(@header@)header"]] @ONLY)

add_executable(gemm-opt gemm-opt.cpp Export.cpp Model.cpp)
target_include_directories(gemm-opt PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gemm-opt PRIVATE GemmcDriver MLIROptLib)
target_link_options(gemm-opt PRIVATE LINKER:--gc-sections)
gemmc_make_portable(gemm-opt)
