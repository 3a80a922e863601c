#include "OperandParser.h"

#include <algorithm>
#include <bit>
#include <charconv>

namespace gemmc::ptx {

/// Bounds the recursion of the parser, and so the depth of any operand.
class OperandParser::Nested {
public:
  explicit Nested(OperandParser &parser) : depth(parser.depth) {
    if (++depth > kMaxNesting)
      failAt(parser.lexer.peek().line,
             "an operand is nested more than " + std::to_string(kMaxNesting) + " deep");
  }
  ~Nested() { --depth; }

private:
  unsigned &depth;
};

static Operand makeInteger(uint64_t value) {
  return {.kind = OperandKind::Integer, .value = static_cast<int64_t>(value)};
}

static Operand makeDouble(double value) {
  return {.kind = OperandKind::Float64, .value = std::bit_cast<int64_t>(value)};
}

static Operand parseNumber(const Token &token) {
  std::string_view digits = token.text;
  OperandKind kind = OperandKind::Integer;
  int base = digits[0] == '0' ? 8 : 10;
  char prefix = base == 8 && digits.size() > 2 ? static_cast<char>(digits[1] | 0x20) : '\0';
  if (prefix == 'x' || prefix == 'b' || prefix == 'f' || prefix == 'd') {
    digits.remove_prefix(2);
    base = prefix == 'b' ? 2 : 16;
    if (prefix == 'f' || prefix == 'd')
      kind = prefix == 'f' ? OperandKind::Float32 : OperandKind::Float64;
  } else if (digits.find_first_of(".eE") != std::string_view::npos) {
    double value = 0;
    auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
    if (error != std::errc() || end != digits.end())
      failAt(token.line, quote(token.text) + " is not a number");
    return makeDouble(value);
  }
  if (digits.ends_with('U'))
    digits.remove_suffix(1);
  uint64_t value = 0;
  auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base);
  if (error != std::errc() || end != digits.end())
    failAt(token.line, quote(token.text) + " is not a number of at most 64 bits");
  return {.kind = kind, .value = static_cast<int64_t>(value)};
}

