// Sets up a cluster, and gives instructions their checked ways into memory.
#include "Machine.h"

namespace gemmc::emulator {
namespace {

uint64_t evaluate(Preset preset, const Launch &launch, const Warp &warp, uint32_t sm,
                  unsigned lane) {
  using Kind = Preset::Kind;
  LaneMask below = laneBit(lane) - 1;
  switch (preset.kind) {
  case Kind::Constant:
    return preset.value;
  case Kind::SharedAddress:
    return preset.value + (uint64_t{warp.cta->rank} << kRankShift);
  case Kind::Thread:
    return warp.index * kWarpSize + lane;
  case Kind::Lane:
    return lane;
  case Kind::Warp:
    return warp.index;
  case Kind::Threads:
    return launch.threads;
  case Kind::Cta:
    return warp.cta->index;
  case Kind::Ctas:
    return launch.grid;
  case Kind::Cluster:
    return warp.cta->index / launch.cluster;
  case Kind::Clusters:
    return launch.grid / launch.cluster;
  case Kind::Rank:
    return warp.cta->rank;
  case Kind::Ranks:
    return launch.cluster;
  case Kind::Sm:
    return sm;
  case Kind::Sms:
    return std::max(launch.smCount, launch.cluster);
  case Kind::DynamicShared:
    return launch.dynamicSharedBytes;
  case Kind::LanesEqual:
    return laneBit(lane);
  case Kind::LanesBelow:
    return below;
  case Kind::LanesUpTo:
    return below | laneBit(lane);
  case Kind::LanesAbove:
    return ~(below | laneBit(lane));
  case Kind::LanesFrom:
    return ~below;
  }
  return 0;
}

/// The registers that ptxas gives each thread of a kernel that uses setmaxnreg; 0 if the kernel's
/// directives leave that open, in which case ptxas drops the instruction.
uint32_t getEntryRegisters(const ptx::Function &function) {
  constexpr int64_t kRegistersPerSm = 65536;
  if (auto limit = function.getDimensions("maxnreg"))
    return (*limit)[0];
  auto threads = function.getDimensions("reqntid");
  if (!threads)
    threads = function.getDimensions("maxntid");
  auto ctas = function.getDimensions("minnctapersm");
  if (!threads || !ctas || (*ctas)[0] < 1)
    return 0;
  auto padded = static_cast<int64_t>(
      alignUp((*threads)[0] * (*threads)[1] * (*threads)[2], uint64_t{kWarpSize} * kWarpsPerGroup));
  return std::min<int64_t>(256, kRegistersPerSm / padded / (*ctas)[0] / 8 * 8);
}

void startWarp(Warp &warp, const Device &device, uint32_t sm) {
  const Kernel &kernel = device.kernel;
  warp.alive = lowBits(kAllLanes, device.launch.threads - warp.index * kWarpSize);
  warp.paths.push_back({0, warp.alive});
  warp.tick();
  if (!device.launch.dependentLaunch)
    warp.clock.see({kPreviousGrid, 1});

  Lanes lanes;
  lanes.fill(kPoison);
  warp.registers.reserve(kernel.function->registers.size() + kernel.presets.size());
  warp.registers.assign(kernel.function->registers.size(), lanes);
  for (Preset preset : kernel.presets) {
    for (unsigned lane = 0; lane < kWarpSize; ++lane)
      lanes[lane] = evaluate(preset, device.launch, warp, sm, lane);
    warp.registers.push_back(lanes);
  }
  warp.mmas.uses.resize(warp.registers.size());
  warp.local.resize(size_t{kernel.localBytes} * kWarpSize, std::byte{0xff});
  warp.registerCount = getEntryRegisters(*kernel.function);
}

} // namespace

Device::Device(const Kernel &kernel, const Launch &launch)
    : kernel(kernel), launch(launch), global(launch.regions), parameters(kernel.parameterBytes),
      writeAllowance(static_cast<int64_t>(64 * global.getWritableBytes())) {
  for (size_t index = 0; index < kernel.parameters.size(); ++index)
    std::copy(launch.parameters[index].begin(), launch.parameters[index].end(),
              parameters.begin() + kernel.parameters[index].offset);
}

Cluster::Cluster(Device &device, uint32_t index, uint32_t firstSm, Cluster *finished)
    : device(device), random(Random(device.launch.seed).next() + index), accesses(1) {
  const Launch &launch = device.launch;
  size_t warpsPerCta = alignUp(launch.threads, kWarpSize) / kWarpSize;
  ctas.resize(launch.cluster);
  warps = std::vector<Warp>(launch.cluster * warpsPerCta);
  for (uint32_t rank = 0; rank < launch.cluster; ++rank) {
    Cta &cta = ctas[rank];
    cta.index = index * launch.cluster + rank;
    cta.rank = rank;
    cta.liveWarps = warpsPerCta;
    cta.warps = std::span(warps).subspan(rank * warpsPerCta, warpsPerCta);
    cta.warpgroups.resize(warpsPerCta / kWarpsPerGroup);
    for (Warpgroup &group : cta.warpgroups)
      group.agent = addAgent();
    if (finished)
      cta.shared = std::move(finished->ctas[rank].shared);
    cta.shared.reset(*this, Kernel::kSharedStart,
                     device.kernel.dynamicSharedStart + launch.dynamicSharedBytes);
    for (Warp &warp : cta.warps) {
      warp.cta = &cta;
      warp.index = &warp - cta.warps.data();
      warp.id = &warp - warps.data();
      warp.agent = addAgent();
      if (finished)
        warp.registers = std::move(finished->warps[warp.id].registers);
      startWarp(warp, device, firstSm + rank);
    }
  }
}

AccessId Cluster::addAccess(Access access) {
  work += 16; // So that an endless loop is stopped before its records fill the host's memory.
  accesses.push_back(access);
  return accesses.size() - 1;
}

void Cluster::noteGlobalWrite(uint64_t bytes) {
  device.writeAllowance -= static_cast<int64_t>(bytes);
  if (device.writeAllowance > 0)
    workAtLastWrite = work;
}

ThreadCopies &Warp::getCopies(unsigned lane) {
  if (!copies[lane])
    copies[lane] = std::make_unique<ThreadCopies>();
  return *copies[lane];
}

uint64_t Step::getUniform(Slot slot, unsigned bits, std::string_view what) const {
  uint64_t value = lowBits((*this)[slot][firstLane(active)], bits);
  forEachLane(active, [&](unsigned lane) {
    if (lowBits((*this)[slot][lane], bits) != value)
      fail({"divergence: ", what, " differs between lanes ", firstLane(active), " and ", lane});
  });
  return value;
}

bool Step::gather(LaneMask members) const {
  members &= warp.alive;
  if (LaneMask skipping = members & path.lanes & ~active)
    fail({"divergence: lanes ", hex(skipping), " skip an instruction that needs them"});
  if (members & ~active)
    block(Wait::Kind::Lanes, members);
  return !(members & ~active);
}

bool Step::gatherWholeWarp() const {
  if (warp.alive != kAllLanes)
    fail({"divergence: this instruction needs all 32 lanes, but lanes ", hex(~warp.alive),
          " have exited or never existed"});
  return gather();
}

void Step::defer(std::function<void()> event) const {
  cluster.events.push_back({std::move(event), path.pc, warp.id});
}

Location Step::locate(AddressOperand operand, unsigned lane, uint64_t alignment) const {
  uint64_t address = (*this)[operand.base][lane] + operand.offset;
  Space space = operand.space;
  if (space == Space::Generic) {
    space = Space::Global;
    for (Space window : {Space::SharedCluster, Space::Param, Space::Local})
      if (address >> 32 == getWindow(window) >> 32)
        space = window;
  }
  if (space != Space::Global)
    address = lowBits(address, 32);
  if (address & (alignment - 1))
    fail({"misaligned access: address ", hex(address), " in lane ", lane, " is not a multiple of ",
          alignment});
  if (space != Space::Shared && space != Space::SharedCluster)
    return {space, address};

  uint64_t rank = address >> kRankShift;
  if (rank >= cluster.ctas.size())
    fail({"out of bounds: shared address ", hex(address), " lies in no CTA of the cluster"});
  if (space == Space::Shared && rank != cta.rank)
    fail({"out of bounds: shared::cta address ", hex(address), " belongs to the CTA of rank ",
          rank});
  return {Space::Shared, lowBits(address, kRankShift), &cluster.ctas[rank]};
}

Location Step::locateShared(AddressOperand operand, unsigned lane, uint64_t alignment) const {
  Location location = locate(operand, lane, alignment);
  if (location.space != Space::Shared)
    fail({"out of bounds: address ", hex(location.offset), " is not in shared memory"});
  return location;
}

AccessId Step::addAccess(unsigned flags) const {
  Access access{warp.now(), path.pc, warp.id, static_cast<uint8_t>(flags)};
  AccessId &recent = warp.recentAccesses[path.pc % warp.recentAccesses.size()];
  if (cluster.accesses[recent] != access)
    recent = cluster.addAccess(access);
  return recent;
}

AccessId Step::addDeferredAccess(unsigned flags, Stamp end) const {
  return cluster.addAccess({end, path.pc, warp.id, static_cast<uint8_t>(flags | Access::Deferred)});
}

void Step::keepAlive(Cta &target, AccessId access) const {
  if (!target.liveWarps)
    fail({"early exit: this is aimed at CTA ", target.index, ", which has exited"},
         "\n  its exit: " + cluster.device.kernel.describe(target.exitPc));
  if (target.outsideUses.empty() || target.outsideUses.back() != access)
    target.outsideUses.push_back(access);
}

std::byte *Step::accessGlobal(uint64_t address, uint64_t bytes, bool writes) const {
  using Need = GlobalMemory::Need;
  GlobalMemory &global = cluster.device.global;
  bool isEarly = !warp.clock.hasSeen({kPreviousGrid, 1});
  if (!writes) {
    std::byte *data = global.access(address, bytes, isEarly ? Need::EarlyRead : Need::Read);
    if (global.mayBeWritten(address))
      cluster.device.races.load(*this, address, bytes);
    return data;
  }
  std::byte *data = global.access(address, bytes, Need::Write);
  if (isEarly)
    fail({"early access: ", global.describe(address), " is written before griddepcontrol.wait"});
  cluster.noteGlobalWrite(bytes);
  return data;
}

std::byte *Step::access(Location location, unsigned lane, uint32_t bytes, unsigned flags) const {
  if (location.space == Space::Global)
    return accessGlobal(location.offset, bytes, flags & Access::Writes);
  if (location.space == Space::Shared) {
    AccessId id = addAccess(flags);
    if (location.cta != &cta)
      keepAlive(*location.cta, id);
    return location.cta->shared.access(location.offset, bytes, id, warp.clock);
  }
  Device &device = cluster.device;
  bool isLocal = location.space == Space::Local;
  size_t size = isLocal ? device.kernel.localBytes : device.parameters.size();
  if (location.offset + bytes > size)
    fail({"out of bounds: ", bytes, " bytes at offset ", location.offset, " of the ", size,
          isLocal ? " bytes of local memory" : " bytes of parameters"});
  if (!isLocal && (flags & Access::Writes))
    fail({"out of bounds: a write of the kernel's parameters, which are read-only"});
  return (isLocal ? warp.local.data() + lane * size : device.parameters.data()) + location.offset;
}

const std::shared_ptr<Mbarrier> &Step::getMbarrier(Location location) const {
  Cta &owner = *location.cta;
  owner.shared.checkBounds(location.offset, 8);
  auto found = owner.mbarriers.find(location.offset);
  if (found == owner.mbarriers.end())
    fail({"uninitialised read: there is no mbarrier at shared address ", hex(location.offset),
          " of CTA ", owner.index, " yet"});
  const Mbarrier &mbarrier = *found->second;
  for (uint32_t byte = 0; byte < 8; ++byte)
    if (AccessId write = owner.shared.getLastWrite(location.offset + byte);
        write != mbarrier.getInit())
      fail({"mbarrier misuse: ", mbarrier.getName(), " was overwritten"},
           cluster.note("the write", cluster.accesses[write]));
  const Access &init = cluster.accesses[mbarrier.getInit()];
  if (!warp.clock.hasSeen(init.end))
    fail({"race: nothing orders this use of ", mbarrier.getName(), " after its initialisation"},
         cluster.note("its initialisation", init));
  return found->second;
}

} // namespace gemmc::emulator
