#include "gemmc/Runtime/CudaKernel.h"

#include "gemmc/Runtime/CudaModule.h"
#include "gemmc/Runtime/Failure.h"
#include "gemmc/Runtime/Queue.h"

namespace gemmc::runtime {
namespace {

/// A tensor map's element type matters only to a store that adds.
int elementType(const TensorMapRecipe &recipe) {
  switch (recipe.elementBytes) {
  case 1:
    return cuda::tensorMapU8;
  case 2:
    return cuda::tensorMapU16;
  case 4:
    return recipe.addsF32 ? cuda::tensorMapF32 : cuda::tensorMapU32;
  default:
    return cuda::tensorMapU64;
  }
}

int swizzleMode(uint32_t bytes) {
  switch (bytes) {
  case 32:
    return cuda::swizzle32;
  case 64:
    return cuda::swizzle64;
  case 128:
    return cuda::swizzle128;
  default:
    return cuda::swizzleNone;
  }
}

int promotionMode(uint32_t bytes) {
  switch (bytes) {
  case 64:
    return cuda::promotion64;
  case 128:
    return cuda::promotion128;
  case 256:
    return cuda::promotion256;
  default:
    return cuda::promotionNone;
  }
}

/// Workspaces are allocated and freed in stream order, so calls on other streams never share one,
/// and a captured graph owns its own.
class StreamQueue final : public Queue {
public:
  /// The stream's context must be current for as long as the queue lives.
  StreamQueue(const Plan &plan, CudaDevice &device, const CudaModule &module, cuda::Handle stream)
      : plan(plan), device(device), driver(device.driver), module(module), stream(stream) {}

  ~StreamQueue() override {
    if (allocations.empty())
      return;
    CudaDevice::RelaxedCapture relaxed(device);
    for (uint64_t address : allocations)
      driver.cuMemFreeAsync(address, stream);
  }

  int64_t smCount() const override { return module.smCount; }

  int64_t clusterCapacity(size_t launch) const override {
    return module.entry(launch).clusterCapacity;
  }

  uint64_t allocate(uint64_t bytes, bool zeroed) override {
    CudaDevice::RelaxedCapture relaxed(device);
    uint64_t address = 0;
    if (cuda::Result result =
            driver.cuMemAllocFromPoolAsync(&address, bytes, device.memoryPool(), stream))
      device.failWith(result, concat("allocate a workspace of ", bytes, " bytes"));
    allocations.push_back(address);
    if (zeroed)
      device.check(driver.cuMemsetD8Async(address, 0, bytes, stream), "clear a workspace");
    return address;
  }

  std::optional<std::string> encode(const TensorMap &map, std::byte *descriptor) override {
    static constexpr uint32_t everyElement[maxTensorMapRank] = {1, 1, 1, 1, 1};
    const TensorMapRecipe &recipe = map.recipe;
    if (cuda::Result result = driver.cuTensorMapEncodeTiled(
            descriptor, elementType(recipe), recipe.box.size(),
            reinterpret_cast<void *>(map.address), map.sizes.data(), map.strides.data(),
            recipe.box.data(), everyElement, cuda::interleaveNone, swizzleMode(recipe.swizzle),
            promotionMode(recipe.l2Promotion), cuda::fillWithZero))
      return driver.explain(result);
    return std::nullopt;
  }

  void launch(size_t launch, uint32_t grid, std::byte *parameters) override {
    const LaunchSpec &spec = plan.launches[launch];
    std::array<void *, maxParameters> pointers;
    for (size_t i = 0; i < spec.parameters.size(); ++i)
      pointers[i] = parameters + spec.parameters[i].offset;

    std::array<cuda::LaunchAttribute, 2> attributes;
    cuda::LaunchConfig config{{grid, 1, 1}, {spec.threads, 1, 1}, spec.sharedMemory,
                              stream,       attributes.data(),    0};
    if (spec.cluster > 1)
      attributes[config.attributeCount++] = {cuda::launchCluster, {spec.cluster, 1, 1}};
    if (spec.dependentLaunch)
      attributes[config.attributeCount++] = {cuda::launchDependent, {1}};
    if (cuda::Result result = driver.cuLaunchKernelEx(&config, module.entry(launch).function,
                                                      pointers.data(), nullptr))
      device.failWith(result, concat("launch `", spec.entry, "`"));
  }

private:
  const Plan &plan;
  CudaDevice &device;
  const cuda::Driver &driver;
  const CudaModule &module;
  cuda::Handle stream;
  std::vector<uint64_t> allocations;
};

} // namespace

CudaKernel::~CudaKernel() {
  for (std::atomic<CudaModule *> &module : modules)
    delete module.load();
  for (auto &[id, module] : others)
    delete module.load();
}

const CudaModule &CudaKernel::load(const CudaDevice::Scope &scope) {
  std::atomic<CudaModule *> *slot = &modules[scope.device.ordinal];
  if (!scope.isPrimary()) {
    std::lock_guard lock(loading);
    slot = &others[scope.contextId()];
  }
  return *getOrCreate(*slot, loading, [&] { return new CudaModule(scope, plan, ptx, cubin); });
}

void CudaKernel::run(CudaDevice &device, std::span<const gemmc_argument> arguments,
                     const gemmc_launch_options &options) {
  CudaDevice::Scope scope(device, options.stream);
  StreamQueue queue(plan, device, load(scope), options.stream);
  runPlan(plan, arguments, options, queue);
}

} // namespace gemmc::runtime
