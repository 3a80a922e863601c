// The shared memory and registers that a kernel takes. Planning and verifying share these
// functions, so a choice is made knowing that it fits.
#pragma once

#include "dialects/Pipe/Pipe.h"
#include "gemmc/Target/Measurements.h"
#include "gemmc/Target/Target.h"

namespace gemmc {

inline constexpr int64_t kBarrierBytes = 8;
/// What ptxas needs beside the accumulators, or it serializes wgmma (C7512).
inline constexpr int64_t kSpareRegisters = 26;

/// Each of these reads the `tile.target` of the kernel that is, or holds, `op`.
Target getTarget(Operation *op);
const Measurements &getMeasurements(Operation *op);

/// The most that the kernel may take, given its target, `ctas_per_sm` and --max-shared-memory.
int64_t getSharedMemoryLimit(func::FuncOp kernel);

/// The shared memory that one operation owns.
struct Allocation {
  Operation *owner;
  int64_t bytes;
  int64_t alignment;
  /// Barriers are kept together after all buffers, so that they cause no padding.
  int64_t barriers;
  /// In the user's terms, for messages.
  std::string description;
  int64_t offset = 0;
  int64_t barrierOffset = 0;
};

/// Where everything lies in a kernel's shared memory. A ring with no depth counts as one slot.
struct SharedMemoryMap {
  explicit SharedMemoryMap(func::FuncOp kernel);
  const Allocation &at(Operation *owner) const;

  SmallVector<Allocation> allocations;
  int64_t bytes = 0;
};

/// One copy into each field that is filled by dsm. Each such field has a third barrier in every
/// slot, on which the CTA's own part lands.
SmallVector<pipe::CopyOp> getForwardedCopies(pipe::RingOp ring);
/// One slot's buffers and barriers.
int64_t getSlotBytes(pipe::RingOp ring);
/// Where a field's first buffer lies in its ring; the buffers of later slots follow it.
int64_t getFieldOffset(pipe::RingOp ring, int64_t field);
/// How many CTAs along `split_k` receive sums: all of them, or only the first.
int64_t getSumOwners(func::FuncOp kernel);

/// How a CTA's registers are shared out.
struct RegisterPlan {
  /// Warps that the CTA launches with.
  int64_t warps;
  int64_t consumer;
  int64_t producer;
  /// Whether the roles trade registers with setmaxnreg, which takes whole warpgroups.
  bool traded;

  /// What a producer that only issues copies usually needs for its address arithmetic.
  static constexpr int64_t kUsualProducer = 40;

  /// Trades only where the consumer cannot otherwise have `wanted`.
  static RegisterPlan get(const Target &target, const tile::Schedule &schedule,
                          int64_t producerWarps, int64_t wanted, int64_t producer = kUsualProducer);
};

/// What a consumer thread holds while MMAs run: their accumulators, and the sums carried round
/// them.
int64_t getAccumulatorRegisters(func::FuncOp kernel);

/// The registers that a tile or an MMA in flight takes in each thread, by its layout.
int64_t getRegisterCount(Type type);

} // namespace gemmc
