#include "Decoder.h"

#include <algorithm>

namespace gemmc::emulator {

using ptx::OperandKind;

Slot KernelBuilder::getPreset(Preset preset) {
  Slot fresh = kernel.function->registers.size() + kernel.presets.size();
  auto [entry, isNew] = presetSlots.try_emplace(preset, fresh);
  if (isNew)
    kernel.presets.push_back(preset);
  return entry->second;
}

Decoder::Decoder(KernelBuilder &builder, const ptx::Instruction &instruction, Op &op)
    : builder(builder), instruction(instruction), op(op),
      modifiers(instruction.modifiers.begin(), instruction.modifiers.end()) {}

void Decoder::refuse(std::string_view why) const {
  fail({"unknown instruction: `", instruction.getMnemonic(), "`", why.empty() ? "" : ": ", why});
}

void Decoder::finish() const {
  if (!modifiers.empty())
    refuse(concat({"the emulator does not model .", modifiers.front(), " here"}));
  if (hasOperand())
    refuse("it has too many operands");
}

bool Decoder::take(std::string_view modifier) {
  auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end())
    return false;
  modifiers.erase(found);
  return true;
}

int Decoder::takeOneOf(std::initializer_list<std::string_view> choices) {
  int index = 0;
  for (std::string_view choice : choices) {
    if (take(choice))
      return index;
    ++index;
  }
  return -1;
}

unsigned Decoder::requireOneOf(std::initializer_list<std::string_view> choices) {
  int index = takeOneOf(choices);
  if (index >= 0)
    return index;
  std::string expected;
  for (std::string_view choice : choices)
    expected += concat({expected.empty() ? "the emulator expects ." : " or .", choice});
  refuse(expected);
}

void Decoder::ignore(std::initializer_list<std::string_view> ignored) {
  for (std::string_view modifier : ignored)
    take(modifier);
}

std::string_view Decoder::takePrefixed(std::string_view prefix) {
  for (std::string_view modifier : modifiers) {
    if (modifier.starts_with(prefix)) {
      take(modifier);
      return modifier.substr(prefix.size());
    }
  }
  return {};
}

Type Decoder::takeType() {
  for (std::string_view modifier : modifiers) {
    if (std::optional<Type> type = parseType(modifier)) {
      take(modifier);
      return *type;
    }
  }
  refuse("it lacks a type that the emulator models");
}

bool Decoder::hasFloatType() const {
  bool isFloat = false;
  for (std::string_view modifier : modifiers)
    if (std::optional<Type> type = parseType(modifier))
      isFloat = type->isFloat();
  return isFloat;
}

Space Decoder::takeSpace() {
  static constexpr std::pair<std::string_view, Space> kSpaces[] = {
      {"global", Space::Global},      {"shared", Space::Shared},
      {"shared::cta", Space::Shared}, {"shared::cluster", Space::SharedCluster},
      {"param", Space::Param},        {"param::entry", Space::Param},
      {"local", Space::Local}};
  for (std::string_view modifier : modifiers)
    for (auto [spelling, space] : kSpaces)
      if (modifier == spelling && take(modifier))
        return space;
  return Space::Generic;
}

unsigned Decoder::takeVectorLength() { return 1U << (takeOneOf({"v2", "v4", "v8"}) + 1); }

