// A kernel's code in one context of a GPU.
#ifndef GEMMC_RUNTIME_CUDAMODULE_H
#define GEMMC_RUNTIME_CUDAMODULE_H

#include "gemmc/Runtime/CudaDevice.h"
#include "gemmc/Runtime/Plan.h"

#include <string_view>
#include <vector>

namespace gemmc::runtime {

class CudaModule {
public:
  struct Entry {
    cuda::Handle function = nullptr;
    int clusterCapacity = 0;
  };

  /// Loads the cubin; or, with none that the driver takes, has the driver compile the PTX.
  CudaModule(const CudaDevice::Scope &scope, const Plan &plan, const std::string &ptx,
             const std::string &cubin);
  CudaModule(const CudaModule &) = delete;
  CudaModule &operator=(const CudaModule &) = delete;
  ~CudaModule();

  const Entry &entry(size_t launch) const { return entries[launch]; }

  /// Those of its context.
  const int32_t smCount;

private:
  void compile(const Plan &plan, const std::string &ptx);
  Entry prepare(const Plan &plan, const LaunchSpec &spec) const;

  CudaDevice &device;
  bool isInPrimaryContext;
  cuda::Handle module = nullptr;
  std::vector<Entry> entries;
};

/// The driver takes a cubin without its size, and would read past the end of a truncated one.
bool isCompleteElf(std::string_view image);

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_CUDAMODULE_H
