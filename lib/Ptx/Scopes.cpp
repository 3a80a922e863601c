#include "Scopes.h"

namespace gemmc::ptx {

void Scopes::push(uint32_t line) {
  if (open.size() > kMaxNesting)
    failAt(line, "blocks are nested more than " + std::to_string(kMaxNesting) + " deep");
  parents.push_back(open.back().id);
  open.push_back({static_cast<uint32_t>(parents.size() - 1), {}});
}

void Scopes::pop() {
  for (std::vector<Binding> *bindings : open.back().declared)
    bindings->pop_back();
  open.pop_back();
}

void Scopes::declare(const Token &name, const Declaration &declaration) {
  std::vector<Binding> &bindings = (declaration.rangeSize ? ranges : names)[name.text];
  if (!bindings.empty() && bindings.back().depth == open.size())
    failAt(name.line, quote(name.text) + " is declared twice");
  bindings.push_back({declaration, open.size(), {}});
  open.back().declared.push_back(&bindings);
}

const Declaration *Scopes::find(std::string_view name) const {
  auto found = names.find(name);
  return found == names.end() || found->second.empty() ? nullptr
                                                       : &found->second.back().declaration;
}

std::optional<Operand> Scopes::resolve(std::string_view name, Function *function) {
  Binding *binding = nullptr;
  uint64_t index = 0;
  if (auto found = names.find(name); found != names.end() && !found->second.empty())
    binding = &found->second.back();

  // `%r12` may be element 12 of `%r<N>` or element 2 of `%r1<N>`.
  constexpr size_t mostDigits = 10;
  uint64_t suffix = 0, weight = 1;
  for (size_t digits = 1; digits < name.size() && digits <= mostDigits; ++digits, weight *= 10) {
    char digit = name[name.size() - digits];
    if (digit < '0' || digit > '9')
      break;
    suffix += weight * (digit - '0');
    auto found = ranges.find(name.substr(0, name.size() - digits));
    if (found == ranges.end())
      continue;
    for (Binding &range : found->second) {
      if (suffix < range.declaration.rangeSize && (!binding || range.depth > binding->depth)) {
        binding = &range;
        index = suffix;
      }
    }
  }
  if (!binding)
    return std::nullopt;

  const Declaration &declaration = binding->declaration;
  if (declaration.kind != OperandKind::Register)
    return Operand{.kind = declaration.kind, .id = declaration.id};
  if (!function)
    return std::nullopt;
  auto [entry, isNew] = binding->registerIds.try_emplace(index, function->registers.size());
  for (unsigned lane = 0; isNew && lane < declaration.lanes; ++lane)
    function->registers.push_back({std::string(name), std::string(declaration.type)});
  if (declaration.lanes == 1)
    return Operand{.kind = OperandKind::Register, .id = entry->second};
  Operand vector{.kind = OperandKind::Vector};
  for (unsigned lane = 0; lane < declaration.lanes; ++lane)
    vector.elements.push_back({.kind = OperandKind::Register, .id = entry->second + lane});
  return vector;
}

void Scopes::declareLabel(const Token &name, uint32_t id) {
  if (!labels.try_emplace({open.back().id, name.text}, id).second)
    failAt(name.line, "the label " + quote(name.text) + " is defined twice");
}

Operand Scopes::referToLabel(const Token &name) {
  labelReferences.emplace_back(open.back().id, name);
  return {.kind = OperandKind::Label, .id = static_cast<uint32_t>(labelReferences.size() - 1)};
}

void Scopes::resolveLabel(Operand &operand) const {
  for (Operand &element : operand.elements)
    resolveLabel(element);
  if (!operand.is(OperandKind::Label))
    return;
  const auto &[innermost, name] = labelReferences[operand.id];
  for (uint32_t scope = innermost; scope != kNone; scope = parents[scope]) {
    if (auto found = labels.find({scope, name.text}); found != labels.end()) {
      operand.id = found->second;
      return;
    }
  }
  failAt(name.line, quote(name.text) + " is not declared");
}

void Scopes::resolveLabels(Function &function) {
  for (Instruction &instruction : function.instructions)
    for (Operand &operand : instruction.operands)
      resolveLabel(operand);
  for (Label &label : function.labels)
    for (Operand &target : label.targets)
      resolveLabel(target);
  labels.clear();
  labelReferences.clear();
}

} // namespace gemmc::ptx
