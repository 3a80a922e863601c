#include "gemmc/Ptx/ControlFlow.h"

#include <algorithm>

namespace gemmc::ptx {

bool writesFirstOperand(const Instruction &instruction) {
  if (instruction.operands.empty() || instruction.operands[0].is(OperandKind::Address))
    return false;
  std::string_view opcode = instruction.opcode;
  if (opcode == "call")
    return instruction.operands[0].is(OperandKind::List);
  if (opcode == "bar" || opcode == "barrier")
    return instruction.hasModifier("red");
  return opcode != "brx" && opcode != "nanosleep" && opcode != "stackrestore";
}

static bool endsBlock(const Instruction &instruction) {
  std::string_view opcode = instruction.opcode;
  return opcode == "bra" || opcode == "brx" || opcode == "ret" || opcode == "exit" ||
         opcode == "trap";
}

/// The instructions that control may reach next, where the number of instructions means "out".
static std::vector<uint32_t> getTargets(const Function &function, uint32_t index) {
  const Instruction &instruction = function.instructions[index];
  std::vector<uint32_t> targets;
  if (instruction.opcode == "bra") {
    targets.push_back(function.labels[instruction.operands[0].id].instruction);
  } else if (instruction.opcode == "brx") {
    for (const Operand &target : function.labels[instruction.operands[1].id].targets)
      targets.push_back(function.labels[target.id].instruction);
    std::ranges::sort(targets);
    targets.erase(std::unique(targets.begin(), targets.end()), targets.end());
  } else if (instruction.opcode == "ret" || instruction.opcode == "exit") {
    targets.push_back(static_cast<uint32_t>(function.instructions.size()));
  }
  bool fallsThrough = !endsBlock(instruction) || instruction.isGuarded();
  if (fallsThrough && std::ranges::find(targets, index + 1) == targets.end())
    targets.push_back(index + 1);
  return targets;
}

ControlFlowGraph::ControlFlowGraph(const Function &function) {
  auto count = static_cast<uint32_t>(function.instructions.size());
  std::vector<bool> startsBlock(count + 1);
  startsBlock[0] = startsBlock[count] = true;
  for (uint32_t i = 0; i < count; ++i) {
    if (!endsBlock(function.instructions[i]))
      continue;
    startsBlock[i + 1] = true;
    for (uint32_t target : getTargets(function, i))
      startsBlock[target] = true;
  }
  for (uint32_t i = 0; i <= count; ++i) {
    if (startsBlock[i])
      blocks.push_back({.begin = i});
    blocks.back().end = std::min(i + 1, count);
    blockOf.push_back(static_cast<uint32_t>(blocks.size() - 1));
  }
  for (Block &block : blocks)
    if (block.begin < block.end)
      for (uint32_t target : getTargets(function, block.end - 1))
        block.successors.push_back(blockOf[target]);

  std::vector<bool> visited(blocks.size());
  std::vector<std::pair<uint32_t, size_t>> stack = {{0, 0}};
  visited[0] = true;
  while (!stack.empty()) {
    auto &[block, next] = stack.back();
    if (next == blocks[block].successors.size()) {
      reversePostorder.push_back(block);
      stack.pop_back();
      continue;
    }
    uint32_t successor = blocks[block].successors[next++];
    blocks[successor].predecessors.push_back(block);
    if (!visited[successor]) {
      visited[successor] = true;
      stack.emplace_back(successor, 0);
    }
  }
  std::ranges::reverse(reversePostorder);
  for (uint32_t i = 0; i < reversePostorder.size(); ++i)
    blocks[reversePostorder[i]].order = i;
}

} // namespace gemmc::ptx
