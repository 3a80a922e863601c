// The state of a launch: a device runs clusters, which hold CTAs, which hold warps.
#ifndef GEMMC_LIB_EMULATOR_MACHINE_H
#define GEMMC_LIB_EMULATOR_MACHINE_H

#include "Decoder.h"
#include "GlobalMemory.h"
#include "GlobalRaces.h"
#include "Mbarrier.h"

#include <deque>
#include <memory>

namespace gemmc::emulator {

struct Cta;

/// What a register holds before its first write: a NaN in every format, and no valid address.
inline constexpr uint64_t kPoison = 0x7fff7fff7fff7fff;

/// As on the hardware, a shared address holds its CTA's rank in the cluster from this bit up.
inline constexpr unsigned kRankShift = 24;

/// Where a state space starts among generic addresses. No host pointer is this high.
inline uint64_t getWindow(Space space) {
  if (space == Space::Generic || space == Space::Global)
    return 0;
  Space window = space == Space::SharedCluster ? Space::Shared : space;
  return uint64_t{0xfe} << 56 | static_cast<uint64_t>(window) << 32;
}

/// An address resolved to Global, Shared, Param or Local.
struct Location {
  Space space;
  uint64_t offset;
  /// The owner of a shared address.
  Cta *cta = nullptr;
};

/// Why a path last stopped, for the deadlock report.
struct Wait {
  enum class Kind : uint8_t {
    None,
    Lanes,
    Mbarrier,
    Barrier,
    ClusterBarrier,
    Warpgroup,
    Registers,
    Memory
  };
  Kind kind = Kind::None;
  /// The lanes, address, barrier or count that is awaited.
  uint64_t subject = 0;
  uint32_t pc = 0;
};

/// Lanes of a warp that are at one instruction.
struct Path {
  uint32_t pc = 0;
  LaneMask lanes = 0;
  /// It cannot run while Cluster::epoch has this value.
  uint64_t asleepAt = 0;
  bool isPolling = false;
  /// It waits for other lanes at the place where a branch joins.
  bool isParked = false;
  /// It has arrived at the barrier that it is blocked on, in this generation of it.
  std::optional<uint32_t> generation;
  Wait wait;
};

/// Lanes that have parted and will meet at `pc`.
struct Join {
  uint32_t pc;
  LaneMask lanes;
};

/// What MMAs have to do with one register. MMAs are numbered from 1 in each warp.
struct MmaUse {
  uint32_t lastWriter = 0;
  uint32_t lastReader = 0;
  uint32_t mmaPc = 0;
  /// One more than the number of wgmma.fences before another instruction last touched it.
  uint32_t touchedAt = 0;
  uint32_t touchPc = 0;
};

struct WarpMmas {
  uint32_t issued = 0;
  uint32_t retired = 0;
  uint32_t fences = 0;
  bool isFencedSinceWait = false;
  /// The last MMA of each committed group that no wait has retired.
  std::deque<uint32_t> groups;
  std::vector<MmaUse> uses;
};

struct Warpgroup {
  /// An MMA that some of the four warps have yet to issue.
  struct Mma {
    uint32_t pc;
    std::array<uint64_t, 2> descriptors;
    unsigned warps;
  };
  Agent agent = 0;
  uint32_t issuedByAll = 0;
  std::deque<Mma> partlyIssued;
};

/// A bulk copy from shared to global memory. It reads at once and writes later.
struct BulkStore;

/// The copies that one thread has started, which only that thread can wait for.
struct ThreadCopies {
  struct Copy {
    std::byte *to;
    const std::byte *from;
    uint8_t bytes;
    uint8_t sourceBytes;
  };
  /// The agent of its cp.async copies, whose time counts them.
  Agent agent = 0;
  uint32_t issued = 0;
  std::deque<Copy> unfinished;
  /// The last copy of each committed group.
  std::deque<uint32_t> groups;

