// Turns one PTX instruction into an Action. A decoding function takes the modifiers and operands
// that it models; any that are left over make the instruction unknown.
#ifndef GEMMC_LIB_EMULATOR_DECODER_H
#define GEMMC_LIB_EMULATOR_DECODER_H

#include "Kernel.h"
#include "Numbers.h"

#include <map>
#include <span>

namespace gemmc::emulator {

enum class Space : uint8_t { Generic, Global, Shared, SharedCluster, Param, Local };

/// `[base+offset]` in a state space.
struct AddressOperand {
  Slot base = kNone;
  int64_t offset = 0;
  Space space = Space::Generic;
};

/// A predicate operand that may be written `!p`.
struct Condition {
  Slot slot = kNone;
  bool negated = false;
};

/// What the instructions of one kernel share while they are decoded.
struct KernelBuilder {
  Kernel kernel;
  std::map<Preset, Slot> presetSlots;
  /// The address of each variable that the kernel can name, in its own state space.
  std::map<uint32_t, uint64_t> addresses;
  Slot sink = kNone;

  Slot getPreset(Preset preset);
};

class Decoder {
public:
  Decoder(KernelBuilder &builder, const ptx::Instruction &instruction, Op &op);

  const std::string &getOpcode() const { return instruction.opcode; }
  Op &getOp() { return op; }
  /// The instruction at a label, or those that a `.branchtargets` lists.
  std::vector<uint32_t> getTargets(const ptx::Operand &operand) const;

  /// Removes a modifier, if the instruction has it.
  bool take(std::string_view modifier);
  /// Removes the first of `choices` that the instruction has and returns its index, or -1.
  int takeOneOf(std::initializer_list<std::string_view> choices);
  unsigned requireOneOf(std::initializer_list<std::string_view> choices);
  void require(std::string_view modifier) { requireOneOf({modifier}); }
  /// Removes modifiers that change nothing the emulator models.
  void ignore(std::initializer_list<std::string_view> modifiers);
  /// Removes the first modifier that starts with `prefix`, and returns the rest of it.
  std::string_view takePrefixed(std::string_view prefix);
  Type takeType();
  /// Whether the last type among the modifiers is a floating-point one.
  bool hasFloatType() const;
  /// Removes the first state space; Generic if there is none.
  Space takeSpace();
  unsigned takeVectorLength();
  std::optional<Reduction> takeReduction();

  /// How many operands are left.
  size_t countOperands() const { return instruction.operands.size() - position; }
  bool hasOperand() const { return countOperands() > 0; }
  bool isPredicate(const ptx::Operand &operand) const;
  const ptx::Operand &peek(unsigned ahead = 0) const;
  const ptx::Operand &next();

  Slot source(const ptx::Operand &operand, Type type = {});
  Slot destination(const ptx::Operand &operand);
  Slot source(Type type = {}) { return source(next(), type); }
  Slot destination() { return destination(next()); }
  /// `d` or `d|p`. The second slot is a sink if it is not written.
  std::pair<Slot, Slot> destinationPair();
  /// A vector operand of `length` elements; a scalar stands for a vector of one.
  std::vector<Slot> sources(unsigned length, Type type = {});
  std::vector<Slot> destinations(unsigned length);
  Condition condition();
  int64_t immediate();
  Slot constant(uint64_t value) { return builder.getPreset({Preset::Kind::Constant, value}); }
  AddressOperand address(Space space);

  [[noreturn]] void refuse(std::string_view why = {}) const;
  /// Refuses the instruction if any of it was not taken.
  void finish() const;

private:
  std::span<const ptx::Operand> nextVector(unsigned length);
  Slot special(const std::string &name);
  Slot symbol(const ptx::Operand &operand);

  KernelBuilder &builder;
  const ptx::Instruction &instruction;
  Op &op;
  std::vector<std::string_view> modifiers;
  unsigned position = 0;
};

/// Each of these returns an empty Action, having taken nothing, for an opcode that is not its own.
Action decodeMove(Decoder &decoder);
Action decodeInteger(Decoder &decoder);
Action decodeFloating(Decoder &decoder);
Action decodeMemory(Decoder &decoder);
Action decodeWarpLevel(Decoder &decoder);
Action decodeControl(Decoder &decoder);
Action decodeMbarrier(Decoder &decoder);
Action decodeCopy(Decoder &decoder);
Action decodeMma(Decoder &decoder);

/// The parts of `cp` and `st` that have files of their own.
Action decodeBulkCopy(Decoder &decoder);
Action decodeAsyncStore(Decoder &decoder);

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_DECODER_H
