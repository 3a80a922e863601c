// The parts of the ring proof.
#pragma once

#include "dialects/Pipe/Pipe.h"

#include "llvm/ADT/SetVector.h"

namespace gemmc {

/// Who uses a ring, and how.
struct RingUse {
  /// The roles that acquire from it.
  SetVector<pipe::RoleOp> producers;
  /// For each field, the first copy that fills it. Any other has the same role and engine.
  SmallVector<pipe::CopyOp> fills;
};
using RingUses = DenseMap<Operation *, RingUse>;
using SlotCounts = DenseMap<Operation *, int64_t>;

/// Checks, for one role alone, that it takes and gives up slots in order, fills its fields once a
/// turn, and touches memory only while it may. Gives, for each ring, the most slots that the role
/// holds when it asks for another.
FailureOr<SlotCounts> verifyTurns(pipe::RoleOp role, const RingUses &uses);

/// Checks that a producer and the consumer take equally many turns at `rings`, which are all that
/// the producer fills, and never wait for each other at once. If `cannotBlock`, only counts.
LogicalResult verifyProgress(pipe::RoleOp producer, pipe::RoleOp consumer,
                             ArrayRef<pipe::RingOp> rings, bool cannotBlock);

/// "the ring of `a`, `b`", after the views that fill it.
std::string describe(pipe::RingOp ring);
/// "producer 0" or "the consumer".
std::string describe(pipe::RoleOp role);

} // namespace gemmc
