// What a call needs from a device. The GPU and the emulator each implement it.
#ifndef GEMMC_RUNTIME_QUEUE_H
#define GEMMC_RUNTIME_QUEUE_H

#include "gemmc/Runtime/Plan.h"

#include <array>
#include <cstddef>
#include <span>

namespace gemmc::runtime {

constexpr size_t workspaceAlignment = 256;

/// A tensor map's recipe with its expressions evaluated.
struct TensorMap {
  const TensorMapRecipe &recipe;
  uint64_t address = 0;
  std::array<uint64_t, maxTensorMapRank> sizes{};
  std::array<uint64_t, maxTensorMapRank - 1> strides{};
};

/// Lives for one call, and does its work in order.
class Queue {
public:
  Queue() = default;
  Queue(const Queue &) = delete;
  Queue &operator=(const Queue &) = delete;
  virtual ~Queue() = default;

  virtual int64_t smCount() const = 0;
  /// How many clusters of a launch the whole device can hold at once.
  virtual int64_t clusterCapacity(size_t launch) const = 0;
  /// Memory aligned to 256 bytes, which lasts until this queue's launches end.
  virtual uint64_t allocate(uint64_t bytes, bool zeroed) = 0;
  /// Hears of a workspace that lies in the caller's memory.
  virtual void borrow(void * /*memory*/, uint64_t /*bytes*/) {}
  /// Writes the descriptor, or returns why it cannot be made.
  virtual std::optional<std::string> encode(const TensorMap &map, std::byte *descriptor) = 0;
  /// `parameters` is the buffer that `Parameter::offset` indexes.
  virtual void launch(size_t launch, uint32_t grid, std::byte *parameters) = 0;
};

/// Runs a plan on checked arguments. Whatever refuses the call does so before the first launch.
void runPlan(const Plan &plan, std::span<const gemmc_argument> arguments,
             const gemmc_launch_options &options, Queue &queue);

/// How much of the caller's memory serves all the workspaces that need not be zeroed.
uint64_t measureWorkspaces(const Plan &plan, std::span<const gemmc_argument> arguments);

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_QUEUE_H
