// Finds and runs NVIDIA's command-line tools. No shell is involved.
#ifndef GEMMC_LINT_CUDATOOLS_H
#define GEMMC_LINT_CUDATOOLS_H

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gemmc::lint {

/// The path of a tool such as "ptxas". GEMMC_PTXAS (the name in capitals) decides if it is set;
/// otherwise this searches PATH, $CUDA_HOME/bin, /usr/local/cuda/bin and the Python environment
/// that this program belongs to, in that order.
std::optional<std::string> findCudaTool(std::string_view name, std::string &error);

struct ToolResult {
  int exitStatus = 0;
  std::string standardOutput;
  std::string standardError;
};

/// Finds the tool and runs it to its end. A tool that is missing, cannot start, dies of a signal
/// or overruns `timeoutSeconds` is an error; an exit status other than 0 is the caller's to judge.
std::optional<ToolResult> runCudaTool(std::string_view name,
                                      const std::vector<std::string> &arguments, std::string &error,
                                      int timeoutSeconds = 600);

} // namespace gemmc::lint

#endif // GEMMC_LINT_CUDATOOLS_H
