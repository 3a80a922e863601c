#include "gemmc/gemmc.h"

#include "gemmc/Runtime/Arguments.h"
#include "gemmc/Runtime/CudaKernel.h"
#include "gemmc/Runtime/CudaModule.h"
#include "gemmc/Runtime/EmulatedKernel.h"
#include "gemmc/Runtime/Failure.h"
#include "gemmc/Runtime/Queue.h"

#include <algorithm>
#include <cstring>

using namespace gemmc::runtime;

struct gemmc_kernel {
  Plan plan;
  std::string ptx;
  std::string cubin;
  CudaKernel onGpu{plan, ptx, cubin};
  EmulatedKernel emulated{plan, ptx};
};

namespace {

/// The size of the first version of the options, which callers built against it will always pass.
constexpr size_t oldestOptionsSize = 32;
static_assert(sizeof(gemmc_launch_options) >= oldestOptionsSize);

thread_local std::string lastError;

template <typename Body> gemmc_status guarded(Body body) {
  try {
    body();
    return GEMMC_OK;
  } catch (const Failure &failure) {
    lastError = failure.what();
    return failure.status;
  } catch (const std::exception &error) {
    lastError = error.what();
    return GEMMC_ERROR_HOST;
  }
}

template <typename T> T &required(T *pointer, const char *name) {
  if (!pointer)
    refuse("`", name, "` must not be null");
  return *pointer;
}

gemmc_launch_options readOptions(const gemmc_launch_options *given) {
  gemmc_launch_options options{};
  if (!given)
    return options;
  if (given->size < oldestOptionsSize || given->size > sizeof(options))
    refuse("`options.size` is ", given->size,
           "; set it to sizeof(gemmc_launch_options), with a "
           "runtime at least as new as its header");
  std::memcpy(&options, given, given->size);
  if (options.sm_limit < 0)
    refuse("`options.sm_limit` must not be negative");
  return options;
}

} // namespace

int32_t gemmc_api_version() { return GEMMC_API_VERSION; }

const char *gemmc_last_error() { return lastError.c_str(); }

gemmc_status gemmc_device_count(int32_t *count) {
  return guarded([&] { required(count, "count") = CudaDevice::count(); });
}

gemmc_status gemmc_device_query(int32_t device, gemmc_device_info *info) {
  return guarded([&] { required(info, "info") = CudaDevice::get(device).info; });
}

gemmc_status gemmc_kernel_create(const char *plan, const char *ptx, const void *cubin,
                                 size_t cubin_bytes, gemmc_kernel **kernel) {
  return guarded([&] {
    required(kernel, "kernel") = nullptr;
    required(plan, "plan");
    std::string_view image(static_cast<const char *>(cubin), cubin ? cubin_bytes : 0);
    if (!cubin && !(ptx && *ptx))
      refuse("a kernel needs `ptx` or `cubin`");
    if (cubin && !isCompleteElf(image))
      fail(GEMMC_ERROR_KERNEL, "the cubin is truncated, or is not a cubin");
    *kernel = new gemmc_kernel{readPlan(plan), ptx ? ptx : "", std::string(image)};
  });
}

gemmc_status gemmc_kernel_load(gemmc_kernel *kernel, int32_t device) {
  return guarded([&] {
    if (device == GEMMC_HOST)
      required(kernel, "kernel").emulated.load();
    else
      required(kernel, "kernel").onGpu.load(CudaDevice::Scope(CudaDevice::get(device), nullptr));
  });
}

void gemmc_kernel_destroy(gemmc_kernel *kernel) { delete kernel; }

gemmc_status gemmc_workspace_bytes(gemmc_kernel *kernel, const gemmc_argument *arguments,
                                   size_t count, size_t *bytes) {
  return guarded([&] {
    const Plan &plan = required(kernel, "kernel").plan;
    std::span all(count ? &required(arguments, "arguments") : nullptr, count);
    checkArguments(plan, all);
    required(bytes, "bytes") = measureWorkspaces(plan, all);
  });
}

gemmc_status gemmc_launch(gemmc_kernel *kernel, const gemmc_argument *arguments, size_t count,
                          const gemmc_launch_options *options) {
  return guarded([&] {
    const Plan &plan = required(kernel, "kernel").plan;
    std::span all(count ? &required(arguments, "arguments") : nullptr, count);
    gemmc_launch_options settings = readOptions(options);
    int32_t device = checkArguments(plan, all);
    if (device != GEMMC_HOST)
      return kernel->onGpu.run(CudaDevice::get(device), all, settings);
    if (settings.emulator_sms <= 0)
      refuse("`", std::ranges::find_if(plan.arguments, &ArgumentSpec::isTensor)->name,
             "` is on the CPU; move it to a GPU, or call inside `with gemmc.emulate():` (from C, "
             "set `options.emulator_sms`)");
    kernel->emulated.run(all, settings);
  });
}
