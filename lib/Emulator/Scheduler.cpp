// Runs one cluster: interleaves its warps and the ends of its copies in an order drawn from the
// seed, parts and rejoins lanes, and notices when nothing can go on.
#include "Machine.h"

namespace gemmc::emulator {
namespace {

/// An idle round lets every polling path try again although nothing has changed. After the first
/// count, parked lanes stop waiting for the rest, as they do on the hardware.
constexpr uint32_t kIdleRoundsBeforeUnparking = 16;
constexpr uint32_t kIdleRoundsBeforeStall = 1024;
/// Ends the loops that poll nothing the emulator recognises. It is for each CTA of a cluster.
constexpr uint64_t kMaxWorkWithoutWriting = uint64_t{1} << 27;
constexpr uint32_t kMaxSlice = 512;

bool canRun(const Cluster &cluster, const Path &path) {
  return !path.isParked && path.asleepAt != cluster.epoch;
}

/// Merges the paths that have met, and parks those that must wait at a join for the rest.
void settle(Warp &warp) {
  std::vector<Path> &paths = warp.paths;
  for (auto path = paths.begin(); path != paths.end(); ++path) {
    for (auto other = path + 1; other != paths.end(); ++other) {
      if (path->lanes && other->lanes && other->pc == path->pc &&
          other->generation == path->generation) {
        path->lanes |= std::exchange(other->lanes, 0);
        path->asleepAt = 0;
      }
    }
  }
  std::erase_if(paths, [](const Path &path) { return !path.lanes; });
  for (Path &path : paths)
    path.isParked = false;
  std::erase_if(warp.joins, [&](Join join) {
    LaneMask awaited = join.lanes & warp.alive;
    for (Path &path : paths) {
      if (path.pc != join.pc || !(path.lanes & awaited))
        continue;
      if (!(awaited & ~path.lanes))
        return true;
      path.isParked = true;
    }
    return !awaited;
  });
}

/// Sends some of a path's lanes to `pc`, to meet the others again at `join`.
void split(Warp &warp, Path &path, LaneMask leaving, uint32_t pc, uint32_t join) {
  auto covers = [&](Join outer) { return outer.pc == join && !(path.lanes & ~outer.lanes); };
  if (join != kNone && std::none_of(warp.joins.begin(), warp.joins.end(), covers))
    warp.joins.push_back({join, path.lanes});
  path.lanes &= ~leaving;
  warp.paths.push_back({pc, leaving});
}

void endCta(Cluster &cluster, Cta &cta) {
  for (AccessId id : cta.outsideUses) {
    const Access &use = cluster.accesses[id];
    if (!cta.beforeExit.hasSeen(use.end))
      fail({"early exit: CTA ", cta.index, " can end while ",
            use.has(Access::Deferred) ? "a copy" : "another CTA", " still uses its shared memory"},
           cluster.note("the use", use));
  }
}

void exitLanes(Step &step) {
  Warp &warp = step.warp;
  warp.alive &= ~step.active;
  step.path.lanes &= ~step.active;
  if (!warp.alive) {
    step.cta.beforeExit.join(warp.clock);
    step.cta.exitPc = step.path.pc;
    if (--step.cta.liveWarps == 0)
      endCta(step.cluster, step.cta);
  }
  releaseBarriers(step.cluster, step.cta);
  step.cluster.noteProgress();
}

LaneMask getActiveLanes(const Warp &warp, const Path &path, const Op &op) {
  if (op.guard == kNone)
    return path.lanes;
  LaneMask holds = 0;
  for (unsigned lane = 0; lane < kWarpSize; ++lane)
    holds |= (warp.registers[op.guard][lane] & 1) << lane;
  return path.lanes & (op.guardNegated ? ~holds : holds);
}

/// Runs a path's next instruction. Returns whether it goes on with the same lanes.
bool runInstruction(Cluster &cluster, Warp &warp, Path &path) {
  const Op &op = cluster.device.kernel.ops[path.pc];
  Step step{cluster, *warp.cta, warp, path, getActiveLanes(warp, path, op)};
  ++cluster.work;
  if (step.active && (!op.reads.empty() || !op.writes.empty()))
    checkMmaRegisters(step, op);
  Outcome outcome = step.active ? op.run(step) : Outcome::Next;
  switch (outcome) {
  case Outcome::Next:
    ++path.pc;
    return true;
  case Outcome::Jump:
  case Outcome::Dispatch:
    if (step.active == path.lanes) {
      path.pc = step.target;
      return true;
    }
    path.pc += outcome == Outcome::Jump;
    split(warp, path, step.active, step.target, op.join);
    return false;
  case Outcome::Exit:
    exitLanes(step);
    ++path.pc;
    return false;
  case Outcome::Polled:
    ++path.pc;
    path.asleepAt = cluster.epoch;
    path.isPolling = true;
    return false;
  case Outcome::Blocked:
    path.asleepAt = cluster.epoch;
    path.isPolling = false;
    if (step.active != path.lanes)
      split(warp, path, path.lanes & ~step.active, path.pc + 1, path.pc + 1);
    return false;
  }
  return false;
}

bool meetsOtherLanes(const Warp &warp, const Path &path) {
  for (const Path &other : warp.paths)
    if (&other != &path && other.pc == path.pc)
      return true;
  return std::any_of(warp.joins.begin(), warp.joins.end(),
                     [&](Join join) { return join.pc == path.pc; });
}

void runSlice(Cluster &cluster, Warp &warp, Path &path) {
  bool isAlone = warp.paths.size() == 1 && warp.joins.empty();
  try {
    uint32_t left = 1 + cluster.random.below(kMaxSlice);
    while (left-- && runInstruction(cluster, warp, path))
      if (!isAlone && meetsOtherLanes(warp, path))
        break;
  } catch (const Fault &fault) {
    fail({fault.message, "\n  at ", cluster.describe(path.pc, warp.id), fault.notes});
  }
  settle(warp);
}

void runEvent(Cluster &cluster) {
  std::swap(cluster.events[cluster.random.below(cluster.events.size())], cluster.events.back());
  Cluster::Event event = std::move(cluster.events.back());
  cluster.events.pop_back();
  try {
    event.run();
  } catch (const Fault &fault) {
    fail({fault.message, "\n  at ", cluster.describe(event.pc, event.warp), fault.notes});
  }
}

void startIdleRound(Cluster &cluster) {
  bool unpark = ++cluster.idleRounds % kIdleRoundsBeforeUnparking == 0;
  for (Warp &warp : cluster.warps) {
    if (unpark)
      warp.joins.clear();
    for (Path &path : warp.paths) {
      path.isParked &= !unpark;
      if (path.isPolling)
        path.asleepAt = 0;
    }
  }
}

} // namespace

bool Cluster::run() {
  noteProgress();
  // How readily copies end while warps could still run: from at once to hardly ever.
  uint32_t eventOdds = 1U << random.below(8);
  std::vector<std::pair<Warp *, Path *>> ready;
  while (true) {
    ready.clear();
    for (Warp &warp : warps)
      for (Path &path : warp.paths)
        if (canRun(*this, path))
          ready.emplace_back(&warp, &path);

    if (!events.empty() && (ready.empty() || random.below(eventOdds) == 0)) {
      runEvent(*this);
    } else if (!ready.empty()) {
      auto [warp, path] = ready[random.below(ready.size())];
      runSlice(*this, *warp, *path);
    } else if (std::none_of(ctas.begin(), ctas.end(), [](Cta &cta) { return cta.liveWarps; })) {
      return true;
    } else if (idleRounds < kIdleRoundsBeforeStall) {
      startIdleRound(*this);
    } else {
      return false;
    }
    if (work - workAtLastWrite > kMaxWorkWithoutWriting * ctas.size())
      fail({"deadlock: a cluster has run some ", work - workAtLastWrite,
            " instructions without new output, so it is taken to spin for ever", describeWaits()});
  }
}

bool Cluster::pollsGlobalMemory() const {
  for (const Warp &warp : warps)
    for (const Path &path : warp.paths)
      if (path.isPolling && path.wait.kind == Wait::Kind::Memory)
        return true;
  return false;
}

} // namespace gemmc::emulator
