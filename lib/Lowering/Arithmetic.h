// Arithmetic on single elements, and their packing into words. FP8 values are held as i8.
#pragma once

#include "Site.h"

namespace gemmc {

/// The type in which a thread holds one element of `type`.
Type getRegisterType(Type type);

class Arithmetic {
public:
  explicit Arithmetic(Site &site) : site(site), origins(site.kernel.origins) {}

  /// The value of each element of an arith.constant.
  Value constant(Attribute value);
  /// Applies an arith or math operation to one element of each operand.
  Value apply(Operation *op, ValueRange operands);
  Value combine(tile::Combiner combiner, Value a, Value b);

  /// Neighbouring elements as the words that loads and stores move, and back.
  Registers pack(ValueRange elements);
  Registers unpack(ValueRange words, Type element);

private:
  Value widen(Value value, Type from);
  Value narrow(Value value, Type to);
  Value packPair(Value low, Value high);
  Value findWholeWord(ValueRange elements);
  Value packAtOnce(ValueRange elements);
  Value packWord(ValueRange elements);
  Value asBits(Value element);
  Value approximate(StringRef instruction, ValueRange operands);
  Value polynomial(Value x, ArrayRef<float> coefficients);
  Value exp(Value x, float scale);
  Value tanh(Value x);
  Value erf(Value x);
  Value reduceAngle(Value x);
  Value applyUnbounded(Operation *op, ValueRange operands);
  Value applyMath(Operation *op, ValueRange operands);

  Site &site;
  ElementOrigins &origins;
};

} // namespace gemmc