std::optional<Reduction> Decoder::takeReduction() {
  int index = takeOneOf({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch"});
  return index < 0 ? std::nullopt : std::optional(static_cast<Reduction>(index));
}

const ptx::Operand &Decoder::peek(unsigned ahead) const {
  if (position + ahead >= instruction.operands.size())
    refuse("it has too few operands");
  return instruction.operands[position + ahead];
}

const ptx::Operand &Decoder::next() {
  const ptx::Operand &operand = peek();
  ++position;
  return operand;
}

bool Decoder::isPredicate(const ptx::Operand &operand) const {
  return operand.is(OperandKind::Register) &&
         builder.kernel.function->registers[operand.id].type == "pred";
}

std::vector<uint32_t> Decoder::getTargets(const ptx::Operand &operand) const {
  const std::vector<ptx::Label> &labels = builder.kernel.function->labels;
  std::span<const ptx::Operand> listed(&operand, 1);
  if (operand.is(OperandKind::Label) && !labels[operand.id].targets.empty())
    listed = labels[operand.id].targets;
  std::vector<uint32_t> targets;
  for (const ptx::Operand &label : listed) {
    if (!label.is(OperandKind::Label) || labels[label.id].instruction == kNone)
      refuse("its target is not a label");
    targets.push_back(labels[label.id].instruction);
  }
  return targets;
}

Slot Decoder::special(const std::string &name) {
  using Kind = Preset::Kind;
  static constexpr std::pair<std::string_view, Kind> kSpecials[] = {
      {"%tid.x", Kind::Thread},
      {"%laneid", Kind::Lane},
      {"%warpid", Kind::Warp},
      {"%ntid.x", Kind::Threads},
      {"%ctaid.x", Kind::Cta},
      {"%nctaid.x", Kind::Ctas},
      {"%clusterid.x", Kind::Cluster},
      {"%nclusterid.x", Kind::Clusters},
      {"%cluster_ctaid.x", Kind::Rank},
      {"%cluster_ctarank", Kind::Rank},
      {"%cluster_nctaid.x", Kind::Ranks},
      {"%cluster_nctarank", Kind::Ranks},
      {"%smid", Kind::Sm},
      {"%nsmid", Kind::Sms},
      {"%dynamic_smem_size", Kind::DynamicShared},
      {"%lanemask_eq", Kind::LanesEqual},
      {"%lanemask_lt", Kind::LanesBelow},
      {"%lanemask_le", Kind::LanesUpTo},
      {"%lanemask_gt", Kind::LanesAbove},
      {"%lanemask_ge", Kind::LanesFrom}};
  for (auto [spelling, kind] : kSpecials)
    if (name == spelling)
      return builder.getPreset({kind});
  // Launches are one-dimensional: along y and z a count is 1 and an index is 0.
  if (name.ends_with(".y") || name.ends_with(".z"))
    return constant(name.starts_with("%n") || name.starts_with("%cluster_n"));
  if (name == "WARP_SZ")
    return constant(kWarpSize);
  refuse(concat({"the emulator does not model ", name}));
}

Slot Decoder::symbol(const ptx::Operand &operand) {
  const ptx::Variable &variable = builder.kernel.module->variables[operand.id];
  auto found = builder.addresses.find(operand.id);
  if (found == builder.addresses.end())
    refuse(concat({"`", variable.name, "` is not a kernel parameter, nor shared, nor local"}));
  bool isShared = variable.space == ptx::StateSpace::Shared;
  return builder.getPreset({isShared ? Preset::Kind::SharedAddress : Preset::Kind::Constant,
                            found->second + operand.value});
}

Slot Decoder::source(const ptx::Operand &operand, Type type) {
  switch (operand.kind) {
  case OperandKind::Register:
    if (operand.negated || operand.value || !operand.name.empty())
      refuse("the emulator does not model an operand's negation, offset or selector here");
    op.reads.push_back(operand.id);
    return operand.id;
  case OperandKind::Special:
    return special(operand.name);
  case OperandKind::Symbol:
    return symbol(operand);
  case OperandKind::Integer:
    return constant(type.bits == 1 ? operand.value != 0 : operand.value);
  case OperandKind::Float32:
  case OperandKind::Float64: {
    Format written = operand.is(OperandKind::Float32) ? Format::F32 : Format::F64;
    if (!type.isFloat() || type.format == written)
      return constant(operand.value);
    return constant(encodeFloat(decodeFloat(operand.value, written), type.format));
  }
  default:
    refuse("an operand is not a value");
  }
}

Slot Decoder::destination(const ptx::Operand &operand) {
  if (operand.is(OperandKind::Sink))
    return builder.sink;
  if (!operand.is(OperandKind::Register))
    refuse("its destination is not a register");
  op.writes.push_back(operand.id);
  return operand.id;
}

std::pair<Slot, Slot> Decoder::destinationPair() {
  const ptx::Operand &operand = next();
  if (!operand.is(OperandKind::Pair))
    return {destination(operand), builder.sink};
  return {destination(operand.elements.front()), destination(operand.elements.back())};
}

std::span<const ptx::Operand> Decoder::nextVector(unsigned length) {
  const ptx::Operand &operand = next();
  std::span<const ptx::Operand> elements(&operand, 1);
  if (operand.is(OperandKind::Vector))
    elements = operand.elements;
  if (elements.size() != length)
    refuse(concat({"a vector has ", elements.size(), " elements where ", length, " are needed"}));
  return elements;
}

std::vector<Slot> Decoder::sources(unsigned length, Type type) {
  std::vector<Slot> slots;
  for (const ptx::Operand &element : nextVector(length))
    slots.push_back(source(element, type));
  return slots;
}

std::vector<Slot> Decoder::destinations(unsigned length) {
  std::vector<Slot> slots;
  for (const ptx::Operand &element : nextVector(length))
    slots.push_back(destination(element));
  return slots;
}

Condition Decoder::condition() {
  const ptx::Operand &operand = next();
  if (operand.is(OperandKind::Register))
    return {operand.id, operand.negated};
  return {source(operand, Type{1}), false};
}

int64_t Decoder::immediate() {
  const ptx::Operand &operand = next();
  if (!operand.is(OperandKind::Integer))
    refuse("an operand must be an integer constant");
  return operand.value;
}

AddressOperand Decoder::address(Space space) {
  const ptx::Operand &operand = next();
  if (!operand.is(OperandKind::Address) || operand.elements.empty())
    refuse("an operand is not an address");
  const ptx::Operand &base = operand.elements.front();
  if (space == Space::Generic && base.is(OperandKind::Symbol)) {
    ptx::StateSpace own = builder.kernel.module->variables[base.id].space;
    space = own == ptx::StateSpace::Shared  ? Space::Shared
            : own == ptx::StateSpace::Param ? Space::Param
                                            : Space::Local;
  }
  return {source(base), operand.value, space};
}

} // namespace gemmc::emulator
