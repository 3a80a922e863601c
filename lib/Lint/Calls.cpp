// ptxas pipelines wgmmas only in a kernel whose whole call graph it can see, and only in the
// kernel's own body.
#include "Checks.h"

#include <algorithm>

namespace gemmc::lint {
namespace {

struct Call {
  uint32_t instruction;
  uint32_t callee; ///< kNone for an indirect call.
};

/// The reachable instructions of a function that matter across calls.
struct Summary {
  std::vector<Call> calls;
  uint32_t mma = kNone;
  uint32_t setmaxnreg = kNone;
};

Summary summarize(const ptx::Function &function) {
  Summary summary;
  ptx::ControlFlowGraph graph(function);
  for (uint32_t i = 0; i < function.instructions.size(); ++i) {
    const ptx::Instruction &instruction = function.instructions[i];
    if (graph.blocks[graph.blockOf[i]].order == kNone)
      continue;
    if (instruction.opcode == "wgmma" && instruction.hasModifier("mma_async"))
      summary.mma = std::min(summary.mma, i);
    if (instruction.opcode == "setmaxnreg")
      summary.setmaxnreg = std::min(summary.setmaxnreg, i);
    size_t position = ptx::writesFirstOperand(instruction);
    if (instruction.opcode == "call" && position < instruction.operands.size()) {
      const ptx::Operand &target = instruction.operands[position];
      summary.calls.push_back({i, target.is(ptx::OperandKind::Function) ? target.id : kNone});
    }
  }
  return summary;
}

/// Walks the call graph of one kernel, depth first, and accuses the kernel's own calls.
class CallCheck {
public:
  CallCheck(const ptx::Module &module, const std::vector<Summary> &summaries, uint32_t kernel,
            std::vector<Finding> &findings)
      : module(module), summaries(summaries), kernel(kernel),
        reporter(module, module.functions[kernel], findings) {}

  void run(Budget &budget) {
    std::map<uint32_t, bool> isOnStack = {{kernel, true}};
    stack = {{kernel, 0}};
    while (!stack.empty()) {
      auto &[caller, visitedCalls] = stack.back();
      if (visitedCalls == summaries[caller].calls.size()) {
        isOnStack[caller] = false;
        stack.pop_back();
        continue;
      }
      budget.spend(64);
      uint32_t callee = summaries[caller].calls[visitedCalls++].callee;
      auto [entry, isNew] = isOnStack.try_emplace(callee, false);
      judge(callee, isNew, entry->second);
      if (isNew && callee != kNone) {
        entry->second = true;
        stack.emplace_back(callee, 0);
      }
    }
  }

private:
  void judge(uint32_t callee, bool isNew, bool isRecursive);
  Finding *accuse(std::string_view code, std::string message, std::string fix);

  const ptx::Module &module;
  const std::vector<Summary> &summaries;
  uint32_t kernel;
  Reporter reporter;
  /// Each function on the way down, with the number of its calls visited so far.
  std::vector<std::pair<uint32_t, size_t>> stack;
};

Finding *CallCheck::accuse(std::string_view code, std::string message, std::string fix) {
  auto getCurrentCall = [&](const std::pair<uint32_t, size_t> &frame) {
    return summaries[frame.first].calls[frame.second - 1].instruction;
  };
  Finding *finding = reporter.report(
      {Severity::Error, code, getCurrentCall(stack.front()), std::move(message), std::move(fix)});
  if (finding && stack.size() > 1)
    finding->notes.push_back(reporter.makeRemark(
        module.functions[stack.back().first].instructions[getCurrentCall(stack.back())],
        "it leads to this call"));
  return finding;
}

void CallCheck::judge(uint32_t callee, bool isNew, bool isRecursive) {
  bool hasMma = summaries[kernel].mma != kNone;
  bool hasSetmaxnreg = summaries[kernel].setmaxnreg != kNone;
  std::string serializes = " makes ptxas serialize every wgmma of the kernel";
  if (callee == kNone) {
    std::string dropped = hasSetmaxnreg ? " and drop `setmaxnreg` (C7506)" : "";
    if (hasMma)
      accuse("C7510", "an indirect call" + serializes + dropped, "call the function directly");
    else if (hasSetmaxnreg)
      accuse("C7506", "an indirect call makes ptxas drop `setmaxnreg`",
             "call the function directly");
    return;
  }
  const ptx::Function &function = module.functions[callee];
  std::string name = "`" + function.name + "`";
  if (!function.hasBody && hasMma) {
    bool isAssert = function.name == "__assertfail";
    accuse("C7510", "a call to " + name + serializes,
           isAssert ? "build with -DNDEBUG, or use `trap` in place of assert"
                    : "remove the call, or define the function in this module");
  } else if (isRecursive && hasMma) {
    accuse("C7509", "the recursion of " + name + serializes, "turn the recursion into a loop");
  } else if (isNew && summaries[callee].mma != kNone) {
    if (Finding *finding = accuse("C7510", "an MMA in the called function " + name + serializes,
                                  "inline the function: in CUDA, `__forceinline__`"))
      finding->notes.push_back(
          reporter.makeRemark(function.instructions[summaries[callee].mma], "the MMA starts here"));
  }
}

} // namespace

void checkCalls(const ptx::Module &module, Budget &budget, std::vector<Finding> &findings) {
  std::vector<Summary> summaries;
  summaries.reserve(module.functions.size());
  for (const ptx::Function &function : module.functions)
    summaries.push_back(summarize(function));
  for (uint32_t id = 0; id < module.functions.size(); ++id)
    if (module.functions[id].isEntry)
      CallCheck(module, summaries, id, findings).run(budget);
}

} // namespace gemmc::lint
