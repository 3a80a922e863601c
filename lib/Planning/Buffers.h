// The form that a loaded tile takes in shared memory.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Whether `use` is a matrix that a pipe.mma.start reads from shared memory.
bool isMmaOperand(OpOperand &use);
bool feedsMma(Value tile);
/// Whether a load is an MMA's matrix, as it is or after conversion, and not just scales for one.
bool loadsMatrix(tile::LoadOp load);

/// TMA starts only on multiples of 16 bytes. A short tile for registers that may start elsewhere is
/// fetched from the multiple before, and read at the remainder. Returns that multiple in elements
/// along the view's contiguous dimension, or 1.
int64_t getFetchAlignment(tile::LoadOp load);

/// The buffer from which MMAs read `tile`, with dimension `contiguous` as its minor one if they
/// can.
pipe::BufferType getOperandBufferType(Value tile, int64_t contiguous = 1);

/// The buffer for a load. It holds each stored element once, however many the load's `block` makes.
pipe::BufferType getBufferType(tile::LoadOp load);

/// The first axis of the cluster along which all CTAs load the same tile at the same time.
std::optional<int64_t> findSharedAxis(tile::LoadOp load);

} // namespace gemmc
