// What a conversion pattern from `pipe` to `thread` works with.
//
// Each value is converted to its Registers: one for a scalar, one for each of a thread's elements
// of a tile, the index for a slot, and three for a buffer (see Buffer). An index tile of a producer
// has no layout and no registers. A pattern is a function that emits one operation's instructions
// at its Site, and returns the registers of its result, if it has one:
//
//     static Registers lowerWait(pipe::WaitOp op, Site &site) { ... return {slot}; }
//     patterns.add(lowerWait);
//
// The conversion replaces nothing until all patterns have run, so each may look at the pipe
// operations around its own.
#pragma once

#include "Emitter.h"
#include "LaunchPlan.h"

#include "mlir/Transforms/DialectConversion.h"

#include <map>

namespace gemmc {

/// Which thread is running a stretch of code.
struct Frame {
  /// Null for the scalars that stand above the roles.
  pipe::RoleOp role;
  /// The CTA's number in the grid, and the thread's warp and lane within its role.
  Value cta, warp, lane;
  /// The role's first lane of the timeline.
  int64_t timelineLane = 0;
};

/// How a producer, or its forwarder, fills its fields of a ring.
struct Filling {
  bool byCpAsync = false, byStores = false;
  /// The bytes of each slot that this CTA loads for the others too.
  int64_t forwardedBytes = 0;
};

/// Four bits of a word, and what they stand for.
struct Nibble {
  Value word;
  int64_t bit;
  tile::Packing packing;
};

/// Where narrow elements came from, so that storing them can skip steps. See Arithmetic.
struct ElementOrigins {
  /// The f32 behind each narrowed value, as one instruction converts and packs two.
  DenseMap<Value, std::pair<Value, Type>> narrowedFrom;
  /// The narrow float behind each f32 that was widened from one.
  DenseMap<Value, std::pair<Value, Type>> widenedFrom;
  /// The code behind each element of a tile.unpack.
  DenseMap<Value, Nibble> decodedFrom;
  /// The word and bit that each unpacked element came from, so that it can go back whole.
  DenseMap<Value, std::pair<Value, int64_t>> unpackedFrom;
};

/// What the patterns of one kernel have in common.
struct KernelState {
  KernelState(func::FuncOp source, thread::KernelOp entry)
      : source(source), entry(entry), schedule(tile::Schedule::of(source)), plan(source, entry) {}

  func::FuncOp source;
  thread::KernelOp entry;
  tile::Schedule schedule;
  LaunchPlan plan;
  /// The start of shared memory, as an address and as the address field of a wgmma descriptor.
  Value shared, sharedDescriptor;
  /// A frame holds for a block and for those nested in it.
  DenseMap<Block *, Frame> frames;
  /// By role and ring.
  DenseMap<std::pair<Operation *, Operation *>, Filling> fillings;
  /// See Site::getVariable.
  std::map<std::tuple<Operation *, Operation *, StringRef, int64_t>, Value> variables;
  /// The registers of each pipe.hold.
  DenseMap<Operation *, Registers> held;
  ElementOrigins origins;
  /// By a frame's lane and their bits. See PackedArithmetic::heldConstant.
  DenseMap<std::pair<Value, uint32_t>, Value> heldConstants;
  /// How many values thread.copy has salted so far.
  uint32_t salts = 0;
};

/// The registers of a pipe buffer.
struct Buffer {
  Int address;
  /// The address field of its wgmma descriptor.
  Int descriptor;
  /// Its slot, or 0 outside a ring.
  Int slot;

  operator Registers() const { return {address, descriptor, slot}; } // NOLINT
};

class Site : public Emitter {
public:
  Site(Operation *op, ArrayRef<ValueRange> operands, ConversionPatternRewriter &rewriter,
       KernelState &kernel);

  /// The registers of one of the operation's operands, or of any scalar.
  Registers get(Value value);
  Int getInt(Value value) { return integer(get(value).front()); }
  Buffer getBuffer(Value value);
  /// The registers of all the operands in turn.
  Registers getAllOperands();

  pipe::RoleOp getRole() const { return frame.role; }
  int64_t getTimelineLane() const { return frame.timelineLane; }
  Int cta() { return integer(frame.cta); }
  Int warp() { return integer(frame.warp); }
  Int lane() { return integer(frame.lane); }
  Int thread() { return warp() * pipe::kWarpThreads + lane(); }

  /// The distance in rank between neighbours along an axis of the cluster. The axis of `split_k`
  /// comes last.
  int64_t getClusterStride(int64_t axis) const;
  Int getClusterRank(int64_t axis);
  /// The rank in the cluster of the first CTA in this one's line along `axis`.
  Int getFirstInLine(int64_t axis);

  /// This role's variable of that name and index for `owner`. One of i32 or i1 starts at 0.
  Value getVariable(Operation *owner, StringRef name, Type type, int64_t index = 0);
  /// The role's place in a cycle of `length` buffers, and the parity of its round. Moves it on.
  std::pair<Int, Int> advance(Operation *owner, int64_t length);

  Int getAddress(pipe::SharedMemoryOpInterface owner);
  Int getBarrier(pipe::SharedMemoryOpInterface owner, Int index);
  /// The buffer that starts `slot` times `stride` bytes after `offset`.
  Buffer makeBuffer(int64_t offset, Int slot, int64_t stride);

  KernelState &kernel;

private:
  Operation *op;
  ArrayRef<ValueRange> operands;
  ConversionPatternRewriter &rewriter;
  Frame frame;
};

/// Collects lowering functions as conversion patterns.
class Patterns {
public:
  using Function = std::function<Registers(Operation *, Site &)>;
  using Predicate = bool (*)(Operation *);

  Patterns(RewritePatternSet &set, const TypeConverter &types, KernelState &kernel)
      : set(set), types(types), kernel(kernel) {}

  template <typename Op> void add(Registers (*lower)(Op, Site &)) {
    add(Op::getOperationName(),
        [=](Operation *op, Site &site) { return lower(cast<Op>(op), site); });
  }
  template <typename Op> void add(void (*lower)(Op, Site &)) {
    add(Op::getOperationName(), [=](Operation *op, Site &site) {
      lower(cast<Op>(op), site);
      return Registers();
    });
  }
  /// For a whole class of operations. It yields to any pattern of a higher benefit; those for a
  /// single operation have 2.
  void addWhere(Predicate applies, Function lower, unsigned benefit = 1);

private:
  void add(StringRef name, Function lower);

  RewritePatternSet &set;
  const TypeConverter &types;
  KernelState &kernel;
};

// Each is defined in the file of that name.
void addAtomicPatterns(Patterns &patterns);
void addClusterSumPatterns(Patterns &patterns);
void addCopyPatterns(Patterns &patterns);
void addDivisionPatterns(Patterns &patterns);
void addGatherPatterns(Patterns &patterns);
void addGlobalMemoryPatterns(Patterns &patterns);
void addLaunchPatterns(Patterns &patterns);
void addMmaPatterns(Patterns &patterns);
void addRingPatterns(Patterns &patterns);
void addScanPatterns(Patterns &patterns);
void addSharedMemoryPatterns(Patterns &patterns);
void addSortPatterns(Patterns &patterns);
void addTilePatterns(Patterns &patterns);
void addTimelinePatterns(Patterns &patterns);

} // namespace gemmc
