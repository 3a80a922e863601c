// Floating-point arithmetic, and conversions between all types.
// An `.approx` instruction gives the correctly rounded result, which is within its error bound.
#include "Machine.h"

#include <cmath>
#include <limits>

namespace gemmc::emulator {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// The modifiers that say how values are read and results are written.
struct Mode {
  explicit Mode(Decoder &decoder)
      : rounding(static_cast<Rounding>(std::max(0, decoder.takeOneOf({"rn", "rz", "rm", "rp"})))),
        flushes(decoder.take("ftz")), clamps(decoder.take("sat")), relu(decoder.take("relu")),
        staysFinite(decoder.take("satfinite")) {}

  bool isPlain() const { return rounding == Rounding::Nearest && !flushes && !clamps && !relu; }
  double read(uint64_t bits, Format format) const {
    return decodeFloat(flushes ? flushSubnormal(bits, format) : bits, format);
  }
  uint64_t write(double value, Format format) const {
    if (clamps)
      value = value > 0 ? std::min(value, 1.0) : 0;
    if (relu && value <= 0)
      value = 0;
    uint64_t bits = encodeFloat(value, format, rounding, staysFinite);
    return flushes ? flushSubnormal(bits, format) : bits;
  }

  Rounding rounding;
  bool flushes;
  bool clamps;
  bool relu;
  bool staysFinite;
};

struct Inputs {
  double a, b, c;
  Rounding rounding;
  /// The result is a double, so it will not be rounded again.
  bool isFinal;

