// Happens-before within one cluster, as vector clocks.
//
// An agent is a sequence of events. Besides each warp, these are agents: an mbarrier (its time
// counts completed phases), a warpgroup's MMAs, and one thread's cp.async copies. So "that copy is
// known to be complete" is the same question as "that store is known to have happened".
#ifndef GEMMC_LIB_EMULATOR_CLOCK_H
#define GEMMC_LIB_EMULATOR_CLOCK_H

#include <algorithm>
#include <cstdint>
#include <vector>

namespace gemmc::emulator {

using Agent = uint32_t;
/// The kernel ahead of this one on the stream. Its time 1 is its end.
inline constexpr Agent kPreviousGrid = 0;

/// An event: an agent at one of its times, which start at 1.
struct Stamp {
  /// The time of an asynchronous access whose end is not yet tied to any event.
  static constexpr uint32_t kInFlight = UINT32_MAX;

  Agent agent = kPreviousGrid;
  uint32_t time = kInFlight;

  bool operator==(const Stamp &) const = default;
};

class Clock {
public:
  uint32_t getTime(Agent agent) const { return agent < times.size() ? times[agent].seen : 0; }
  bool hasSeen(Stamp stamp) const { return stamp.time <= getTime(stamp.agent); }
  /// Whether a proxy fence lies between `stamp` and now, in whichever thread.
  bool hasFenced(Stamp stamp) const {
    return stamp.agent < times.size() && stamp.time <= times[stamp.agent].fenced;
  }
  bool hasSeenAll(const Clock &other) const {
    for (Agent agent = 0; agent < other.times.size(); ++agent)
      if (!hasSeen({agent, other.times[agent].seen}))
        return false;
    return true;
  }

  void see(Stamp stamp) {
    if (times.size() <= stamp.agent)
      times.resize(stamp.agent + 1);
    times[stamp.agent].seen = std::max(times[stamp.agent].seen, stamp.time);
  }
  void join(const Clock &other) {
    if (times.size() < other.times.size())
      times.resize(other.times.size());
    for (size_t agent = 0; agent < other.times.size(); ++agent) {
      times[agent].seen = std::max(times[agent].seen, other.times[agent].seen);
      times[agent].fenced = std::max(times[agent].fenced, other.times[agent].fenced);
    }
  }
  void fenceProxy() {
    for (Times &entry : times)
      entry.fenced = entry.seen;
  }

private:
  struct Times {
    uint32_t seen = 0;
    uint32_t fenced = 0;
  };
  std::vector<Times> times;
};

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_CLOCK_H
