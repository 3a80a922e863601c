#include "gemmc/Runtime/CudaDevice.h"

#include "gemmc/Runtime/Failure.h"

#include <algorithm>
#include <array>
#include <utility>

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
  rates.clockKilohertz = attribute(cuda::deviceClock);
  // Memory moves data on both edges of its clock.
  int64_t transfersPerSecond = int64_t{2000} * attribute(cuda::deviceMemoryClock);
  rates.memoryBytesPerSecond = transfersPerSecond * (attribute(cuda::deviceMemoryBusBits) / 8);
  rates.l2Bytes = attribute(cuda::deviceL2Bytes);
}

std::string CudaDevice::label() const { return concat("cuda:", ordinal, " (", info.name, ")"); }

void CudaDevice::failWith(cuda::Result result, const std::string &action) const {
  fail(GEMMC_ERROR_DEVICE, "cannot ", action, " on ", label(), ": ", driver.explain(result));
}

cuda::Handle CudaDevice::primary() {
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

CudaDevice::Scope::Scope(CudaDevice &device) : device(device) {
  device.check(device.driver.cuCtxGetCurrent(&callers), "read the current context");
  enter(device.primary());
}

CudaDevice::Scope::Scope(CudaDevice &device, cuda::Handle stream) : device(device) {
  const cuda::Driver &driver = device.driver;
  cuda::Handle primary = device.primary();
  device.check(driver.cuCtxGetCurrent(&callers), "read the current context");
  cuda::Handle owner = callers;
  if (!cuda::isDefaultStream(stream))
    device.check(driver.cuStreamGetCtx(stream, &owner), "find the stream's context");
  if (owner && owner != primary) {
    enter(owner);
    // Only the current context can be asked for its device.
    if (int found = 0; driver.cuCtxGetDevice(&found) == cuda::success && found == device.handle)
      return;
    leave();
  }
  enter(primary);
}

void CudaDevice::Scope::enter(cuda::Handle wanted) {
  context = wanted;
  if (wanted == callers)
    return;
  device.check(device.driver.cuCtxPushCurrent(wanted), "enter the context");
  pushed = true;
}

void CudaDevice::Scope::leave() {
  cuda::Handle popped = nullptr;
  if (std::exchange(pushed, false))
    device.driver.cuCtxPopCurrent(&popped);
}

uint64_t CudaDevice::Scope::contextId() const {
  unsigned long long id = 0;
  device.check(device.driver.cuCtxGetId(context, &id), "identify the context");
  return id;
}

int32_t CudaDevice::Scope::smCount() const {
  if (isPrimary() || !device.driver.cuCtxGetDevResource)
    return device.info.sm_count;
  cuda::SmResource resource{};
  device.check(device.driver.cuCtxGetDevResource(context, &resource, cuda::resourceSms),
               "count the context's SMs");
  return static_cast<int32_t>(resource.smCount);
}

CudaDevice::RelaxedCapture::RelaxedCapture(CudaDevice &device) : driver(device.driver) {
  // This fails only where there is no context yet, and so no capture to protect.
  driver.cuThreadExchangeStreamCaptureMode(&mode);
}

CudaDevice::RelaxedCapture::~RelaxedCapture() { driver.cuThreadExchangeStreamCaptureMode(&mode); }

} // namespace gemmc::runtime
