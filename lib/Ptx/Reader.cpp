// The declarations and statements of PTX, and the checks on the input as a whole.
#include "gemmc/Ptx/Reader.h"

#include "OperandParser.h"

#include <algorithm>
#include <bit>
#include <new>
#include <tuple>

namespace gemmc::ptx {
namespace {

constexpr uint64_t kLargestVariable = uint64_t{1} << 48;

/// Everything in a declaration between its state space and its names.
struct Qualifiers {
  StateSpace space = StateSpace::Global;
  std::string_view type;
  unsigned lanes = 1;
  uint64_t alignment = 0;
  bool isExtern = false;
};

class Parser {
public:
  explicit Parser(std::string_view text) : lexer(text) {}
  Module parse();

private:
  OperandParser operands() { return {lexer, scopes, function}; }
  uint32_t parseCount(std::string_view description) {
    return static_cast<uint32_t>(operands().parseCount(description));
  }

  void parseModuleStatement();
  bool parseSharedDirective();
  void parseFile();
  void parseLocation();
  void skipBracketed(std::string_view open, std::string_view close);
  void skipStatement();

  std::optional<StateSpace> parseStateSpace();
  Qualifiers parseQualifiers(StateSpace space);
  Token parseDeclarator(const Qualifiers &qualifiers);
  void parseVariable(const Token &name, const Qualifiers &qualifiers);
  void parseDeclaration(StateSpace space, bool isExtern);

  void parseFunction(const Token &keyword);
  std::vector<Operand> parseParameters();
  void parseFunctionDirectives();
  void parseBody();
  void parseStatement();
  void parseLabel(const Token &name);
  void parseInstruction(const Token &opcode, Instruction instruction);
  void checkBranches() const;

  Lexer lexer;
  Scopes scopes;
  Module module;
  Function *function = nullptr;
  uint32_t location = kNone;
  /// The latest entry of Module::locations for each file, line and column.
  std::map<std::tuple<uint32_t, uint32_t, uint32_t>, uint32_t> latestLocations;
};

std::string unescape(std::string_view text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\\' || i + 1 == text.size()) {
      result += text[i];
      continue;
    }
    std::string_view octal = text.substr(i + 1, 3);
    if (octal.size() == 3 && octal.find_first_not_of("01234567") == std::string_view::npos) {
      result += static_cast<char>((octal[0] - '0') * 64 + (octal[1] - '0') * 8 + octal[2] - '0');
      i += 3;
    } else {
      result += text[i + 1] == '\\' || text[i + 1] == '"' ? text[++i] : '\\';
    }
  }
  return result;
}

Module Parser::parse() {
  if (lexer.at(TokenKind::End))
    failAt(0, "there is no PTX in this input");
  if (!lexer.consumeDotted("version"))
    lexer.failExpected("`.version`, which starts every PTX module");
  module.version = lexer.expect(TokenKind::Number, "a version number").text;
  if (!lexer.atDotted("target"))
    lexer.failExpected("`.target`");
  module.targetLine = lexer.peek().line;
  while (!lexer.at(TokenKind::End))
    parseModuleStatement();
  return std::move(module);
}

void Parser::parseModuleStatement() {
  if (parseSharedDirective())
    return;
  if (lexer.consumeDotted("address_size")) {
    module.addressSize = parseCount("an address size");
    return;
  }
  if (lexer.consumeDotted("section")) {
    lexer.take();
    return skipBracketed("{", "}");
  }
  if (lexer.atDotted("alias"))
    return skipStatement();

  bool isExtern = false;
  while (lexer.atDotted("visible") || lexer.atDotted("extern") || lexer.atDotted("weak") ||
         lexer.atDotted("common"))
    isExtern |= lexer.take().text == "extern";
  if (lexer.atDotted("entry") || lexer.atDotted("func"))
    return parseFunction(lexer.take());
  std::optional<StateSpace> space = lexer.atDotted("reg") ? std::nullopt : parseStateSpace();
  if (!space)
    lexer.failExpected("a kernel, a function or a variable");
  parseDeclaration(*space, isExtern);
}

