// The library's interface: loads a module, checks a launch and runs its clusters.
#include "Machine.h"
#include "gemmc/Ptx/Reader.h"

#include <numeric>

namespace gemmc::emulator {
namespace {

constexpr uint32_t kMaxThreads = 1024;
constexpr uint32_t kMaxCluster = 16;
constexpr uint64_t kMaxSharedBytes = 232448;

std::optional<int64_t> getProduct(const ptx::Function &function, std::string_view directive) {
  auto sizes = function.getDimensions(directive);
  return sizes ? std::optional((*sizes)[0] * (*sizes)[1] * (*sizes)[2]) : std::nullopt;
}

void checkLaunch(const Kernel &kernel, const Launch &launch) {
  const ptx::Function &function = *kernel.function;
  int64_t maxThreads =
      std::min<int64_t>(kMaxThreads, getProduct(function, "maxntid").value_or(kMaxThreads));
  if (launch.threads < 1 || launch.threads > maxThreads)
    fail({"invalid launch: ", launch.threads, " threads are not between 1 and ", maxThreads});
  if (auto required = getProduct(function, "reqntid"); required && launch.threads != *required)
    fail({"invalid launch: ", launch.threads, " threads, but the kernel requires ", *required});
  if (launch.cluster < 1 || launch.cluster > kMaxCluster || launch.grid % launch.cluster)
    fail({"invalid launch: a grid of ", launch.grid, " cannot be cut into clusters of ",
          launch.cluster});
  if (auto required = getProduct(function, "reqnctapercluster");
      required && launch.cluster != *required)
    fail({"invalid launch: clusters of ", launch.cluster, ", but the kernel requires ", *required});
  uint64_t sharedBytes =
      uint64_t{launch.dynamicSharedBytes} + kernel.dynamicSharedStart - Kernel::kSharedStart;
  if (sharedBytes > kMaxSharedBytes)
    fail({"invalid launch: ", sharedBytes, " bytes of shared memory exceed ", kMaxSharedBytes});
  if (launch.parameters.size() != kernel.parameters.size())
    fail({"invalid launch: ", launch.parameters.size(), " parameters, but the kernel takes ",
          kernel.parameters.size()});
  for (size_t index = 0; index < kernel.parameters.size(); ++index)
    if (launch.parameters[index].size() != kernel.parameters[index].size)
      fail({"invalid launch: parameter ", index, " has ", launch.parameters[index].size(),
            " bytes, but the kernel takes ", kernel.parameters[index].size});
}

/// Clusters meet only through global memory, so each runs alone until it ends or polls. That keeps
/// one cluster in memory at a time, unless the kernel needs more of them to be resident.
class GridRunner {
public:
  explicit GridRunner(Device &device)
      : device(device), random(device.launch.seed),
        places(std::max(1U, device.launch.smCount / device.launch.cluster)) {}

  void run() {
    uint32_t count = device.launch.grid / device.launch.cluster;
    std::vector<uint32_t> wave;
    for (uint32_t first = 0; first < count; first += wave.size()) {
      wave.resize(std::min<size_t>(places.size(), count - first));
      std::iota(wave.begin(), wave.end(), first);
      for (size_t left = wave.size(); left; --left) {
        std::swap(wave[random.below(left)], wave[left - 1]);
        start(wave[left - 1]);
      }
    }
    while (std::any_of(places.begin(), places.end(), [](auto &place) { return bool(place); }))
      resumeStalled();
  }

private:
  void start(uint32_t index) {
    size_t place = index % places.size();
    while (places[place]) {
      place = std::find(places.begin(), places.end(), nullptr) - places.begin();
      if (place == places.size()) {
        resumeStalled();
        place = 0;
      }
    }
    places[place] =
        std::make_unique<Cluster>(device, index, place * device.launch.cluster, finished.get());
    finished.reset();
    resume(places[place]);
  }

  /// Returns whether the cluster has ended.
  bool resume(std::unique_ptr<Cluster> &cluster) {
    if (cluster->run()) {
      finished = std::move(cluster);
      return true;
    }
    if (!cluster->pollsGlobalMemory())
      fail({"deadlock: no warp of the cluster can go on", cluster->describeWaits()});
    return false;
  }

  void resumeStalled() {
    uint64_t signals = device.signals;
    bool anyEnded = false;
    for (std::unique_ptr<Cluster> &cluster : places)
      anyEnded |= cluster && resume(cluster);
    if (anyEnded || signals != device.signals)
      return;
    auto stalled = std::find_if(places.begin(), places.end(), [](auto &p) { return bool(p); });
    fail({"deadlock: every resident cluster polls global memory", (*stalled)->describeWaits()});
  }

  Device &device;
  Random random;
  /// The clusters that are resident but stalled, by their place among the SMs.
  std::vector<std::unique_ptr<Cluster>> places;
  std::unique_ptr<Cluster> finished;
};

} // namespace

struct Program::Impl {
  ptx::Module module;
  std::vector<Kernel> kernels;
};

Program::Program(std::unique_ptr<Impl> impl) : impl(std::move(impl)) {}
Program::~Program() = default;

std::unique_ptr<Program> Program::load(std::string_view ptx, std::string &error) {
  try {
    auto impl = std::make_unique<Impl>();
    ptx::ReadError readError;
    std::optional<ptx::Module> module = ptx::readModule(ptx, readError);
    if (!module)
      fail({"invalid PTX: ", readError.message, "\n  at PTX line ", readError.line});
    impl->module = std::move(*module);
    for (const ptx::Function &function : impl->module.functions)
      if (function.isEntry && function.hasBody)
        impl->kernels.push_back(decodeKernel(impl->module, function));
    return std::unique_ptr<Program>(new Program(std::move(impl)));
  } catch (const Fault &fault) {
    error = fault.message;
  } catch (const std::bad_alloc &) {
    error = "the emulator ran out of memory";
  }
  return nullptr;
}

Error Program::launch(const Launch &launch, Aftermath *aftermath) const {
  try {
    auto kernel = std::find_if(impl->kernels.begin(), impl->kernels.end(),
                               [&](const Kernel &k) { return k.function->name == launch.entry; });
    if (kernel == impl->kernels.end())
      fail({"invalid launch: the PTX has no entry `", launch.entry, "`"});
    checkLaunch(*kernel, launch);
    Device device(*kernel, launch);
    GridRunner(device).run();
    if (aftermath)
      *aftermath = {device.global.getWrittenRegions(),
                    !launch.dependentLaunch || (device.hasWaited && !device.releasesEarly)};
    return std::nullopt;
  } catch (const Fault &fault) {
    return fault.message;
  } catch (const std::bad_alloc &) {
    return "the emulator ran out of memory";
  }
}

} // namespace gemmc::emulator
