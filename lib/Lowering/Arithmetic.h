// Arithmetic on single elements, and their packing into words. FP8 values are held as i8.
#pragma once

#include "Instructions.h"

namespace gemmc {

/// The type in which a thread holds one element of `type`.
Type getRegisterType(Type type);

class Arithmetic {
public:
  explicit Arithmetic(Gpu &gpu) : gpu(gpu) {}

  /// The value of each element of an arith.constant.
  Value constant(Attribute value);
  /// Applies an arith or math operation to one element of each operand.
  Value apply(Operation *op, ValueRange operands);
  Value combine(tile::Combiner combiner, Value a, Value b);

  /// Neighbouring elements as the words that Gpu moves, and back.
  Registers pack(ValueRange elements);
  Registers unpack(ValueRange words, Type element);

private:
  Value widen(Value value, Type from);
  Value narrow(Value value, Type to);
  Value packPair(Value low, Value high);
  Value findWholeWord(ValueRange elements);
  Value packWord(ValueRange elements);
  Value asBits(Value element);
  Value approximate(StringRef instruction, ValueRange operands);
  Value polynomial(Value x, ArrayRef<float> coefficients);
  Value exp(Value x, float scale);
  Value tanh(Value x);
  Value erf(Value x);
  Value applyMath(Operation *op, ValueRange operands);

  Gpu &gpu;
  /// The f32 behind each narrowed value, as one instruction converts and packs two.
  DenseMap<Value, std::pair<Value, Type>> narrowedFrom;
  /// The word and bit that each unpacked element came from, so that it can go back whole.
  DenseMap<Value, std::pair<Value, int64_t>> unpackedFrom;
};

} // namespace gemmc
