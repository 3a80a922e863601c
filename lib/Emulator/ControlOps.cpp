// Branches, exits, the barriers of warps, CTAs and clusters, and other instructions that wait.
#include "Machine.h"

namespace gemmc::emulator {
namespace {

Action decodeBranch(Decoder &decoder) {
  bool isUniform = decoder.take("uni");
  Op &op = decoder.getOp();
  op.kind = Op::Kind::Branch;
  op.targets = decoder.getTargets(decoder.next());
  return [=, target = op.targets.front()](Step &step) {
    step.target = target;
    if (isUniform && step.active != step.path.lanes)
      fail({"divergence: only lanes ", hex(step.active), " take a branch marked .uni"});
    return Outcome::Jump;
  };
}

Action decodeIndexedBranch(Decoder &decoder) {
  decoder.require("idx");
  decoder.take("uni");
  Slot indices = decoder.source();
  Op &op = decoder.getOp();
  op.kind = Op::Kind::Branch;
  op.targets = decoder.getTargets(decoder.next());
  return [=, targets = op.targets](Step &step) {
    uint32_t index = step[indices][firstLane(step.active)];
    if (index >= targets.size())
      fail({"out of bounds: branch target ", index, " of ", targets.size()});
    step.target = targets[index];
    forEachLane(step.active, [&](unsigned lane) {
      if (lowBits(step[indices][lane], 32) != index)
        step.active &= ~laneBit(lane);
    });
    return Outcome::Dispatch;
  };
}

/// Unlike the other warp-level instructions, this one also meets lanes that wait at another copy.
Action decodeWarpBarrier(Decoder &decoder) {
  decoder.require("sync");
  decoder.getOp().kind = Op::Kind::WarpBarrier;
  return [memberMask = decoder.source()](Step &step) {
    LaneMask members = 0;
    forEachLane(step.active, [&](unsigned lane) { members |= step[memberMask][lane]; });
    auto waitsElsewhere = [&](const Path &other) {
      return &other != &step.path && (other.lanes & members) && other.wait.pc == other.pc &&
             other.wait.kind == Wait::Kind::Lanes &&
             step.cluster.device.kernel.ops[other.pc].kind == Op::Kind::WarpBarrier;
    };
    LaneMask missing = members;
    for (const Path &other : step.warp.paths)
      missing &= waitsElsewhere(other) ? ~other.lanes : kAllLanes;
    if (!step.gather(missing))
      return Outcome::Blocked;
    for (Path &other : step.warp.paths)
      if (waitsElsewhere(other))
        other = {other.pc + 1, other.lanes};
    step.path.wait = {};
    step.warp.tick();
    return Outcome::Next;
  };
}

/// A warp counts as 32 threads once all its live lanes have arrived.
void tryComplete(Cluster &cluster, Cta &cta, NamedBarrier &barrier) {
  uint32_t arrivedWarps = 0;
  for (const Warp &warp : cta.warps) {
    LaneMask arrived = barrier.arrived[warp.index];
    arrivedWarps += arrived && !(warp.alive & ~arrived);
  }
  uint32_t needed = barrier.expected ? barrier.expected / kWarpSize : cta.liveWarps;
  if (!arrivedWarps || arrivedWarps < needed)
    return;
  for (Warp &warp : cta.warps)
    if (barrier.waitingWarps >> warp.index & 1)
      warp.clock.join(barrier.known);
  barrier = {barrier.generation + 1};
  cluster.noteProgress();
}

void arrive(Step &step, uint32_t id, uint32_t threads, bool waits) {
  NamedBarrier &barrier = step.cta.barriers[id];
  Warp &warp = step.warp;
  bool isFirst = barrier.arrived == decltype(barrier.arrived){};
  auto getCount = [&](uint32_t count) { return count ? count : step.cta.warps.size() * kWarpSize; };
  if (threads % kWarpSize)
    fail({"barrier misuse: a count of ", threads, " threads is not a multiple of 32"});
  if (!isFirst && getCount(threads) != getCount(barrier.expected))
    fail({"barrier misuse: barrier ", id, " is used for ", getCount(threads), " threads and for ",
          getCount(barrier.expected), " at once"});
  if (barrier.arrived[warp.index] & step.active)
    fail({"barrier misuse: this warp arrives at barrier ", id, " again before it completes"});
  barrier.expected = threads;
  barrier.arrived[warp.index] |= step.active;
  barrier.waitingWarps |= uint32_t{waits} << warp.index;
  barrier.known.join(warp.clock);
  warp.tick();
  tryComplete(step.cluster, step.cta, barrier);
}

Action decodeNamedBarrier(Decoder &decoder) {
  decoder.take("cta");
  bool isAligned = decoder.take("aligned") || decoder.getOpcode() == "bar";
  bool waits = decoder.requireOneOf({"arrive", "sync"});
  Slot idSlot = decoder.source();
  Slot countSlot = decoder.hasOperand() ? decoder.source() : decoder.constant(0);
  return [=](Step &step) {
    uint32_t id = step.getUniform(idSlot, 32, "the barrier's number");
    if (id >= step.cta.barriers.size())
      fail({"barrier misuse: there is no barrier ", id});
    const NamedBarrier &barrier = step.cta.barriers[id];
    if (!step.path.generation) {
      if (isAligned && !step.gather())
        return Outcome::Blocked;
      step.path.generation = barrier.generation;
      arrive(step, id, step.getUniform(countSlot, 32, "the barrier's count"), waits);
    }
    if (waits && step.path.generation == barrier.generation)
      return step.block(Wait::Kind::Barrier, id);
    step.path.generation.reset();
    return Outcome::Next;
  };
}

void tryCompleteClusterBarrier(Cluster &cluster) {
  bool anyArrived = false;
  for (const Warp &warp : cluster.warps) {
    bool isCurrent = warp.clusterGeneration == cluster.barrier.generation;
    LaneMask arrived = isCurrent ? warp.atClusterBarrier : 0;
    if (warp.alive & ~arrived)
      return;
    anyArrived |= arrived != 0;
  }
  if (anyArrived) {
    ++cluster.barrier.generation;
    cluster.noteProgress();
  }
}

Action decodeClusterBarrier(Decoder &decoder) {
  bool isAligned = decoder.take("aligned");
  if (decoder.requireOneOf({"arrive", "wait"})) {
    decoder.take("acquire");
    return [=](Step &step) {
      Warp &warp = step.warp;
      const ClusterBarrier &barrier = step.cluster.barrier;
      if (isAligned && !step.gather())
        return Outcome::Blocked;
      if (step.active & ~warp.atClusterBarrier)
        fail({"deadlock: this waits at the cluster barrier without having arrived"});
      if (warp.clusterGeneration == barrier.generation)
        return step.block(Wait::Kind::ClusterBarrier);
      warp.atClusterBarrier &= ~step.active;
      warp.clock.join(barrier.released[warp.clusterGeneration % 2]);
      step.cta.beforeExit.join(barrier.preceding[warp.clusterGeneration % 2]);
      step.cluster.noteProgress();
      return Outcome::Next;
    };
  }
  bool isRelaxed = decoder.takeOneOf({"release", "relaxed"}) == 1;
  return [=](Step &step) {
    Warp &warp = step.warp;
    ClusterBarrier &barrier = step.cluster.barrier;
    if (isAligned && !step.gather())
      return Outcome::Blocked;
    if (step.active & warp.atClusterBarrier)
      fail({"barrier misuse: this arrives at the cluster barrier again without having waited"});
    // Other lanes of this warp have yet to leave the last generation.
    if (warp.atClusterBarrier && warp.clusterGeneration != barrier.generation)
      return step.block(Wait::Kind::ClusterBarrier);
    warp.atClusterBarrier |= step.active;
    warp.clusterGeneration = barrier.generation;
    barrier.released[barrier.generation % 2].join(isRelaxed ? warp.fenced : warp.clock);
    barrier.preceding[barrier.generation % 2].join(warp.clock);
    warp.tick();
    tryCompleteClusterBarrier(step.cluster);
    return Outcome::Next;
  };
}

Action decodeSetMaxRegisters(Decoder &decoder) {
  for (const char *modifier : {"sync", "aligned", "u32"})
    decoder.require(modifier);
  decoder.requireOneOf({"inc", "dec"});
  int64_t count = decoder.immediate();
  if (count < 24 || count > 256 || count % 8)
    decoder.refuse("its count must be a multiple of 8 from 24 to 256");
  return [=](Step &step) {
    if (!step.gather())
      return Outcome::Blocked;
    if (!step.warp.registerCount)
      return Outcome::Next;
    int64_t needed = count - step.warp.registerCount;
    if (needed > step.cta.spareRegisters)
      return step.block(Wait::Kind::Registers, needed - step.cta.spareRegisters);
    step.cta.spareRegisters -= needed;
    step.warp.registerCount = count;
    if (needed < 0)
      step.cluster.noteProgress();
    return Outcome::Next;
  };
}

Action decodeGridDependency(Decoder &decoder) {
  if (decoder.requireOneOf({"wait", "launch_dependents"}))
    return [](Step &step) {
      step.cluster.device.releasesEarly |= !step.warp.clock.hasSeen({kPreviousGrid, 1});
      return Outcome::Next;
    };
  return [](Step &step) {
    step.cluster.device.hasWaited = true;
    step.warp.clock.see({kPreviousGrid, 1});
    return Outcome::Next;
  };
}

} // namespace

void releaseBarriers(Cluster &cluster, Cta &cta) {
  for (NamedBarrier &barrier : cta.barriers)
    if (barrier.waitingWarps)
      tryComplete(cluster, cta, barrier);
  tryCompleteClusterBarrier(cluster);
}

Action decodeControl(Decoder &decoder) {
  const std::string &opcode = decoder.getOpcode();
  if (opcode == "bra")
    return decodeBranch(decoder);
  if (opcode == "brx")
    return decodeIndexedBranch(decoder);
  if (opcode == "bar" || opcode == "barrier")
    return decoder.take("warp")      ? decodeWarpBarrier(decoder)
           : decoder.take("cluster") ? decodeClusterBarrier(decoder)
                                     : decodeNamedBarrier(decoder);
  if (opcode == "setmaxnreg")
    return decodeSetMaxRegisters(decoder);
  if (opcode == "griddepcontrol")
    return decodeGridDependency(decoder);
  if (opcode == "nanosleep") {
    decoder.source(decoder.takeType());
    return doNothing();
  }
  if (opcode == "ret" || opcode == "exit") {
    decoder.take("uni");
    decoder.getOp().kind = Op::Kind::Exit;
    return [](Step &) { return Outcome::Exit; };
  }
  if (opcode != "trap")
    return {};
  decoder.getOp().kind = Op::Kind::Trap;
  return [](Step &) -> Outcome { fail({"trap: the kernel stopped itself"}); };
}

} // namespace gemmc::emulator
