// One function as the checks see it: its wgmma instructions decoded, and searches along its paths.
#ifndef GEMMC_LIB_LINT_CODE_H
#define GEMMC_LIB_LINT_CODE_H

#include "gemmc/Ptx/Dominators.h"

#include <algorithm>
#include <span>
#include <unordered_set>

namespace gemmc::lint {

using ptx::kNone;

/// Abandons the analysis. lintModule() catches it.
struct AnalysisFailure {
  std::string message;
};

/// Bounds the work on one module, since contrived control flow makes the searches quadratic.
class Budget {
public:
  void spend(size_t steps) {
    remaining -= static_cast<int64_t>(steps);
    if (remaining < 0)
      throw AnalysisFailure{"the control flow around the wgmmas is too complex to analyze"};
  }

private:
  int64_t remaining = 500'000'000;
};

enum class Role : uint8_t { Other, Fence, Mma, Commit, Wait };

/// The registers of an accumulator or of an A operand.
struct Tuple {
  explicit Tuple(std::vector<uint32_t> registers);
  /// The first of `candidates` that is in this tuple, or kNone.
  uint32_t findAny(std::span<const uint32_t> candidates) const;

  std::vector<uint32_t> registers; ///< In operand order.
  std::vector<uint32_t> sorted;
};

struct Operation {
  Role role = Role::Other;
  /// Whether ptxas keeps it: it has an effect, or a result that feeds one.
  bool isLive = false;
  uint32_t accumulator = kNone; ///< Of an MMA, in Code::tuples.
  uint32_t fragment = kNone;    ///< Of an MMA that takes A from registers.
  uint32_t groupsLeft = 0;      ///< Of a wait.
  std::vector<uint32_t> reads, writes;

  bool readsRegister(uint32_t reg) const { return std::ranges::find(reads, reg) != reads.end(); }
  bool writesRegister(uint32_t reg) const { return std::ranges::find(writes, reg) != writes.end(); }
};

enum class Step : uint8_t { Continue, Stop };
enum class Direction : uint8_t { Forward, Backward };

/// The state of a search that needs none.
struct NoState {
  uint32_t getKey() const { return 0; }
};

struct Code {
  Code(const ptx::Module &module, const ptx::Function &function, Budget &budget);

  const ptx::Instruction &at(uint32_t index) const { return function.instructions[index]; }
  /// Whether the instruction has this role and no guard.
  bool surely(uint32_t index, Role role) const {
    return operations[index].role == role && !at(index).isGuarded();
  }
  uint32_t getOrder(uint32_t index) const { return graph.blocks[graph.blockOf[index]].order; }
  /// The register's name in backquotes.
  std::string nameOf(uint32_t reg) const { return "`" + function.registers[reg].name + "`"; }
  /// Whether the instruction moves one register or constant to one register.
  bool isMove(uint32_t index) const;
  /// Whether both instructions come from one known position in the source.
  bool haveSameSource(uint32_t a, uint32_t b) const;
  /// Whether some path from `start` comes to an instruction that `matches`, and to none that
  /// `ends` before it.
  template <typename Matches, typename Ends>
  bool reaches(Direction direction, uint32_t start, Matches matches, Ends ends) const {
    bool isFound = false;
    search(direction, start, NoState(), [&](uint32_t index, NoState &) {
      isFound = isFound || matches(index);
      return isFound || ends(index) ? Step::Stop : Step::Continue;
    });
    return isFound;
  }
  /// Whether an MMA may be the last to write `reg` before the instruction.
  bool holdsMmaResult(uint32_t index, uint32_t reg) const;

  /// Follows every path from `start`, which is not itself visited at first. Each path carries a
  /// copy of `state` through `visit(instruction, state)` and `cross(fromBlock, toBlock, state)`;
  /// going backward, the way out of the entry block leads to kNone. A block is entered once for
  /// each `state.getKey()`.
  template <typename State, typename Visit, typename Cross>
  void search(Direction direction, uint32_t start, State state, Visit visit, Cross cross) const;

  template <typename State, typename Visit>
  void search(Direction direction, uint32_t start, State state, Visit visit) const {
    search(direction, start, state, visit,
           [](uint32_t, uint32_t, State &) { return Step::Continue; });
  }

  const ptx::Module &module;
  const ptx::Function &function;
  Budget &budget;
  ptx::ControlFlowGraph graph;
  ptx::DominatorTree dominators, postDominators;
  std::vector<Operation> operations;
  std::vector<Tuple> tuples;
  std::vector<uint32_t> reachable;                ///< Instructions, in reverse postorder.
  std::vector<uint32_t> mmas;                     ///< The MMAs among them.
  std::vector<std::vector<uint32_t>> definitions; ///< For each register, what writes it.
  std::vector<std::vector<uint32_t>> uses;        ///< For each register, what reads it.
  std::vector<bool> isAccumulator, isFragment;    ///< For each register, in any MMA.
  uint32_t mostGroupsLeft = 0;

private:
  void decodeWgmma(uint32_t index, std::map<std::vector<uint32_t>, uint32_t> &tupleIds);
  void markLive();
};

template <typename State, typename Visit, typename Cross>
void Code::search(Direction direction, uint32_t start, State state, Visit visit,
                  Cross cross) const {
  struct Path {
    uint32_t block, begin, end;
    State state;
  };
  constexpr size_t stepsForAnEdge = 32;
  bool forward = direction == Direction::Forward;
  uint32_t first = graph.blockOf[start];
  std::vector<Path> pending = {{first, forward ? start + 1 : graph.blocks[first].begin,
                                forward ? graph.blocks[first].end : start, state}};
  std::unordered_set<uint64_t> entered;
  while (!pending.empty()) {
    Path path = pending.back();
    pending.pop_back();
    Step step = Step::Continue;
    while (step == Step::Continue && path.begin < path.end) {
      uint32_t index = forward ? path.begin++ : --path.end;
      budget.spend(2 + operations[index].reads.size() + operations[index].writes.size());
      step = visit(index, path.state);
    }
    if (step == Step::Stop)
      continue;
    if (!forward && path.block == 0)
      cross(0, kNone, path.state);
    const ptx::Block &block = graph.blocks[path.block];
    for (uint32_t next : forward ? block.successors : block.predecessors) {
      budget.spend(stepsForAnEdge);
      State onward = path.state;
      if (cross(path.block, next, onward) == Step::Continue &&
          entered.insert(uint64_t{next} << 32 | onward.getKey()).second)
        pending.push_back({next, graph.blocks[next].begin, graph.blocks[next].end, onward});
    }
  }
}

} // namespace gemmc::lint

#endif // GEMMC_LIB_LINT_CODE_H
