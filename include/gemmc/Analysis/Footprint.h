// How a kernel's shared memory and registers are shared out, and the limits on them. Planning and
// verifying use the same functions, so a choice is made knowing that it fits.
#pragma once

#include "dialects/Pipe/Pipe.h"
#include "gemmc/Target/Measurements.h"
#include "gemmc/Target/Target.h"

namespace gemmc {

using pipe::kBarrierBytes;
/// What ptxas needs beside the accumulators, or it serializes wgmma (C7512).
inline constexpr int64_t kSpareRegisters = 26;

/// Each of these reads the `tile.target` of the kernel that is, or holds, `op`.
Target getTarget(Operation *op);
const Measurements &getMeasurements(Operation *op);

/// The most that the kernel may take, given its target and `ctas_per_sm`.
int64_t getSharedMemoryLimit(func::FuncOp kernel);

/// Lays out a kernel's shared memory. A ring with no depth counts as one slot.
class SharedMemoryMap {
public:
  /// Memory that one operation owns, or that several use in turn.
  struct Allocation {
    SmallVector<pipe::SharedMemoryOpInterface, 1> owners;
    pipe::Footprint footprint;
    int64_t offset = 0, barrierOffset = 0;
  };

  explicit SharedMemoryMap(func::FuncOp kernel);

  /// Measures the owners again, as after a change of a ring's depth, and returns the total bytes.
  int64_t layOut();
  /// In order of their offsets.
  SmallVector<Allocation> getAllocations();
  /// Gives each owner its `place`.
  void record();

private:
  /// In program order.
  SmallVector<Allocation> allocations;
  SmallVector<size_t> order;
};

/// The bytes that the owners' places reach, where all have one.
std::optional<int64_t> getPlacedBytes(func::FuncOp kernel);

/// Whether some operation makes consumer warps wait for each other, which they can do only if all
/// of them run it.
bool syncsConsumerWarps(func::FuncOp kernel);

/// How a CTA's registers are shared out.
struct RegisterPlan {
  /// Warps that the CTA launches with.
  int64_t warps;
  int64_t consumer;
  int64_t producer;
  /// Whether the roles reallocate registers with setmaxnreg, which takes whole warpgroups.
  bool traded;

  /// What a producer that only issues copies usually needs for its address arithmetic.
  static constexpr int64_t kUsualProducer = 40;
  /// What a lone thread that feeds TMA can often do with.
  static constexpr int64_t kLeanProducer = 24;

  /// Reallocates only where the consumer cannot otherwise have `wanted`.
  static RegisterPlan get(const Target &target, const tile::Schedule &schedule,
                          int64_t producerWarps, int64_t wanted, int64_t producer = kUsualProducer);
};

/// The warps that a CTA of a kernel with roles launches with.
int64_t countWarps(func::FuncOp kernel);
/// The columns of each wgmma of `mma`, which has a tiling. One wgmma must fit in the registers that
/// a thread starts with, so where a converter's warps leave too few, the widest is cut in two.
int64_t getInstructionWidth(pipe::MmaStartOp mma);
/// The most registers that a thread of `role` can use.
int64_t getRegisterLimit(pipe::RoleOp role);
/// The changes that would leave the consumer more registers, as a sentence for its author.
std::string adviseOnRegisters(pipe::RoleOp consumer);
/// The schedule of a kernel with that of its work loop, before or after roles are split. With
/// `onlyRequests`, the author's part of it.
tile::Schedule getWholeSchedule(func::FuncOp kernel, bool onlyRequests = false);

} // namespace gemmc
