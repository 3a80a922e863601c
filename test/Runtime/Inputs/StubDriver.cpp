// A libcuda.so.1 that runs nothing and prints each call that matters as a line of JSON.
//   STUB_GPUS        "name:major:minor:SMs" for each GPU, with commas between; empty for none
//   STUB_RATES       "clock in kHz:memory clock in kHz:bus in bits:L2 in bytes" of every GPU
//   STUB_VERSION     what cuDriverGetVersion gives
//   STUB_PARAMETERS  the sizes of a launch's parameters, with commas between
//   STUB_CLUSTERS    what cuOccupancyMaxActiveClusters gives
//   STUB_JIT_LOG     what compiling PTX logs
//   STUB_FAIL        "cubin", "ptx", "allocate" or "launch", to make that fail
#include "gemmc/Runtime/CudaDriver.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

using namespace gemmc::runtime::cuda;

namespace {

constexpr Result invalidValue = 1, outOfMemory = 2, noDevice = 100, invalidContext = 201,
                 launchFailed = 719;

std::string setting(const char *name, const char *fallback = "") {
  const char *value = std::getenv(name);
  return value ? value : fallback;
}

std::vector<std::string> split(const std::string &text, char separator) {
  std::vector<std::string> parts;
  for (size_t start = 0; start < text.size(); start += parts.back().size() + 1)
    parts.push_back(text.substr(start, text.find(separator, start) - start));
  return parts;
}

std::vector<std::string> gpus() {
  return split(setting("STUB_GPUS", "NVIDIA H100 80GB HBM3:9:0:132"), ',');
}
std::string gpuField(int device, int field) { return split(gpus().at(device), ':').at(field); }
bool shouldFail(const char *what) { return setting("STUB_FAIL") == what; }

// A primary context is its device's ordinal plus one. A green context adds 1000 for each of its
// SMs, so a test can make one up. A module or function is the context that it was loaded in, and a
// pool is its device's primary context. A stream above 1000 is its context; others are of the first
// GPU.
thread_local std::vector<Handle> contexts;
Handle current() { return contexts.empty() ? nullptr : contexts.back(); }
long number(const void *handle) { return reinterpret_cast<intptr_t>(handle); }
int deviceOf(Handle context) { return static_cast<int>(number(context) % 1000 - 1); }

template <typename T> std::string list(const T *values, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i)
    text += (i ? ", " : "") + std::to_string(values[i]);
  return "[" + text + "]";
}

template <typename... Values> void report(const char *call, const char *format, Values... values) {
  flockfile(stdout);
  std::printf(R"({"call": "%s", "device": %d, "context": %ld)", call, deviceOf(current()),
              number(current()));
  std::printf(format, values..., "");
  std::puts("}");
  std::fflush(stdout);
  funlockfile(stdout);
}

} // namespace

extern "C" {

Result cuInit(unsigned) { return gpus().empty() ? noDevice : success; }

Result cuDriverGetVersion(int *version) {
  *version = std::stoi(setting("STUB_VERSION", "13000"));
  return success;
}

Result cuGetErrorString(Result result, const char **text) {
  *text = result == noDevice ? "no CUDA-capable device is detected" : "stub failure";
  return success;
}

Result cuDeviceGetCount(int *count) {
  *count = static_cast<int>(gpus().size());
  return success;
}

Result cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return success;
}

Result cuDeviceGetName(char *name, int bytes, int device) {
  std::snprintf(name, bytes, "%s", gpuField(device, 0).c_str());
  return success;
}

Result cuDeviceGetAttribute(int *value, int attribute, int device) {
  constexpr std::array rates{deviceClock, deviceMemoryClock, deviceMemoryBusBits, deviceL2Bytes};
  if (size_t rate = std::ranges::find(rates, attribute) - rates.begin(); rate < rates.size()) {
    *value = std::stoi(split(setting("STUB_RATES", "1980000:2619000:5120:52428800"), ':').at(rate));
    return success;
  }
  int field = attribute == deviceMajor ? 1 : attribute == deviceMinor ? 2 : 3;
  *value = attribute == deviceSharedMemory ? 232448 : std::stoi(gpuField(device, field));
  return success;
}

Result cuDevicePrimaryCtxRetain(Handle *context, int device) {
  *context = reinterpret_cast<Handle>(intptr_t{device} + 1);
  return success;
}

Result cuCtxGetCurrent(Handle *context) {
  *context = current();
  return success;
}

Result cuCtxGetDevice(int *device) {
  *device = deviceOf(current());
  return current() ? success : invalidContext;
}

Result cuCtxGetId(Handle context, unsigned long long *id) {
  *id = number(context);
  return success;
}

Result cuCtxGetDevResource(Handle context, SmResource *resource, int) {
  resource->smCount = number(context) / 1000;
  return success;
}

Result cuStreamGetCtx(Handle stream, Handle *context) {
  if (number(stream) <= 1000)
    return cuDevicePrimaryCtxRetain(context, 0);
  *context = stream;
  return success;
}

Result cuCtxPushCurrent_v2(Handle context) {
  contexts.push_back(context);
  return success;
}

