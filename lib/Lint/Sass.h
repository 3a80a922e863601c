#ifndef GEMMC_LIB_LINT_SASS_H
#define GEMMC_LIB_LINT_SASS_H

#include "gemmc/Ptx/Module.h"

namespace gemmc::lint {

struct SassInstruction {
  uint64_t address = 0;
  bool isGuarded = false;
  std::string_view mnemonic; ///< "LDG.E.128"
  std::string_view operands;

  std::string_view getOpcode() const { return mnemonic.substr(0, mnemonic.find('.')); }
  /// The last operand that is a hexadecimal number, or 0.
  unsigned getImmediate() const;
};

struct SassFunction {
  std::string_view name;
  unsigned registers = 0;
  unsigned stackBytes = 0;
  std::vector<SassInstruction> instructions;
  std::map<std::string_view, uint32_t> labels;

  /// The same branches as PTX, instruction for instruction, to build a control-flow graph from.
  ptx::Function getSkeleton() const;
};

struct SassListing {
  unsigned toolkitVersion = 0; ///< 129 for 12.9.
  std::vector<SassFunction> functions;
};

/// Reads the output of nvdisasm. The result refers to `text`.
SassListing readSass(std::string_view text);

} // namespace gemmc::lint

#endif // GEMMC_LIB_LINT_SASS_H
