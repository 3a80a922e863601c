#ifndef GEMMC_PTX_DOMINATORS_H
#define GEMMC_PTX_DOMINATORS_H

#include "gemmc/Ptx/ControlFlow.h"

namespace gemmc::ptx {

/// Dominators from the entry, or post-dominators from the exit.
class DominatorTree {
public:
  enum class Root : uint8_t { Entry, Exit };
  DominatorTree(const ControlFlowGraph &graph, Root root);

  /// Whether any path joins the block to the root.
  bool contains(uint32_t block) const { return first[block] != kNone; }
  /// Whether every path between `b` and the root passes `a`. False if there is no such path.
  bool dominates(uint32_t a, uint32_t b) const {
    return contains(a) && contains(b) && first[a] <= first[b] && first[b] < first[a] + size[a];
  }
  /// The immediate dominator; kNone for the root and for blocks not in the tree.
  uint32_t getParent(uint32_t block) const { return parent[block]; }

private:
  std::vector<uint32_t> parent;
  /// A subtree is the range [first, first + size) of a preorder numbering.
  std::vector<uint32_t> first, size;
};

} // namespace gemmc::ptx

#endif // GEMMC_PTX_DOMINATORS_H
