#ifndef GEMMC_LIB_LINT_TEXT_H
#define GEMMC_LIB_LINT_TEXT_H

#include <cstdint>
#include <string>
#include <string_view>

namespace gemmc::lint {

inline void appendTo(std::string &text, std::string_view part) { text += part; }
inline void appendTo(std::string &text, uint64_t number) { text += std::to_string(number); }

/// Joins strings and numbers that are not negative.
template <typename... Parts> std::string concat(const Parts &...parts) {
  std::string text;
  (appendTo(text, parts), ...);
  return text;
}

/// "1 wait", "2 waits".
inline std::string countOf(uint64_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

} // namespace gemmc::lint

#endif // GEMMC_LIB_LINT_TEXT_H
