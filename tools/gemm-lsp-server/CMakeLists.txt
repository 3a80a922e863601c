add_executable(gemm-lsp-server gemm-lsp-server.cpp)
target_link_libraries(gemm-lsp-server PRIVATE GemmcDriver MLIRLspServerLib LLVMSupportLSP)
target_link_options(gemm-lsp-server PRIVATE LINKER:--gc-sections)