/// The directives that may stand both inside and outside a function.
bool Parser::parseSharedDirective() {
  if (lexer.consumeDotted("loc")) {
    parseLocation();
  } else if (lexer.consumeDotted("file")) {
    parseFile();
  } else if (lexer.atDotted("pragma")) {
    skipStatement();
  } else if (lexer.consumeDotted("target")) {
    do
      module.targets.emplace_back(lexer.expect(TokenKind::Name, "a target").text);
    while (lexer.consume(","));
  } else {
    return lexer.consume(";");
  }
  return true;
}

void Parser::parseFile() {
  uint32_t index = parseCount("a file index");
  std::string path = unescape(lexer.expect(TokenKind::String, "a file name").text);
  if (lexer.at(TokenKind::String)) {
    std::string name = unescape(lexer.take().text);
    path = name.starts_with('/') || path.empty() ? name : path + "/" + name;
  }
  while (lexer.consume(","))
    lexer.expect(TokenKind::Number, "a time stamp or a size");
  module.files[index] = std::move(path);
}

void Parser::parseLocation() {
  auto parsePosition = [&] {
    return SourceLocation{parseCount("a file index"), parseCount("a line"), parseCount("a column")};
  };
  auto record = [&](const SourceLocation &position) {
    auto index = static_cast<uint32_t>(module.locations.size());
    module.locations.push_back(position);
    return latestLocations[{position.file, position.line, position.column}] = index;
  };
  SourceLocation position = parsePosition();
  while (lexer.consume(",")) {
    Token attribute = lexer.expect(TokenKind::Name, "`function_name` or `inlined_at`");
    if (attribute.text == "inlined_at") {
      // The call site was itself given by an earlier `.loc`, which says where that is inlined.
      SourceLocation site = parsePosition();
      auto found = latestLocations.find({site.file, site.line, site.column});
      position.inlinedAt = found != latestLocations.end() ? found->second : record(site);
    } else {
      lexer.take();
      if (lexer.consume("+"))
        parseCount("an offset");
    }
  }
  location = record(position);
}

void Parser::skipBracketed(std::string_view open, std::string_view close) {
  lexer.expect(open);
  for (size_t depth = 1; depth > 0; lexer.take()) {
    if (lexer.at(TokenKind::End))
      lexer.failExpected(quote(close));
    depth += lexer.at(open);
    depth -= lexer.at(close);
  }
}

void Parser::skipStatement() {
  while (!lexer.at(TokenKind::End) && !lexer.at(";") && !lexer.at("{") && !lexer.at("}"))
    lexer.take();
  lexer.expect(";");
}

std::optional<StateSpace> Parser::parseStateSpace() {
  static constexpr std::pair<std::string_view, StateSpace> spaces[] = {
      {"reg", StateSpace::Reg},       {"param", StateSpace::Param}, {"shared", StateSpace::Shared},
      {"global", StateSpace::Global}, {"const", StateSpace::Const}, {"local", StateSpace::Local}};
  for (auto [name, space] : spaces)
    if (lexer.consumeDotted(name))
      return space;
  return std::nullopt;
}

Qualifiers Parser::parseQualifiers(StateSpace space) {
  Qualifiers qualifiers{.space = space};
  // What follows `.ptr` describes the memory pointed to, not the parameter.
  bool describesPointee = false;
  while (lexer.at(TokenKind::Dotted)) {
    if (describesPointee && parseStateSpace())
      continue;
    Token word = lexer.take();
    if (word.text == "align") {
      uint32_t alignment = parseCount("an alignment");
      if (!std::has_single_bit(alignment))
        failAt(word.line, "an alignment must be a power of two");
      if (!describesPointee)
        qualifiers.alignment = alignment;
    } else if (word.text == "ptr") {
      describesPointee = true;
    } else if (word.text == "attribute") {
      skipBracketed("(", ")");
    } else if (word.text == "v2" || word.text == "v4" || word.text == "v8") {
      qualifiers.lanes = word.text[1] - '0';
    } else if (getTypeSize(word.text)) {
      qualifiers.type = word.text;
    } else if (!lexer.at(TokenKind::End)) {
      failAt(word.line, quote("." + std::string(word.text)) + " is not a type");
    }
  }
  if (qualifiers.type.empty())
    lexer.failExpected("a type");
  return qualifiers;
}

