// A Hopper GPU: its description, its contexts and its pool of workspaces.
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

  /// Makes current the context in which work on `stream` runs, and restores the caller's on exit.
  ///
  /// A default stream belongs to the caller's current context, which may be a green one. Work that
  /// went to the primary context's default stream instead would overtake the caller's. The primary
  /// context serves when the caller has none of this device.
  class Scope {
  public:
    Scope(CudaDevice &device, cuda::Handle stream);
    /// Always enters the primary context.
    explicit Scope(CudaDevice &device);
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;
    ~Scope() { leave(); }

    bool isPrimary() const { return context == device.primaryContext; }
    /// Unlike a handle, it is never reused for a later context.
    uint64_t contextId() const;
    /// A green context has only some of the device's SMs.
    int32_t smCount() const;

    CudaDevice &device;

  private:
    void enter(cuda::Handle wanted);
    void leave();

    cuda::Handle callers = nullptr;
    cuda::Handle context = nullptr;
    bool pushed = false;
  };

  /// The peak rates that the driver reports, which on a MIG instance are that instance's.
  struct Rates {
    int32_t clockKilohertz;
    int64_t memoryBytesPerSecond;
    int32_t l2Bytes;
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
  Rates rates{};

private:
  CudaDevice(const cuda::Driver &driver, int32_t ordinal);
  cuda::Handle primary();

  int handle = 0;
  std::mutex creating;
  std::atomic<cuda::Handle> primaryContext = nullptr;
  std::atomic<cuda::Handle> pool = nullptr;
};

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_CUDADEVICE_H
