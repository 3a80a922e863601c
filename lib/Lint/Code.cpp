#include "Code.h"

#include "Text.h"

#include <algorithm>

namespace gemmc::lint {

using ptx::OperandKind;

/// Larger counts are taken as this one, which bounds the states of a search.
constexpr int64_t kMostGroups = 63;

Tuple::Tuple(std::vector<uint32_t> registers)
    : registers(std::move(registers)), sorted(this->registers) {
  std::ranges::sort(sorted);
}

uint32_t Tuple::findAny(std::span<const uint32_t> candidates) const {
  for (uint32_t reg : candidates)
    if (!sorted.empty() && reg >= sorted.front() && reg <= sorted.back() &&
        std::ranges::binary_search(sorted, reg))
      return reg;
  return kNone;
}

Code::Code(const ptx::Module &module, const ptx::Function &function, Budget &budget)
    : module(module), function(function), budget(budget), graph(function),
      dominators(graph, ptx::DominatorTree::Root::Entry),
      postDominators(graph, ptx::DominatorTree::Root::Exit),
      operations(function.instructions.size()), definitions(function.registers.size()),
      uses(definitions.size()), isAccumulator(uses.size()), isFragment(uses.size()) {
  std::map<std::vector<uint32_t>, uint32_t> tupleIds;
  for (uint32_t block : graph.reversePostorder) {
    for (uint32_t i = graph.blocks[block].begin; i < graph.blocks[block].end; ++i) {
      reachable.push_back(i);
      Operation &operation = operations[i];
      // A register moved to itself is how some compilers spell a tied asm operand.
      if (isMove(i) && at(i).operands[1].is(OperandKind::Register) &&
          at(i).operands[0].id == at(i).operands[1].id)
        continue;
      ptx::forEachRead(at(i), [&](uint32_t reg) {
        operation.reads.push_back(reg);
        uses[reg].push_back(i);
      });
      ptx::forEachWrite(at(i), [&](uint32_t reg) {
        operation.writes.push_back(reg);
        definitions[reg].push_back(i);
      });
      if (at(i).opcode == "wgmma")
        decodeWgmma(i, tupleIds);
    }
  }
  markLive();
}

bool Code::isMove(uint32_t index) const {
  const ptx::Instruction &instruction = at(index);
  return instruction.opcode == "mov" && instruction.operands.size() == 2 &&
         instruction.operands[0].is(OperandKind::Register) &&
         instruction.operands[1].elements.empty();
}

bool Code::haveSameSource(uint32_t a, uint32_t b) const {
  std::string position = module.formatLocation(at(a).location);
  return !position.empty() && position == module.formatLocation(at(b).location);
}

bool Code::holdsMmaResult(uint32_t index, uint32_t reg) const {
  auto writes = [&](uint32_t earlier) { return operations[earlier].writesRegister(reg); };
  auto isResult = [&](uint32_t earlier) {
    return operations[earlier].role == Role::Mma && writes(earlier);
  };
  return reaches(Direction::Backward, index, isResult, writes);
}

void Code::decodeWgmma(uint32_t index, std::map<std::vector<uint32_t>, uint32_t> &tupleIds) {
  const ptx::Instruction &instruction = at(index);
  const std::vector<ptx::Operand> &operands = instruction.operands;
  Operation &operation = operations[index];
  auto refuse = [&](std::string_view cause) {
    throw AnalysisFailure{concat("the wgmma on line ", instruction.line, " ", cause)};
  };
  auto intern = [&](const ptx::Operand &operand) {
    std::vector<uint32_t> registers;
    operand.forEachRegister([&](uint32_t reg) { registers.push_back(reg); });
    auto [entry, isNew] = tupleIds.try_emplace(registers, tuples.size());
    if (isNew)
      tuples.emplace_back(std::move(registers));
    return entry->second;
  };

  if (instruction.hasModifier("fence")) {
    operation.role = Role::Fence;
  } else if (instruction.hasModifier("commit_group")) {
    operation.role = Role::Commit;
  } else if (instruction.hasModifier("wait_group")) {
    if (operands.size() != 1 || !operands[0].is(OperandKind::Integer) || operands[0].value < 0)
      refuse("needs a constant number of groups");
    operation.role = Role::Wait;
    operation.groupsLeft = static_cast<uint32_t>(std::min(operands[0].value, kMostGroups));
    mostGroupsLeft = std::max(mostGroupsLeft, operation.groupsLeft);
  } else if (instruction.hasModifier("mma_async")) {
    if (operands.size() < (instruction.hasModifier("sp") ? 6 : 4) ||
        !operands[0].is(OperandKind::Vector) || operation.writes.empty())
      refuse("needs an accumulator in braces, A, B and scale-d");
    operation.role = Role::Mma;
    operation.accumulator = intern(operands[0]);
    if (operands[1].is(OperandKind::Vector))
      operation.fragment = intern(operands[1]);
    operands[0].forEachRegister([&](uint32_t reg) { isAccumulator[reg] = true; });
    if (operation.fragment != kNone)
      operands[1].forEachRegister([&](uint32_t reg) { isFragment[reg] = true; });
    mmas.push_back(index);
  } else {
    refuse("is none of fence, mma_async, commit_group and wait_group");
  }
}

void Code::markLive() {
  static constexpr std::string_view withEffects[] = {"wgmma", "atom", "call",   "mbarrier",
                                                     "ld",    "bar",  "barrier"};
  std::vector<uint32_t> pending;
  auto mark = [&](uint32_t index) {
    if (!operations[index].isLive)
      pending.push_back(index);
    operations[index].isLive = true;
  };
  for (uint32_t i : reachable)
    if (operations[i].writes.empty() ||
        std::ranges::find(withEffects, at(i).opcode) != std::end(withEffects))
      mark(i);
  std::vector<bool> isUsed(definitions.size());
  auto use = [&](uint32_t reg) {
    if (!isUsed[reg])
      std::ranges::for_each(definitions[reg], mark);
    isUsed[reg] = true;
  };
  while (!pending.empty()) {
    const Operation &operation = operations[pending.back()];
    pending.pop_back();
    std::ranges::for_each(operation.reads, use);
    if (operation.role == Role::Mma)
      std::ranges::for_each(operation.writes, use);
  }
}

} // namespace gemmc::lint