Token Parser::parseDeclarator(const Qualifiers &qualifiers) {
  Token name = lexer.expect(TokenKind::Name, "a name");
  if (qualifiers.space != StateSpace::Reg) {
    parseVariable(name, qualifiers);
    return name;
  }
  Declaration declaration{.type = qualifiers.type, .lanes = qualifiers.lanes};
  if (lexer.consume("<")) {
    declaration.rangeSize = parseCount("a register count");
    lexer.expect(">");
  }
  scopes.declare(name, declaration);
  return name;
}

void Parser::parseVariable(const Token &name, const Qualifiers &qualifiers) {
  uint64_t elementSize = uint64_t{getTypeSize(qualifiers.type)} * qualifiers.lanes;
  Variable variable{.name = std::string(name.text),
                    .space = qualifiers.space,
                    .type = std::string(qualifiers.type),
                    .size = elementSize,
                    .alignment = qualifiers.alignment ? qualifiers.alignment : elementSize,
                    .isExtern = qualifiers.isExtern,
                    .line = name.line};
  while (lexer.consume("[")) {
    Operand extent = lexer.at("]") ? Operand{OperandKind::Integer} : operands().parseOperand();
    auto count = static_cast<uint64_t>(extent.value);
    if (!extent.is(OperandKind::Integer) || (count && variable.size > kLargestVariable / count))
      failAt(name.line, "the size of " + quote(name.text) + " is out of range");
    variable.size *= count;
    lexer.expect("]");
  }

  // An `.extern` declaration and its definition are one variable.
  const Declaration *earlier = function ? nullptr : scopes.find(name.text);
  bool redeclares = earlier && earlier->kind == OperandKind::Symbol &&
                    (variable.isExtern || module.variables[earlier->id].isExtern);
  uint32_t id = redeclares ? earlier->id : static_cast<uint32_t>(module.variables.size());
  if (!redeclares) {
    scopes.declare(name, {.kind = OperandKind::Symbol, .id = id});
    module.variables.emplace_back();
  }
  if (lexer.consume("=")) {
    operands().parseInitializer(variable.initializer);
    if (variable.size == 0)
      variable.size = variable.initializer.size() * getTypeSize(qualifiers.type);
  }
  if (!redeclares || !variable.isExtern)
    module.variables[id] = std::move(variable);
}

void Parser::parseDeclaration(StateSpace space, bool isExtern) {
  Qualifiers qualifiers = parseQualifiers(space);
  qualifiers.isExtern = isExtern;
  do
    parseDeclarator(qualifiers);
  while (lexer.consume(","));
  lexer.expect(";");
}

std::vector<Operand> Parser::parseParameters() {
  std::vector<Operand> parameters;
  if (!lexer.consume("(") || lexer.consume(")"))
    return parameters;
  do {
    if (!lexer.atDotted("param") && !lexer.atDotted("reg"))
      lexer.failExpected("`.param` or `.reg`");
    Token name = parseDeclarator(parseQualifiers(parseStateSpace().value_or(StateSpace::Param)));
    std::optional<Operand> parameter = scopes.resolve(name.text, function);
    if (!parameter)
      failAt(name.line, "a parameter cannot be a range of registers");
    parameters.push_back(std::move(*parameter));
  } while (lexer.consume(","));
  lexer.expect(")");
  return parameters;
}

void Parser::parseFunctionDirectives() {
  static constexpr std::string_view known[] = {
      "maxntid",        "reqntid",           "minnctapersm",    "maxnctapersm",
      "maxnreg",        "noreturn",          "explicitcluster", "reqnctapercluster",
      "maxclusterrank", "blocksareclusters", "abi_preserve",    "abi_preserve_control"};
  while (lexer.at(TokenKind::Dotted)) {
    if (lexer.atDotted("pragma")) {
      skipStatement();
      continue;
    }
    if (std::ranges::find(known, lexer.peek().text) == std::end(known))
      return;
    Token name = lexer.take();
    Directive directive{.name = std::string(name.text), .line = name.line};
    if (lexer.at(TokenKind::Number)) {
      do
        directive.values.push_back(parseCount("a count"));
      while (lexer.consume(","));
    }
    function->directives.push_back(std::move(directive));
  }
}

