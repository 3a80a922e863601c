#include "Machine.h"

namespace gemmc::emulator {

constexpr int64_t kMaxCount = (1 << 20) - 1;

Mbarrier::Mbarrier(Cluster &cluster, uint32_t offset, uint32_t count, AccessId init)
    : cluster(&cluster), agent(cluster.addAgent()), offset(offset), init(init),
      expectedArrivals(count), pendingArrivals(count) {
  if (count < 1 || count > kMaxCount)
    fail({"mbarrier misuse: a count of ", count, " is not between 1 and ", kMaxCount});
}

std::string Mbarrier::getName() const { return "the mbarrier at shared address " + hex(offset); }

std::string Mbarrier::describeCounts() const {
  return concat({"phase ", phase, " lacks ", pendingArrivals, " of ", expectedArrivals,
                 " arrivals and ", pendingBytes, " bytes"});
}

bool Mbarrier::knowsEnd(const Clock &clock, const Phase &past, uint32_t index) const {
  return clock.hasSeen({agent, index + 1}) ||
         (!past.isAsynchronous && clock.hasSeenAll(past.known));
}

void Mbarrier::checkUpdate(const Clock &clock) const {
  if (phase > 0 && !knowsEnd(clock, last, phase - 1))
    fail({"race: this counts towards phase ", phase, " of ", getName(),
          ", but nothing orders it after the end of phase ", phase - 1},
         cluster->note("its initialisation", cluster->accesses[init]));
}

void Mbarrier::arrive(uint32_t count) {
  if (count < 1 || count > pendingArrivals)
    fail({"mbarrier misuse: ", count, " more arrivals at ", getName(), ", whose ",
          describeCounts()});
  pendingArrivals -= count;
  advance();
}

void Mbarrier::expectBytes(int64_t bytes) {
  pendingBytes += bytes;
  if (pendingBytes > kMaxCount || pendingBytes < -kMaxCount)
    fail({"mbarrier misuse: the byte count of ", getName(), " overflows: ", describeCounts()});
  advance();
}

void Mbarrier::complete(const Clock &clock, int64_t bytes, uint32_t arrivals) {
  checkUpdate(clock);
  publish(clock);
  current.isAsynchronous = true;
  if (arrivals)
    arrive(arrivals);
  else
    expectBytes(-bytes);
}

void Mbarrier::advance() {
  if (pendingArrivals || pendingBytes)
    return;
  for (const PassedWait &passed : passedWaits)
    if (!current.known.hasSeen(passed.wait.end) && !current.known.hasSeen(passed.nextMma))
      fail({"race: this can end phase ", phase, " of ", getName(),
            " before a wait for the phase before it has run, which would then miss its turn"},
           cluster->note("the wait", passed.wait));
  passedWaits.clear();
  ++phase;
  pendingArrivals = expectedArrivals;
  std::swap(beforeLast, last);
  last = current;
  current.isAsynchronous = false;
  cluster->noteProgress();
}

void Mbarrier::checkParityWait(const Clock &clock, PassedWait passed) {
  std::erase_if(passedWaits, [&](PassedWait old) { return old.wait.warp == passed.wait.warp; });
  passedWaits.push_back(passed);
  if (phase > 1 && !knowsEnd(clock, beforeLast, phase - 2))
    fail({"race: this wait ends with phase ", phase - 1, " of ", getName(),
          ", but its parity would also have let it pass before the end of phase ", phase - 2},
         cluster->note("its initialisation", cluster->accesses[init]));
}

void Mbarrier::observe(Clock &clock) const {
  clock.join(last.known);
  clock.see({agent, phase});
}

} // namespace gemmc::emulator
