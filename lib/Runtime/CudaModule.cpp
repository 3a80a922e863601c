#include "gemmc/Runtime/CudaModule.h"

#include "gemmc/Runtime/Failure.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <elf.h>
#include <random>

namespace gemmc::runtime {
namespace {

constexpr uint32_t maxPortableCluster = 8;
constexpr size_t logBytes = 1 << 16;

/// Whether ptxas's log has "N bytes spill stores" or "loads" with an N other than 0.
bool reportsSpill(std::string_view log) {
  constexpr std::string_view phrase = " bytes spill ";
  for (size_t at = log.find(phrase); at != log.npos; at = log.find(phrase, at + 1))
    if (!log.substr(0, at).ends_with(" 0"))
      return true;
  return false;
}

void *asOption(uintptr_t value) { return reinterpret_cast<void *>(value); }

} // namespace

CudaModule::CudaModule(const CudaDevice::Scope &scope, const Plan &plan, const std::string &ptx,
                       const std::string &cubin)
    : smCount(scope.smCount()), device(scope.device), isInPrimaryContext(scope.isPrimary()) {
  CudaDevice::RelaxedCapture relaxed(device);
  try {
    if (!cubin.empty()) {
      cuda::Result result =
          device.driver.cuModuleLoadDataEx(&module, cubin.data(), 0, nullptr, nullptr);
      // A driver that is older than ptxas may still compile the PTX.
      bool unreadable = result == cuda::errorInvalidImage || result == cuda::errorNoBinaryForGpu ||
                        result == cuda::errorUnsupportedPtxVersion;
      if (result != cuda::success)
        module = nullptr;
      if (!unreadable || ptx.empty())
        device.check(result, "load the cubin");
    }
    if (!module)
      compile(plan, ptx);
    for (const LaunchSpec &spec : plan.launches)
      entries.push_back(prepare(plan, spec));
  } catch (...) {
    if (module)
      device.driver.cuModuleUnload(module);
    throw;
  }
}

CudaModule::~CudaModule() {
  // Any other context is the caller's, who may have destroyed it, and the module with it.
  if (!isInPrimaryContext)
    return;
  try {
    const cuda::Driver &driver = cuda::Driver::get();
    CudaDevice::Scope scope(device);
    CudaDevice::RelaxedCapture relaxed(device);
    driver.cuModuleUnload(module);
  } catch (const std::exception &) {
    // After a fork, or once the driver has shut down, there is nothing to unload.
    return;
  }
}

void CudaModule::compile(const Plan &plan, const std::string &ptx) {
  // A hit in the driver's own cache would leave the log empty, and a bad kernel unnoticed.
  std::random_device random;
  std::string text = concat(ptx, "\n// ", random(), " ", random(), "\n");

  std::vector<char> info(logBytes), errors(logBytes);
  std::array options{cuda::jitInfoLog, cuda::jitInfoLogBytes, cuda::jitErrorLog,
                     cuda::jitErrorLogBytes, cuda::jitVerbose};
  std::array<void *, options.size()> values{info.data(), asOption(logBytes - 1), errors.data(),
                                            asOption(logBytes - 1), asOption(1)};
  cuda::Handle loaded = nullptr;
  cuda::Result result = device.driver.cuModuleLoadDataEx(&loaded, text.c_str(), options.size(),
                                                         options.data(), values.data());
  std::string log = concat("\n", errors.data(), errors[0] ? "\n" : "", info.data());
  if (result == cuda::errorUnsupportedPtxVersion)
    fail(GEMMC_ERROR_DEVICE, "the driver of ", device.label(), " is too old to compile `",
         plan.name, "`; update it, or install a ptxas of its CUDA major version", log);
  if (result == cuda::errorInvalidPtx)
    fail(GEMMC_ERROR_KERNEL, "error: the driver cannot compile `", plan.name, "`:", log);
  device.check(result, "compile the PTX");
  module = loaded;
  if (log.find("(C75") != log.npos)
    fail(GEMMC_ERROR_KERNEL, "error: the driver's compiler would make `", plan.name,
         "` slow:", log);
  if (reportsSpill(log))
    fail(GEMMC_ERROR_KERNEL, "error: `", plan.name,
         "` spills registers in the driver's compiler:", log);
}

CudaModule::Entry CudaModule::prepare(const Plan &plan, const LaunchSpec &spec) const {
  const cuda::Driver &driver = device.driver;
  Entry entry;
  cuda::Result found = driver.cuModuleGetFunction(&entry.function, module, spec.entry.c_str());
  if (found == cuda::errorNotFound)
    fail(GEMMC_ERROR_KERNEL, "the plan launches `", spec.entry, "`, which its code lacks");
  device.check(found, "load a kernel");

  // Launches of one entry share its attributes.
  int64_t sharedMemory = 0;
  for (const LaunchSpec &other : plan.launches)
    if (other.entry == spec.entry)
      sharedMemory = std::max<int64_t>(sharedMemory, other.sharedMemory);
  if (sharedMemory > device.info.shared_memory)
    fail(GEMMC_ERROR_DEVICE, "`", spec.entry, "` needs ", sharedMemory,
         " bytes of shared memory, but ", device.label(), " has ", device.info.shared_memory);
  device.check(driver.cuFuncSetAttribute(entry.function, cuda::functionDynamicSharedMemory,
                                         static_cast<int>(sharedMemory)),
               "reserve shared memory");
  // An SM can change its split between L1 and shared memory only when it is empty. So a small stage
  // that took a large L1 would keep the next one from starting beside it, and loading early.
  auto needsMost = [&](const LaunchSpec &other) {
    return other.dependentLaunch &&
           int64_t(2) * other.sharedMemory * other.ctasPerSm > device.info.shared_memory;
  };
  if (!needsMost(spec) && std::ranges::any_of(plan.launches, needsMost))
    device.check(driver.cuFuncSetAttribute(entry.function, cuda::functionCarveout, /*percent=*/100),
                 "prefer shared memory to L1");
  if (spec.cluster > maxPortableCluster)
    device.check(driver.cuFuncSetAttribute(entry.function, cuda::functionNonPortableCluster, 1),
                 "allow large clusters");

  if (spec.cluster == 1) {
    device.check(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                     &entry.clusterCapacity, entry.function, static_cast<int>(spec.threads),
                     spec.sharedMemory),
                 "count resident CTAs");
    entry.clusterCapacity *= smCount;
  } else {
    cuda::LaunchAttribute cluster{cuda::launchCluster, {spec.cluster, 1, 1}};
    cuda::LaunchConfig config{{spec.cluster * smCount, 1, 1},
                              {spec.threads, 1, 1},
                              spec.sharedMemory,
                              nullptr,
                              &cluster,
                              1};
    device.check(
        driver.cuOccupancyMaxActiveClusters(&entry.clusterCapacity, entry.function, &config),
        "count resident clusters");
  }
  if (entry.clusterCapacity < 1)
    fail(GEMMC_ERROR_DEVICE, device.label(), " cannot hold one cluster of `", spec.entry,
         "`: ", spec.cluster, " CTAs, each of ", spec.threads, " threads and ", spec.sharedMemory,
         " bytes of shared memory");
  return entry;
}

bool isCompleteElf(std::string_view image) {
  Elf64_Ehdr header;
  if (image.size() < sizeof(header) || !image.starts_with(ELFMAG))
    return false;
  std::memcpy(&header, image.data(), sizeof(header));
  auto holds = [&](uint64_t offset, uint64_t bytes) {
    return offset <= image.size() && bytes <= image.size() - offset;
  };
  // ptxas puts both tables after the contents.
  return holds(header.e_shoff, uint64_t{header.e_shnum} * header.e_shentsize) &&
         holds(header.e_phoff, uint64_t{header.e_phnum} * header.e_phentsize);
}

} // namespace gemmc::runtime