void Parser::parseFunction(const Token &keyword) {
  Function parsed{.isEntry = keyword.text == "entry", .line = keyword.line};
  function = &parsed;
  location = kNone;
  size_t firstVariable = module.variables.size();
  if (lexer.consumeDotted("attribute"))
    skipBracketed("(", ")");

  // The results come before the name, but the name belongs to the scope around them.
  Lexer atResults = lexer;
  if (lexer.at("("))
    skipBracketed("(", ")");
  Token name = lexer.expect(TokenKind::Name, "the name of the function");
  parsed.name = name.text;
  const Declaration *earlier = scopes.find(name.text);
  bool redeclares = earlier && earlier->kind == OperandKind::Function;
  uint32_t id = redeclares ? earlier->id : static_cast<uint32_t>(module.functions.size());
  if (!redeclares) {
    scopes.declare(name, {.kind = OperandKind::Function, .id = id});
    module.functions.emplace_back();
  }

  scopes.push(keyword.line);
  lexer = atResults;
  parsed.results = parseParameters();
  lexer.take();
  parsed.parameters = parseParameters();
  parseFunctionDirectives();
  if (!lexer.consume(";")) {
    if (module.functions[id].hasBody)
      failAt(name.line, quote(name.text) + " is defined twice");
    parseBody();
  }
  scopes.pop();
  scopes.resolveLabels(parsed);
  checkBranches();

  for (size_t i = firstVariable; i < module.variables.size(); ++i)
    module.variables[i].function = id;
  function = nullptr;
  if (!module.functions[id].hasBody)
    module.functions[id] = std::move(parsed);
}

void Parser::parseBody() {
  function->hasBody = true;
  if (!lexer.at("{"))
    lexer.failExpected("the body of " + quote(function->name));
  unsigned depth = 0;
  do {
    if (lexer.at("{")) {
      scopes.push(lexer.take().line);
      ++depth;
    } else if (lexer.at("}")) {
      function->endLine = lexer.take().line;
      scopes.pop();
      --depth;
    } else if (lexer.at(TokenKind::End)) {
      lexer.failExpected("the `}` that closes " + quote(function->name));
    } else {
      parseStatement();
    }
  } while (depth > 0);
}

void Parser::parseStatement() {
  if (parseSharedDirective())
    return;
  if (lexer.at(TokenKind::Dotted)) {
    bool isExtern = lexer.consumeDotted("extern");
    std::optional<StateSpace> space = parseStateSpace();
    if (!space)
      lexer.failExpected("an instruction or a declaration");
    return parseDeclaration(*space, isExtern);
  }

  Instruction instruction;
  if (lexer.consume("@")) {
    instruction.guardNegated = lexer.consume("!");
    Token name = lexer.expect(TokenKind::Name, "a predicate");
    std::optional<Operand> guard = scopes.resolve(name.text, function);
    if (lexer.at(TokenKind::End))
      lexer.failExpected("an instruction");
    if (!guard || !guard->is(OperandKind::Register))
      failAt(name.line, quote(name.text) + " is not a declared predicate");
    instruction.guard = guard->id;
  }
  Token name = lexer.expect(TokenKind::Name, "an instruction");
  if (!instruction.isGuarded() && lexer.consume(":"))
    return parseLabel(name);
  parseInstruction(name, std::move(instruction));
}

void Parser::parseLabel(const Token &name) {
  Label label{.name = std::string(name.text), .line = name.line};
  if (lexer.atDotted("callprototype")) {
    skipStatement();
  } else if (lexer.consumeDotted("branchtargets") || lexer.consumeDotted("calltargets")) {
    do
      label.targets.push_back(operands().parseOperand());
    while (lexer.consume(","));
    lexer.expect(";");
  } else {
    label.instruction = static_cast<uint32_t>(function->instructions.size());
  }
  scopes.declareLabel(name, static_cast<uint32_t>(function->labels.size()));
  function->labels.push_back(std::move(label));
}

