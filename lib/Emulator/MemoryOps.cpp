// Loads, stores, atomics, fences and prefetches.
#include "Machine.h"

#include <cstring>

namespace gemmc::emulator {
namespace {

/// An access's place in the memory model. Scopes are taken on trust.
struct Ordering {
  Ordering(Decoder &decoder, bool isAtomic) {
    bool both = decoder.take("acq_rel");
    acquires = both || decoder.take("acquire");
    releases = both || decoder.take("release");
    isStrong = decoder.takeOneOf({"relaxed", "volatile"}) >= 0 || acquires || releases || isAtomic;
    decoder.ignore({"weak", "cta", "cluster", "gpu", "sys"});
  }

  unsigned getFlags(unsigned use) const { return isStrong ? use | Access::Strong : use; }

  bool isStrong;
  bool acquires;
  bool releases;
};

void ignoreCacheModifiers(Decoder &decoder) {
  decoder.ignore({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  while (!decoder.takePrefixed("L1::").empty() || !decoder.takePrefixed("L2::").empty()) {
  }
}

uint64_t getGenericAddress(Location location) {
  return getWindow(location.space) + location.offset +
         (location.cta ? uint64_t{location.cta->rank} << kRankShift : 0);
}

void acquire(Step &step, Location location, Ordering ordering) {
  step.cluster.readsGlobalFlags |= location.space == Space::Global;
  auto found = step.cluster.releases.find(getGenericAddress(location));
  if (found != step.cluster.releases.end())
    (ordering.acquires ? step.warp.clock : step.warp.unacquired).join(found->second);
}

void release(Step &step, Location location, Ordering ordering, bool changed) {
  const Clock &released = ordering.releases ? step.warp.clock : step.warp.fenced;
  if (released.getTime(step.warp.agent))
    step.cluster.releases[getGenericAddress(location)].join(released);
  if (changed) {
    ++step.cluster.device.signals;
    step.cluster.noteProgress();
  }
}

/// A warp that repeats a strong read and gets the same value is waiting for someone else.
Outcome finishStrongRead(Step &step, Location location, uint64_t value) {
  std::array<uint64_t, 3> read{step.path.pc, getGenericAddress(location), value};
  if (std::exchange(step.warp.lastStrongRead, read) != read)
    return Outcome::Next;
  return step.poll(Wait::Kind::Memory, read[1]);
}

uint64_t load(const std::byte *data, unsigned bytes) {
  uint64_t value = 0;
  std::memcpy(&value, data, bytes);
  return value;
}

/// What ld, st, atom and red have in common: a state space and a vector of one type.
struct Shape {
  explicit Shape(Decoder &decoder)
      : space(decoder.takeSpace()), length(decoder.takeVectorLength()), type(decoder.takeType()),
        hasPolicy(decoder.take("L2::cache_hint")) {
    ignoreCacheModifiers(decoder);
    if (type.bits < 8)
      decoder.refuse("memory holds no predicates");
  }

  unsigned getBytes() const { return length * type.getBytes(); }
  void takePolicy(Decoder &decoder) const {
    if (hasPolicy)
      decoder.source();
  }

  Space space;
  unsigned length;
  Type type;
  bool hasPolicy;
};

Action decodeLoad(Decoder &decoder) {
  Ordering ordering(decoder, false);
  bool nonCoherent = decoder.take("nc");
  Shape shape(decoder);
  std::vector<Slot> to = decoder.destinations(shape.length);
  AddressOperand address = decoder.address(shape.space);
  shape.takePolicy(decoder);
  return [=](Step &step) {
    Device &device = step.cluster.device;
    unsigned size = shape.type.getBytes();
    Location location{};
    uint64_t value = 0;
    forEachLane(step.active, [&](unsigned lane) {
      location = step.locate(address, lane, shape.getBytes());
      const std::byte *data =
          step.access(location, lane, shape.getBytes(), ordering.getFlags(Access::Reads));
      if (nonCoherent && device.launch.dependentLaunch)
        device.global.access(location.offset, shape.getBytes(),
                             GlobalMemory::Need::NonCoherentRead);
      for (size_t index = 0; index < to.size(); ++index) {
        value = load(data + index * size, size);
        step[to[index]][lane] = shape.type.isSigned ? shape.type.extend(value) : value;
      }
      if (ordering.isStrong)
        acquire(step, location, ordering);
    });
    return ordering.isStrong ? finishStrongRead(step, location, value) : Outcome::Next;
  };
}

Action decodeStore(Decoder &decoder) {
  Ordering ordering(decoder, false);
  Shape shape(decoder);
  AddressOperand address = decoder.address(shape.space);
  std::vector<Slot> from = decoder.sources(shape.length, shape.type);
  shape.takePolicy(decoder);
  return [=](Step &step) {
    unsigned size = shape.type.getBytes();
    forEachLane(step.active, [&](unsigned lane) {
      Location location = step.locate(address, lane, shape.getBytes());
      std::byte *data =
          step.access(location, lane, shape.getBytes(), ordering.getFlags(Access::Writes));
      bool changed = false;
      for (size_t index = 0; index < from.size(); ++index) {
        const uint64_t *value = &step[from[index]][lane];
        changed |= ordering.isStrong && std::memcmp(data + index * size, value, size) != 0;
        std::memcpy(data + index * size, value, size);
      }
      GlobalRaces &races = step.cluster.device.races;
      if (ordering.isStrong)
        release(step, location, ordering, changed);
      else if (location.space == Space::Global)
        races.store(step, races.begin(step, lane, GlobalRaces::Use::Kind::Store), location.offset,
                    {data, shape.getBytes()});
    });
    if (ordering.releases)
      step.warp.tick();
    return Outcome::Next;
  };
}

Action decodeAtomic(Decoder &decoder, bool returnsOld) {
  Ordering ordering(decoder, true);
  bool compares = returnsOld && decoder.take("cas");
  std::optional<Reduction> reduction = compares ? Reduction::Exchange : decoder.takeReduction();
  if (!reduction)
    decoder.refuse("it names no operation");
  decoder.take("noftz");
  Shape shape(decoder);
  std::vector<Slot> to = returnsOld ? decoder.destinations(shape.length) : std::vector<Slot>();
  AddressOperand address = decoder.address(shape.space);
  Slot expected = compares ? decoder.source() : kNone;
  std::vector<Slot> operands = decoder.sources(shape.length, shape.type);
  shape.takePolicy(decoder);
  return [=, reduction = *reduction](Step &step) {
    unsigned size = shape.type.getBytes();
    Location location{};
    uint64_t old = 0;
    bool anyChanged = false;
    forEachLane(step.active, [&](unsigned lane) {
      location = step.locate(address, lane, shape.getBytes());
      std::byte *data = step.access(location, lane, shape.getBytes(),
                                    ordering.getFlags(Access::Reads | Access::Writes));
      for (size_t index = 0; index < operands.size(); ++index, data += size) {
        old = load(data, size);
        uint64_t updated = reduce(reduction, shape.type, old, step[operands[index]][lane]);
        if (!compares || old == lowBits(step[expected][lane], shape.type.bits))
          std::memcpy(data, &updated, size);
        anyChanged |= load(data, size) != old;
        if (returnsOld)
          step[to[index]][lane] = old;
      }
      if (returnsOld)
        acquire(step, location, ordering);
      release(step, location, ordering, anyChanged);
    });
    if (ordering.releases)
      step.warp.tick();
    return returnsOld && !anyChanged ? finishStrongRead(step, location, old) : Outcome::Next;
  };
}

Action decodeFence(Decoder &decoder) {
  if (decoder.take("proxy")) {
    decoder.require("async");
    return [space = decoder.takeSpace()](Step &step) {
      if (space != Space::Global)
        step.warp.clock.fenceProxy();
      if (space == Space::Global || space == Space::Generic)
        step.warp.globalProxyFenced = step.warp.clock;
      step.warp.tick();
      return Outcome::Next;
    };
  }
  bool acquires = !decoder.take("release");
  bool releases = !decoder.take("acquire");
  decoder.ignore({"sc", "acq_rel", "mbarrier_init", "sync_restrict::shared::cta",
                  "sync_restrict::shared::cluster", "cta", "cluster", "gpu", "gl", "sys"});
  return [=](Step &step) {
    Warp &warp = step.warp;
    if (acquires)
      warp.clock.join(warp.unacquired);
    if (releases)
      warp.fenced = warp.clock;
    warp.tick();
    return Outcome::Next;
  };
}

Action decodePrefetch(Decoder &decoder) {
  decoder.ignore({"tensormap", "L1", "L2", "const"});
  ignoreCacheModifiers(decoder);
  decoder.address(decoder.takeSpace());
  return doNothing();
}

Action decodeCreatePolicy(Decoder &decoder) {
  decoder.require("fractional");
  decoder.require("b64");
  ignoreCacheModifiers(decoder);
  Slot to = decoder.destination();
  if (decoder.hasOperand())
    decoder.source();
  return lanewise(to, [] { return 0; });
}

} // namespace

Action decodeMemory(Decoder &decoder) {
  const std::string &opcode = decoder.getOpcode();
  if (opcode == "ld" || opcode == "ldu")
    return decodeLoad(decoder);
  if (opcode == "st")
    return decoder.take("async") ? decodeAsyncStore(decoder) : decodeStore(decoder);
  if (opcode == "atom" || opcode == "red")
    return decodeAtomic(decoder, opcode == "atom");
  if (opcode == "fence" || opcode == "membar")
    return decodeFence(decoder);
  if (opcode == "prefetch")
    return decodePrefetch(decoder);
  if (opcode == "createpolicy")
    return decodeCreatePolicy(decoder);
  return {};
}

} // namespace gemmc::emulator
