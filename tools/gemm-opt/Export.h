// One kernel as the files of an export; see docs/export.md.
#pragma once

#include "gemmc/Driver/Driver.h"

#include <string>
#include <vector>

namespace gemmc {

struct ExportFile {
  std::string name, contents;
};

/// The files are named after the kernel. `compiled` must have a cubin.
std::vector<ExportFile> getExportFiles(const Compiled &compiled);

} // namespace gemmc
