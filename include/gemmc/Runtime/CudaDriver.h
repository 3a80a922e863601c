// The part of the CUDA driver's ABI that the runtime uses, declared here so that building needs no
// toolkit. test/Runtime/Inputs/DriverAbi.cpp holds every line of it to cuda.h.
#ifndef GEMMC_RUNTIME_CUDADRIVER_H
#define GEMMC_RUNTIME_CUDADRIVER_H

#include <cstddef>
#include <cstdint>
#include <string>

namespace gemmc::runtime::cuda {

using Result = int;
/// A context, module, function, stream or memory pool.
using Handle = void *;

// X(our name, value, name in cuda.h)
#define GEMMC_CUDA_CONSTANTS(X)                                                                    \
  X(success, 0, CUDA_SUCCESS)                                                                      \
  X(errorInvalidImage, 200, CUDA_ERROR_INVALID_IMAGE)                                              \
  X(errorNoBinaryForGpu, 209, CUDA_ERROR_NO_BINARY_FOR_GPU)                                        \
  X(errorInvalidPtx, 218, CUDA_ERROR_INVALID_PTX)                                                  \
  X(errorUnsupportedPtxVersion, 222, CUDA_ERROR_UNSUPPORTED_PTX_VERSION)                           \
  X(errorNotFound, 500, CUDA_ERROR_NOT_FOUND)                                                      \
  X(deviceClock, 13, CU_DEVICE_ATTRIBUTE_CLOCK_RATE)                                               \
  X(deviceMemoryClock, 36, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)                                  \
  X(deviceMemoryBusBits, 37, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)                          \
  X(deviceL2Bytes, 38, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)                                          \
  X(deviceSmCount, 16, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)                                   \
  X(deviceMajor, 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)                                 \
  X(deviceMinor, 76, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)                                 \
  X(deviceSharedMemory, 97, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)                 \
  X(functionDynamicSharedMemory, 8, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)               \
  X(functionCarveout, 9, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)                       \
  X(functionNonPortableCluster, 14, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)           \
  X(jitInfoLog, 3, CU_JIT_INFO_LOG_BUFFER)                                                         \
  X(jitInfoLogBytes, 4, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES)                                         \
  X(jitErrorLog, 5, CU_JIT_ERROR_LOG_BUFFER)                                                       \
  X(jitErrorLogBytes, 6, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)                                       \
  X(jitVerbose, 12, CU_JIT_LOG_VERBOSE)                                                            \
  X(launchCluster, 4, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)                                       \
  X(launchDependent, 6, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)                     \
  X(tensorMapU8, 0, CU_TENSOR_MAP_DATA_TYPE_UINT8)                                                 \
  X(tensorMapU16, 1, CU_TENSOR_MAP_DATA_TYPE_UINT16)                                               \
  X(tensorMapU32, 2, CU_TENSOR_MAP_DATA_TYPE_UINT32)                                               \
  X(tensorMapU64, 4, CU_TENSOR_MAP_DATA_TYPE_UINT64)                                               \
  X(tensorMapF32, 7, CU_TENSOR_MAP_DATA_TYPE_FLOAT32)                                              \
  X(interleaveNone, 0, CU_TENSOR_MAP_INTERLEAVE_NONE)                                              \
  X(swizzleNone, 0, CU_TENSOR_MAP_SWIZZLE_NONE)                                                    \
  X(swizzle32, 1, CU_TENSOR_MAP_SWIZZLE_32B)                                                       \
  X(swizzle64, 2, CU_TENSOR_MAP_SWIZZLE_64B)                                                       \
  X(swizzle128, 3, CU_TENSOR_MAP_SWIZZLE_128B)                                                     \
  X(promotionNone, 0, CU_TENSOR_MAP_L2_PROMOTION_NONE)                                             \
  X(promotion64, 1, CU_TENSOR_MAP_L2_PROMOTION_L2_64B)                                             \
  X(promotion128, 2, CU_TENSOR_MAP_L2_PROMOTION_L2_128B)                                           \
  X(promotion256, 3, CU_TENSOR_MAP_L2_PROMOTION_L2_256B)                                           \
  X(fillWithZero, 0, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)                                            \
  X(allocationPinned, 1, CU_MEM_ALLOCATION_TYPE_PINNED)                                            \
  X(locationDevice, 1, CU_MEM_LOCATION_TYPE_DEVICE)                                                \
  X(poolReleaseThreshold, 4, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)                                    \
  X(resourceSms, 1, CU_DEV_RESOURCE_TYPE_SM)                                                       \
  X(streamCaptureModeRelaxed, 2, CU_STREAM_CAPTURE_MODE_RELAXED)

#define GEMMC_DEFINE(name, value, original) constexpr int name = value;
GEMMC_CUDA_CONSTANTS(GEMMC_DEFINE)
#undef GEMMC_DEFINE

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned sharedMemory;
  Handle stream;
  LaunchAttribute *attributes;
  unsigned attributeCount;
};

