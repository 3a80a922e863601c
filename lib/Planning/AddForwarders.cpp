// Gives each producer that has dsm copies a second warp, which passes them on to the other CTAs.
// The thread that issues loads must not wait for them to land, so it cannot do that itself.
//
//     pipe.role producer 0 threads 1 {              pipe.role forwarder 0 threads 1 {
//       scf.for ... {                                 scf.for ... {
//         %slot = pipe.acquire %ring       adds         %slot = pipe.follow %ring
//         pipe.copy dsm ... to %w                       pipe.forward %w
//         pipe.publish %ring[%slot]                     pipe.publish %ring[%slot]
//
// Needs: roles split.
// Leaves: a forwarder after each such producer.
//
// A forwarder waits only for copies that its producer has already issued, so it adds no cycle of
// waits. Nor can it miss a landing, as a slot is not full until the forwarder has published it.

#include "Rewriting.h"

namespace gemmc {
#define GEN_PASS_DEF_ADDFORWARDERS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

/// The steps of `producer` on the rings that it fills by dsm, and its waits for the previous
/// kernel.
static SmallVector<Operation *> findStepsToFollow(RoleOp producer) {
  SmallVector<Operation *> steps;
  DenseSet<Operation *> rings;
  producer.walk([&](CopyOp copy) {
    if (copy.getTransfer() != tile::Transfer::Dsm)
      return;
    steps.push_back(copy);
    rings.insert(copy.getField().getRingOp());
  });
  if (!steps.empty())
    producer.walk([&](Operation *op) {
      auto step = dyn_cast<RingStepOpInterface>(op);
      if (isa<GridWaitOp>(op) || (step && rings.contains(step.getRingOp())))
        steps.push_back(op);
    });
  return steps;
}

static void addForwarder(RoleOp producer, ArrayRef<Operation *> steps) {
  ImplicitLocOpBuilder builder(producer.getLoc(), producer->getNextNode());
  auto forwarder = RoleOp::create(builder, /*threads=*/1);
  forwarder.setForwarder(producer.getProducer());
  builder.setInsertionPointToEnd(forwarder.getBody());
  ProgramSlice slice(steps);
  IRMapping mapping;
  for (Operation &op : *producer.getBody())
    slice.clone(builder, &op, mapping);

  IRRewriter rewriter(producer.getContext());
  forwarder.walk([&](Operation *op) {
    rewriter.setInsertionPoint(op);
    if (auto acquire = dyn_cast<AcquireOp>(op))
      rewriter.replaceOpWithNewOp<FollowOp>(op, acquire.getRing());
    else if (auto copy = dyn_cast<CopyOp>(op))
      rewriter.replaceOpWithNewOp<ForwardOp>(op, copy.getBuffer());
  });
  eraseDeadCode(forwarder);
}

namespace {
struct AddForwarders : gemmc::impl::AddForwardersBase<AddForwarders> {
  void runOnOperation() override {
    SmallVector<RoleOp> roles(getOperation().getOps<RoleOp>());
    for (RoleOp role : roles) {
      auto follows = [&](RoleOp other) { return other.getForwarder() == role.getProducer(); };
      if (!role.getProducer() || llvm::any_of(roles, follows))
        continue;
      if (SmallVector<Operation *> steps = findStepsToFollow(role); !steps.empty())
        addForwarder(role, steps);
    }
  }
};
} // namespace
