#include "Numbers.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace gemmc::emulator {
namespace {

struct Layout {
  int exponentBits;
  int fractionBits;
  /// E4M3 spends its top exponent on finite values, apart from one NaN.
  bool hasInfinity = true;

  int getBias() const { return (1 << (exponentBits - 1)) - 1; }
  uint64_t getSign() const { return uint64_t{1} << (exponentBits + fractionBits); }
  uint64_t getNaN() const { return getSign() - 1; }
  uint64_t getLargest() const {
    return hasInfinity ? getSign() - (uint64_t{1} << fractionBits) - 1 : getNaN() - 1;
  }
};

Layout getLayout(Format format) {
  switch (format) {
  case Format::E4M3:
    return {4, 3, false};
  case Format::E5M2:
    return {5, 2};
  case Format::F16:
    return {5, 10};
  case Format::BF16:
    return {8, 7};
  case Format::F64:
    return {11, 52};
  default:
    return {8, 23};
  }
}

double powerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

uint64_t reduceFloats(Reduction reduction, Type type, uint64_t old, uint64_t operand) {
  uint64_t packed = 0;
  for (unsigned shift = 0; shift < type.bits * type.count; shift += type.bits) {
    double left = decodeFloat(old >> shift, type.format);
    double right = decodeFloat(operand >> shift, type.format);
    double result = reduction == Reduction::Add   ? left + right
                    : reduction == Reduction::Min ? std::fmin(left, right)
                                                  : std::fmax(left, right);
    packed |= encodeFloat(result, type.format) << shift;
  }
  return packed;
}

} // namespace

std::optional<Type> parseType(std::string_view name) {
  if (name == "pred")
    return Type{1};
  Type type;
  if (name.ends_with("x2")) {
    type.count = 2;
    name.remove_suffix(2);
  }
  static constexpr std::pair<std::string_view, Format> kFloats[] = {
      {"e4m3", Format::E4M3}, {"e5m2", Format::E5M2}, {"f16", Format::F16},
      {"bf16", Format::BF16}, {"f32", Format::F32},   {"f64", Format::F64}};
  for (auto [spelling, format] : kFloats) {
    if (name != spelling)
      continue;
    Layout layout = getLayout(format);
    type.format = format;
    type.bits = 1 + layout.exponentBits + layout.fractionBits;
    return type.count == 2 && type.bits > 16 ? std::nullopt : std::optional(type);
  }
  if (type.count == 2 && (name == "s16" || name == "u16"))
    return Type{16, name == "s16", Format::None, 2};
  if (type.count == 2 || name.empty() || (name[0] != 'b' && name[0] != 'u' && name[0] != 's'))
    return std::nullopt;
  for (uint8_t bits : {8, 16, 32, 64})
    if (name.substr(1) == std::to_string(bits))
      return Type{bits, name[0] == 's'};
  return std::nullopt;
}

double decodeFloat(uint64_t bits, Format format) {
  if (format == Format::F64)
    return std::bit_cast<double>(bits);
  if (format == Format::F32)
    return toFloat(bits);
  if (format == Format::BF16)
    return toFloat(bits << 16);
  Layout layout = getLayout(format);
  uint64_t magnitude = bits & layout.getNaN();
  double value = std::numeric_limits<double>::quiet_NaN();
  if (magnitude <= layout.getLargest()) {
    int exponent = std::max(1, static_cast<int>(magnitude >> layout.fractionBits));
    uint64_t significand = magnitude - (static_cast<uint64_t>(exponent - 1) << layout.fractionBits);
    value = static_cast<double>(significand) *
            powerOfTwo(exponent - layout.getBias() - layout.fractionBits);
  } else if (layout.hasInfinity && magnitude == layout.getLargest() + 1) {
    value = std::numeric_limits<double>::infinity();
  }
  return bits & layout.getSign() ? -value : value;
}

uint64_t encodeFloat(double value, Format format, Rounding rounding, bool saturate) {
  auto bits = std::bit_cast<uint64_t>(value);
  if (format == Format::F64)
    return bits;
  Layout layout = getLayout(format);
  if (std::isnan(value))
    return layout.getNaN();
  bool negative = std::signbit(value);
  uint64_t sign = negative ? layout.getSign() : 0;
  if (value == 0)
    return sign;
  if (std::isinf(value))
    return sign | (layout.getLargest() + !saturate);

  int exponent = static_cast<int>(lowBits(bits >> 52, 11)) - 1023 + layout.getBias();
  uint64_t significand = lowBits(bits, 52) | uint64_t{1} << 52;
  int dropped = std::min(63, 52 - layout.fractionBits + std::max(0, 1 - exponent));
  uint64_t kept = significand >> dropped;
  uint64_t rest = lowBits(significand, dropped);
  uint64_t half = uint64_t{1} << (dropped - 1);
  bool outwards = rounding == (negative ? Rounding::Down : Rounding::Up);
  if (rounding == Rounding::Nearest ? rest + (kept & 1) > half : outwards && rest)
    ++kept;
  // The significand's leading one, and any carry out of it, add to the exponent field.
  uint64_t magnitude =
      (static_cast<uint64_t>(std::max(exponent, 1) - 1) << layout.fractionBits) + kept;
  bool mayOverflow = !saturate && (rounding == Rounding::Nearest || outwards);
  return sign | std::min(magnitude, layout.getLargest() + mayOverflow);
}

uint64_t flushSubnormal(uint64_t bits, Format format) {
  Layout layout = getLayout(format);
  return (bits & layout.getNaN()) >> layout.fractionBits ? bits : bits & layout.getSign();
}

double addToOdd(double left, double right, Rounding rounding) {
  double sum = left + right;
  if (sum == 0 && rounding == Rounding::Down)
    return -(-left - right); // An exact cancellation gives -0 in this mode alone.
  if (!std::isfinite(sum))
    return sum;
  double rightPart = sum - left;
  double error = (left - (sum - rightPart)) + (right - rightPart);
  if (error == 0 || (std::bit_cast<uint64_t>(sum) & 1))
    return sum;
  return std::nextafter(sum, std::copysign(std::numeric_limits<double>::infinity(), error));
}

uint64_t reduce(Reduction reduction, Type type, uint64_t old, uint64_t operand) {
  if (type.isFloat())
    return reduceFloats(reduction, type, old, operand);
  switch (reduction) {
  case Reduction::Add:
    return old + operand;
  case Reduction::Min:
    return type.isLess(operand, old) ? operand : old;
  case Reduction::Max:
    return type.isLess(old, operand) ? operand : old;
  case Reduction::And:
    return old & operand;
  case Reduction::Or:
    return old | operand;
  case Reduction::Xor:
    return old ^ operand;
  case Reduction::Increment:
    return type.isLess(old, operand) ? old + 1 : 0;
  case Reduction::Decrement:
    return type.extend(old) == 0 || type.isLess(operand, old) ? operand : old - 1;
  case Reduction::Exchange:
    break;
  }
  return operand;
}

} // namespace gemmc::emulator
