// Compiles only if CudaDriver.h agrees with the toolkit's cuda.h.
#include "gemmc/Runtime/CudaDriver.h"

#include <cuda.h>

#include <string_view>
#include <type_traits>

namespace ours = gemmc::runtime::cuda;
using ours::Handle, ours::LaunchConfig, ours::PoolProperties, ours::Result, ours::SmResource;

#define CHECK_CONSTANT(name, value, original) static_assert(ours::name == original, #original);
GEMMC_CUDA_CONSTANTS(CHECK_CONSTANT)

#define CHECK_FIELD(Ours, field, Theirs, theirField)                                               \
  static_assert(offsetof(ours::Ours, field) == offsetof(Theirs, theirField));                      \
  static_assert(sizeof(ours::Ours::field) == sizeof(Theirs{}.theirField))

static_assert(sizeof(ours::LaunchAttribute) == sizeof(CUlaunchAttribute));
CHECK_FIELD(LaunchAttribute, id, CUlaunchAttribute, id);
CHECK_FIELD(LaunchAttribute, value, CUlaunchAttribute, value);
CHECK_FIELD(LaunchAttribute, value[0], CUlaunchAttribute, value.clusterDim.x);
CHECK_FIELD(LaunchAttribute, value[2], CUlaunchAttribute, value.clusterDim.z);
CHECK_FIELD(LaunchAttribute, value[0], CUlaunchAttribute,
            value.programmaticStreamSerializationAllowed);

static_assert(sizeof(ours::LaunchConfig) == sizeof(CUlaunchConfig));
CHECK_FIELD(LaunchConfig, grid[0], CUlaunchConfig, gridDimX);
CHECK_FIELD(LaunchConfig, block[0], CUlaunchConfig, blockDimX);
CHECK_FIELD(LaunchConfig, sharedMemory, CUlaunchConfig, sharedMemBytes);
CHECK_FIELD(LaunchConfig, stream, CUlaunchConfig, hStream);
CHECK_FIELD(LaunchConfig, attributes, CUlaunchConfig, attrs);
CHECK_FIELD(LaunchConfig, attributeCount, CUlaunchConfig, numAttrs);

static_assert(sizeof(ours::PoolProperties) == sizeof(CUmemPoolProps));
CHECK_FIELD(PoolProperties, allocationType, CUmemPoolProps, allocType);
CHECK_FIELD(PoolProperties, handleTypes, CUmemPoolProps, handleTypes);
CHECK_FIELD(PoolProperties, locationType, CUmemPoolProps, location.type);
CHECK_FIELD(PoolProperties, locationId, CUmemPoolProps, location.id);

static_assert(sizeof(ours::SmResource) == sizeof(CUdevResource));
CHECK_FIELD(SmResource, type, CUdevResource, type);
CHECK_FIELD(SmResource, smCount, CUdevResource, sm.smCount);

static_assert(sizeof(CUtensorMap) == 128 && alignof(CUtensorMap) <= 128);

/// Whether two types travel the same way. Our `void *` stands for any pointer.
template <typename Ours, typename Theirs> constexpr bool passedAlike() {
  if constexpr (std::is_pointer_v<Ours> != std::is_pointer_v<Theirs>)
    return false;
  else if constexpr (std::is_void_v<std::remove_pointer_t<Ours>>)
    return true;
  else if constexpr (std::is_pointer_v<Ours>)
    return passedAlike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  else
    return sizeof(Ours) == sizeof(Theirs);
}

template <typename... Ours, typename... Theirs>
constexpr bool calledAlike(ours::Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return (passedAlike<Ours, Theirs>() && ...);
}

// cuda.h's macros turn each name into the symbol of its current version.
#define SPELL(name) #name
#define CHECK_FUNCTION(name, symbol, ...)                                                          \
  static_assert(std::string_view(SPELL(name)) == #symbol, #symbol);                                \
  static_assert(calledAlike(static_cast<ours::Result (*)(__VA_ARGS__)>(nullptr), &name), #symbol);
GEMMC_CUDA_FUNCTIONS(CHECK_FUNCTION)
GEMMC_CUDA_GREEN_FUNCTIONS(CHECK_FUNCTION)
