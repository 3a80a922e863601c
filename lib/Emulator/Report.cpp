// Says where things happened and who waits for what.
#include "Machine.h"

namespace gemmc::emulator {
namespace {

/// "0-3, 8" for the set bits of `members`.
std::string listMembers(uint32_t members) {
  std::string text;
  while (members) {
    unsigned first = std::countr_zero(members);
    unsigned count = std::countr_one(members >> first);
    text += concat({text.empty() ? "" : ", ", first});
    if (count > 1)
      text += concat({"-", first + count - 1});
    members &= ~static_cast<uint32_t>(lowBits(UINT32_MAX, count) << first);
  }
  return text;
}

std::string describeWait(const Cluster &cluster, const Cta &cta, const Path &path) {
  const Wait &wait = path.wait;
  switch (wait.kind) {
  case Wait::Kind::Lanes:
    return "lanes " + listMembers(wait.subject & ~path.lanes) + " of the same warp";
  case Wait::Kind::Mbarrier: {
    auto found = cta.mbarriers.find(wait.subject);
    if (found == cta.mbarriers.end())
      return "an mbarrier that was invalidated";
    return found->second->getName() + ", whose " + found->second->describeCounts();
  }
  case Wait::Kind::Barrier: {
    const NamedBarrier &barrier = cta.barriers[wait.subject];
    unsigned arrived = 0;
    for (LaneMask lanes : barrier.arrived)
      arrived += std::popcount(lanes);
    return concat({"barrier ", wait.subject, ", which has ", arrived, " of ",
                   barrier.expected ? barrier.expected : cta.liveWarps * kWarpSize, " threads"});
  }
  case Wait::Kind::ClusterBarrier:
    return "the cluster barrier";
  case Wait::Kind::Warpgroup:
    return "the rest of the warpgroup to issue its MMAs";
  case Wait::Kind::Registers:
    return concat({wait.subject, " more registers a thread, which no warp has given up"});
  case Wait::Kind::Memory:
    return "a change to " + (wait.subject >= getWindow(Space::Shared)
                                 ? "shared address " + hex(lowBits(wait.subject, kRankShift))
                                 : cluster.device.global.describe(wait.subject));
  case Wait::Kind::None:
    break;
  }
  return "nothing";
}

std::string describePath(const Cluster &cluster, const Cta &cta, const Path &path) {
  const Kernel &kernel = cluster.device.kernel;
  if (path.isParked)
    return "waiting for the rest of the warp\n    at " + kernel.describe(path.pc);
  if (path.asleepAt != cluster.epoch)
    return "running\n    at " + kernel.describe(path.pc);
  return "waiting for " + describeWait(cluster, cta, path) + "\n    at " +
         kernel.describe(path.wait.pc);
}

} // namespace

std::string Cluster::describe(uint32_t pc, uint16_t warp) const {
  return concat({device.kernel.describe(pc), ", in warp ", warps[warp].index, " of CTA ",
                 warps[warp].cta->index});
}

std::string Cluster::note(std::string_view what, const Access &access) const {
  return concat({"\n  ", what, ": ", describe(access.pc, access.warp)});
}

std::string Cluster::describeWaits() const {
  std::string text;
  for (const Cta &cta : ctas) {
    std::map<std::string, uint32_t> warpsByState;
    for (const Warp &warp : cta.warps)
      for (const Path &path : warp.paths)
        warpsByState[describePath(*this, cta, path)] |= 1U << warp.index;
    if (warpsByState.empty())
      text += concat({"\n  CTA ", cta.index, " has exited"});
    for (const auto &[state, members] : warpsByState)
      text += concat({"\n  CTA ", cta.index, std::has_single_bit(members) ? ", warp " : ", warps ",
                      listMembers(members), ": ", state});
  }
  return text;
}

} // namespace gemmc::emulator
