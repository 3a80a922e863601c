// Runs a plan on the CPU emulator.
#ifndef GEMMC_RUNTIME_EMULATEDKERNEL_H
#define GEMMC_RUNTIME_EMULATEDKERNEL_H

#include "gemmc/Runtime/Plan.h"

#include <atomic>
#include <span>

namespace gemmc::emulator {
class Program;
} // namespace gemmc::emulator

namespace gemmc::runtime {

class EmulatedKernel {
public:
  EmulatedKernel(const Plan &plan, const std::string &ptx) : plan(plan), ptx(ptx) {}
  ~EmulatedKernel();

  const emulator::Program &load();
  void run(std::span<const gemmc_argument> arguments, const gemmc_launch_options &options);

private:
  const Plan &plan;
  const std::string &ptx;
  /// Owned. Published without a lock, which a fork could leave held.
  std::atomic<emulator::Program *> program = nullptr;
};

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_EMULATEDKERNEL_H
