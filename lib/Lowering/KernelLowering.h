// Writes one pipe kernel as the code of a single thread.
//
// Lowering chooses nothing. It walks the verified kernel once and gives each value its Registers:
// one for a scalar or a slot, one per element for a tile, and for a buffer its address and the
// address field of its wgmma descriptor.
#pragma once

#include "Arithmetic.h"
#include "LaunchPlan.h"

#include "gemmc/Analysis/Footprint.h"

namespace gemmc {

/// A place in a ring or other cycle of buffers, which LLVM keeps in registers.
struct Cursor {
  Value index, parity;
};

/// Variables that hold the registers of the last MMA that started from zero, for the next to reuse.
struct SpareSum {
  Registers variables;
  /// The MMA that is using them, if any.
  Operation *user = nullptr;
};

/// An address in a view, and whether it lies inside.
struct GlobalPlace {
  Int address, inside;
};

/// An index tile that each warp of a producer holds: element `e` is in register `e / 32` of lane
/// `e % 32`.
struct HeldIndex {
  Value tile;
  Registers elements;
};

class KernelLowering {
public:
  KernelLowering(func::FuncOp kernel, LLVM::LLVMFuncOp entry, LLVM::GlobalOp sharedMemory);
  /// Returns the launch plan.
  FailureOr<std::string> run();

private:
  // Kernel.cpp: the prologue, roles and control flow.
  void initializeBarriers();
  void lowerRoles();
  void enterSide(pipe::RoleOp first);
  void lowerRole(pipe::RoleOp op);
  void lowerBlock(Block &block);
  void lowerOperation(Operation *op);
  void lower(scf::ForOp op);
  void lower(scf::IfOp op);
  void lower(pipe::GridWaitOp op);
  Registers flatten(ValueRange values);
  void defineAll(ValueRange values, ValueRange flat);
  Registers get(Value value);
  Int getInt(Value value) { return gpu.integer(get(value).front()); }
  void define(Value value, Registers registers) { lowered[value] = std::move(registers); }
  Int getClusterRank(int64_t axis);
  /// The distance in rank between neighbours along an axis of the cluster.
  int64_t getClusterStride(int64_t axis) const;
  /// The rank in the cluster of the first CTA in this one's line along `axis`.
  Int getFirstPeer(int64_t axis);
  /// A variable of the whole kernel, which LLVM keeps in a register. It starts at 0 if `zeroed`.
  Value makeVariable(Type type, bool zeroed);
  /// Returns the cursor's index and parity, and moves it on.
  std::pair<Int, Int> advance(Operation *owner, int64_t length);

  // Tiles.cpp: work within registers.
  void lowerElementwise(Operation *op);
  void lowerRearrangement(Operation *op);
  void lower(tile::IotaOp op);
  void lower(pipe::WarpReduceOp op);
  /// The part of a coordinate along `dim` that a thread's number gives, over some of its digits.
  Int getThreadPart(ArrayRef<pipe::Digit> digits, Int warpNumber, Int laneNumber);
  Int getThreadPart(const pipe::Layout &layout, int64_t dim) {
    return getThreadPart(layout.getDigits(dim), gpu.integer(warp), gpu.integer(lane));
  }
  /// Whether this thread is the first of those that hold the same elements, which alone writes
  /// them.
  Int holdsFirstCopy(const pipe::Layout &layout);
  /// Splits (start + coordinate) / block into a thread's part and the granule to which a register's
  /// part can be rounded down, so that elements of one block share a load.
  std::pair<Int, int64_t> getBlockedStart(const pipe::Layout &layout, int64_t dim, Int start,
                                          int64_t divisor, int64_t block);

  // GlobalMemory.cpp: loads and stores by threads.
  Int getSize(Value view, int64_t dim);
  /// Of the element at `starts` + `offsets`.
  GlobalPlace locate(const tile::Access &access, ArrayRef<Int> starts, ArrayRef<int64_t> offsets);
  void forEachGlobalRun(const tile::Access &access, const pipe::Layout &layout,
                        function_ref<void(ArrayRef<int64_t>, const GlobalPlace &)> visit);
  /// Before an update in place, lets every thread load the elements that another will overwrite.
  void waitForReaders(Value view, Value stored);
  void lower(tile::LoadOp op);
  void lower(tile::StoreOp op);

  // Gathers.cpp: one element of a tile that has no layout.
  Value computeAt(Value value, ArrayRef<Int> place);
  /// In the view, of the tile's element at `place`.
  SmallVector<Int> getCoordinatesAt(const tile::Access &access, ArrayRef<Int> place);
  SmallVector<Int> getCoordinatesAt(const tile::Access &access, ArrayRef<Int> starts,
                                    ArrayRef<Int> place);
  Value loadElement(const tile::Access &access, ArrayRef<Int> place);
  /// Computes, before `loop`, the indices by which its copies gather on every trip.
  void holdIndices(scf::ForOp loop);
  /// Null unless `tile` is held, and the lanes of a copy into `buffer` can fetch from it together.
  const HeldIndex *findHeld(Value tile, pipe::BufferType buffer) const;
  /// Needs the whole warp.
  Int fetchHeld(const HeldIndex &held, ArrayRef<Int> place);

