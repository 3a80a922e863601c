// The thread dialect: what one thread executes.
#pragma once

#include "dialects/Tile/Tile.h"

#include "dialects/Thread/Dialect.h.inc"
#include "dialects/Thread/Enums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/Thread/Attributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialects/Thread/Types.h.inc"
#define GET_OP_CLASSES
#include "dialects/Thread/Ops.h.inc"

namespace gemmc::thread {

/// A #thread.plan, on a thread.kernel and on the llvm.func that it becomes.
inline constexpr StringLiteral kPlanAttr = "thread.plan";

} // namespace gemmc::thread
