// A Hopper GPU: its description, its primary context and its pool of workspaces.
#ifndef GEMMC_RUNTIME_CUDADEVICE_H
#define GEMMC_RUNTIME_CUDADEVICE_H

#include "gemmc/Runtime/CudaDriver.h"
#include "gemmc/gemmc.h"

#include <atomic>
#include <mutex>
#include <string>

namespace gemmc::runtime {

/// Returns what `slot` holds, after filling it if this is the first call to succeed.
template <typename T, typename Create>
T *getOrCreate(std::atomic<T *> &slot, std::mutex &mutex, Create create) {
  if (T *existing = slot.load(std::memory_order_acquire))
    return existing;
  std::lock_guard lock(mutex);
  if (!slot.load())
    slot = create();
  return slot;
}

class CudaDevice {
public:
  static constexpr int32_t maxCount = 64;

  static int32_t count();
  /// Fails unless the GPU exists and is a Hopper. Devices live as long as the process.
  static CudaDevice &get(int32_t ordinal);

  /// Makes the device's primary context current, and restores the caller's on exit.
  class Scope {
  public:
    explicit Scope(CudaDevice &device);
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;
    ~Scope();

  private:
    const cuda::Driver &driver;
    bool pushed = false;
  };

  /// Lets this thread load code and allocate while any stream is being captured into a graph.
  class RelaxedCapture {
  public:
    explicit RelaxedCapture(CudaDevice &device);
    RelaxedCapture(const RelaxedCapture &) = delete;
    RelaxedCapture &operator=(const RelaxedCapture &) = delete;
    ~RelaxedCapture();

  private:
    const cuda::Driver &driver;
    int mode = cuda::streamCaptureModeRelaxed;
  };

  cuda::Handle memoryPool();
  /// Such as "cuda:0 (NVIDIA H200)".
  std::string label() const;
  /// Fails with the driver's words if `result` is an error.
  void check(cuda::Result result, const char *action) const {
    if (result != cuda::success)
      failWith(result, action);
  }
  [[noreturn]] void failWith(cuda::Result result, const std::string &action) const;

  const cuda::Driver &driver;
  const int32_t ordinal;
  gemmc_device_info info{};

private:
  CudaDevice(const cuda::Driver &driver, int32_t ordinal);
  cuda::Handle context();

  int handle = 0;
  std::mutex creating;
  std::atomic<cuda::Handle> primaryContext = nullptr;
  std::atomic<cuda::Handle> pool = nullptr;
};

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_CUDADEVICE_H
