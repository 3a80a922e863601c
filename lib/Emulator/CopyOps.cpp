// The asynchronous copies that a thread makes for itself: cp.async and st.async.
#include "Machine.h"

#include <cstring>

namespace gemmc::emulator {
namespace {

/// Moves the data of a thread's copies, up to and including the one numbered `last`.
void finishCopies(ThreadCopies &copies, uint32_t last) {
  while (copies.issued - copies.unfinished.size() < last) {
    const ThreadCopies::Copy &copy = copies.unfinished.front();
    std::fill(std::copy_n(copy.from, copy.sourceBytes, copy.to), copy.to + copy.bytes, std::byte{});
    copies.unfinished.pop_front();
  }
}

Action decodeStart(Decoder &decoder) {
  bool bypassesL1 = decoder.requireOneOf({"ca", "cg"});
  Space toSpace = decoder.takeSpace();
  decoder.require("global");
  bool hasPolicy = decoder.take("L2::cache_hint");
  bool fetchesLine = !decoder.takePrefixed("L2::").empty();
  AddressOperand to = decoder.address(toSpace);
  AddressOperand from = decoder.address(Space::Global);
  int64_t bytes = decoder.immediate();
  if (bytes != 16 && (bypassesL1 || (bytes != 4 && bytes != 8)))
    decoder.refuse("it copies 16 bytes, or with .ca also 4 or 8");
  Slot sourceSize = decoder.constant(bytes);
  Condition skipsSource{decoder.constant(0)};
  if (decoder.countOperands() > unsigned{hasPolicy}) {
    if (decoder.isPredicate(decoder.peek()))
      skipsSource = decoder.condition();
    else
      sourceSize = decoder.source();
  }
  if (hasPolicy)
    decoder.source();

  return [=](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      uint32_t sourceBytes = step.test(skipsSource, lane) ? 0 : step[sourceSize][lane];
      if (sourceBytes > bytes)
        fail({"invalid copy: its source size, ", sourceBytes, ", exceeds its size, ", bytes});
      // One byte with a prefetch size is wanted only for its line, so it may race, and gives zero.
      bool isPrefetch = fetchesLine && sourceBytes == 1;
      const std::byte *source = nullptr;
      if (isPrefetch) {
        step.cluster.device.global.checkNear(step.locate(from, lane, bytes).offset, bytes);
        sourceBytes = 0;
      }
      if (sourceBytes)
        source = step.accessGlobal(step.locate(from, lane, bytes).offset, sourceBytes, false);
      ThreadCopies &copies = step.warp.getCopies(lane);
      if (copies.issued++ == 0)
        copies.agent = step.cluster.addAgent();
      Location target = step.locateShared(to, lane, bytes);
      AccessId write =
          step.addDeferredAccess(isPrefetch ? Access::Writes | Access::Strong : Access::Writes,
                                 {copies.agent, copies.issued});
      copies.unfinished.push_back(
          {target.cta->shared.access(target.offset, bytes, write, step.warp.clock), source,
           static_cast<uint8_t>(bytes), static_cast<uint8_t>(sourceBytes)});
    });
    return Outcome::Next;
  };
}

Action commitAndWait(bool commits, size_t groupsLeft) {
  return [=](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      ThreadCopies &copies = step.warp.getCopies(lane);
      if (commits)
        copies.groups.push_back(copies.issued);
      for (; copies.groups.size() > groupsLeft; copies.groups.pop_front()) {
        finishCopies(copies, copies.groups.front());
        step.warp.clock.see({copies.agent, copies.groups.front()});
      }
    });
    return Outcome::Next;
  };
}

Action decodeArriveAfterCopies(Decoder &decoder) {
  decoder.require("arrive");
  decoder.require("b64");
  bool addsArrival = !decoder.take("noinc");
  return [=, address = decoder.address(decoder.takeSpace())](Step &step) {
    auto clock = std::make_shared<const Clock>(step.warp.clock);
    forEachLane(step.active, [&](unsigned lane) {
      std::shared_ptr<Mbarrier> mbarrier = step.getMbarrier(step.locateShared(address, lane, 8));
      mbarrier->checkUpdate(*clock);
      if (addsArrival)
        mbarrier->addPendingArrival();
      ThreadCopies &copies = step.warp.getCopies(lane);
      step.defer([=, &copies, last = copies.issued] {
        finishCopies(copies, last);
        mbarrier->publish(Stamp{copies.agent, last});
        mbarrier->complete(*clock, 0, 1);
      });
    });
    step.warp.tick();
    return Outcome::Next;
  };
}

} // namespace

Action decodeCopy(Decoder &decoder) {
  if (decoder.getOpcode() != "cp")
    return {};
  decoder.require("async");
  if (decoder.take("bulk"))
    return decodeBulkCopy(decoder);
  if (decoder.take("mbarrier"))
    return decodeArriveAfterCopies(decoder);
  if (decoder.take("commit_group"))
    return commitAndWait(true, SIZE_MAX);
  if (decoder.take("wait_group"))
    return commitAndWait(false, decoder.immediate());
  if (decoder.take("wait_all"))
    return commitAndWait(true, 0);
  return decodeStart(decoder);
}

Action decodeAsyncStore(Decoder &decoder) {
  decoder.require("mbarrier::complete_tx::bytes");
  decoder.ignore({"weak", "cluster"});
  Space space = decoder.takeSpace();
  unsigned length = decoder.takeVectorLength();
  Type type = decoder.takeType();
  std::array<std::byte, 16> empty{};
  unsigned bytes = length * type.getBytes();
  if (type.bits < 32 || bytes > empty.size())
    decoder.refuse("it stores 4, 8 or 16 bytes");
  AddressOperand to = decoder.address(space);
  std::vector<Slot> values = decoder.sources(length, type);
  AddressOperand signal = decoder.address(space);
  return [=](Step &step) {
    auto clock = std::make_shared<const Clock>(step.warp.clock);
    forEachLane(step.active, [&](unsigned lane) {
      Location target = step.locateShared(to, lane, bytes);
      Location signalled = step.locateShared(signal, lane, 8);
      if (signalled.cta != target.cta)
        fail({"invalid copy: its mbarrier and its destination are in different CTAs"});
      AccessId write = step.addDeferredAccess(Access::Writes);
      step.keepAlive(*target.cta, write);
      std::shared_ptr<Mbarrier> mbarrier = step.getMbarrier(signalled);
      mbarrier->checkUpdate(*clock);
      std::byte *data = target.cta->shared.access(target.offset, bytes, write, *clock);
      std::array<std::byte, 16> payload = empty;
      for (size_t index = 0; index < length; ++index)
        std::memcpy(&payload[index * type.getBytes()], &step[values[index]][lane], type.getBytes());
      step.defer([=, &cluster = step.cluster] {
        std::memcpy(data, payload.data(), bytes);
        cluster.accesses[write].end = mbarrier->getPhaseEnd();
        mbarrier->complete(*clock, bytes);
      });
    });
    step.warp.tick();
    return Outcome::Next;
  };
}

} // namespace gemmc::emulator
