// What the protocols of rings and asynchronous copies ask of a kernel that has roles. Planning
// writes these facts into the IR, and the verifiers hold hand-written IR to them.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// The roles that a ring names, in program order.
SmallVector<pipe::RoleOp> getProducers(pipe::RingOp ring);
SmallVector<pipe::RoleOp> getConsumers(pipe::RingOp ring);

/// One for each thread of the ring's producers.
int64_t countFullArrivals(pipe::RingOp ring);
/// One for each warp of the ring's consumers, in each CTA that shares the ring.
int64_t countEmptyArrivals(pipe::RingOp ring);

/// Whether `op` reads a buffer with the threads' own loads, as opposed to wgmma's.
bool readsIntoRegisters(Operation *op);

/// Whether wgmma reads a field of `ring` that a pipe.write fills.
bool needsWritersFence(pipe::RingOp ring);

/// Whether a warpgroup may run `op` while it holds the baton, for which the others are waiting.
bool mayHoldBaton(Operation *op);

/// An asynchronous copy of `role` that may still be using shared memory when the role ends.
Operation *findUnflushedCopy(pipe::RoleOp role);

} // namespace gemmc
