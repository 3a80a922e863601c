#include "gemmc/Ptx/Module.h"

#include <algorithm>

namespace gemmc::ptx {

unsigned getTypeSize(std::string_view type) {
  static constexpr std::pair<std::string_view, unsigned> sizes[] = {
      {"pred", 1},  {"b8", 1},    {"u8", 1},     {"s8", 1},      {"b16", 2},       {"u16", 2},
      {"s16", 2},   {"f16", 2},   {"bf16", 2},   {"e4m3x2", 2},  {"e5m2x2", 2},    {"b32", 4},
      {"u32", 4},   {"s32", 4},   {"f32", 4},    {"tf32", 4},    {"f16x2", 4},     {"bf16x2", 4},
      {"u16x2", 4}, {"s16x2", 4}, {"b64", 8},    {"u64", 8},     {"s64", 8},       {"f64", 8},
      {"f32x2", 8}, {"b128", 16}, {"texref", 8}, {"surfref", 8}, {"samplerref", 8}};
  for (auto [name, size] : sizes)
    if (type == name)
      return size;
  return 0;
}

bool Instruction::hasModifier(std::string_view modifier) const {
  return std::ranges::find(modifiers, modifier) != modifiers.end();
}

std::string Instruction::getMnemonic() const {
  std::string mnemonic = opcode;
  for (const std::string &modifier : modifiers)
    mnemonic.append(".").append(modifier);
  return mnemonic;
}

const Directive *Function::findDirective(std::string_view directive) const {
  auto found = std::ranges::find(directives, directive, &Directive::name);
  return found == directives.end() ? nullptr : &*found;
}

std::optional<std::array<int64_t, 3>> Function::getDimensions(std::string_view directive) const {
  const Directive *found = findDirective(directive);
  if (!found)
    return std::nullopt;
  std::array<int64_t, 3> dimensions = {1, 1, 1};
  std::copy_n(found->values.begin(), std::min(found->values.size(), dimensions.size()),
              dimensions.begin());
  return dimensions;
}

const Function *Module::findFunction(std::string_view name) const {
  auto found = std::ranges::find(functions, name, &Function::name);
  return found == functions.end() ? nullptr : &*found;
}

std::string Module::formatLocation(uint32_t location) const {
  if (location == kNone || locations[location].line == 0)
    return {};
  const SourceLocation &position = locations[location];
  auto file = files.find(position.file);
  std::string text =
      file != files.end() ? file->second : "<file " + std::to_string(position.file) + ">";
  return text + ":" + std::to_string(position.line) + ":" + std::to_string(position.column);
}

} // namespace gemmc::ptx
