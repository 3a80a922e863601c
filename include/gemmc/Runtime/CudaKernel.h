// Runs a plan on a GPU.
#ifndef GEMMC_RUNTIME_CUDAKERNEL_H
#define GEMMC_RUNTIME_CUDAKERNEL_H

#include "gemmc/Runtime/CudaDevice.h"
#include "gemmc/Runtime/Plan.h"

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <span>

namespace gemmc::runtime {

class CudaModule;

class CudaKernel {
public:
  CudaKernel(const Plan &plan, const std::string &ptx, const std::string &cubin)
      : plan(plan), ptx(ptx), cubin(cubin) {}
  ~CudaKernel();

  const CudaModule &load(const CudaDevice::Scope &scope);
  void run(CudaDevice &device, std::span<const gemmc_argument> arguments,
           const gemmc_launch_options &options);

private:
  const Plan &plan;
  const std::string &ptx;
  const std::string &cubin;
  std::mutex loading;
  /// Owned, one for each primary context that the kernel has run in.
  std::array<std::atomic<CudaModule *>, CudaDevice::maxCount> modules{};
  /// Owned, for any other contexts, by their ids. Guarded by `loading`.
  std::map<uint64_t, std::atomic<CudaModule *>> others;
};

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_CUDAKERNEL_H