  using BulkGroup = std::vector<std::shared_ptr<BulkStore>>;
  BulkGroup openBulkGroup;
  std::deque<BulkGroup> bulkGroups;
  /// How many of `bulkGroups` are known to have read their sources.
  size_t readBulkGroups = 0;
};

struct Warp {
  Cta *cta = nullptr;
  /// Its index in the CTA and in the cluster.
  uint32_t index = 0;
  uint16_t id = 0;
  Agent agent = 0;
  LaneMask alive = 0;
  std::vector<Path> paths;
  std::vector<Join> joins;
  std::vector<Lanes> registers;
  std::vector<std::byte> local;
  uint32_t registerCount = 0;

  Clock clock;
  /// The clock at its last memory fence, which is what a relaxed signal passes on.
  Clock fenced;
  /// The clock at its last proxy fence that covers global memory.
  Clock globalProxyFenced;
  /// What relaxed reads have seen, which its next memory fence acquires.
  Clock unacquired;
  /// The lanes that have arrived at the cluster barrier and not yet waited, and when.
  LaneMask atClusterBarrier = 0;
  uint32_t clusterGeneration = 0;
  /// Its last strong read; repeating it is polling.
  std::array<uint64_t, 3> lastStrongRead{};
  /// Recent accesses by instruction, so that a loop that only reads allocates nothing.
  std::array<AccessId, 32> recentAccesses{};

  WarpMmas mmas;
  std::array<std::unique_ptr<ThreadCopies>, kWarpSize> copies;

  Stamp now() const { return {agent, clock.getTime(agent)}; }
  /// Follows every use of the clock by others, so that they do not learn of what comes later.
  void tick() { clock.see({agent, clock.getTime(agent) + 1}); }
  ThreadCopies &getCopies(unsigned lane);
};

struct NamedBarrier {
  uint32_t generation = 0;
  /// In threads; 0 stands for all that have not exited.
  uint32_t expected = 0;
  /// For each warp of the CTA.
  std::array<LaneMask, 32> arrived{};
  uint32_t waitingWarps = 0;
  Clock known;
};

struct Cta {
  uint32_t index = 0;
  uint32_t rank = 0;
  uint32_t liveWarps = 0;
  std::span<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  SharedMemory shared;
  std::map<uint32_t, std::shared_ptr<Mbarrier>> mbarriers;
  std::array<NamedBarrier, 16> barriers;
  /// Registers for each thread of a warp, as given up by setmaxnreg.
  int64_t spareRegisters = 0;

  /// What is sure to have happened when the CTA ends.
  Clock beforeExit;
  /// Remote and asynchronous uses of its shared memory, which must all end before it does.
  std::vector<AccessId> outsideUses;
  uint32_t exitPc = 0;
};

struct ClusterBarrier {
  uint32_t generation = 0;
  /// What the arrivals release, and what merely came before them, for even and odd generations.
  std::array<Clock, 2> released;
  std::array<Clock, 2> preceding;
};

struct Device {
  Device(const Kernel &kernel, const Launch &launch);

  const Kernel &kernel;
  const Launch &launch;
  GlobalMemory global;
  GlobalRaces races;
  std::vector<std::byte> parameters;
  /// Counts the strong writes that changed memory, for the clusters that poll it.
  uint64_t signals = 0;
  /// How many more bytes written to global memory count as a sign of life.
  int64_t writeAllowance;
  /// Whether a warp has waited for the previous kernel, and whether one let the next kernel start
  /// before it had.
  bool hasWaited = false, releasesEarly = false;
};

struct Cluster {
  /// The end of an asynchronous operation, which the scheduler runs when it likes.
  struct Event {
    std::function<void()> run;
    uint32_t pc;
    uint16_t warp;
  };

  /// Takes over the large buffers of `finished`, if there is one.
  Cluster(Device &device, uint32_t index, uint32_t firstSm, Cluster *finished);

  /// Runs until every thread has exited, and returns true, or until none can go on.
  bool run();
  bool pollsGlobalMemory() const;
  /// One line for each set of warps that wait for the same thing.
  std::string describeWaits() const;

