// The parts of the ring proof.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// For each field of each ring, the first pipe.copy or pipe.write that fills it. Any other has the
/// same role and engine.
using RingFills = DenseMap<Operation *, SmallVector<Operation *>>;
/// For each ring that has its own slots.
using SlotCounts = DenseMap<Operation *, int64_t>;

/// Checks, for one role alone, that it takes and gives up slots in order, fills its fields once a
/// turn, and touches memory only while it may. Gives, for each ring, the most slots that the role
/// holds when it asks for another.
FailureOr<SlotCounts> verifyTurns(pipe::RoleOp role, const RingFills &fills);

/// Checks that a producer and a role that follows it, a consumer or its forwarder, take the same
/// turns at `rings`, and never wait for each other at once. `rings` own their slots, and are all
/// that the two have in common. If `cannotBlock`, only the turns are compared.
LogicalResult verifyProgress(pipe::RoleOp producer, pipe::RoleOp consumer,
                             ArrayRef<pipe::RingOp> rings, bool cannotBlock);

/// Checks that roles whose rings form a cycle never all wait at once.
LogicalResult verifyCycles(func::FuncOp kernel);

/// Checks that the baton of a ping-pong leaves the consumer's warps an order in which to run.
LogicalResult verifyBaton(pipe::RoleOp consumer);

/// "the ring of `a`, `b`", after the views that fill it.
std::string describe(pipe::RingOp ring);

} // namespace gemmc
