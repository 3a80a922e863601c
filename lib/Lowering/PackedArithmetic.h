// Computes narrow floats a word at a time.
//
// Lowering gives each element of a tile a scalar of its own, and computes floats in f32. When
// narrow results are packed for a store or for wgmma, this looks at how those scalars were made.
// Where instructions on whole words give the very same bits, it emits them, and the scalar code
// dies. Converting eight 4-bit weights to FP8 then takes nine instructions, rather than about 50.
#pragma once

#include "Site.h"

namespace gemmc {

/// `prmt`: each hexadecimal digit of `selector` picks a byte of `high`:`low`.
Int permuteBytes(Emitter &emitter, Value low, Value high, Int selector);
/// Rounds two f32 to a narrower type, and packs them.
Value convertPair(Emitter &emitter, Value low, Value high, Type to);

class PackedArithmetic {
public:
  explicit PackedArithmetic(Site &site) : site(site), origins(site.kernel.origins) {}

  /// The element that tile.unpack gives for one half of `byte`.
  Value unpack(Value byte, bool isHigh, tile::Packing packing);

  /// A byte, extended with zeros.
  Int asInteger(Value byte);

  /// The words of a matrix of BF16, if it is E2M1 times E8M0; otherwise none.
  Registers packScaledCodes(ValueRange elements);

  /// Two f32 rounded to a 16-bit type, or four to FP8, as one word; null if there is no shortcut.
  Value narrow(ValueRange sources, Type to);

private:
  /// A 4-bit value, less a whole number.
  struct Code {
    Nibble nibble;
    /// An i32; null for 0.
    Value zero;
  };

  /// Two E2M1 values, and the f32 that multiplies both.
  struct ScaledCodes {
    Nibble low, high;
    Value scale;
  };

  std::optional<Code> findCode(Value value) const;
  std::optional<std::pair<int64_t, int64_t>> findRange(Value integer) const;
  bool isExact(Value value, Type type) const;
  Int shiftRight(Value word, int64_t bits);
  Int maskAndFlip(Value word, uint32_t mask, Value flips);
  Int heldConstant(uint32_t bits);
  Int splat(double value, Type type);
  Value apply(StringRef instruction, Type type, ValueRange operands);

  std::pair<Int, int64_t> gatherPair(const Nibble &low, const Nibble &high);
  Value decodeTiny(const Nibble &low, const Nibble &high);
  Value decodeFloats(const Nibble &low, const Nibble &high, Type type);
  Value decodeIntegers(const Code &low, const Code &high, Type type);
  Value packExact(Value low, Value high, Type type);
  std::optional<ScaledCodes> findScaledCodes(Value low, Value high) const;
  Value findEnlarged(Value scale);
  Value narrowPair(Value low, Value high, Type to);

  std::optional<Code> findRun(ValueRange values) const;
  Value lookUp(const Code &run, Type to);
  Value findModestExponent(Value scale, Type type) const;
  Int makeTable(size_t first, Value scale, Type to);
  Value lookUpScaled(const Nibble &run, Value scale, Type to);
  Value narrowFour(ValueRange sources, Type to);

  Site &site;
  ElementOrigins &origins;
};

} // namespace gemmc
