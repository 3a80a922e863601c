// Lays out an entry's variables and decodes its instructions.
#include "Decoder.h"

#include <algorithm>

namespace gemmc::emulator {
namespace {

/// More than any state space of the GPU holds, and little enough that sums cannot overflow.
constexpr uint64_t kMaxSpaceBytes = 1 << 20;

uint32_t allocate(uint32_t &used, const ptx::Variable &variable) {
  uint64_t start = alignUp(used, std::max<uint64_t>(variable.alignment, 1));
  if (start > kMaxSpaceBytes || variable.size > kMaxSpaceBytes - start)
    fail({"invalid PTX: `", variable.name, "` at PTX line ", variable.line, " is too large"});
  used = start + variable.size;
  return start;
}

void collectSymbols(const std::vector<ptx::Operand> &operands, std::vector<bool> &used) {
  for (const ptx::Operand &operand : operands) {
    if (operand.is(ptx::OperandKind::Symbol))
      used[operand.id] = true;
    collectSymbols(operand.elements, used);
  }
}

void layOutVariables(KernelBuilder &builder) {
  Kernel &kernel = builder.kernel;
  const std::vector<ptx::Variable> &variables = kernel.module->variables;
  for (const ptx::Operand &parameter : kernel.function->parameters) {
    if (!parameter.is(ptx::OperandKind::Symbol))
      fail({"invalid PTX: a parameter of `", kernel.function->name, "` is not a .param"});
    uint32_t offset = allocate(kernel.parameterBytes, variables[parameter.id]);
    kernel.parameters.push_back({offset, kernel.parameterBytes - offset});
    builder.addresses[parameter.id] = offset;
  }

  std::vector<bool> used(variables.size());
  for (const ptx::Instruction &instruction : kernel.function->instructions)
    collectSymbols(instruction.operands, used);
  std::vector<uint32_t> dynamic;
  for (uint32_t id = 0; id < variables.size(); ++id) {
    const ptx::Variable &variable = variables[id];
    if (!used[id])
      continue;
    if (variable.space == ptx::StateSpace::Local)
      builder.addresses[id] = allocate(kernel.localBytes, variable);
    else if (variable.space == ptx::StateSpace::Shared && variable.size == 0)
      dynamic.push_back(id);
    else if (variable.space == ptx::StateSpace::Shared)
      builder.addresses[id] = allocate(kernel.dynamicSharedStart, variable);
  }
  // Unsized arrays all start at one address, aligned for each of them.
  for (uint32_t id : dynamic)
    allocate(kernel.dynamicSharedStart, variables[id]);
  for (uint32_t id : dynamic)
    builder.addresses[id] = kernel.dynamicSharedStart;
}

Op decodeInstruction(KernelBuilder &builder, const ptx::Instruction &instruction) {
  Op op;
  op.guard = instruction.guard;
  op.guardNegated = instruction.guardNegated;
  Decoder decoder(builder, instruction, op);
  for (auto *decode : {decodeMove, decodeFloating, decodeInteger, decodeMemory, decodeWarpLevel,
                       decodeControl, decodeMbarrier, decodeCopy, decodeMma}) {
    op.run = decode(decoder);
    if (op.run) {
      decoder.finish();
      return op;
    }
  }
  decoder.refuse();
}

/// Spares the other registers the checks for MMAs in flight.
void keepMmaRegisters(Kernel &kernel) {
  std::vector<bool> isKept(kernel.function->registers.size());
  for (const Op &op : kernel.ops) {
    if (op.kind != Op::Kind::Mma)
      continue;
    for (Slot slot : op.reads)
      isKept[slot] = true;
    for (Slot slot : op.writes)
      isKept[slot] = true;
  }
  for (bool grew = true; grew;) {
    grew = false;
    for (const Op &op : kernel.ops)
      if (op.kind == Op::Kind::CopyRegister && isKept[op.reads[0]] != isKept[op.writes[0]])
        isKept[op.reads[0]] = isKept[op.writes[0]] = grew = true;
  }
  for (Op &op : kernel.ops) {
    auto isDropped = [&](Slot slot) { return op.kind == Op::Kind::Mma || !isKept[slot]; };
    std::erase_if(op.reads, isDropped);
    std::erase_if(op.writes, isDropped);
  }
}

} // namespace

std::string Kernel::describe(uint32_t pc) const {
  if (pc >= function->instructions.size())
    return concat({"PTX line ", function->endLine, " (the kernel's end)"});
  const ptx::Instruction &instruction = function->instructions[pc];
  std::string text = concat({"PTX line ", instruction.line, " (", instruction.getMnemonic(), ")"});
  for (uint32_t at = instruction.location; at != kNone; at = module->locations[at].inlinedAt)
    if (std::string source = module->formatLocation(at); !source.empty())
      text += ", from " + source;
  return text;
}

Kernel decodeKernel(const ptx::Module &module, const ptx::Function &function) {
  KernelBuilder builder;
  Kernel &kernel = builder.kernel;
  kernel.module = &module;
  kernel.function = &function;
  // The sink is written, so it must not share a slot with a constant.
  builder.sink = function.registers.size();
  kernel.presets.emplace_back();
  layOutVariables(builder);
  for (const ptx::Instruction &instruction : function.instructions) {
    try {
      kernel.ops.push_back(decodeInstruction(builder, instruction));
    } catch (const Fault &fault) {
      fail({fault.message, "\n  at ", kernel.describe(kernel.ops.size())});
    }
  }
  kernel.ops.push_back({[](Step &) { return Outcome::Exit; }, Op::Kind::Exit});
  findJoins(kernel.ops);
  keepMmaRegisters(kernel);
  return std::move(kernel);
}

} // namespace gemmc::emulator
