// An mbarrier: its counts, and what each of its phases tells a waiter.
#ifndef GEMMC_LIB_EMULATOR_MBARRIER_H
#define GEMMC_LIB_EMULATOR_MBARRIER_H

#include "SharedMemory.h"

#include <string>

namespace gemmc::emulator {

class Mbarrier {
public:
  /// A wait by parity that has passed. It would hang if the next phase ended before it ran.
  struct PassedWait {
    Access wait;
    /// The warp's next MMA, whose end tells of the wait too.
    Stamp nextMma;
  };

  Mbarrier(Cluster &cluster, uint32_t offset, uint32_t count, AccessId init);

  AccessId getInit() const { return init; }
  /// The index of the current phase, which is also the number of completed ones.
  uint32_t getPhase() const { return phase; }
  /// The event that ends the current phase.
  Stamp getPhaseEnd() const { return {agent, phase + 1}; }

  /// Fails unless an update by someone who knows `clock` is sure to miss the earlier phases.
  void checkUpdate(const Clock &clock) const;
  /// Lets the waiters of the current phase know `clock`.
  void publish(const Clock &clock) { current.known.join(clock); }
  void publish(Stamp stamp) { current.known.see(stamp); }
  void arrive(uint32_t count);
  void addPendingArrival() { ++pendingArrivals; }
  void dropArrivals(uint32_t count) { expectedArrivals -= count; }
  void expectBytes(int64_t bytes);
  /// Ends an asynchronous operation, started by someone who knew `clock`, in the current phase.
  void complete(const Clock &clock, int64_t bytes, uint32_t arrivals = 0);
  /// A parity names every other phase. Fails, now or at the current phase's end, unless the wait
  /// is sure to pass with the last completed one.
  void checkParityWait(const Clock &clock, PassedWait passed);
  /// A wait has succeeded: `clock` learns of the last completed phase.
  void observe(Clock &clock) const;

  std::string getName() const;
  std::string describeCounts() const;

private:
  struct Phase {
    Clock known;
    /// Only a wait can tell that such a phase is over.
    bool isAsynchronous = false;
  };

  bool knowsEnd(const Clock &clock, const Phase &past, uint32_t index) const;
  void advance();

  Cluster *cluster;
  Agent agent;
  uint32_t offset;
  AccessId init;
  uint32_t phase = 0;
  int64_t expectedArrivals;
  int64_t pendingArrivals;
  int64_t pendingBytes = 0;
  Phase current;
  Phase last;
  Phase beforeLast;
  /// The latest of each warp in the current phase.
  std::vector<PassedWait> passedWaits;
};

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_MBARRIER_H
