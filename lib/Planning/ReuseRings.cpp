// Lets loops that run one after another use the same pipeline stages. With a ring each, they would
// divide shared memory among them, although only one of them runs at a time.
//
//     %first = pipe.ring [!x, !w]              %first = pipe.ring [!x, !w]
//     %second = pipe.ring [!x, !w]        =>   (the second loop now uses %first)
//     %third = pipe.ring [!y]                  %third = pipe.ring [!y] reuses %first
//
// Needs: rings formed, one sequential program.
// Leaves: one set of slots for the rings of the innermost loops that have the same roles.
//
// The producers still run ahead, from one loop into the next, and need no new barrier: to them and
// to the consumer it is one queue, whose turns they take in the same order.

#include "Converter.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Liveness.h"

namespace gemmc {
#define GEN_PASS_DEF_REUSERINGS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// The loop in whose iterations all the ring's turns lie; null if there is no single one.
static scf::ForOp getOnlyLoop(RingOp ring) {
  llvm::SmallDenseSet<Operation *> loops;
  for (Operation *user : ring->getUsers())
    loops.insert(user->getParentOfType<scf::ForOp>());
  return loops.size() == 1 ? cast_or_null<scf::ForOp>(*loops.begin()) : nullptr;
}

/// Whether the same mbarriers, with the same counts of arrivals, can serve both.
static bool haveSameRoles(RingOp a, RingOp b) {
  return a.getProducers() == b.getProducers() && a.getConsumers() == b.getConsumers() &&
         a.getMulticast() == b.getMulticast();
}

/// Whether every field has the same type in both, and is filled in the same way.
static bool areAlike(RingOp a, RingOp b) {
  auto getProducer = [](CopyOp copy) {
    return copy.getField().getSlot().getDefiningOp<AcquireOp>().getProducer();
  };
  return a.getFields() == b.getFields() &&
         llvm::all_of_zip(a.getFills(), b.getFills(), [&](CopyOp x, CopyOp y) {
           // The converter's fields have no copies.
           return x == y || (x && y && x.getTransfer() == y.getTransfer() &&
                             x.getAxis() == y.getAxis() && getProducer(x) == getProducer(y));
         });
}

static bool isOpen(RingOp ring) {
  auto isPlain = [&](CopyOp fill) {
    return fill ? bool(fill.getField().getSlot().getDefiningOp<AcquireOp>())
                : ring.getProducers() == ArrayRef(kConverterFills);
  };
  return !ring.getDepth() && !ring.getReuses() && ring.getProducers() && getOnlyLoop(ring) &&
         llvm::all_of(ring.getFills(), isPlain);
}

namespace {
/// Rings that use one set of slots. The first owns it.
struct Group {
  SmallVector<RingOp> rings;
  DenseSet<Operation *> loops;
};

struct ReuseRings : gemmc::impl::ReuseRingsBase<ReuseRings> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    SmallVector<RingOp> rings = llvm::filter_to_vector(kernel.getOps<RingOp>(), isOpen);
    if (rings.size() < 2 || !getWorkLoop(kernel))
      return;
    // The rings of outer loops are shallow, so one of their turns would waste a whole large slot.
    int64_t deepest = 0;
    kernel.walk([&](WaitOp wait) { deepest = std::max(deepest, countLoopsAround(wait)); });
    llvm::erase_if(rings,
                   [&](RingOp ring) { return countLoopsAround(*ring->user_begin()) < deepest; });

    Liveness liveness(kernel);
    SmallVector<Group> groups;
    for (RingOp ring : rings) {
      auto admits = [&](const Group &group) {
        RingOp owner = group.rings.front();
        // A dsm field has mbarriers of its own, which only a ring that is just alike can use.
        bool forwards = !ring.getForwardedFills().empty() || !owner.getForwardedFills().empty();
        return haveSameRoles(ring, owner) && (!forwards || areAlike(ring, owner)) &&
               !group.loops.contains(getOnlyLoop(ring)) &&
               llvm::none_of(group.rings,
                             [&](RingOp other) { return liveness.overlap(ring, other); });
      };
      Group *found = llvm::find_if(groups, admits);
      Group &group = found == groups.end() ? groups.emplace_back() : *found;
      group.rings.push_back(ring);
      group.loops.insert(getOnlyLoop(ring));
    }
    for (const Group &group : groups)
      join(group.rings);
  }

  void join(ArrayRef<RingOp> rings) {
    SmallVector<RingOp> distinct{rings.front()};
    for (RingOp ring : rings.drop_front()) {
      explain(ring, "this loop uses the same stages as an earlier one");
      ++reused;
      RingOp *twin = llvm::find_if(distinct, [&](RingOp other) { return areAlike(ring, other); });
      if (twin == distinct.end()) {
        ring.getReusesMutable().assign(distinct.front());
        distinct.push_back(ring);
        continue;
      }
      ring.replaceAllUsesWith(twin->getOperation());
      ring.erase();
    }
  }
};
} // namespace
