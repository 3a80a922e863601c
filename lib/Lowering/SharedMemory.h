// Addresses in buffers, and the movement of tiles between registers and shared memory.
#pragma once

#include "Site.h"

namespace gemmc {

/// The byte offset in `buffer` of the element at these coordinates.
Int getBufferOffset(Emitter &emitter, pipe::BufferType buffer, ArrayRef<Int> coordinates);

/// Writes the part of `tile` that a team of warps holds to the buffer at `address`, from the
/// coordinates `origin` on.
void writeTile(Site &site, Value tile, pipe::BufferType buffer, Int address, Int warpInTeam,
               ArrayRef<int64_t> origin = {});

/// Waits for this warp's team of `warps` neighbouring warps.
void syncTeam(Site &site, int64_t warps);

/// Loads from the memory of `owner`, and notes the load for getLaneAfterLoads.
Registers loadAndNote(Site &site, Operation *owner, Value address, int64_t bytes);
/// This thread's lane, as a value that is not known until its noted loads from `owner` have
/// returned.
Int getLaneAfterLoads(Site &site, Operation *owner);

/// Leaves at `address` how many of the tile's elements equal each number below `bins`. The counts
/// are complete once the consumer's threads have met again. It is in Atomics.cpp.
void countValues(Site &site, Value tile, int64_t bins, Int address);

} // namespace gemmc
