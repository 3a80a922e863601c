// Moves the last tile along each axis of the work loop back inside its views, where the schedule
// has `shift_edges`. Edges.h says why that is faster, and when it is safe.
// Needs: a checked kernel. Leaves: other axes, and kernels that update a view in place, unchanged.
//
//   %m = arith.muli %i, %c128        %unmoved = arith.muli %i, %c128
//                               =>   %last = ceil((max(%M, 128) - 128) / 8) * 8
//                                    %m = min(%unmoved, %last)

#include "Rewriting.h"

#include "gemmc/Analysis/Edges.h"

namespace gemmc {
#define GEN_PASS_DEF_SHIFTEDGES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

/// One past the last coordinate that any store keeps.
static Int getEnd(ImplicitLocOpBuilder &builder, tile::WorkOp work, const MovableEdge &edge) {
  std::optional<Int> end;
  for (auto [store, dim, offset] : edge.stores) {
    Value until = store.getUntilDim() == uint64_t(dim) ? store.getUntil() : Value();
    bool isKnownHere = until && !work.getRegion().isAncestor(until.getParentRegion());
    Int own(builder, isKnownHere ? until : builder.createOrFold<tile::DimOp>(store.getView(), dim));
    end = end ? end->max(own - offset) : own - offset;
  }
  return *end;
}

static void shift(tile::WorkOp work, MovableEdge &edge) {
  int64_t step = edge.alignment.getStep(edge.size);
  if (step >= edge.size || edge.size % step != 0)
    return;
  ImplicitLocOpBuilder builder(work.getLoc(), work);
  Int end = getEnd(builder, work, edge);
  if (std::optional<int64_t> known = end.getConstant();
      known && (*known <= edge.size || int64_t(llvm::alignTo(*known, edge.size)) - *known < step))
    return;
  // The first maximum keeps the difference from wrapping. The second shows TMA its sign.
  Int last = (end.max(edge.size) - edge.size).max(0).ceilDiv(step) * step;
  builder.setInsertionPointAfter(edge.start);
  auto moved = arith::MinSIOp::create(builder, edge.start, last);
  edge.start.getResult().replaceAllUsesExcept(moved, moved);
  explain(work, "shift_edges = true: the last tile of {0} moves back, by a multiple of {1}",
          edge.size, step);
}

namespace {
struct ShiftEdges : gemmc::impl::ShiftEdgesBase<ShiftEdges> {
  void runOnOperation() override {
    if (!tile::Schedule::of(getOperation()).shiftEdges.value_or(false))
      return;
    for (tile::WorkOp work : collect<tile::WorkOp>(getOperation()))
      for (unsigned axis = 0; axis < work.getCounts().size(); ++axis)
        if (std::optional<MovableEdge> edge = findMovableEdge(work, axis))
          shift(work, *edge);
  }
};
} // namespace
