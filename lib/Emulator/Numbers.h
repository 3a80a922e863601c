// PTX's types, and rounding into its floating-point formats. Every format widens exactly to
// double, so each operation works in double and rounds once.
#ifndef GEMMC_LIB_EMULATOR_NUMBERS_H
#define GEMMC_LIB_EMULATOR_NUMBERS_H

#include "Support.h"

#include <optional>

namespace gemmc::emulator {

enum class Format : uint8_t { None, E4M3, E5M2, F16, BF16, F32, F64 };
enum class Rounding : uint8_t { Nearest, Zero, Down, Up };

struct Type {
  /// The width of one element; 1 for a predicate.
  uint8_t bits = 32;
  bool isSigned = false;
  Format format = Format::None;
  /// 2 for the packed types, such as `f16x2`.
  uint8_t count = 1;

  bool isFloat() const { return format != Format::None; }
  unsigned getBytes() const { return bits * count / 8; }
  /// Extends the low bits of `value` to 64 by the type's sign.
  uint64_t extend(uint64_t value) const {
    return isSigned ? static_cast<uint64_t>(signExtend(value, bits)) : lowBits(value, bits);
  }
  bool isLess(uint64_t left, uint64_t right) const {
    return isSigned ? signExtend(left, bits) < signExtend(right, bits)
                    : lowBits(left, bits) < lowBits(right, bits);
  }
};

std::optional<Type> parseType(std::string_view name);

double decodeFloat(uint64_t bits, Format format);
/// With `saturate`, a value beyond the finite range becomes the largest finite one.
uint64_t encodeFloat(double value, Format format, Rounding rounding = Rounding::Nearest,
                     bool saturate = false);
/// Replaces a subnormal with a zero of the same sign.
uint64_t flushSubnormal(uint64_t bits, Format format);

/// The sum rounded to odd, which rounds into any narrower format as the exact sum would.
double addToOdd(double left, double right, Rounding rounding);

enum class Reduction : uint8_t { Add, Min, Max, And, Or, Xor, Increment, Decrement, Exchange };
/// What an atomic or a reducing copy leaves where `old` was.
uint64_t reduce(Reduction reduction, Type type, uint64_t old, uint64_t operand);

inline float toFloat(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }
/// The GPU gives every NaN result the same bits.
inline uint64_t fromFloat(float value) {
  return value != value ? 0x7fffffff : std::bit_cast<uint32_t>(value);
}

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_NUMBERS_H