void Parser::parseInstruction(const Token &opcode, Instruction instruction) {
  instruction.opcode = opcode.text;
  instruction.line = opcode.line;
  instruction.location = location;
  while (lexer.at(TokenKind::Dotted))
    instruction.modifiers.emplace_back(lexer.take().text);
  if (opcode.text == "bra") {
    instruction.operands.push_back(scopes.referToLabel(lexer.expect(TokenKind::Name, "a label")));
  } else if (!lexer.at(";")) {
    do {
      bool isList = opcode.text == "call" && lexer.at("(");
      instruction.operands.push_back(isList ? operands().parseList() : operands().parseOperand());
    } while (lexer.consume(","));
  }
  lexer.expect(";");
  function->instructions.push_back(std::move(instruction));
}

/// Lets users of the module follow any `bra` or `brx` without checking it.
void Parser::checkBranches() const {
  const std::vector<Label> &labels = function->labels;
  auto isCode = [&](const Operand &operand) {
    return operand.is(OperandKind::Label) && labels[operand.id].instruction != kNone;
  };
  std::vector<bool> isTable;
  isTable.reserve(labels.size());
  for (const Label &label : labels)
    isTable.push_back(!label.targets.empty() && std::ranges::all_of(label.targets, isCode));
  for (const Instruction &instruction : function->instructions) {
    const std::vector<Operand> &targets = instruction.operands;
    if (instruction.opcode == "bra" && !isCode(targets[0]))
      failAt(instruction.line, "the target of `bra` must label an instruction");
    if (instruction.opcode == "brx" &&
        !(targets.size() == 2 && targets[1].is(OperandKind::Label) && isTable[targets[1].id]))
      failAt(instruction.line, "`brx` takes an index and a `.branchtargets` list of labels");
  }
}

/// UTF-16, as PowerShell's `>` writes it, to UTF-8. Surrogates become `?`.
std::string narrow(std::string_view bytes, bool bigEndian) {
  std::string text;
  for (size_t i = 2; i + 1 < bytes.size(); i += 2) {
    unsigned unit = static_cast<unsigned char>(bytes[i + !bigEndian]) << 8 |
                    static_cast<unsigned char>(bytes[i + bigEndian]);
    auto append = [&](unsigned byte) { text += static_cast<char>(byte); };
    if (unit < 0x80 || (unit >= 0xD800 && unit < 0xE000)) {
      append(unit < 0x80 ? unit : '?');
      continue;
    }
    if (unit >= 0x800)
      append(0xE0 | unit >> 12);
    append((unit < 0x800 ? 0xC0 : 0x80) | (unit >> 6 & 0x3F));
    append(0x80 | (unit & 0x3F));
  }
  return text;
}

Module readText(std::string_view text) {
  if (text.size() > kMaxInputBytes)
    failAt(0, "the input is larger than the limit of " + std::to_string(kMaxInputBytes >> 20) +
                  " MiB");
  std::string narrowed;
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    text = narrowed = narrow(text, text[0] == '\xFE');
  while (text.starts_with("\xEF\xBB\xBF"))
    text.remove_prefix(3);
  // NVRTC counts the terminator in the size of its PTX, and DOS tools end a file with Ctrl-Z.
  while (text.ends_with('\0') || text.ends_with('\x1A'))
    text.remove_suffix(1);
  if (text.find('\0') != std::string_view::npos)
    failAt(0, "this is binary data, not PTX text");
  return Parser(text).parse();
}

} // namespace

std::optional<Module> readModule(std::string_view text, ReadError &error) {
  try {
    return readText(text);
  } catch (ReadError &failure) {
    error = std::move(failure);
  } catch (const std::bad_alloc &) {
    error = {0, "out of memory"};
  }
  return std::nullopt;
}

} // namespace gemmc::ptx
