// The runtime throws Failure, and the C API turns it into a status and a message.
#ifndef GEMMC_RUNTIME_FAILURE_H
#define GEMMC_RUNTIME_FAILURE_H

#include "gemmc/gemmc.h"

#include <stdexcept>
#include <string>
#include <type_traits>

namespace gemmc::runtime {

struct Failure : std::runtime_error {
  Failure(gemmc_status status, const std::string &message)
      : std::runtime_error(message), status(status) {}
  gemmc_status status;
};

/// Joins strings and numbers.
template <typename... Parts> std::string concat(const Parts &...parts) {
  std::string text;
  auto append = [&]<typename Part>(const Part &part) {
    if constexpr (std::is_arithmetic_v<Part>)
      text += std::to_string(part);
    else
      text += part;
  };
  (append(parts), ...);
  return text;
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(gemmc_status status, const Parts &...parts) {
  throw Failure(status, concat(parts...));
}

template <typename... Parts> [[noreturn]] void refuse(const Parts &...parts) {
  fail(GEMMC_ERROR_ARGUMENT, parts...);
}

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_FAILURE_H
