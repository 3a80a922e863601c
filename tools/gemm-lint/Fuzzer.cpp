// The libFuzzer target for the PTX reader and the checks. To run it:
//
//     cmake -S . -B build-fuzz -GNinja -DGEMMC_BUILD_COMPILER=OFF -DCMAKE_CXX_COMPILER=clang++-22
//         -DCMAKE_CXX_FLAGS='-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all'
//     ninja -C build-fuzz gemm-lint-fuzzer && mkdir -p build-fuzz/found
//     build-fuzz/bin/gemm-lint-fuzzer -max_total_time=600 -max_len=4096 build-fuzz/found
//         test/Lint test/Ptx
#include "gemmc/Lint/Lint.h"
#include "gemmc/Ptx/Reader.h"

#include <cstdlib>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  gemmc::ptx::ReadError error;
  auto module = gemmc::ptx::readModule({reinterpret_cast<const char *>(data), size}, error);
  bool succeeded = module && gemmc::lint::lintModule(*module, error.message);
  if (succeeded != error.message.empty())
    std::abort();
  return 0;
}