  Agent addAgent() { return agentCount++; }
  AccessId addAccess(Access access);
  /// Something has changed that a sleeping path may be waiting for.
  void noteProgress() {
    ++epoch;
    idleRounds = 0;
  }
  void noteGlobalWrite(uint64_t bytes);
  std::string describe(uint32_t pc, uint16_t warp) const;
  /// A line of a report that says where `access` was made.
  std::string note(std::string_view what, const Access &access) const;

  Device &device;
  Random random;
  std::vector<Cta> ctas;
  std::vector<Warp> warps;
  std::vector<Event> events;
  std::vector<Access> accesses;
  ClusterBarrier barrier;
  /// What release operations have left at each generic address.
  std::map<uint64_t, Clock> releases;
  /// Whether it has made a strong read of global memory, as it must to wait for another cluster.
  bool readsGlobalFlags = false;
  Agent agentCount = kPreviousGrid + 1;
  uint64_t epoch = 1;
  uint32_t idleRounds = 0;
  /// Instructions run so far, with MMAs and copies weighted by their size.
  uint64_t work = 0;
  uint64_t workAtLastWrite = 0;
};

/// One instruction being run by some lanes of a warp.
struct Step {
  Cluster &cluster;
  Cta &cta;
  Warp &warp;
  Path &path;
  /// The path's lanes whose guard holds; never empty.
  LaneMask active;
  uint32_t target = kNone;

  Lanes &operator[](Slot slot) const { return warp.registers[slot]; }
  bool test(Condition condition, unsigned lane) const {
    return ((*this)[condition.slot][lane] & 1) != condition.negated;
  }
  /// The operand's value, which must be the same in every active lane.
  uint64_t getUniform(Slot slot, unsigned bits, std::string_view what) const;

  Outcome block(Wait::Kind kind, uint64_t subject = 0) const {
    path.wait = {kind, subject, path.pc};
    return Outcome::Blocked;
  }
  Outcome poll(Wait::Kind kind, uint64_t subject) const {
    path.wait = {kind, subject, path.pc};
    return Outcome::Polled;
  }
  /// Whether all live lanes among `members` are here. If not, the instruction must block.
  bool gather(LaneMask members = kAllLanes) const;
  /// The same, for an instruction that needs all 32 lanes.
  bool gatherWholeWarp() const;
  void defer(std::function<void()> event) const;

  Location locate(AddressOperand operand, unsigned lane, uint64_t alignment) const;
  Location locateShared(AddressOperand operand, unsigned lane, uint64_t alignment) const;
  /// Records an access that is over when the instruction is.
  AccessId addAccess(unsigned flags) const;
  /// Records an access that is over at `end`, or at a time still to be set.
  AccessId addDeferredAccess(unsigned flags, Stamp end = {}) const;
  /// Fails if `target` has ended, or later if it can end before the access does.
  void keepAlive(Cta &target, AccessId access) const;
  std::byte *accessGlobal(uint64_t address, uint64_t bytes, bool writes) const;
  /// An access in any state space that is over when the instruction is.
  std::byte *access(Location location, unsigned lane, uint32_t bytes, unsigned flags) const;
  /// The mbarrier at `location`, whose initialisation this warp must know of.
  const std::shared_ptr<Mbarrier> &getMbarrier(Location location) const;
};

/// Checks an instruction's registers against the MMAs in flight.
void checkMmaRegisters(Step &step, const Op &op);
/// Completes the barriers that were waiting only for lanes that have now exited.
void releaseBarriers(Cluster &cluster, Cta &cta);

/// An instruction that sets `to` in each active lane to `compute` of the sources in that lane.
template <typename Compute, typename... Slots>
Action lanewise(Slot to, Compute compute, Slots... from) {
  return [=](Step &step) {
    Lanes *registers = step.warp.registers.data();
    forEachLane(step.active,
                [&](unsigned lane) { registers[to][lane] = compute(registers[from][lane]...); });
    return Outcome::Next;
  };
}

inline Action doNothing() {
  return [](Step &) { return Outcome::Next; };
}

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_MACHINE_H
