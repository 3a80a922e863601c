add_executable(gemm-opt gemm-opt.cpp)
target_link_libraries(gemm-opt PRIVATE GemmcDriver MLIROptLib)
target_link_options(gemm-opt PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections)
