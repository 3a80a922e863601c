#ifndef GEMMC_LIB_PTX_SCOPES_H
#define GEMMC_LIB_PTX_SCOPES_H

#include "Lexer.h"

#include <unordered_map>

namespace gemmc::ptx {

/// What a name, or a range of names such as `%r<100>`, was declared as.
struct Declaration {
  OperandKind kind = OperandKind::Register; ///< Register, Symbol or Function.
  uint32_t id = kNone;                      ///< Of the Symbol or Function.
  std::string_view type;                    ///< Of the Register.
  unsigned lanes = 1;                       ///< 4 for `.reg .v4`.
  std::optional<uint64_t> rangeSize;
};

/// The names in scope. A register gets its id on first use, so a huge range costs nothing.
class Scopes {
public:
  void push(uint32_t line);
  void pop();

  void declare(const Token &name, const Declaration &declaration);
  /// The innermost declaration of exactly this name, ranges aside.
  const Declaration *find(std::string_view name) const;
  /// The operand that `name` stands for. Registers not used before are added to `function`.
  std::optional<Operand> resolve(std::string_view name, Function *function);

  void declareLabel(const Token &name, uint32_t id);
  /// A placeholder for a label, which may be declared further down.
  Operand referToLabel(const Token &name);
  /// Replaces the placeholders in a finished function.
  void resolveLabels(Function &function);

private:
  struct Binding {
    Declaration declaration;
    size_t depth;
    std::unordered_map<uint64_t, uint32_t> registerIds;
  };
  using Table = std::unordered_map<std::string_view, std::vector<Binding>>;
  struct OpenScope {
    uint32_t id;
    std::vector<std::vector<Binding> *> declared;
  };

  void resolveLabel(Operand &operand) const;

  Table names, ranges;
  std::vector<OpenScope> open = {{0, {}}};
  std::vector<uint32_t> parents = {kNone};
  std::map<std::pair<uint32_t, std::string_view>, uint32_t> labels;
  std::vector<std::pair<uint32_t, Token>> labelReferences;
};

} // namespace gemmc::ptx

#endif // GEMMC_LIB_PTX_SCOPES_H