Result cuCtxPopCurrent_v2(Handle *context) {
  *context = current();
  contexts.pop_back();
  return success;
}

Result cuThreadExchangeStreamCaptureMode(int *mode) {
  thread_local int currentMode = 0;
  std::swap(*mode, currentMode);
  return success;
}

Result cuModuleLoadDataEx(Handle *module, const void *image, unsigned count, int *options,
                          void **values) {
  const char *format = *static_cast<const char *>(image) == '\177' ? "cubin" : "ptx";
  report("load", R"(, "format": "%s")", format);
  for (unsigned i = 0; i + 1 < count; ++i)
    if (options[i] == (shouldFail("ptx") ? jitErrorLog : jitInfoLog))
      std::snprintf(static_cast<char *>(values[i]), number(values[i + 1]), "%s",
                    setting("STUB_JIT_LOG").c_str());
  if (shouldFail(format))
    return shouldFail("ptx") ? errorInvalidPtx : errorInvalidImage;
  *module = current();
  return current() ? success : invalidContext;
}

Result cuModuleUnload(Handle module) { return module == current() ? success : invalidContext; }

Result cuModuleGetFunction(Handle *function, Handle module, const char *name) {
  *function = module;
  return std::strcmp(name, "missing") == 0 ? errorNotFound : success;
}

Result cuFuncSetAttribute(Handle, int attribute, int value) {
  report(attribute == functionDynamicSharedMemory ? "reserve"
         : attribute == functionCarveout          ? "carve_out"
                                                  : "allow_large_clusters",
         R"(, "value": %d)", value);
  return success;
}

Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, Handle, int, size_t sharedMemory) {
  report("occupancy", "%s");
  *count = static_cast<int>(233472 / (sharedMemory + 1024));
  return success;
}

Result cuOccupancyMaxActiveClusters(int *count, Handle, const LaunchConfig *config) {
  report("occupancy", "%s");
  *count = std::stoi(setting("STUB_CLUSTERS", "66"));
  return config->grid[0] % config->attributes[0].value[0] ? invalidValue : success;
}

Result cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, void *address,
                              const uint64_t *sizes, const uint64_t *strides, const uint32_t *box,
                              const uint32_t *, int, int swizzle, int promotion, int) {
  bool valid = number(map) % 64 == 0 && number(address) % 16 == 0 && address && sizes[0];
  for (uint32_t d = 1; d < rank; ++d)
    valid &= sizes[d] && strides[d - 1] % 16 == 0;
  if (!valid)
    return invalidValue;
  std::memset(map, 0x7E, 128);
  report(
      "encode",
      R"(, "type": %d, "address": %ld, "sizes": %s, "strides": %s, "box": %s, "swizzle": %d, "promotion": %d)",
      type, number(address), list(sizes, rank).c_str(), list(strides, rank - 1).c_str(),
      list(box, rank).c_str(), swizzle, promotion);
  return success;
}

Result cuLaunchKernelEx(const LaunchConfig *config, Handle function, void **parameters, void **) {
  if (function != current())
    return invalidContext;
  if (shouldFail("launch"))
    return launchFailed;
  unsigned cluster = 1, dependent = 0;
  for (unsigned i = 0; i < config->attributeCount; ++i)
    (config->attributes[i].id == launchCluster ? cluster : dependent) =
        config->attributes[i].value[0];
  std::vector<unsigned char> bytes;
  for (const std::string &size : split(setting("STUB_PARAMETERS"), ',')) {
    auto *first = static_cast<unsigned char *>(*parameters++);
    bytes.insert(bytes.end(), first, first + std::stoi(size));
  }
  report(
      "launch",
      R"(, "grid": %u, "threads": %u, "shared_memory": %u, "stream": %ld, "cluster": %u, "dependent": %u, "parameters": %s)",
      config->grid[0], config->block[0], config->sharedMemory, number(config->stream), cluster,
      dependent, list(bytes.data(), bytes.size()).c_str());
  return success;
}

Result cuMemPoolCreate(Handle *pool, const PoolProperties *properties) {
  *pool = reinterpret_cast<Handle>(intptr_t{properties->locationId} + 1);
  return success;
}

Result cuMemPoolSetAttribute(Handle, int, void *) { return success; }

Result cuMemAllocFromPoolAsync(uint64_t *address, size_t bytes, Handle pool, Handle stream) {
  static std::atomic<uint64_t> count = 0;
  if (deviceOf(pool) != deviceOf(current()))
    return invalidContext;
  if (shouldFail("allocate"))
    return outOfMemory;
  *address = ++count << 32;
  report("allocate", R"(, "address": %lu, "bytes": %zu, "stream": %ld)", *address, bytes,
         number(stream));
  return success;
}

Result cuMemFreeAsync(uint64_t address, Handle stream) {
  report("free", R"(, "address": %lu, "stream": %ld)", address, number(stream));
  return success;
}

Result cuMemsetD8Async(uint64_t address, unsigned char value, size_t bytes, Handle stream) {
  report("fill", R"(, "address": %lu, "value": %d, "bytes": %zu, "stream": %ld)", address, value,
         bytes, number(stream));
  return success;
}

} // extern "C"
