// Reads PTX text from any producer. It checks syntax and names, not instructions or types.
#ifndef GEMMC_PTX_READER_H
#define GEMMC_PTX_READER_H

#include "gemmc/Ptx/Module.h"

#include <cstddef>

namespace gemmc::ptx {

/// Input past these limits is refused.
inline constexpr size_t kMaxInputBytes = size_t{64} << 20;
inline constexpr unsigned kMaxNesting = 64;

struct ReadError {
  uint32_t line = 0; ///< 0 when the fault is with the input as a whole.
  std::string message;
};

/// Returns the module, or nothing with `error` filled in. The module does not refer to `text`.
std::optional<Module> readModule(std::string_view text, ReadError &error);

} // namespace gemmc::ptx

#endif // GEMMC_PTX_READER_H
