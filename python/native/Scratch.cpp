#include "Scratch.h"

#include "Hooks.h"

#include "gemmc/Runtime/CudaDevice.h"
#include "gemmc/Runtime/Failure.h"

namespace gemmc::python {

using runtime::CudaDevice;

Scratch::Scratch(int32_t ordinal, size_t bytes, void *stream, Reference streamOwner)
    : ordinal(ordinal), stream(stream), streamOwner(std::move(streamOwner)) {
  try {
    CudaDevice &device = CudaDevice::get(ordinal);
    CudaDevice::Scope scope(device, stream);
    CudaDevice::RelaxedCapture relaxed(device);
    if (auto result =
            device.driver.cuMemAllocFromPoolAsync(&start, bytes, device.memoryPool(), stream))
      device.failWith(result, runtime::concat("allocate ", bytes, " bytes of scratch memory"));
  } catch (const runtime::Failure &failure) {
    raise(errorFor(failure.status), "%s", failure.what());
  }
}

Scratch::~Scratch() {
  try {
    CudaDevice &device = CudaDevice::get(ordinal);
    CudaDevice::Scope scope(device, stream);
    CudaDevice::RelaxedCapture relaxed(device);
    device.driver.cuMemFreeAsync(start, stream);
  } catch (const runtime::Failure &) {
    // The context is gone, or this is a forked child, so there is nothing to give back.
    return;
  }
}

} // namespace gemmc::python
