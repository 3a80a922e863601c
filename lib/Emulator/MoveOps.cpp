// Instructions that move bits without arithmetic: mov, selp, prmt and address conversions.
#include "Machine.h"

namespace gemmc::emulator {
namespace {

using ptx::OperandKind;

Action decodePack(Decoder &decoder, Type type) {
  unsigned length = decoder.peek(1).elements.size();
  Slot to = decoder.destination();
  std::vector<Slot> parts = decoder.sources(length);
  return [=, bits = type.bits / std::max(length, 1U)](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      uint64_t packed = 0;
      for (unsigned index = 0; index < parts.size(); ++index)
        packed |= lowBits(step[parts[index]][lane], bits) << (index * bits);
      step[to][lane] = packed;
    });
    return Outcome::Next;
  };
}

Action decodeUnpack(Decoder &decoder, Type type) {
  unsigned length = decoder.peek().elements.size();
  std::vector<Slot> parts = decoder.destinations(length);
  Slot from = decoder.source();
  return [=, bits = type.bits / std::max(length, 1U)](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      uint64_t packed = step[from][lane];
      for (unsigned index = 0; index < parts.size(); ++index)
        step[parts[index]][lane] = lowBits(packed >> (index * bits), bits);
    });
    return Outcome::Next;
  };
}

/// Every clock counts the cluster's work, so it never runs backwards and a timed loop ends.
Action readClock(Slot to) {
  return [=](Step &step) {
    forEachLane(step.active, [&](unsigned lane) { step[to][lane] = step.cluster.work; });
    return Outcome::Next;
  };
}

Action decodeMov(Decoder &decoder) {
  Type type = decoder.takeType();
  if (decoder.peek().is(OperandKind::Vector))
    return decodeUnpack(decoder, type);
  if (decoder.peek(1).is(OperandKind::Vector))
    return decodePack(decoder, type);
  bool toRegister = decoder.peek().is(OperandKind::Register);
  Slot to = decoder.destination();
  const ptx::Operand &from = decoder.next();
  if (from.is(OperandKind::Special))
    for (const char *clock : {"%clock", "%clock64", "%globaltimer", "%globaltimer_lo"})
      if (from.name == clock)
        return readClock(to);
  if (toRegister)
    decoder.getOp().kind =
        from.is(OperandKind::Register) ? Op::Kind::CopyRegister : Op::Kind::SetConstant;
  return lanewise(to, [](uint64_t value) { return value; }, decoder.source(from, type));
}

uint64_t permute(uint64_t low, uint64_t high, uint64_t selector) {
  uint64_t bytes = lowBits(low, 32) | high << 32;
  uint64_t result = 0;
  for (unsigned index = 0; index < 4; ++index, selector >>= 4) {
    uint64_t byte = lowBits(bytes >> (selector % 8 * 8), 8);
    if (selector & 8)
      byte = byte & 0x80 ? 0xff : 0;
    result |= byte << (index * 8);
  }
  return result;
}

Action decodeCvta(Decoder &decoder) {
  bool toSpace = decoder.take("to");
  uint64_t window = getWindow(decoder.takeSpace());
  decoder.require("u64");
  Slot to = decoder.destination();
  auto convert = [=](uint64_t address) {
    return window ? lowBits(address, 32) + (toSpace ? 0 : window) : address;
  };
  return lanewise(to, convert, decoder.source());
}

Action decodeMapa(Decoder &decoder) {
  decoder.takeSpace();
  decoder.takeType();
  Slot to = decoder.destination();
  Slot from = decoder.source();
  auto map = [](uint64_t address, uint64_t rank) {
    constexpr uint64_t kRankBits = 0xff;
    return (address & ~(kRankBits << kRankShift)) | std::min(lowBits(rank, 32), kRankBits)
                                                        << kRankShift;
  };
  return lanewise(to, map, from, decoder.source());
}

} // namespace

Action decodeMove(Decoder &decoder) {
  const std::string &opcode = decoder.getOpcode();
  if (opcode == "mov")
    return decodeMov(decoder);
  if (opcode == "cvta")
    return decodeCvta(decoder);
  if (opcode == "mapa")
    return decodeMapa(decoder);
  if (opcode != "selp" && opcode != "prmt")
    return {};
  Type type = decoder.takeType();
  Slot to = decoder.destination();
  Slot a = decoder.source(type);
  Slot b = decoder.source(type);
  if (opcode == "prmt")
    return lanewise(to, permute, a, b, decoder.source());
  auto select = [](uint64_t x, uint64_t y, uint64_t condition) { return condition & 1 ? x : y; };
  return lanewise(to, select, a, b, decoder.source(Type{1}));
}

} // namespace gemmc::emulator
