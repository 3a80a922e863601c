// The basic blocks of a function, and which registers an instruction reads and writes.
#ifndef GEMMC_PTX_CONTROLFLOW_H
#define GEMMC_PTX_CONTROLFLOW_H

#include "gemmc/Ptx/Module.h"

namespace gemmc::ptx {

/// The instructions [begin, end). A branch, `ret`, `exit` or `trap` can only be the last.
struct Block {
  uint32_t begin = 0;
  uint32_t end = 0;
  std::vector<uint32_t> successors;   ///< Without repeats; a taken branch comes first.
  std::vector<uint32_t> predecessors; ///< Reachable ones only.
  uint32_t order = kNone;             ///< The place in reverse postorder; kNone if unreachable.
};

/// Block 0 is the entry. The last block is empty: it is where `ret`, `exit` and falling off the
/// end of the function lead. `trap` leads nowhere.
struct ControlFlowGraph {
  explicit ControlFlowGraph(const Function &function);

  uint32_t getExit() const { return static_cast<uint32_t>(blocks.size() - 1); }
  /// Whether the edge closes a cycle.
  bool isBackEdge(uint32_t from, uint32_t to) const {
    return blocks[to].order <= blocks[from].order;
  }

  std::vector<Block> blocks;
  std::vector<uint32_t> blockOf;          ///< For each instruction, and for one past the last.
  std::vector<uint32_t> reversePostorder; ///< The reachable blocks.
};

/// Whether the first operand is a result. All other operands, and the guard, are only read.
/// The accumulator of `wgmma.mma_async` counts as a result, though it may be read as well.
bool writesFirstOperand(const Instruction &instruction);

template <typename Visit> void forEachWrite(const Instruction &instruction, Visit &&visit) {
  if (writesFirstOperand(instruction))
    instruction.operands[0].forEachRegister(visit);
}

template <typename Visit> void forEachRead(const Instruction &instruction, Visit &&visit) {
  if (instruction.isGuarded())
    visit(instruction.guard);
  for (size_t i = writesFirstOperand(instruction); i < instruction.operands.size(); ++i)
    instruction.operands[i].forEachRegister(visit);
}

} // namespace gemmc::ptx

#endif // GEMMC_PTX_CONTROLFLOW_H