static bool isSpecialRegister(std::string_view name) {
  static constexpr std::string_view exact[] = {"%tid",
                                               "%ntid",
                                               "%laneid",
                                               "%warpid",
                                               "%nwarpid",
                                               "%ctaid",
                                               "%nctaid",
                                               "%smid",
                                               "%nsmid",
                                               "%gridid",
                                               "%clusterid",
                                               "%nclusterid",
                                               "%clock",
                                               "%clock_hi",
                                               "%clock64",
                                               "%is_explicit_cluster",
                                               "%current_graph_exec"};
  static constexpr std::string_view prefixes[] = {
      "%cluster_", "%lanemask_", "%envreg", "%globaltimer", "%reserved_smem_", "%perctamemory"};
  bool isCounter = name.starts_with("%pm") && name.size() > 3 && name[3] >= '0' && name[3] <= '7';
  return isCounter || name.ends_with("_smem_size") ||
         std::ranges::find(exact, name) != std::end(exact) ||
         std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

/// 0 for anything that is not a binary operator.
static int getPrecedence(const Token &token) {
  if (token.kind != TokenKind::Punctuation || token.text == "," || token.text == ";")
    return 0;
  static constexpr std::pair<std::string_view, int> table[] = {
      {"||", 1}, {"&&", 2}, {"|", 3}, {"^", 4},  {"&", 5},  {"==", 6},
      {"!=", 6}, {"<", 7},  {">", 7}, {"<=", 7}, {">=", 7}, {"<<", 8},
      {">>", 8}, {"+", 9},  {"-", 9}, {"*", 10}, {"/", 10}, {"%", 10}};
  for (auto [spelling, precedence] : table)
    if (token.text == spelling)
      return precedence;
  return 0;
}

static uint64_t foldIntegers(const Token &token, int64_t lhs, int64_t rhs) {
  std::string_view op = token.text;
  auto left = static_cast<uint64_t>(lhs), right = static_cast<uint64_t>(rhs);
  if (op == "==" || op == "!=")
    return (lhs == rhs) == (op == "==");
  if (op == "&&" || op == "||")
    return op == "&&" ? lhs && rhs : lhs || rhs;
  if (op == "<=" || op == ">=")
    return op == "<=" ? lhs <= rhs : lhs >= rhs;
  if (op == "<<" || op == ">>")
    return op == "<<" ? left << (right & 63) : lhs >> (right & 63);
  if ((op == "/" || op == "%") && rhs == 0)
    failAt(token.line, "a constant expression divides by zero");
  switch (op[0]) {
  case '+':
    return left + right;
  case '-':
    return left - right;
  case '*':
    return left * right;
  case '/':
    return rhs == -1 ? 0 - left : lhs / rhs;
  case '%':
    return left % right;
  case '&':
    return left & right;
  case '|':
    return left | right;
  case '^':
    return left ^ right;
  case '<':
    return lhs < rhs;
  default:
    return lhs > rhs;
  }
}

static Operand fold(const Token &op, Operand lhs, Operand rhs) {
  bool isOffset = op.text == "+" || op.text == "-";
  bool hasOffset = lhs.is(OperandKind::Register) || lhs.is(OperandKind::Symbol);
  if (rhs.is(OperandKind::Integer) && (lhs.is(OperandKind::Integer) || (isOffset && hasOffset))) {
    lhs.value = static_cast<int64_t>(foldIntegers(op, lhs.value, rhs.value));
    return lhs;
  }
  if (lhs.is(OperandKind::Float64) && rhs.is(OperandKind::Float64)) {
    auto left = std::bit_cast<double>(lhs.value), right = std::bit_cast<double>(rhs.value);
    if (isOffset)
      return makeDouble(op.text == "+" ? left + right : left - right);
    if (op.text == "*" || op.text == "/")
      return makeDouble(op.text == "*" ? left * right : left / right);
  }
  auto isDestination = [](const Operand &operand) {
    return operand.is(OperandKind::Register) || operand.is(OperandKind::Sink) ||
           operand.is(OperandKind::Vector) || operand.is(OperandKind::Label);
  };
  if (op.text == "|" && isDestination(lhs) && isDestination(rhs))
    return {.kind = OperandKind::Pair, .elements = {std::move(lhs), std::move(rhs)}};
  // An undeclared name is reported as such when labels are resolved.
  if (lhs.is(OperandKind::Label))
    return lhs;
  failAt(op.line, quote(op.text) + " cannot combine these operands");
}

uint64_t OperandParser::parseCount(std::string_view description, uint64_t largest) {
  Token token = lexer.expect(TokenKind::Number, description);
  Operand number = parseNumber(token);
  if (!number.is(OperandKind::Integer) || static_cast<uint64_t>(number.value) > largest)
    failAt(token.line, quote(token.text) + " is out of range for " + std::string(description));
  return number.value;
}

Operand OperandParser::parseName() {
  Token name = lexer.take();
  if (name.text == "_")
    return {};
  std::optional<Operand> operand = scopes.resolve(name.text, function);
  if (!operand) {
    if (name.text == "WARP_SZ")
      return makeInteger(32);
    if (name.text == "generic" && lexer.at("("))
      return parseUnary();
    if (name.text.starts_with('%') && isSpecialRegister(name.text)) {
      Operand special{.kind = OperandKind::Special, .name = std::string(name.text)};
      if (lexer.at(TokenKind::Dotted))
        special.name.append(".").append(lexer.take().text);
      return special;
    }
    if (!function)
      failAt(name.line, quote(name.text) + " is not declared");
    return scopes.referToLabel(name);
  }
  if (operand->is(OperandKind::Vector) && lexer.at(TokenKind::Dotted)) {
    Token selector = lexer.take();
    size_t lane = std::string_view("xyzwrgba").find(selector.text);
    if (selector.text.size() != 1 || lane == std::string_view::npos ||
        lane % 4 >= operand->elements.size())
      failAt(name.line, quote(name.text) + " has no element " + quote(selector.text));
    return operand->elements[lane % 4];
  }
  if (operand->is(OperandKind::Register) && lexer.at(TokenKind::Dotted))
    operand->name = lexer.take().text;
  return std::move(*operand);
}

Operand OperandParser::parseUnary() {
  Nested nested(*this);
  if (lexer.at(TokenKind::Name))
    return parseName();
  if (lexer.at(TokenKind::Number))
    return parseNumber(lexer.take());
  if (lexer.consume("{"))
    return parseElements(OperandKind::Vector, "}");
  if (lexer.consume("(")) {
    if (lexer.consumeDotted("s64") || lexer.consumeDotted("u64")) {
      lexer.expect(")");
      return parseUnary();
    }
    Operand inner = parseExpression();
    lexer.expect(")");
    return inner;
  }
  if (!lexer.at("-") && !lexer.at("+") && !lexer.at("!") && !lexer.at("~"))
    lexer.failExpected("an operand");

  Token op = lexer.take();
  Operand operand = parseUnary();
  auto bits = static_cast<uint64_t>(operand.value);
  char sign = op.text[0];
  if (sign == '+' || operand.is(OperandKind::Label))
    return operand;
  if (operand.is(OperandKind::Integer))
    return makeInteger(sign == '-' ? 0 - bits : sign == '~' ? ~bits : bits == 0);
  if (sign == '-' && operand.is(OperandKind::Float32))
    operand.value ^= int64_t{1} << 31;
  else if (sign == '-' && operand.is(OperandKind::Float64))
    operand.value ^= INT64_MIN;
  else if (sign != '~' && operand.is(OperandKind::Register))
    operand.negated = !operand.negated;
  else
    failAt(op.line, quote(op.text) + " cannot apply to this operand");
  return operand;
}

Operand OperandParser::parseBinary(int lowestPrecedence) {
  Operand result = parseUnary();
  for (int precedence; (precedence = getPrecedence(lexer.peek())) >= lowestPrecedence;) {
    Token op = lexer.take();
    result = fold(op, std::move(result), parseBinary(precedence + 1));
  }
  return result;
}

Operand OperandParser::parseExpression() {
  Operand condition = parseBinary(1);
  if (!condition.is(OperandKind::Integer) || !lexer.consume("?"))
    return condition;
  Nested nested(*this);
  Operand whenTrue = parseExpression();
  lexer.expect(":");
  Operand whenFalse = parseExpression();
  return condition.value ? whenTrue : whenFalse;
}

Operand OperandParser::parseElements(OperandKind kind, std::string_view close) {
  Operand operand{.kind = kind};
  if (lexer.consume(close))
    return operand;
  do
    operand.elements.push_back(parseExpression());
  while (lexer.consume(","));
  lexer.expect(close);
  return operand;
}

Operand OperandParser::parseList() {
  lexer.expect("(");
  return parseElements(OperandKind::List, ")");
}

Operand OperandParser::parseAddress() {
  if (lexer.at("]"))
    lexer.failExpected("an address");
  Operand address = parseElements(OperandKind::Address, "]");
  if (!address.elements[0].is(OperandKind::Integer))
    std::swap(address.value, address.elements[0].value);
  lexer.consumeDotted("unified");
  return address;
}

Operand OperandParser::parseOperand() {
  if (lexer.consume("["))
    return parseAddress();
  Operand operand = parseExpression();
  if (lexer.at("[") && operand.is(OperandKind::Symbol))
    failAt(lexer.peek().line, "`name[index]` is not supported; write `[name+bytes]`");
  return operand;
}

void OperandParser::parseInitializer(std::vector<Operand> &elements) {
  if (lexer.consume("{")) {
    Nested nested(*this);
    if (lexer.consume("}"))
      return;
    do
      parseInitializer(elements);
    while (lexer.consume(","));
    lexer.expect("}");
    return;
  }
  Token first = lexer.peek();
  Operand element = parseExpression();
  // `0xFF00(name)` selects bytes of an address.
  if (element.is(OperandKind::Integer) && lexer.at("(")) {
    element = parseUnary();
    element.name = first.text;
  }
  if (element.is(OperandKind::Label) || element.is(OperandKind::Register) ||
      !element.elements.empty())
    failAt(first.line, "an initializer must be a constant or the address of a declared name");
  elements.push_back(std::move(element));
}

} // namespace gemmc::ptx
