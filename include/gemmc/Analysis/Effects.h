// What operations do to memory and to the tensor cores, by the effects that they declare in ODS.
// Passes ask here rather than list operations, so a new operation needs no change to them.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Whether any operation reads, or writes, `view`.
bool isRead(Value view);
bool isWritten(Value view);

/// Whether `op` reads or writes a view that the previous kernel may still be using.
bool needsPreviousKernel(Operation *op);

/// Whether `op` starts or waits for MMAs.
bool usesTensorCores(Operation *op);

/// Whether `op` gives the same results wherever its operands are available.
bool isMovable(Operation *op);

} // namespace gemmc
