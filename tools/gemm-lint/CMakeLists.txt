find_package(nlohmann_json 3.7 REQUIRED)

add_executable(gemm-lint gemm-lint.cpp Json.cpp)
target_compile_definitions(gemm-lint PRIVATE GEMMC_VERSION="${PROJECT_VERSION}")
target_link_libraries(gemm-lint PRIVATE GemmcLint nlohmann_json::nlohmann_json)
gemmc_make_portable(gemm-lint)

# Built on request only; see Fuzzer.cpp.
add_executable(gemm-lint-fuzzer EXCLUDE_FROM_ALL Fuzzer.cpp)
target_link_libraries(gemm-lint-fuzzer PRIVATE GemmcLint)
target_link_options(gemm-lint-fuzzer PRIVATE -fsanitize=fuzzer)
