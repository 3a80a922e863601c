#include "gemmc/Runtime/CudaDevice.h"

#include "gemmc/Runtime/Failure.h"

#include <algorithm>
#include <array>

namespace gemmc::runtime {
namespace {

/// Freed workspaces up to this size stay in the pool, so that warm calls map no memory.
constexpr uint64_t retainedPoolBytes = uint64_t{256} << 20;

} // namespace

int32_t CudaDevice::count() {
  const cuda::Driver &driver = cuda::Driver::get();
  int count = 0;
  if (cuda::Result result = driver.cuDeviceGetCount(&count))
    fail(GEMMC_ERROR_DEVICE, "cannot count the GPUs: ", driver.explain(result));
  return std::min(count, maxCount);
}

CudaDevice &CudaDevice::get(int32_t ordinal) {
  static std::array<std::atomic<CudaDevice *>, maxCount> devices{};
  static std::mutex creating;
  const cuda::Driver &driver = cuda::Driver::get();
  if (ordinal < 0 || ordinal >= maxCount || (!devices[ordinal] && ordinal >= count()))
    fail(GEMMC_ERROR_DEVICE, "there is no cuda:", ordinal, "; the count of visible GPUs is ",
         count());
  return *getOrCreate(devices[ordinal], creating, [&] { return new CudaDevice(driver, ordinal); });
}

CudaDevice::CudaDevice(const cuda::Driver &driver, int32_t ordinal)
    : driver(driver), ordinal(ordinal) {
  const char *action = "query the device";
  check(driver.cuDeviceGet(&handle, ordinal), action);
  check(driver.cuDeviceGetName(info.name, sizeof(info.name) - 1, handle), action);
  auto attribute = [&](int which) {
    int value = 0;
    check(driver.cuDeviceGetAttribute(&value, which, handle), action);
    return value;
  };
  int major = attribute(cuda::deviceMajor), minor = attribute(cuda::deviceMinor);
  if (major != 9 || minor != 0)
    fail(GEMMC_ERROR_DEVICE, label(), " has compute capability ", major, ".", minor,
         "; gemmc needs a Hopper GPU of compute capability 9.0 (H100, H200, H800 or H20)");
  info.sm_count = attribute(cuda::deviceSmCount);
  info.shared_memory = attribute(cuda::deviceSharedMemory);
}

std::string CudaDevice::label() const { return concat("cuda:", ordinal, " (", info.name, ")"); }

void CudaDevice::failWith(cuda::Result result, const std::string &action) const {
  fail(GEMMC_ERROR_DEVICE, "cannot ", action, " on ", label(), ": ", driver.explain(result));
}

cuda::Handle CudaDevice::context() {
  return getOrCreate(primaryContext, creating, [&] {
    RelaxedCapture relaxed(*this);
    cuda::Handle retained = nullptr;
    check(driver.cuDevicePrimaryCtxRetain(&retained, handle), "create a context");
    return retained;
  });
}

cuda::Handle CudaDevice::memoryPool() {
  return getOrCreate(pool, creating, [&] {
    RelaxedCapture relaxed(*this);
    cuda::PoolProperties properties{.allocationType = cuda::allocationPinned,
                                    .locationType = cuda::locationDevice,
                                    .locationId = ordinal};
    cuda::Handle created = nullptr;
    uint64_t threshold = retainedPoolBytes;
    const char *action = "create a pool for workspaces";
    check(driver.cuMemPoolCreate(&created, &properties), action);
    check(driver.cuMemPoolSetAttribute(created, cuda::poolReleaseThreshold, &threshold), action);
    return created;
  });
}

CudaDevice::Scope::Scope(CudaDevice &device) : driver(device.driver) {
  cuda::Handle wanted = device.context(), current = nullptr;
  device.check(driver.cuCtxGetCurrent(&current), "read the current context");
  if (current == wanted)
    return;
  device.check(driver.cuCtxPushCurrent(wanted), "enter the context");
  pushed = true;
}

CudaDevice::Scope::~Scope() {
  cuda::Handle popped = nullptr;
  if (pushed)
    driver.cuCtxPopCurrent(&popped);
}

CudaDevice::RelaxedCapture::RelaxedCapture(CudaDevice &device) : driver(device.driver) {
  // This fails only where there is no context yet, and so no capture to protect.
  driver.cuThreadExchangeStreamCaptureMode(&mode);
}

CudaDevice::RelaxedCapture::~RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode); }

} // namespace gemmc::runtime
