#include "Threads.h"

#include <utility>

namespace gemmc::lint {
namespace {

using ptx::Instruction;
using ptx::Operand;
using ptx::OperandKind;
using Value = std::optional<int64_t>;

constexpr unsigned kWarpSize = 32;

class Evaluator {
public:
  explicit Evaluator(const Code &code) : code(code) {}

  Value evaluate(const Operand &operand, std::optional<unsigned> thread) {
    if (operand.is(OperandKind::Integer))
      return operand.value;
    if (operand.is(OperandKind::Special) && thread) {
      if (operand.name == "%tid.x")
        return *thread;
      if (operand.name == "%laneid")
        return *thread % kWarpSize;
    }
    if (!operand.is(OperandKind::Register) || code.definitions[operand.id].size() != 1 ||
        stepsLeft == 0)
      return std::nullopt;
    --stepsLeft;
    code.budget.spend(8);
    Value value = evaluateResult(code.at(code.definitions[operand.id][0]), operand.id, thread);
    return value && operand.negated ? Value(!*value) : value;
  }

private:
  Value evaluateResult(const Instruction &instruction, uint32_t reg,
                       std::optional<unsigned> thread);

  const Code &code;
  /// Also ends the walk round a register that is defined from itself.
  unsigned stepsLeft = 24;
};

/// `value` as the instruction's integer type sees it.
Value narrowTo(std::string_view type, Value value) {
  if (!value || type == "pred")
    return value && type == "pred" ? Value(*value != 0) : value;
  unsigned bytes = ptx::getTypeSize(type);
  if (bytes == 0 || bytes > 8 || type.find('f') != std::string_view::npos)
    return std::nullopt;
  unsigned spare = 64 - 8 * bytes;
  uint64_t raised = static_cast<uint64_t>(*value) << spare;
  return type[0] == 's' ? static_cast<int64_t>(raised) >> spare
                        : static_cast<int64_t>(raised >> spare);
}

Value compare(std::string_view test, int64_t a, int64_t b) {
  if (test == "eq" || test == "ne")
    return (a == b) == (test == "eq");
  if (test == "lt" || test == "lo" || test == "ge" || test == "hs")
    return (a < b) == (test[0] == 'l');
  if (test == "le" || test == "ls" || test == "gt" || test == "hi")
    return (a <= b) == (test[0] == 'l');
  return std::nullopt;
}

Value calculate(std::string_view opcode, int64_t a, int64_t b) {
  auto left = static_cast<uint64_t>(a), right = static_cast<uint64_t>(b);
  if (opcode == "add" || opcode == "sub")
    return opcode == "add" ? left + right : left - right;
  if (opcode == "and" || opcode == "or" || opcode == "xor")
    return opcode == "and" ? a & b : opcode == "or" ? a | b : a ^ b;
  if (opcode == "shl" && right < 64)
    return left << right;
  if (opcode == "shr" && right < 64 && a >= 0)
    return a >> right;
  if ((opcode == "div" || opcode == "rem") && b > 0 && a >= 0)
    return opcode == "div" ? a / b : a % b;
  return std::nullopt;
}

Value Evaluator::evaluateResult(const Instruction &instruction, uint32_t reg,
                                std::optional<unsigned> thread) {
  const std::vector<Operand> &operands = instruction.operands;
  std::string_view opcode = instruction.opcode;
  if (instruction.isGuarded() || instruction.modifiers.empty() || operands.size() < 2)
    return std::nullopt;
  const std::vector<Operand> &pair = operands[0].elements;
  bool isSecond = operands[0].is(OperandKind::Pair) && pair[1].id == reg;
  if (opcode == "elect" && isSecond && thread)
    return *thread % kWarpSize == 0;
  if (opcode == "shfl" && instruction.hasModifier("idx") && !isSecond && operands.size() > 3) {
    Value lane = evaluate(operands[2], thread);
    if (!lane || !thread || evaluate(operands[3], thread) != kWarpSize - 1)
      return std::nullopt;
    return evaluate(operands[1], *thread - *thread % kWarpSize + (*lane & (kWarpSize - 1)));
  }
  if (!operands[0].is(OperandKind::Register) || operands.size() > 3)
    return std::nullopt;

  std::string_view type = instruction.modifiers.back();
  Value a = narrowTo(type, evaluate(operands[1], thread));
  if (!a || opcode == "mov")
    return a;
  if (opcode == "cvt")
    return narrowTo(instruction.modifiers[0], a);
  if (opcode == "not")
    return narrowTo(type, type == "pred" ? !*a : ~*a);
  Value b = operands.size() == 3 ? narrowTo(type, evaluate(operands[2], thread)) : std::nullopt;
  if (!b || (type == "u64" && (*a < 0 || *b < 0)))
    return std::nullopt;
  return opcode == "setp" ? compare(instruction.modifiers[0], *a, *b)
                          : narrowTo(type, calculate(opcode, *a, *b));
}

/// Whether the result is the same in a whole warp even if the inputs are not.
bool isBroadcast(const Code &code, const Instruction &instruction) {
  if (instruction.opcode == "shfl")
    return instruction.hasModifier("idx");
  if (instruction.opcode == "shr" && instruction.operands.size() == 3 &&
      code.function.findDirective("reqntid"))
    return evaluate(code, instruction.operands[2]) >= 5;
  return instruction.opcode == "vote" || instruction.opcode == "redux";
}

/// For each instruction, whether it depends on something that differs between threads. A read
/// depends on the last write in its block, or failing that on every write of the register.
std::vector<bool> findVaryingInstructions(const Code &code) {
  std::vector<std::vector<uint32_t>> localReaders(code.operations.size());
  std::vector<std::vector<uint32_t>> distantReaders(code.definitions.size());
  std::vector<uint32_t> lastWrite(code.definitions.size(), kNone), pending;
  auto isPerThread = [](const Operand &operand) {
    return operand.name.starts_with("%tid") || operand.name.starts_with("%lane");
  };
  for (uint32_t i : code.reachable) {
    const Instruction &instruction = code.at(i);
    const Operation &operation = code.operations[i];
    if (!isBroadcast(code, instruction)) {
      for (uint32_t reg : operation.reads) {
        uint32_t write = lastWrite[reg];
        bool isLocal = write != kNone && code.graph.blockOf[write] == code.graph.blockOf[i];
        (isLocal ? localReaders[write] : distantReaders[reg]).push_back(i);
      }
    }
    for (uint32_t reg : operation.writes)
      lastWrite[reg] = instruction.isGuarded() ? kNone : i;
    if (std::ranges::any_of(instruction.operands, isPerThread) || instruction.opcode == "elect" ||
        instruction.opcode == "atom" || operation.role == Role::Mma)
      pending.push_back(i);
  }
  std::vector<bool> varies(code.operations.size());
  while (!pending.empty()) {
    uint32_t index = pending.back();
    pending.pop_back();
    if (varies[index])
      continue;
    varies[index] = true;
    std::ranges::copy(localReaders[index], std::back_inserter(pending));
    for (uint32_t reg : code.operations[index].writes)
      std::ranges::copy(std::exchange(distantReaders[reg], {}), std::back_inserter(pending));
  }
  return varies;
}

bool onlyExits(const Code &code, uint32_t block) {
  uint32_t first = code.graph.blocks[block].begin;
  return block == code.graph.getExit() ||
         (!code.at(first).isGuarded() &&
          (code.at(first).opcode == "ret" || code.at(first).opcode == "exit"));
}

} // namespace

Value evaluate(const Code &code, const Operand &operand, std::optional<unsigned> thread) {
  return Evaluator(code).evaluate(operand, thread);
}

bool startsFromZero(const Code &code, uint32_t mma) {
  return evaluate(code, code.at(mma).operands[code.at(mma).hasModifier("sp") ? 5 : 3]) == 0;
}

bool feedsMma(const Code &code, uint32_t index, uint32_t reg) {
  auto writes = [&](uint32_t next) { return code.operations[next].writesRegister(reg); };
  auto consumes = [&](uint32_t next) {
    return code.operations[next].role == Role::Mma &&
           (code.operations[next].readsRegister(reg) ||
            (writes(next) && !startsFromZero(code, next)));
  };
  return code.reaches(Direction::Forward, index, consumes, writes);
}

std::optional<ThreadSet> getGuardedThreads(const Code &code, uint32_t index) {
  const Instruction &instruction = code.at(index);
  if (!instruction.isGuarded())
    return std::nullopt;
  Operand guard{
      .kind = OperandKind::Register, .negated = instruction.guardNegated, .id = instruction.guard};
  ThreadSet threads;
  for (unsigned thread = 0; thread < kMostThreads; ++thread) {
    Value holds = evaluate(code, guard, thread);
    if (!holds)
      return std::nullopt;
    threads[thread] = *holds != 0;
  }
  return threads;
}

std::vector<ThreadSet> findReachingThreads(const Code &code) {
  const std::vector<ptx::Block> &blocks = code.graph.blocks;
  std::vector<ThreadSet> reaching(blocks.size());
  // Only a branch that every path to an MMA passes is worth evaluating for each thread.
  std::vector<bool> leadsToMma(blocks.size());
  for (uint32_t mma : code.mmas)
    for (uint32_t block = code.graph.blockOf[mma]; block != kNone && !leadsToMma[block];
         block = code.dominators.getParent(block))
      leadsToMma[block] = true;

  reaching[0].set();
  for (uint32_t block : code.graph.reversePostorder) {
    if (block == 0 || !leadsToMma[block])
      continue;
    uint32_t parent = code.dominators.getParent(block);
    reaching[block] = reaching[parent];
    auto isAnotherWayIn = [&](uint32_t from) {
      return from != parent && !code.dominators.dominates(block, from);
    };
    const std::vector<uint32_t> &exits = blocks[parent].successors;
    if (exits.size() != 2 || code.at(blocks[parent].end - 1).opcode == "brx" ||
        std::ranges::any_of(blocks[block].predecessors, isAnotherWayIn))
      continue;
    if (std::optional<ThreadSet> taken = getGuardedThreads(code, blocks[parent].end - 1))
      reaching[block] &= exits[0] == block ? *taken : ~*taken;
  }
  return reaching;
}

std::vector<bool> findDivergentBlocks(const Code &code) {
  const std::vector<ptx::Block> &blocks = code.graph.blocks;
  std::vector<bool> varies = findVaryingInstructions(code), isDivergent(blocks.size());
  auto setsRegisterCount = [&](const ptx::Block &block) {
    for (uint32_t i = block.begin; i < block.end; ++i)
      if (code.at(i).opcode == "setmaxnreg")
        return true;
    return false;
  };
  std::vector<bool> isUniform(blocks.size());
  for (uint32_t block : code.graph.reversePostorder)
    isUniform[block] = setsRegisterCount(blocks[block]);

  for (uint32_t block : code.graph.reversePostorder) {
    std::vector<uint32_t> pending = blocks[block].successors;
    if (pending.size() < 2)
      continue;
    const Instruction &branch = code.at(blocks[block].end - 1);
    if (!varies[blocks[block].end - 1] || branch.hasModifier("uni") ||
        std::ranges::any_of(pending, [&](uint32_t next) { return onlyExits(code, next); }))
      continue;
    while (!pending.empty()) {
      uint32_t next = pending.back();
      pending.pop_back();
      if (isDivergent[next] || isUniform[next] || next == code.postDominators.getParent(block))
        continue;
      isDivergent[next] = true;
      std::ranges::copy(blocks[next].successors, std::back_inserter(pending));
    }
  }
  return isDivergent;
}

} // namespace gemmc::lint
