// The mbarrier instructions.
#include "Machine.h"

namespace gemmc::emulator {
namespace {

constexpr unsigned kMbarrierBytes = 8;

Action decodeInit(Decoder &decoder, Space space) {
  AddressOperand address = decoder.address(space);
  return [=, count = decoder.source()](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      Location location = step.locateShared(address, lane, kMbarrierBytes);
      step.access(location, lane, kMbarrierBytes, Access::Writes);
      location.cta->mbarriers[location.offset] = std::make_shared<Mbarrier>(
          step.cluster, location.offset, step[count][lane], step.addAccess(Access::Writes));
    });
    return Outcome::Next;
  };
}

Action decodeInvalidate(Decoder &decoder, Space space) {
  return [address = decoder.address(space)](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      Location location = step.locateShared(address, lane, kMbarrierBytes);
      step.getMbarrier(location);
      location.cta->mbarriers.erase(location.offset);
    });
    return Outcome::Next;
  };
}

Mbarrier &beginUpdate(Step &step, AddressOperand address, unsigned lane, bool releases) {
  Location location = step.locateShared(address, lane, kMbarrierBytes);
  Mbarrier &mbarrier = *step.getMbarrier(location);
  // A relaxed update passes on no clock, so the owner learns of it only from the phase's end.
  if (location.cta != &step.cta)
    step.keepAlive(*location.cta, releases ? step.addAccess(0)
                                           : step.addDeferredAccess(0, mbarrier.getPhaseEnd()));
  mbarrier.checkUpdate(step.warp.clock);
  mbarrier.publish(releases ? step.warp.clock : step.warp.fenced);
  return mbarrier;
}

Action decodeArrive(Decoder &decoder, Space space, bool drops) {
  bool releases = decoder.takeOneOf({"release", "relaxed"}) != 1;
  bool expectsBytes = decoder.take("expect_tx");
  decoder.take("noComplete");
  Slot state = decoder.destination();
  AddressOperand address = decoder.address(space);
  Slot bytes = expectsBytes ? decoder.source() : kNone;
  Slot count = decoder.hasOperand() ? decoder.source() : decoder.constant(1);
  return [=](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      Mbarrier &mbarrier = beginUpdate(step, address, lane, releases);
      uint32_t phase = mbarrier.getPhase();
      if (expectsBytes)
        mbarrier.expectBytes(static_cast<uint32_t>(step[bytes][lane]));
      if (drops)
        mbarrier.dropArrivals(step[count][lane]);
      mbarrier.arrive(step[count][lane]);
      step[state][lane] = phase;
    });
    step.warp.tick();
    return Outcome::Next;
  };
}

Action decodeByteCount(Decoder &decoder, Space space, int64_t sign) {
  decoder.take("relaxed");
  AddressOperand address = decoder.address(space);
  return [=, bytes = decoder.source()](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      Location location = step.locateShared(address, lane, kMbarrierBytes);
      if (location.cta != &step.cta)
        step.keepAlive(*location.cta, step.addAccess(0));
      Mbarrier &mbarrier = *step.getMbarrier(location);
      mbarrier.checkUpdate(step.warp.clock);
      mbarrier.expectBytes(sign * static_cast<uint32_t>(step[bytes][lane]));
    });
    return Outcome::Next;
  };
}

Mbarrier::PassedWait describeWait(const Step &step) {
  const Warp &warp = step.warp;
  Mbarrier::PassedWait passed{{warp.now(), step.path.pc, warp.id}};
  if (size_t group = warp.index / kWarpsPerGroup; group < step.cta.warpgroups.size())
    passed.nextMma = {step.cta.warpgroups[group].agent, warp.mmas.issued + 1};
  return passed;
}

/// try_wait never suspends here, so a kernel that ignores its result goes on unordered.
Action decodeWait(Decoder &decoder, Space space) {
  bool acquires = decoder.takeOneOf({"acquire", "relaxed"}) != 1;
  bool byParity = decoder.take("parity");
  Slot result = decoder.destination();
  AddressOperand address = decoder.address(space);
  Slot awaited = decoder.source();
  if (decoder.hasOperand())
    decoder.source(); // The time limit.
  return [=](Step &step) {
    Outcome outcome = Outcome::Next;
    std::optional<std::pair<uint64_t, uint32_t>> previous;
    bool isOver = false;
    forEachLane(step.active, [&](unsigned lane) {
      std::pair<uint64_t, uint32_t> operands(step[address.base][lane], step[awaited][lane]);
      if (std::exchange(previous, operands) != operands) {
        Location location = step.locateShared(address, lane, kMbarrierBytes);
        if (location.cta != &step.cta)
          fail({"mbarrier misuse: a thread cannot wait on another CTA's mbarrier"});
        Mbarrier &mbarrier = *step.getMbarrier(location);
        uint32_t phase = mbarrier.getPhase();
        isOver = byParity ? (phase ^ operands.second) & 1 : phase > operands.second;
        if (isOver && byParity)
          mbarrier.checkParityWait(step.warp.clock, describeWait(step));
        if (isOver)
          mbarrier.observe(acquires ? step.warp.clock : step.warp.unacquired);
        else
          outcome = step.poll(Wait::Kind::Mbarrier, location.offset);
      }
      step[result][lane] = isOver;
    });
    return outcome;
  };
}

} // namespace

Action decodeMbarrier(Decoder &decoder) {
  if (decoder.getOpcode() != "mbarrier")
    return {};
  Space space = decoder.takeSpace();
  decoder.require("b64");
  decoder.ignore({"cta", "cluster"});
  if (decoder.take("init"))
    return decodeInit(decoder, space);
  if (decoder.take("inval"))
    return decodeInvalidate(decoder, space);
  if (int kind = decoder.takeOneOf({"arrive", "arrive_drop"}); kind >= 0)
    return decodeArrive(decoder, space, kind == 1);
  if (int kind = decoder.takeOneOf({"expect_tx", "complete_tx"}); kind >= 0)
    return decodeByteCount(decoder, space, kind == 0 ? 1 : -1);
  decoder.requireOneOf({"try_wait", "test_wait"});
  return decodeWait(decoder, space);
}

} // namespace gemmc::emulator
