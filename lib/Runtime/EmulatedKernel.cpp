#include "gemmc/Runtime/EmulatedKernel.h"

#include "gemmc/Emulator/Emulator.h"
#include "gemmc/Runtime/Failure.h"
#include "gemmc/Runtime/Queue.h"

#include <cstdlib>
#include <cstring>
#include <limits>

namespace gemmc::runtime {
namespace {

/// A NaN in every float format, so that a read of an unwritten workspace shows in the result.
constexpr int garbageByte = 0xFF;

class EmulatorQueue final : public Queue {
public:
  EmulatorQueue(const Plan &plan, const emulator::Program &program,
                std::span<const gemmc_argument> arguments, const gemmc_launch_options &options)
      : plan(plan), program(program), options(options) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const ArgumentSpec &spec = plan.arguments[i];
      const gemmc_argument &tensor = arguments[i];
      if (spec.accessed)
        regions.push_back({spec.name,
                           const_cast<void *>(tensor.data),
                           spec.elementBytes,
                           {tensor.sizes, tensor.sizes + tensor.rank},
                           {tensor.strides, tensor.strides + tensor.rank},
                           spec.written,
                           spec.constant});
    }
  }

  int64_t smCount() const override { return options.emulator_sms; }
  int64_t clusterCapacity(size_t) const override { return std::numeric_limits<int64_t>::max(); }

  uint64_t allocate(uint64_t bytes, bool zeroed) override {
    void *memory = nullptr;
    if (posix_memalign(&memory, workspaceAlignment, bytes))
      fail(GEMMC_ERROR_HOST, "cannot allocate a workspace of ", bytes, " bytes");
    workspaces.emplace_back(memory, &std::free);
    borrow(memory, bytes);
    if (zeroed)
      std::memset(memory, 0, bytes);
    return reinterpret_cast<uintptr_t>(memory);
  }

  void borrow(void *memory, uint64_t bytes) override {
    std::memset(memory, garbageByte, bytes);
    regions.push_back({concat("workspace ", workspaceCount++),
                       memory,
                       1,
                       {static_cast<int64_t>(bytes)},
                       {1},
                       /*writable=*/true});
  }

  std::optional<std::string> encode(const TensorMap &map, std::byte *descriptor) override {
    size_t rank = map.recipe.box.size();
    emulator::TensorMapSpec spec{.address = reinterpret_cast<const void *>(map.address),
                                 .elementBytes = map.recipe.elementBytes,
                                 .sizes = {map.sizes.data(), map.sizes.data() + rank},
                                 .strides = {map.strides.data(), map.strides.data() + rank - 1},
                                 .box = map.recipe.box,
                                 .swizzle = map.recipe.swizzle,
                                 .l2Promotion = map.recipe.l2Promotion};
    if (map.recipe.addsF32)
      spec.element = emulator::TensorMapSpec::Element::Float;
    emulator::TensorMapBytes encoded{};
    emulator::Error error = emulator::encodeTensorMap(spec, encoded);
    std::memcpy(descriptor, encoded.data(), encoded.size());
    return error;
  }

  void launch(size_t index, uint32_t grid, std::byte *parameters) override {
    const LaunchSpec &spec = plan.launches[index];
    emulator::Launch launch{.entry = spec.entry,
                            .grid = grid,
                            .cluster = spec.cluster,
                            .threads = spec.threads,
                            .dynamicSharedBytes = spec.sharedMemory,
                            .dependentLaunch = spec.dependentLaunch,
                            .regions = regions,
                            .seed = options.emulator_seed,
                            .smCount = static_cast<uint32_t>(options.emulator_sms)};
    for (const Parameter &parameter : spec.parameters)
      launch.parameters.emplace_back(parameters + parameter.offset,
                                     parameters + parameter.offset + parameter.bytes);
    // The previous launch may be the only unfinished kernel.
    for (size_t i = 0; previous.outlivesEarlierKernels && i < regions.size(); ++i)
      launch.regions[i].constant |= !previous.written[i];
    if (emulator::Error error = program.launch(launch, &previous))
      fail(GEMMC_ERROR_EMULATION, *error);
  }

private:
  const Plan &plan;
  const emulator::Program &program;
  const gemmc_launch_options &options;
  std::vector<emulator::Region> regions;
  std::vector<std::unique_ptr<void, void (*)(void *)>> workspaces;
  size_t workspaceCount = 0;
  emulator::Aftermath previous;
};

} // namespace

EmulatedKernel::~EmulatedKernel() { delete program.load(); }

const emulator::Program &EmulatedKernel::load() {
  emulator::Program *published = program.load();
  if (published)
    return *published;
  if (ptx.empty())
    fail(GEMMC_ERROR_KERNEL, "the emulator runs PTX, but `", plan.name, "` has only a cubin");
  std::string error;
  std::unique_ptr<emulator::Program> decoded = emulator::Program::load(ptx, error);
  if (!decoded)
    fail(GEMMC_ERROR_EMULATION, error);
  return program.compare_exchange_strong(published, decoded.get()) ? *decoded.release()
                                                                   : *published;
}

void EmulatedKernel::run(std::span<const gemmc_argument> arguments,
                         const gemmc_launch_options &options) {
  EmulatorQueue queue(plan, load(), arguments, options);
  runPlan(plan, arguments, options, queue);
}

} // namespace gemmc::runtime
