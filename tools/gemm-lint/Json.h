#ifndef GEMMC_TOOLS_GEMM_LINT_JSON_H
#define GEMMC_TOOLS_GEMM_LINT_JSON_H

#include "gemmc/Lint/Lint.h"
#include "gemmc/Lint/MachineReport.h"
#include "gemmc/Ptx/Reader.h"

namespace gemmc::lint {

/// What became of one input: an error, findings if it is PTX, or a report if it is a cubin.
struct FileResult {
  std::string path;
  std::optional<ptx::ReadError> error;
  std::vector<Finding> findings;
  std::optional<MachineReport> report;
};

/// The document that `--json` prints; docs/lint.md describes it.
std::string renderJson(const std::vector<FileResult> &results);

} // namespace gemmc::lint

#endif // GEMMC_TOOLS_GEMM_LINT_JSON_H