struct PoolProperties {
  int allocationType;
  int handleTypes;
  int locationType;
  int locationId;
  uint64_t reserved[9];
};

struct SmResource {
  int type;
  unsigned char internal[92];
  unsigned smCount;
  unsigned char others[44];
};

/// Whether a stream's handle stands for a default stream of whichever context is current: null,
/// CU_STREAM_LEGACY or CU_STREAM_PER_THREAD.
inline bool isDefaultStream(Handle stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

// X(name in cuda.h, the symbol that it stands for, parameters...)
#define GEMMC_CUDA_FUNCTIONS(X)                                                                    \
  X(cuInit, cuInit, unsigned)                                                                      \
  X(cuGetErrorString, cuGetErrorString, Result, const char **)                                     \
  X(cuDeviceGetCount, cuDeviceGetCount, int *)                                                     \
  X(cuDeviceGet, cuDeviceGet, int *, int)                                                          \
  X(cuDeviceGetName, cuDeviceGetName, char *, int, int)                                            \
  X(cuDeviceGetAttribute, cuDeviceGetAttribute, int *, int, int)                                   \
  X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, Handle *, int)                             \
  X(cuCtxGetCurrent, cuCtxGetCurrent, Handle *)                                                    \
  X(cuCtxGetDevice, cuCtxGetDevice, int *)                                                         \
  X(cuCtxGetId, cuCtxGetId, Handle, unsigned long long *)                                          \
  X(cuStreamGetCtx, cuStreamGetCtx, Handle, Handle *)                                              \
  X(cuCtxPushCurrent, cuCtxPushCurrent_v2, Handle)                                                 \
  X(cuCtxPopCurrent, cuCtxPopCurrent_v2, Handle *)                                                 \
  X(cuThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode, int *)                   \
  X(cuModuleLoadDataEx, cuModuleLoadDataEx, Handle *, const void *, unsigned, int *, void **)      \
  X(cuModuleUnload, cuModuleUnload, Handle)                                                        \
  X(cuModuleGetFunction, cuModuleGetFunction, Handle *, Handle, const char *)                      \
  X(cuFuncSetAttribute, cuFuncSetAttribute, Handle, int, int)                                      \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveBlocksPerMultiprocessor,      \
    int *, Handle, int, size_t)                                                                    \
  X(cuOccupancyMaxActiveClusters, cuOccupancyMaxActiveClusters, int *, Handle,                     \
    const LaunchConfig *)                                                                          \
  X(cuTensorMapEncodeTiled, cuTensorMapEncodeTiled, void *, int, uint32_t, void *,                 \
    const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *, int, int, int, int)    \
  X(cuLaunchKernelEx, cuLaunchKernelEx, const LaunchConfig *, Handle, void **, void **)            \
  X(cuMemPoolCreate, cuMemPoolCreate, Handle *, const PoolProperties *)                            \
  X(cuMemPoolSetAttribute, cuMemPoolSetAttribute, Handle, int, void *)                             \
  X(cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync, uint64_t *, size_t, Handle, Handle)          \
  X(cuMemFreeAsync, cuMemFreeAsync, uint64_t, Handle)                                              \
  X(cuMemsetD8Async, cuMemsetD8Async, uint64_t, unsigned char, size_t, Handle)

// These came with green contexts, in CUDA 12.4. They are null under an older driver.
#define GEMMC_CUDA_GREEN_FUNCTIONS(X)                                                              \
  X(cuCtxGetDevResource, cuCtxGetDevResource, Handle, SmResource *, int)

struct Driver {
#define GEMMC_DECLARE(name, symbol, ...) Result (*name)(__VA_ARGS__) = nullptr;
  GEMMC_CUDA_FUNCTIONS(GEMMC_DECLARE)
  GEMMC_CUDA_GREEN_FUNCTIONS(GEMMC_DECLARE)
#undef GEMMC_DECLARE

  /// Opens and starts libcuda on first use. Fails without one, or in a child forked since.
  static const Driver &get();
  std::string explain(Result result) const;
};

} // namespace gemmc::runtime::cuda

#endif // GEMMC_RUNTIME_CUDADRIVER_H
