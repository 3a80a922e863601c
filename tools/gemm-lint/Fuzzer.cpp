// The libFuzzer target for the PTX reader and the checks. docs/lint.md says how to run it.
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
