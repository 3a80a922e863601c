// The pipe dialect: how a kernel runs.
#pragma once

#include "dialects/Pipe/Layout.h"
#include "dialects/Tile/Tile.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

#include "dialects/Pipe/Dialect.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/Pipe/Attributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialects/Pipe/Types.h.inc"

namespace gemmc::pipe {
class RingOp;
} // namespace gemmc::pipe

#define GET_OP_CLASSES
#include "dialects/Pipe/Ops.h.inc"

namespace gemmc::pipe {

using gemmc::explain;

/// The layout of a tile or of an MMA in flight; null if it has none.
LayoutAttr getLayoutAttr(Type type);
Layout getLayout(Value value);
/// A tile or in-flight type with this layout and its shape.
Type withLayout(Type type, const Layout &layout);

} // namespace gemmc::pipe