  double add(double x, double y) const { return isFinal ? x + y : addToOdd(x, y, rounding); }
};

struct Function {
  std::string_view opcode;
  unsigned operands;
  double (*compute)(const Inputs &);
};

double getLesser(double a, double b) {
  return a == b && std::signbit(a) ? a : a == b ? b : std::fmin(a, b);
}
double getGreater(double a, double b) { return -getLesser(-a, -b); }
double multiplyAdd(const Inputs &x) {
  return x.isFinal ? std::fma(x.a, x.b, x.c) : x.add(x.a * x.b, x.c);
}

constexpr Function kFunctions[] = {
    {"add", 2, [](const Inputs &x) { return x.add(x.a, x.b); }},
    {"sub", 2, [](const Inputs &x) { return x.add(x.a, -x.b); }},
    {"mul", 2, [](const Inputs &x) { return x.a * x.b; }},
    {"fma", 3, multiplyAdd},
    {"mad", 3, multiplyAdd},
    {"div", 2, [](const Inputs &x) { return x.a / x.b; }},
    {"min", 2, [](const Inputs &x) { return getLesser(x.a, x.b); }},
    {"max", 2, [](const Inputs &x) { return getGreater(x.a, x.b); }},
    {"neg", 1, [](const Inputs &x) { return -x.a; }},
    {"abs", 1, [](const Inputs &x) { return std::fabs(x.a); }},
    {"copysign", 2, [](const Inputs &x) { return std::copysign(x.b, x.a); }},
    {"rcp", 1, [](const Inputs &x) { return 1 / x.a; }},
    {"sqrt", 1, [](const Inputs &x) { return std::sqrt(x.a); }},
    {"rsqrt", 1, [](const Inputs &x) { return 1 / std::sqrt(x.a); }},
    {"ex2", 1, [](const Inputs &x) { return std::exp2(x.a); }},
    {"lg2", 1, [](const Inputs &x) { return std::log2(x.a); }},
    {"sin", 1, [](const Inputs &x) { return std::sin(x.a); }},
    {"cos", 1, [](const Inputs &x) { return std::cos(x.a); }},
    {"tanh", 1, [](const Inputs &x) { return std::tanh(x.a); }}};

/// The host's own instructions, for what a main loop runs most.
Action getNativeF32(std::string_view opcode, Slot to, std::array<Slot, 3> from) {
  using U = uint64_t;
  auto [a, b, c] = from;
  if (opcode == "add")
    return lanewise(to, [](U x, U y) { return fromFloat(toFloat(x) + toFloat(y)); }, a, b);
  if (opcode == "mul")
    return lanewise(to, [](U x, U y) { return fromFloat(toFloat(x) * toFloat(y)); }, a, b);
  if (opcode != "fma")
    return {};
  auto fma = [](U x, U y, U z) { return fromFloat(std::fma(toFloat(x), toFloat(y), toFloat(z))); };
  return lanewise(to, fma, a, b, c);
}

Action decodeFunction(Decoder &decoder, const Function &function) {
  Mode mode(decoder);
  Type type = decoder.takeType();
  decoder.ignore({"approx", "full"});
  bool keepsNaN = decoder.take("NaN");
  if (type.format == Format::F64 && mode.rounding != Rounding::Nearest)
    decoder.refuse("the emulator rounds f64 arithmetic to nearest only");
  Slot to = decoder.destination();
  std::array<Slot, 3> from;
  for (unsigned index = 0; index < from.size(); ++index)
    from[index] = index < function.operands ? decoder.source(type) : decoder.constant(0);
  if (type.format == Format::F32 && mode.isPlain())
    if (Action native = getNativeF32(function.opcode, to, from))
      return native;

  auto compute = [=, apply = function.compute](uint64_t a, uint64_t b, uint64_t c) {
    uint64_t packed = 0;
    for (unsigned shift = 0; shift < type.bits * type.count; shift += type.bits) {
      Inputs x{mode.read(a >> shift, type.format), mode.read(b >> shift, type.format),
               mode.read(c >> shift, type.format), mode.rounding, type.format == Format::F64};
      double result = keepsNaN && std::isunordered(x.a, x.b) ? kNaN : apply(x);
      packed |= mode.write(result, type.format) << shift;
    }
    return packed;
  };
  return lanewise(to, compute, from[0], from[1], from[2]);
}

double roundToInteger(double value, Rounding rounding) {
  switch (rounding) {
  case Rounding::Zero:
    return std::trunc(value);
  case Rounding::Down:
    return std::floor(value);
  case Rounding::Up:
    return std::ceil(value);
  default:
    return std::nearbyint(value);
  }
}

__int128_t getLeast(Type type) { return type.isSigned ? -(__int128_t{1} << (type.bits - 1)) : 0; }
__int128_t getGreatest(Type type) { return (__int128_t{1} << (type.bits - type.isSigned)) - 1; }
__int128_t getValue(uint64_t bits, Type type) {
  return type.isSigned ? __int128_t{signExtend(bits, type.bits)} : lowBits(bits, type.bits);
}

uint64_t convertToInteger(double value, Type to, Type from) {
  if (std::isnan(value))
    return to.bits == 64 || from.bits == 64 ? to.extend(uint64_t{1} << (to.bits - 1)) : 0;
  auto whole = static_cast<__int128_t>(std::clamp(value, -0x1p65, 0x1p65));
  return std::clamp(whole, getLeast(to), getGreatest(to));
}

Action decodeConversion(Decoder &decoder) {
  int integral = decoder.takeOneOf({"rni", "rzi", "rmi", "rpi"});
  Mode mode(decoder);
  Type to = decoder.takeType();
  Type from = decoder.takeType();
  Slot result = decoder.destination();
  Slot first = decoder.source(from);

  if (!from.isFloat() && !to.isFloat()) {
    auto resize = [=](uint64_t bits) {
      __int128_t value = getValue(bits, from);
      return to.extend(mode.clamps ? std::clamp(value, getLeast(to), getGreatest(to)) : value);
    };
    return lanewise(result, resize, first);
  }
  if (!from.isFloat()) {
    auto widen = [=](uint64_t bits) {
      __int128_t value = getValue(bits, from);
      auto low = static_cast<uint32_t>(value);
      Inputs x{static_cast<double>(value - low), static_cast<double>(low), 0, Rounding::Nearest,
               to.format == Format::F64};
      return mode.write(x.add(x.a, x.b), to.format);
    };
    return lanewise(result, widen, first);
  }

  // Here .ftz applies to f32 values only.
  Mode reading = mode;
  reading.flushes &= from.format == Format::F32;
  mode.flushes &= to.format == Format::F32;
  auto convert = [=](uint64_t bits) {
    double value = reading.read(bits, from.format);
    if (integral >= 0)
      value = roundToInteger(value, static_cast<Rounding>(integral));
    return to.isFloat() ? mode.write(value, to.format) : convertToInteger(value, to, from);
  };
  if (to.count == 1)
    return lanewise(result, convert, first);
  // Of two sources, the first goes in the upper half.
  unsigned highShift = from.count == 2 ? from.bits : 0;
  auto convertPair = [=](uint64_t high, uint64_t low) {
    return convert(high >> highShift) << to.bits | convert(low);
  };
  return lanewise(result, convertPair, first, from.count == 2 ? first : decoder.source(from));
}

Action decodeTest(Decoder &decoder) {
  unsigned test = decoder.requireOneOf({"finite", "infinite", "number", "notanumber"});
  Type type = decoder.takeType();
  Slot to = decoder.destination();
  auto classify = [=](uint64_t bits) {
    double x = decodeFloat(bits, type.format);
    std::array<bool, 4> answers{std::isfinite(x), std::isinf(x), !std::isnan(x), std::isnan(x)};
    return answers[test];
  };
  return lanewise(to, classify, decoder.source(type));
}

} // namespace

Action decodeFloating(Decoder &decoder) {
  if (decoder.getOpcode() == "testp")
    return decodeTest(decoder);
  if (decoder.getOpcode() == "cvt")
    return decodeConversion(decoder);
  if (decoder.hasFloatType())
    for (const Function &function : kFunctions)
      if (function.opcode == decoder.getOpcode())
        return decodeFunction(decoder, function);
  return {};
}

} // namespace gemmc::emulator
