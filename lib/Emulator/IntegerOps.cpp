// Integer, bit and predicate arithmetic, and comparisons of every type.
#include "Machine.h"

namespace gemmc::emulator {
namespace {

/// Takes a destination and `Count` sources, and applies `compute` to them as 64-bit values.
template <unsigned Count, typename Compute>
Action apply(Decoder &decoder, Type type, Compute compute) {
  Slot to = decoder.destination();
  std::array<Slot, Count> from;
  for (Slot &slot : from)
    slot = decoder.source(type);
  return std::apply([&](auto... slots) { return lanewise(to, compute, slots...); }, from);
}

/// The same for two sources, applied to each half of a packed type.
template <typename Compute> Action applyToHalves(Decoder &decoder, Type type, Compute compute) {
  return apply<2>(decoder, type, [=](uint64_t a, uint64_t b) {
    uint64_t low = compute(a, b);
    return type.count == 1 ? low : compute(a >> 16, b >> 16) << 16 | lowBits(low, 16);
  });
}

Action decodeMultiply(Decoder &decoder, Type type, bool adds) {
  unsigned shift = decoder.requireOneOf({"lo", "hi", "wide"}) == 1 ? type.bits : 0;
  auto multiplyAdd = [=](uint64_t a, uint64_t b, uint64_t c) {
    auto widen = [&](uint64_t x) -> __uint128_t {
      return type.isSigned ? __int128_t{signExtend(x, type.bits)} : lowBits(x, type.bits);
    };
    return static_cast<uint64_t>(widen(a) * widen(b) >> shift) + c;
  };
  Slot to = decoder.destination();
  Slot a = decoder.source();
  Slot b = decoder.source();
  return lanewise(to, multiplyAdd, a, b, adds ? decoder.source() : decoder.constant(0));
}

/// PTX leaves division by zero unspecified but does not trap, and a compiler may run one early.
uint64_t divide(Type type, uint64_t a, uint64_t b) {
  a = type.extend(a);
  b = type.extend(b);
  if (b == 0)
    return UINT64_MAX;
  if (!type.isSigned)
    return a / b;
  return b == UINT64_MAX ? -a : static_cast<int64_t>(a) / static_cast<int64_t>(b);
}

Action decodeArithmetic(Decoder &decoder, const std::string &opcode, Type type) {
  using U = uint64_t;
  if (opcode == "add")
    return applyToHalves(decoder, type, [](U a, U b) { return a + b; });
  if (opcode == "min" || opcode == "max") {
    bool relu = decoder.take("relu");
    return applyToHalves(decoder, type, [=, isMin = opcode == "min"](U a, U b) {
      U chosen = type.isLess(a, b) == isMin ? a : b;
      return relu && type.isLess(chosen, 0) ? 0 : chosen;
    });
  }
  if (type.count == 2)
    decoder.refuse("packed integers have only add, min and max");
  if (opcode == "sub")
    return apply<2>(decoder, type, [](U a, U b) { return a - b; });
  if (opcode == "mul" || opcode == "mad")
    return decodeMultiply(decoder, type, opcode == "mad");
  if (opcode == "div")
    return apply<2>(decoder, type, [=](U a, U b) { return divide(type, a, b); });
  if (opcode == "rem")
    return apply<2>(decoder, type, [=](U a, U b) { return a - divide(type, a, b) * b; });
  if (opcode == "neg")
    return apply<1>(decoder, type, [](U a) { return -a; });
  return apply<1>(decoder, type, [=](U a) { return type.isLess(a, 0) ? -a : a; });
}

uint64_t extractField(Type type, uint64_t value, uint64_t position, uint64_t length) {
  position = lowBits(position, 8);
  length = lowBits(length, 8);
  if (length == 0 || (position >= type.bits && !type.isSigned))
    return 0;
  position = std::min<uint64_t>(position, type.bits - 1);
  Type field{static_cast<uint8_t>(std::min(length, type.bits - position)), type.isSigned};
  return field.extend(value >> position);
}

uint64_t insertField(uint64_t field, uint64_t value, uint64_t position, uint64_t length) {
  position = lowBits(position, 8);
  if (position >= 64)
    return value;
  uint64_t mask = lowBits(UINT64_MAX, lowBits(length, 8)) << position;
  return (value & ~mask) | (field << position & mask);
}

uint64_t lookUpBits(uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
  uint64_t result = 0;
  for (unsigned row = 0; row < 8; ++row)
    if (table >> row & 1)
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

Action decodeShift(Decoder &decoder, const std::string &opcode, Type type) {
  using U = uint64_t;
  if (opcode == "shl")
    return apply<2>(decoder, type,
                    [](U a, U n) { return lowBits(n, 32) < 64 ? a << (n % 64) : 0; });
  if (opcode == "shr")
    return apply<2>(decoder, type, [=](U a, U n) -> U {
      n = lowBits(n, 32);
      if (type.isSigned)
        return signExtend(a, type.bits) >> std::min<U>(n, 63);
      return n < 64 ? lowBits(a, type.bits) >> n : 0;
    });
  auto limit = [clamps = decoder.requireOneOf({"wrap", "clamp"})](U n) {
    return static_cast<uint8_t>(clamps ? std::min<U>(lowBits(n, 32), 32) : n % 32);
  };
  if (opcode == "bmsk")
    return apply<2>(decoder, type, [=](U at, U n) { return lowBits(~U{}, limit(n)) << limit(at); });
  if (opcode == "szext")
    return apply<2>(decoder, type, [=](U a, U n) { return extractField(type, a, 0, limit(n)); });
  bool left = decoder.requireOneOf({"r", "l"});
  return apply<3>(decoder, type, [=](U low, U high, U n) {
    return (lowBits(low, 32) | high << 32) >> (left ? 32 - limit(n) : limit(n));
  });
}

Action decodeBits(Decoder &decoder, const std::string &opcode, Type type) {
  using U = uint64_t;
  if (opcode == "and")
    return apply<2>(decoder, type, [](U a, U b) { return a & b; });
  if (opcode == "or")
    return apply<2>(decoder, type, [](U a, U b) { return a | b; });
  if (opcode == "xor")
    return apply<2>(decoder, type, [](U a, U b) { return a ^ b; });
  if (opcode == "not")
    return apply<1>(decoder, type, [](U a) { return ~a; });
  if (opcode == "lop3")
    return apply<4>(decoder, type, lookUpBits);
  if (opcode == "bfe")
    return apply<3>(decoder, type, [=](U a, U at, U n) { return extractField(type, a, at, n); });
  if (opcode == "bfi")
    return apply<4>(decoder, type, insertField);
  if (opcode == "popc")
    return apply<1>(decoder, type, [=](U a) { return std::popcount(type.extend(a)); });
  if (opcode == "clz")
    return apply<1>(decoder, type, [=](U a) { return type.bits - std::bit_width(type.extend(a)); });
  if (opcode == "brev")
    return apply<1>(decoder, type, [=](U a) {
      U reversed = 0;
      for (unsigned bit = 0; bit < type.bits; ++bit)
        reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  return apply<1>(decoder, type, [=, asShift = decoder.take("shiftamt")](U a) -> U {
    U width = std::bit_width(type.extend(type.isLess(a, 0) ? ~a : a));
    return width && asShift ? type.bits - width : width - 1;
  });
}

/// A comparison, as the set of orderings for which it holds.
class Comparison {
public:
  explicit Comparison(Decoder &decoder) {
    static constexpr std::pair<std::string_view, unsigned> kComparisons[] = {
        {"eq", Equal},
        {"ne", Less | Greater},
        {"lt", Less},
        {"le", Less | Equal},
        {"gt", Greater},
        {"ge", Greater | Equal},
        {"lo", Less},
        {"ls", Less | Equal},
        {"hi", Greater},
        {"hs", Greater | Equal},
        {"equ", Equal | Unordered},
        {"neu", Less | Greater | Unordered},
        {"ltu", Less | Unordered},
        {"leu", Less | Equal | Unordered},
        {"gtu", Greater | Unordered},
        {"geu", Greater | Equal | Unordered},
        {"num", Less | Equal | Greater},
        {"nan", Unordered}};
    for (auto [name, set] : kComparisons)
      if (!orderings && decoder.take(name))
        orderings = set;
    if (!orderings)
      decoder.refuse("it names no comparison");
    flushes = decoder.take("ftz");
    type = decoder.takeType();
  }

  Type getType() const { return type; }
  bool holds(uint64_t a, uint64_t b) const {
    if (!type.isFloat())
      return orderings & (type.isLess(a, b) ? Less : type.isLess(b, a) ? Greater : Equal);
    double x = decodeFloat(flushes ? flushSubnormal(a, type.format) : a, type.format);
    double y = decodeFloat(flushes ? flushSubnormal(b, type.format) : b, type.format);
    return orderings & (x < y ? Less : x > y ? Greater : x == y ? Equal : Unordered);
  }

private:
  enum : uint8_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };
  unsigned orderings = 0;
  bool flushes = false;
  Type type;
};

Action decodeSetp(Decoder &decoder) {
  Comparison comparison(decoder);
  Type type = comparison.getType();
  std::optional<Reduction> combination = decoder.takeReduction();
  std::pair<Slot, Slot> to = decoder.destinationPair();
  Slot a = decoder.source(type);
  Slot b = decoder.source(type);
  Condition other = combination ? decoder.condition() : Condition{};
  return [=](Step &step) {
    forEachLane(step.active, [&](unsigned lane) {
      uint64_t x = step[a][lane];
      uint64_t y = step[b][lane];
      uint64_t first = comparison.holds(x, y);
      uint64_t second = type.count == 2 ? comparison.holds(x >> 16, y >> 16) : !first;
      if (combination) {
        first = reduce(*combination, {}, first, step.test(other, lane));
        second = reduce(*combination, {}, second, step.test(other, lane));
      }
      step[to.first][lane] = first;
      step[to.second][lane] = second;
    });
    return Outcome::Next;
  };
}

bool isOneOf(std::string_view opcode, std::initializer_list<std::string_view> opcodes) {
  return std::find(opcodes.begin(), opcodes.end(), opcode) != opcodes.end();
}

} // namespace

Action decodeInteger(Decoder &decoder) {
  const std::string &opcode = decoder.getOpcode();
  if (opcode == "setp")
    return decodeSetp(decoder);
  if (isOneOf(opcode, {"add", "sub", "mul", "mad", "div", "rem", "neg", "abs", "min", "max"}))
    return decodeArithmetic(decoder, opcode, decoder.takeType());
  if (isOneOf(opcode, {"shl", "shr", "shf", "bmsk", "szext"}))
    return decodeShift(decoder, opcode, decoder.takeType());
  if (isOneOf(opcode,
              {"and", "or", "xor", "not", "lop3", "bfe", "bfi", "popc", "clz", "brev", "bfind"}))
    return decodeBits(decoder, opcode, decoder.takeType());
  return {};
}

} // namespace gemmc::emulator
