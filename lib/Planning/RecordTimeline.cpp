// Under the schedule's `timeline`, has each role record when it waits, multiplies and stores.
// docs/launch-plan.md gives the log's format.
//
//                                              pipe.record %log "wait for a full slot"
//     %slot = pipe.wait %ring             =>   %slot = pipe.wait %ring
//                                              pipe.record %log "wait for a full slot" end
//
// Needs: roles split, with all their operations.
// Leaves: records around each timed operation, and around each role but the forwarders.
// Refuses: a kernel whose last argument is not a log.

#include "Rewriting.h"

namespace gemmc {
#define GEN_PASS_DEF_RECORDTIMELINE
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

static StringRef getEventName(Operation *op) {
  if (auto timed = dyn_cast<TimedOpInterface>(op))
    return timed.getEventName();
  return isa<tile::StoreOpInterface>(op) ? "store" : "";
}

static void recordRole(RoleOp role, Value log) {
  OpBuilder builder(role.getContext());
  for (Operation *op : collect<Operation *>(role)) {
    if (getEventName(op).empty())
      continue;
    StringAttr event = builder.getStringAttr(getEventName(op));
    builder.setInsertionPoint(op);
    RecordOp::create(builder, op->getLoc(), log, event, /*end=*/false);
    builder.setInsertionPointAfter(op);
    RecordOp::create(builder, op->getLoc(), log, event, /*end=*/true);
  }
  builder.setInsertionPointToStart(role.getBody());
  // The previous kernel may be the one that clears the log.
  if (tile::Schedule::of(role).dependentLaunch == true)
    GridWaitOp::create(builder, role.getLoc());
  RecordOp::create(builder, role.getLoc(), log, StringAttr(), /*end=*/false);
  builder.setInsertionPointToEnd(role.getBody());
  RecordOp::create(builder, role.getLoc(), log, StringAttr(), /*end=*/true);
}

namespace {
struct RecordTimeline : gemmc::impl::RecordTimelineBase<RecordTimeline> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    if (tile::Schedule::of(kernel).timeline != true || contains<RecordOp>(kernel))
      return;
    Value log = kernel.getArguments().empty() ? nullptr : kernel.getArguments().back();
    auto type = log ? dyn_cast<MemRefType>(log.getType()) : nullptr;
    if (!type || type.getRank() != 3 || !type.getElementType().isInteger(64) || !log.use_empty()) {
      kernel.emitError(
          "`timeline` needs a last argument of type memref<?x?x?xi64>, for its log alone");
      return signalPassFailure();
    }
    for (RoleOp role : kernel.getOps<RoleOp>())
      if (!role.getForwarder())
        recordRole(role, log);
  }
};
} // namespace
