// The pipe dialect: how a kernel runs.
#pragma once

#include "dialects/Pipe/Layout.h"
#include "dialects/Tile/Tile.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Interfaces/LoopLikeInterface.h"

#include "dialects/Pipe/Dialect.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/Pipe/Attributes.h.inc"
#define GET_TYPEDEF_CLASSES
#include "dialects/Pipe/Types.h.inc"

namespace gemmc::pipe {

class CopyOp;
class FieldOp;
class RingOp;
class SortOp;
class YieldOp;

// An operation with none of the next three traits runs in the consumer if it works on tiles, and
// otherwise in any role.

template <typename Op> struct InConsumer : OpTrait::TraitBase<Op, InConsumer> {};
template <typename Op> struct InProducer : OpTrait::TraitBase<Op, InProducer> {};
template <typename Op> struct InForwarder : OpTrait::TraitBase<Op, InForwarder> {};
/// All the consumer's warps wait for each other in it.
template <typename Op> struct SyncsConsumer : OpTrait::TraitBase<Op, SyncsConsumer> {};

struct SharedMemory : SideEffects::Resource::Base<SharedMemory> {
  StringRef getName() final { return "shared memory"; }
};
/// What an operation writes if it matters only for where it stands in its role, as a barrier does.
struct Order : SideEffects::Resource::Base<Order> {
  StringRef getName() final { return "order"; }
};

inline constexpr int64_t kBarrierBytes = 8;

/// The shared memory that one operation needs.
struct Footprint {
  int64_t bytes = 0;
  int64_t alignment = 128;
  /// How many mbarriers. They are kept together after all buffers, so that they cause no padding.
  int64_t barriers = 0;
};

} // namespace gemmc::pipe

#include "dialects/Pipe/Interfaces.h.inc"
#define GET_OP_CLASSES
#include "dialects/Pipe/Ops.h.inc"

namespace gemmc::pipe {

/// The role that is, or holds, `op`; null in a program that is not yet split.
RoleOp getRole(Operation *op);
/// The warps of all the consumer roles in the kernel of `op`, or the schedule's until there is one.
int64_t getConsumerWarps(Operation *op);
/// The threads that layouts count in `role`: a converter's own, or those of all the consumers.
int64_t getTileThreads(RoleOp role);

/// Whether `op` ends the body of a loop or a side of a branch.
inline bool isYield(Operation *op) { return isa<scf::YieldOp, YieldOp>(op); }

/// Whether `value` is a tile, or an MMA in flight that will give one.
inline bool isTile(Value value) { return isa<TensorType, tile::InFlightType>(value.getType()); }
/// The registers that such a value takes in each thread, by its layout; 0 for anything else.
int64_t getRegisterCount(Type type);

/// The layout of a tile or of an MMA in flight; null if it has none.
LayoutAttr getLayoutAttr(Type type);
Layout getLayout(Value value);
/// A tile or in-flight type with this layout and its shape.
Type withLayout(Type type, const Layout &layout);

} // namespace gemmc::pipe
