// Instructions in which the lanes of a warp exchange values.
#include "Machine.h"

#include <cstring>

namespace gemmc::emulator {
namespace {

/// Runs `exchange(step, members)` for each set of lanes that name one another in `memberMask`,
/// once they are all here.
template <typename Exchange> Action collective(Slot memberMask, Exchange exchange) {
  return [=](Step &step) {
    LaneMask named = 0;
    forEachLane(step.active, [&](unsigned lane) {
      LaneMask members = step[memberMask][lane];
      if (!(members & laneBit(lane)))
        fail({"divergence: lane ", lane, " is not in its own member mask ", hex(members)});
      named |= members;
    });
    if (!step.gather(named))
      return Outcome::Blocked;
    for (LaneMask left = step.active; left;) {
      LaneMask members = step[memberMask][firstLane(left)] & left;
      exchange(step, members);
      left &= ~members;
    }
    return Outcome::Next;
  };
}

void broadcast(Step &step, Slot to, LaneMask lanes, uint64_t value) {
  forEachLane(lanes, [&](unsigned lane) { step[to][lane] = value; });
}

Action decodeShuffle(Decoder &decoder) {
  enum Mode : uint8_t { Up, Down, Butterfly, Index };
  decoder.require("sync");
  decoder.require("b32");
  unsigned mode = decoder.requireOneOf({"up", "down", "bfly", "idx"});
  std::pair<Slot, Slot> to = decoder.destinationPair();
  Slot from = decoder.source();
  Slot selector = decoder.source();
  Slot limits = decoder.source();
  return collective(decoder.source(), [=](Step &step, LaneMask members) {
    Lanes values = step[from];
    forEachLane(members, [&](unsigned self) {
      int lane = static_cast<int>(self);
      int amount = static_cast<int>(step[selector][self] % kWarpSize);
      int segment = static_cast<int>((step[limits][self] >> 8) % kWarpSize);
      int bound = (lane & segment) | (static_cast<int>(step[limits][self] % kWarpSize) & ~segment);
      int source = mode == Up          ? lane - amount
                   : mode == Down      ? lane + amount
                   : mode == Butterfly ? lane ^ amount
                                       : (lane & segment) | (amount & ~segment);
      bool inRange = mode == Up ? source >= bound : source <= bound;
      if (!inRange)
        source = lane;
      // Reading a lane that takes no part is legal, but gives an unpredictable value.
      step[to.first][self] = members & laneBit(source) ? values[source] : kPoison;
      step[to.second][self] = inRange;
    });
  });
}

Action decodeVote(Decoder &decoder) {
  enum Mode : uint8_t { All, Any, Uniform, Ballot };
  decoder.require("sync");
  unsigned mode = decoder.requireOneOf({"all", "any", "uni", "ballot"});
  decoder.takeType();
  Slot to = decoder.destination();
  Condition condition = decoder.condition();
  return collective(decoder.source(), [=](Step &step, LaneMask members) {
    LaneMask ayes = 0;
    forEachLane(members,
                [&](unsigned lane) { ayes |= step.test(condition, lane) ? laneBit(lane) : 0; });
    bool passes = mode == Any ? ayes != 0 : ayes == members || (mode == Uniform && ayes == 0);
    broadcast(step, to, members, mode == Ballot ? ayes : passes);
  });
}

Action decodeRedux(Decoder &decoder) {
  decoder.require("sync");
  std::optional<Reduction> reduction = decoder.takeReduction();
  Type type = decoder.takeType();
  if (!reduction || type.isFloat())
    decoder.refuse("it needs an integer operation");
  Slot to = decoder.destination();
  Slot from = decoder.source();
  return collective(decoder.source(), [=, reduction = *reduction](Step &step, LaneMask members) {
    uint64_t total = step[from][firstLane(members)];
    forEachLane(members & (members - 1),
                [&](unsigned lane) { total = reduce(reduction, type, total, step[from][lane]); });
    broadcast(step, to, members, total);
  });
}

Action decodeMatch(Decoder &decoder) {
  decoder.require("sync");
  decoder.require("any");
  Type type = decoder.takeType();
  Slot to = decoder.destination();
  Slot from = decoder.source();
  return collective(decoder.source(), [=](Step &step, LaneMask members) {
    Lanes values = step[from];
    forEachLane(members, [&](unsigned lane) {
      LaneMask equal = 0;
      forEachLane(members, [&](unsigned other) {
        equal |= lowBits(values[lane] ^ values[other], type.bits) ? 0 : laneBit(other);
      });
      step[to][lane] = equal;
    });
  });
}

Action decodeElect(Decoder &decoder) {
  decoder.require("sync");
  std::pair<Slot, Slot> to = decoder.destinationPair();
  return collective(decoder.source(), [=](Step &step, LaneMask members) {
    unsigned leader = firstLane(members);
    broadcast(step, to.first, members, leader);
    broadcast(step, to.second, members, 0);
    step[to.second][leader] = 1;
  });
}

/// Lane 8i + r gives the address of row r of matrix i. Lane t holds columns 2(t % 4) and
/// 2(t % 4) + 1 of row t / 4 of each matrix, or of its transpose.
Action decodeMatrixMove(Decoder &decoder, bool stores) {
  constexpr unsigned kRows = 8;
  constexpr unsigned kRowBytes = 16;
  for (const char *modifier : {"sync", "aligned", "m8n8", "b16"})
    decoder.require(modifier);
  unsigned count = 1U << decoder.requireOneOf({"x1", "x2", "x4"});
  bool transposes = decoder.take("trans");
  Space space = decoder.takeSpace();
  std::vector<Slot> fragments = stores ? std::vector<Slot>() : decoder.destinations(count);
  AddressOperand address = decoder.address(space);
  if (stores)
    fragments = decoder.sources(count);

  return [=](Step &step) {
    if (!step.gatherWholeWarp())
      return Outcome::Blocked;
    std::array<std::byte *, kWarpSize> rows{};
    for (unsigned lane = 0; lane < count * kRows; ++lane)
      rows[lane] = step.access(step.locateShared(address, lane, kRowBytes), lane, kRowBytes,
                               stores ? Access::Writes : Access::Reads);
    for (size_t matrix = 0; matrix < count; ++matrix) {
      for (size_t lane = 0; lane < kWarpSize; ++lane) {
        auto *fragment = reinterpret_cast<std::byte *>(&step[fragments[matrix]][lane]);
        for (size_t half = 0; half < 2; ++half, fragment += 2) {
          size_t row = lane / 4;
          size_t column = lane % 4 * 2 + half;
          if (transposes)
            std::swap(row, column);
          std::byte *element = rows[matrix * kRows + row] + column * 2;
          std::memcpy(stores ? element : fragment, stores ? fragment : element, 2);
        }
      }
    }
    return Outcome::Next;
  };
}

} // namespace

Action decodeWarpLevel(Decoder &decoder) {
  const std::string &opcode = decoder.getOpcode();
  if (opcode == "shfl")
    return decodeShuffle(decoder);
  if (opcode == "vote")
    return decodeVote(decoder);
  if (opcode == "redux")
    return decodeRedux(decoder);
  if (opcode == "match")
    return decodeMatch(decoder);
  if (opcode == "elect")
    return decodeElect(decoder);
  if (opcode == "ldmatrix" || opcode == "stmatrix")
    return decodeMatrixMove(decoder, opcode == "stmatrix");
  if (opcode != "activemask")
    return {};
  decoder.require("b32");
  return [to = decoder.destination()](Step &step) {
    broadcast(step, to, step.active, step.active);
    return Outcome::Next;
  };
}

} // namespace gemmc::emulator