  // SharedMemory.cpp: between registers and buffers.
  /// The buffer that starts `index` times `stride` bytes after `offset`.
  Registers getBuffer(int64_t offset, Int index, int64_t stride);
  Int getAddress(Operation *owner) { return gpu.integer(shared) + memory.at(owner).offset; }
  Int getBarrier(Operation *owner, Int index);
  void writeTile(Value tile, pipe::BufferType buffer, Int address, Int warpInTeam);
  bool writeMatrices(Value tile, pipe::BufferType buffer, Int address, Int warpInTeam);
  void lower(pipe::ReadOp op);
  void lower(pipe::ShareOp op);
  void syncTeam(int64_t warps);
  Value getLoadWitness(Operation *owner);
  /// Loads from the memory of `owner`, and notes the load for getLaneAfterLoads.
  Registers loadShared(Operation *owner, Value address, int64_t bytes);
  /// This thread's lane, as a value that is not known until its loads from `owner` have returned.
  Int getLaneAfterLoads(Operation *owner);

  // Copies.cpp: between buffers and views.
  using VectorVisitor = function_ref<void(Int, const GlobalPlace &, ArrayRef<Int>)>;
  void forEachVector(const tile::Access &access, ArrayRef<Int> origin, pipe::BufferType buffer,
                     int64_t width, Int number, int64_t threads, VectorVisitor visit);
  void forEachBox(const tile::Access &access, ArrayRef<Int> starts, pipe::BufferType buffer,
                  Value map, std::optional<uint64_t> axis,
                  function_ref<void(Int, ValueRange)> visit);
  SmallVector<Int> getIndices(const tile::Access &access);
  void copyByThreads(pipe::CopyOp op);
  void lower(pipe::CopyOp op);
  void lower(pipe::PrefetchOp op);
  void lower(pipe::StagedStoreOp op);

  // Rings.cpp: barriers.
  void initialize(const Allocation &allocation);
  Int getFullBarrier(pipe::RingOp ring, Int slot) { return getBarrier(ring, slot); }
  Int getEmptyBarrier(pipe::RingOp ring, Int slot) {
    return getBarrier(ring, slot + int64_t(*ring.getDepth()));
  }
  void lower(pipe::AcquireOp op);
  void lower(pipe::PublishOp op);
  void lower(pipe::WaitOp op);
  void lower(pipe::ReleaseOp op);
  void lower(pipe::DrainOp op);
  void lower(pipe::FieldOp op);

  // Forwarding.cpp: dsm copies, which a role's second warp passes on.
  /// The bytes of a slot that this role loads for its peers too; 0 if it has no dsm copy there.
  int64_t getForwardedBytes(pipe::RingOp ring);
  Int getLandingBarrier(pipe::RingOp ring, int64_t place, Int slot) {
    return getBarrier(ring, slot + (2 + place) * int64_t(*ring.getDepth()));
  }
  /// Announces this CTA's part of a dsm copy, and returns the barrier that it is to land on.
  Int expectLanding(pipe::CopyOp op);
  void forward(pipe::CopyOp op);
  /// Lowers what the forwarding warp does differently; false for any other operation.
  bool lowerInForwarder(Operation *op);

  // ClusterSum.cpp
  Int getSumOwner();
  void lower(pipe::OwnsSumOp op);
  void lower(pipe::ClusterSumOp op);

  // Timeline.cpp: the log of each role's events, under the schedule's `timeline`.
  LogicalResult checkTimeline();
  void startTimeline();
  void endTimeline();
  /// Runs `lowerIt` between the records of `op`'s start and end, if it is an event.
  void recordAround(Operation *op, function_ref<void()> lowerIt);
  void writeRecord(Int position, Value record, Value when);

  // Mmas.cpp
  Registers takeSpareSum(pipe::MmaStartOp op, size_t count);
  void lower(pipe::MmaStartOp op);
  void lower(pipe::MmaAwaitOp op);
  void lower(pipe::MmaRetireOp op);

  func::FuncOp kernel;
  LLVM::LLVMFuncOp entry;
  LLVM::GlobalOp sharedMemory;
  tile::Schedule schedule;
  SharedMemoryMap memory;
  LaunchPlan plan;
  Gpu gpu;
  Arithmetic arithmetic{gpu};

  DenseMap<Value, Registers> lowered;
  /// The current role, its cursors, and this thread's warp and lane within it.
  pipe::RoleOp role;
  DenseMap<Operation *, Cursor> cursors;
  SmallVector<HeldIndex> heldIndices;
  bool isForwarder = false;
  /// For each field that is forwarded, a variable with the parity of each slot's next landing.
  DenseMap<Operation *, Value> landingParities;
  SmallVector<SpareSum> spareSums;
  /// For each owner of shared memory, a variable that depends on the loads from it.
  DenseMap<Operation *, Value> loadWitnesses;
  Value cta, warp, lane;
  /// The current role's first lane of the timeline, and a variable with its next record.
  int64_t firstLogLane = 0;
  Value logPosition;
  /// The start of shared memory, as an address and as a descriptor's address field.
  Value shared, sharedDescriptor;
};

/// The byte offset in `buffer` of the element at these coordinates.
Int getBufferOffset(Gpu &gpu, pipe::BufferType buffer, ArrayRef<Int> coordinates);

/// Groups a layout's registers into runs of `width` neighbours along `dim`.
void forEachRun(
    const pipe::Layout &layout, int64_t dim, int64_t width,
    function_ref<void(ArrayRef<int64_t> registers, const pipe::Coordinates &first)> visit);

inline Registers pick(const Registers &registers, ArrayRef<int64_t> indices) {
  return llvm::map_to_vector(indices, [&](int64_t index) { return registers[index]; });
}

} // namespace gemmc
