// Finds what makes ptxas serialize, repair or silently miscompile the wgmmas of a PTX module.
#ifndef GEMMC_LINT_LINT_H
#define GEMMC_LINT_LINT_H

#include "gemmc/Ptx/Module.h"

namespace gemmc::lint {

enum class Severity : uint8_t {
  Warning, ///< ptxas repairs the fault where it stands.
  Error,   ///< The kernel races, is serialized, loses its setmaxnreg or does not assemble.
};

struct Remark {
  uint32_t line = 0;
  std::string message;
  /// "file:line:column" from `.loc`, followed by each call that it was inlined at.
  std::vector<std::string> source;
};

/// One cause, however many instructions it touches.
struct Finding {
  Severity severity = Severity::Error;
  std::string code; ///< A ptxas code such as "C7514", or a word where ptxas says nothing.
  std::string function;
  Remark remark;
  std::string fix;
  std::vector<Remark> notes;
};

/// The findings by line, or nothing with `error` filled in if the analysis cannot finish.
std::optional<std::vector<Finding>> lintModule(const ptx::Module &module, std::string &error);

std::string renderText(const Finding &finding, std::string_view path);

/// A few paragraphs on a code, given in either case; nothing if there is no such code.
std::optional<std::string> explainCode(std::string_view code);
std::vector<std::string_view> getCodes();

} // namespace gemmc::lint

#endif // GEMMC_LINT_LINT_H
