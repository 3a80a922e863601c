// A kernel's code on one GPU.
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
  CudaModule(CudaDevice &device, const Plan &plan, const std::string &ptx,
             const std::string &cubin);
  CudaModule(const CudaModule &) = delete;
  CudaModule &operator=(const CudaModule &) = delete;
  ~CudaModule();

  const Entry &entry(size_t launch) const { return entries[launch]; }

private:
  void compile(const Plan &plan, const std::string &ptx);
  Entry prepare(const Plan &plan, const LaunchSpec &spec) const;

  CudaDevice &device;
  cuda::Handle module = nullptr;
  std::vector<Entry> entries;
};

/// The driver takes a cubin without its size, and would read past the end of a truncated one.
bool isCompleteElf(std::string_view image);

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_CUDAMODULE_H
