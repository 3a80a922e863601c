#ifndef GEMMC_LIB_PTX_OPERANDPARSER_H
#define GEMMC_LIB_PTX_OPERANDPARSER_H

#include "Scopes.h"

namespace gemmc::ptx {

/// Parses operands, initializers and the constant expressions in them.
class OperandParser {
public:
  /// `function` is null at module scope.
  OperandParser(Lexer &lexer, Scopes &scopes, Function *function)
      : lexer(lexer), scopes(scopes), function(function) {}

  Operand parseOperand();
  /// The `(a, b)` of a call.
  Operand parseList();
  void parseInitializer(std::vector<Operand> &elements);
  /// An integer literal no larger than `largest`.
  uint64_t parseCount(std::string_view description, uint64_t largest = UINT32_MAX);

private:
  class Nested;

  Operand parseAddress();
  Operand parseElements(OperandKind kind, std::string_view close);
  Operand parseExpression();
  Operand parseBinary(int lowestPrecedence);
  Operand parseUnary();
  Operand parseName();

  Lexer &lexer;
  Scopes &scopes;
  Function *function;
  unsigned depth = 0;
};

} // namespace gemmc::ptx

#endif // GEMMC_LIB_PTX_OPERANDPARSER_H
