#include "Sass.h"

#include <charconv>

namespace gemmc::lint {

constexpr size_t kAbsent = std::string_view::npos;

static std::string_view trim(std::string_view text) {
  size_t begin = text.find_first_not_of(" \t\r");
  return begin == kAbsent ? "" : text.substr(begin, text.find_last_not_of(" \t\r") + 1 - begin);
}

/// Removes and returns the text before the first of `separators`.
static std::string_view takeUntil(std::string_view &text, std::string_view separators) {
  size_t end = text.find_first_of(separators);
  std::string_view head = text.substr(0, end);
  text.remove_prefix(end == kAbsent ? text.size() : end + 1);
  return head;
}

static std::string_view takeWord(std::string_view &text) {
  text = trim(text);
  return takeUntil(text, " \t");
}

static unsigned parseHex(std::string_view digits) {
  unsigned value = 0;
  std::from_chars(digits.begin(), digits.end(), value, 16);
  return value;
}

unsigned SassInstruction::getImmediate() const {
  size_t position = operands.rfind("0x");
  return position == kAbsent ? 0 : parseHex(operands.substr(position + 2));
}

/// Reads `/*0a10*/ @!P0 BRA ... ;`. Data directives have the same form.
static SassInstruction readInstruction(std::string_view line) {
  SassInstruction instruction{.address = parseHex(takeWord(line).substr(2))};
  line = takeUntil(line, ";");
  instruction.mnemonic = takeWord(line);
  if (instruction.mnemonic.starts_with('@')) {
    instruction.isGuarded = true;
    instruction.mnemonic = takeWord(line);
  }
  instruction.operands = trim(line);
  return instruction;
}

SassListing readSass(std::string_view text) {
  SassListing listing;
  std::map<std::string_view, unsigned> registers, stackBytes;
  std::string_view attribute, subject;
  bool inCode = false;
  while (!text.empty()) {
    std::string_view line = trim(takeUntil(text, "\n")), rest = line;
    std::string_view word = takeWord(rest);
    if (word == ".section") {
      rest = trim(rest);
      attribute = {};
      inCode = rest.starts_with(".text.");
      if (inCode)
        listing.functions.push_back({.name = takeUntil(rest, ",").substr(6)});
    } else if (size_t position = line.find("EIATTR_");
               word.starts_with("//") && position != kAbsent) {
      attribute = line.substr(position);
    } else if (inCode && line.ends_with(':')) {
      SassFunction &function = listing.functions.back();
      function.labels[line.substr(0, line.size() - 1)] = function.instructions.size();
    } else if (word.starts_with("/*")) {
      SassInstruction instruction = readInstruction(line);
      std::string_view value = instruction.operands;
      if (inCode) {
        listing.functions.back().instructions.push_back(instruction);
      } else if (instruction.mnemonic != ".word") {
        continue;
      } else if (value.starts_with("index@(")) {
        takeUntil(value, "(");
        subject = takeUntil(value, ")");
      } else if (attribute == "EIATTR_REGCOUNT") {
        registers[subject] = instruction.getImmediate();
      } else if (attribute == "EIATTR_FRAME_SIZE") {
        stackBytes[subject] = instruction.getImmediate();
      } else if (attribute == "EIATTR_CUDA_API_VERSION") {
        listing.toolkitVersion = instruction.getImmediate();
      }
    }
  }
  for (SassFunction &function : listing.functions) {
    function.registers = registers[function.name];
    function.stackBytes = stackBytes[function.name];
  }
  return listing;
}

ptx::Function SassFunction::getSkeleton() const {
  ptx::Function skeleton;
  auto addLabel = [&](ptx::Label label) {
    skeleton.labels.push_back(std::move(label));
    return ptx::Operand{.kind = ptx::OperandKind::Label,
                        .id = static_cast<uint32_t>(skeleton.labels.size() - 1)};
  };
  for (const SassInstruction &instruction : instructions) {
    ptx::Instruction &copy = skeleton.instructions.emplace_back();
    std::string_view opcode = instruction.getOpcode(), operands = instruction.operands;
    bool isConditional = instruction.isGuarded;
    if (opcode == "EXIT" || opcode == "RET") {
      copy.opcode = "ret";
    } else if (opcode == "BRA" || opcode == "BRX" || opcode == "BRXU") {
      // An operand ahead of the target, as in `BRA.DIV UR4, target`, is a condition too.
      isConditional |= opcode == "BRA" && !operands.starts_with('`');
      ptx::Label table;
      while (!operands.empty())
        if (auto found = labels.find(takeUntil(operands, " ,()\"")); found != labels.end())
          table.targets.push_back(addLabel({.instruction = found->second}));
      copy.opcode = "brx";
      copy.operands = {{}, addLabel(std::move(table))};
    }
    copy.guard = isConditional ? 0 : ptx::kNone;
  }
  return skeleton;
}

} // namespace gemmc::lint
