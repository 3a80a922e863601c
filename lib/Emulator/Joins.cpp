// Finds where the lanes that part at a branch meet again: its immediate post-dominator, by Cooper,
// Harvey and Kennedy's iteration over the reversed graph of instructions.
#include "Kernel.h"

namespace gemmc::emulator {
namespace {

/// A trap has no successor, so that it does not keep the other lanes from meeting.
std::vector<uint32_t> getSuccessors(const std::vector<Op> &ops, uint32_t pc) {
  const Op &op = ops[pc];
  std::vector<uint32_t> successors = op.targets;
  bool leaves =
      op.kind == Op::Kind::Branch || op.kind == Op::Kind::Exit || op.kind == Op::Kind::Trap;
  if (!leaves || op.guard != kNone)
    successors.push_back(pc + 1);
  else if (op.kind == Op::Kind::Exit)
    successors.push_back(ops.size());
  return successors;
}

/// The instructions that reach the end, in post-order of a search backwards from it.
std::vector<uint32_t> searchFromEnd(const std::vector<Op> &ops) {
  uint32_t end = ops.size();
  std::vector<std::vector<uint32_t>> predecessors(end + 1);
  for (uint32_t pc = 0; pc < end; ++pc)
    for (uint32_t successor : getSuccessors(ops, pc))
      predecessors[successor].push_back(pc);

  std::vector<uint32_t> order;
  std::vector<uint32_t> stack{end};
  std::vector<bool> isFound(end + 1);
  while (!stack.empty()) {
    std::vector<uint32_t> &left = predecessors[stack.back()];
    if (left.empty()) {
      order.push_back(stack.back());
      stack.pop_back();
      continue;
    }
    uint32_t pc = left.back();
    left.pop_back();
    if (!isFound[pc])
      stack.push_back(pc);
    isFound[pc] = true;
  }
  return order;
}

} // namespace

void findJoins(std::vector<Op> &ops) {
  uint32_t end = ops.size();
  std::vector<uint32_t> order = searchFromEnd(ops);
  std::vector<uint32_t> rank(end + 1);
  for (uint32_t index = 0; index < order.size(); ++index)
    rank[order[index]] = index;

  std::vector<uint32_t> dominator(end + 1, kNone);
  dominator[end] = end;
  auto meet = [&](uint32_t left, uint32_t right) {
    while (left != right) {
      uint32_t &earlier = rank[left] < rank[right] ? left : right;
      earlier = dominator[earlier];
    }
    return left;
  };
  for (bool changed = true; changed;) {
    changed = false;
    for (auto pc = order.rbegin() + 1; pc != order.rend(); ++pc) {
      uint32_t common = kNone;
      for (uint32_t successor : getSuccessors(ops, *pc))
        if (dominator[successor] != kNone)
          common = common == kNone ? successor : meet(common, successor);
      changed |= std::exchange(dominator[*pc], common) != common;
    }
  }
  for (uint32_t pc = 0; pc < end; ++pc)
    if (ops[pc].kind == Op::Kind::Branch && dominator[pc] != end)
      ops[pc].join = dominator[pc];
}

} // namespace gemmc::emulator
