#include "gemmc/Runtime/CudaDriver.h"

#include "gemmc/Runtime/Failure.h"

#include <atomic>
#include <dlfcn.h>
#include <pthread.h>

namespace gemmc::runtime::cuda {
namespace {

constexpr const char *requirement = "gemmc needs a Hopper GPU (H100, H200, H800 or H20)";

std::atomic<bool> forked = false;

template <typename Function> void resolve(void *library, const char *symbol, Function *&function) {
  function = reinterpret_cast<Function *>(dlsym(library, symbol));
  if (!function)
    fail(GEMMC_ERROR_DEVICE, "the NVIDIA driver is too old: it has no ", symbol, "; ", requirement,
         " and a driver for CUDA 12 or later");
}

Driver open() {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library)
    fail(GEMMC_ERROR_DEVICE, "no NVIDIA driver was found (", dlerror(), "); ", requirement,
         " and its driver");
  Driver driver;
#define GEMMC_RESOLVE(name, symbol, ...) resolve(library, #symbol, driver.name);
  GEMMC_CUDA_FUNCTIONS(GEMMC_RESOLVE)
#undef GEMMC_RESOLVE
#define GEMMC_FIND(name, symbol, ...)                                                              \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, #symbol));
  GEMMC_CUDA_GREEN_FUNCTIONS(GEMMC_FIND)
#undef GEMMC_FIND
  if (Result result = driver.cuInit(0))
    fail(GEMMC_ERROR_DEVICE, "the NVIDIA driver cannot start: ", driver.explain(result), "; ",
         requirement);
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return driver;
}

} // namespace

const Driver &Driver::get() {
  if (forked.load(std::memory_order_relaxed))
    fail(GEMMC_ERROR_DEVICE, "CUDA cannot be used in a process forked after it started; fork "
                             "before the first GPU call, or use the \"spawn\" start method");
  static const Driver driver = open();
  return driver;
}

std::string Driver::explain(Result result) const {
  const char *text = nullptr;
  cuGetErrorString(result, &text);
  return concat(text ? text : "unknown error", " (CUDA error ", result, ")");
}

} // namespace gemmc::runtime::cuda
