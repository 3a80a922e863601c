// Lengauer and Tarjan's algorithm with path compression, which no graph makes quadratic.
// Vertices are named by their depth-first number, and nothing recurses.
#include "gemmc/Ptx/Dominators.h"

#include <numeric>

namespace gemmc::ptx {
namespace {

/// The vertices linked so far, with the smallest semidominator on the way to each one's root.
class Forest {
public:
  explicit Forest(const std::vector<uint32_t> &semi)
      : semi(semi), ancestor(semi.size(), kNone), best(semi) {}

  void link(uint32_t parent, uint32_t child) { ancestor[child] = parent; }

  uint32_t evaluate(uint32_t vertex) {
    for (uint32_t v = vertex; ancestor[v] != kNone && ancestor[ancestor[v]] != kNone;
         v = ancestor[v])
      path.push_back(v);
    for (; !path.empty(); path.pop_back()) {
      uint32_t v = path.back(), above = ancestor[v];
      if (semi[best[above]] < semi[best[v]])
        best[v] = best[above];
      ancestor[v] = ancestor[above];
    }
    return best[vertex];
  }

private:
  const std::vector<uint32_t> &semi;
  std::vector<uint32_t> ancestor, best, path;
};

} // namespace

DominatorTree::DominatorTree(const ControlFlowGraph &graph, Root root)
    : parent(graph.blocks.size(), kNone), first(parent), size(parent.size(), 1) {
  auto away = root == Root::Entry ? &Block::successors : &Block::predecessors;
  auto toward = root == Root::Entry ? &Block::predecessors : &Block::successors;

  std::vector<uint32_t> number(parent), blocks, treeParent;
  std::vector<std::pair<uint32_t, uint32_t>> stack = {
      {root == Root::Entry ? 0 : graph.getExit(), kNone}};
  while (!stack.empty()) {
    auto [block, from] = stack.back();
    stack.pop_back();
    if (number[block] != kNone)
      continue;
    number[block] = static_cast<uint32_t>(blocks.size());
    blocks.push_back(block);
    treeParent.push_back(from);
    for (uint32_t next : graph.blocks[block].*away)
      stack.emplace_back(next, number[block]);
  }

  auto count = static_cast<uint32_t>(blocks.size());
  std::vector<uint32_t> semi(count), dominator(count);
  std::iota(semi.begin(), semi.end(), 0);
  std::vector<std::vector<uint32_t>> waiting(count);
  Forest forest(semi);
  for (uint32_t v = count - 1; v > 0; --v) {
    for (uint32_t previous : graph.blocks[blocks[v]].*toward)
      if (number[previous] != kNone)
        semi[v] = std::min(semi[v], semi[forest.evaluate(number[previous])]);
    waiting[semi[v]].push_back(v);
    uint32_t above = treeParent[v];
    forest.link(above, v);
    for (uint32_t w : waiting[above]) {
      uint32_t lowest = forest.evaluate(w);
      dominator[w] = semi[lowest] < semi[w] ? lowest : above;
    }
    waiting[above].clear();
  }
  for (uint32_t v = 1; v < count; ++v) {
    if (dominator[v] != semi[v])
      dominator[v] = dominator[dominator[v]];
    parent[blocks[v]] = blocks[dominator[v]];
  }

  for (uint32_t v = count - 1; v > 0; --v)
    size[parent[blocks[v]]] += size[blocks[v]];
  std::vector<uint32_t> nextFree(count, 1);
  first[blocks[0]] = 0;
  for (uint32_t v = 1; v < count; ++v) {
    first[blocks[v]] = nextFree[dominator[v]];
    nextFree[dominator[v]] += size[blocks[v]];
    nextFree[v] = first[blocks[v]] + 1;
  }
}

} // namespace gemmc::ptx
