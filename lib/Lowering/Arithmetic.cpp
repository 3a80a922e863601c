// Functions are expanded in place: a call anywhere would serialize every wgmma of the kernel.

#include "Arithmetic.h"

#include "gemmc/Analysis/Scalars.h"

#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace gemmc;

static bool isFp8(Type type) { return isa<FloatType>(type) && type.getIntOrFloatBitWidth() == 8; }

Type gemmc::getRegisterType(Type type) {
  if (auto mma = dyn_cast<tile::InFlightType>(type))
    type = mma.getTile();
  type = getElementTypeOrSelf(type);
  return isFp8(type) ? IntegerType::get(type.getContext(), 8) : type;
}

static StringRef spellPair(Type type) {
  if (isFp8(type))
    return isa<Float8E5M2Type>(type) ? "e5m2x2" : "e4m3x2";
  return type.isBF16() ? "bf16x2" : "f16x2";
}

Value Arithmetic::constant(Attribute value) {
  if (auto splat = dyn_cast<SplatElementsAttr>(value))
    value = splat.getSplatValue<Attribute>();
  if (auto real = dyn_cast<FloatAttr>(value); real && isFp8(real.getType()))
    value = gpu.getIntegerAttr(gpu.getI8Type(), real.getValue().bitcastToAPInt());
  return arith::ConstantOp::create(gpu, cast<TypedAttr>(value));
}

Value Arithmetic::widen(Value value, Type from) {
  Type f32 = gpu.getF32Type();
  if (isa<Float8E8M0FNUType>(from)) {
    // The exponent's bits, but for 0, which is the subnormal 2^-127, and 255, which is NaN.
    Int exponent = gpu.integer(arith::ExtUIOp::create(gpu, gpu.getI32Type(), value));
    Int isSpecial = exponent.equals(0) | exponent.equals(255);
    Int bits = exponent * (1 << 23) | isSpecial.select(gpu.integer(1 << 22), gpu.integer(0));
    return arith::BitcastOp::create(gpu, f32, bits);
  }
  if (isFp8(from)) {
    Value pair = gpu.compute(("cvt.rn.f16x2." + spellPair(from)).str(), gpu.getI32Type(),
                             {arith::ExtUIOp::create(gpu, gpu.getI16Type(), value)});
    value = arith::BitcastOp::create(gpu, gpu.getF16Type(),
                                     arith::TruncIOp::create(gpu, gpu.getI16Type(), pair));
  }
  return value.getType().isF32() ? value : arith::ExtFOp::create(gpu, f32, value);
}

static Value convertPair(Gpu &gpu, Value low, Value high, Type to) {
  std::string instruction =
      (Twine("cvt.rn.") + (isFp8(to) ? "satfinite." : "") + spellPair(to) + ".f32").str();
  return gpu.compute(instruction, gpu.getIntegerType(2 * to.getIntOrFloatBitWidth()), {high, low});
}

Value Arithmetic::narrow(Value value, Type to) {
  if (to.isF32())
    return value;
  Value narrowed;
  if (isFp8(to))
    narrowed = arith::TruncIOp::create(gpu, gpu.getI8Type(), convertPair(gpu, value, value, to));
  else
    narrowed = arith::TruncFOp::create(gpu, to, value);
  narrowedFrom[narrowed] = {value, to};
  return narrowed;
}

Value Arithmetic::approximate(StringRef instruction, ValueRange operands) {
  return gpu.compute((instruction + ".approx.ftz.f32").str(), gpu.getF32Type(), operands);
}

/// Highest power first.
Value Arithmetic::polynomial(Value x, ArrayRef<float> coefficients) {
  Value sum = gpu.real(coefficients.front());
  for (float coefficient : coefficients.drop_front())
    sum = LLVM::FMAOp::create(gpu, sum, x, gpu.real(coefficient));
  return sum;
}

/// e to the power of `scale` times x.
Value Arithmetic::exp(Value x, float scale) {
  return approximate(
      "ex2", {arith::MulFOp::create(gpu, x, gpu.real(scale * std::numbers::log2e_v<float>))});
}

Value Arithmetic::tanh(Value x) {
  Value inverse = approximate("rcp", {arith::AddFOp::create(gpu, exp(x, 2), gpu.real(1))});
  Value far = polynomial(inverse, {-2, 1});
  // Near 0 that form cancels, and the Taylor series is exact to FP32.
  Value square = arith::MulFOp::create(gpu, x, x);
  Value near = arith::MulFOp::create(
      gpu, x, polynomial(square, {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1}));
  Value isNear = arith::CmpFOp::create(gpu, arith::CmpFPredicate::OLT, square, gpu.real(0.09F));
  return arith::SelectOp::create(gpu, isNear, near, far);
}

/// Formula 7.1.26 of Abramowitz and Stegun, whose absolute error is 1.5e-7.
Value Arithmetic::erf(Value x) {
  Value t = approximate("rcp", {polynomial(LLVM::FAbsOp::create(gpu, x), {0.3275911F, 1})});
  Value series =
      polynomial(t, {-1.061405429F, 1.453152027F, -1.421413741F, 0.284496736F, -0.254829592F});
  Value decay = arith::MulFOp::create(gpu, t, exp(arith::MulFOp::create(gpu, x, x), -1));
  return LLVM::CopySignOp::create(gpu, LLVM::FMAOp::create(gpu, series, decay, gpu.real(1)), x);
}

Value Arithmetic::applyMath(Operation *op, ValueRange operands) {
  Value x = operands[0];
  auto log2 = [&] { return gpu.compute("lg2.approx.f32", x.getType(), x); };
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case([&](math::FmaOp) { return LLVM::FMAOp::create(gpu, x, operands[1], operands[2]); })
      .Case([&](math::AbsFOp) { return LLVM::FAbsOp::create(gpu, x); })
      .Case([&](math::AbsIOp) { return LLVM::AbsOp::create(gpu, x.getType(), x, false); })
      .Case([&](math::CopySignOp) { return LLVM::CopySignOp::create(gpu, x, operands[1]); })
      .Case([&](math::FloorOp) { return LLVM::FFloorOp::create(gpu, x); })
      .Case([&](math::CeilOp) { return LLVM::FCeilOp::create(gpu, x); })
      .Case([&](math::RoundEvenOp) { return LLVM::RoundEvenOp::create(gpu, x); })
      .Case([&](math::SqrtOp) { return gpu.compute("sqrt.rn.f32", x.getType(), x); })
      .Case([&](math::RsqrtOp) { return gpu.compute("rsqrt.approx.f32", x.getType(), x); })
      .Case([&](math::Exp2Op) { return approximate("ex2", x); })
      .Case([&](math::ExpOp) { return exp(x, 1); })
      .Case([&](math::Log2Op) { return log2(); })
      .Case([&](math::LogOp) {
        return arith::MulFOp::create(gpu, log2(), gpu.real(std::numbers::ln2_v<float>));
      })
      .Case([&](math::TanhOp) { return tanh(x); })
      .Case([&](math::ErfOp) { return erf(x); });
}

Value Arithmetic::apply(Operation *op, ValueRange operands) {
  Type result = getElementTypeOrSelf(op->getResult(0));
  if (isa<math::MathDialect>(op->getDialect()))
    return applyMath(op, operands);
  if (isa<arith::ExtFOp, arith::TruncFOp>(op))
    return narrow(widen(operands[0], getElementTypeOrSelf(op->getOperand(0))), result);
  if (auto divide = dyn_cast<arith::DivFOp>(op);
      divide && result.isF32() &&
      bitEnumContainsAny(divide.getFastmath(), arith::FastMathFlags::afn))
    return arith::MulFOp::create(gpu, operands[0], approximate("rcp", operands[1]));

  // Coordinates are divided by constants all the time, and the general signed forms are long.
  int64_t divisor = getConstantIntValue(operands.back()).value_or(0);
  if (isa<arith::FloorDivSIOp>(op) && divisor > 0 && llvm::isPowerOf2_64(divisor))
    return arith::ShRSIOp::create(
        gpu, operands[0], gpu.integer(llvm::Log2_64(divisor), result.getIntOrFloatBitWidth()));
  if (isa<arith::CeilDivSIOp>(op) && divisor > 0 && isNonNegative(op->getOperand(0)))
    return (gpu.integer(operands[0]) + (divisor - 1)) / divisor;

  OperationState state(gpu.getLoc(), op->getName(), operands, getRegisterType(result),
                       op->getAttrs());
  bool divides = isa<arith::DivSIOp, arith::DivUIOp, arith::RemSIOp, arith::RemUIOp,
                     arith::CeilDivSIOp, arith::CeilDivUIOp, arith::FloorDivSIOp>(op);
  Value value = gpu.OpBuilder::create(state)->getResult(0);
  // A division by zero, a long shift or a conversion out of range may give any value, but poison
  // would also undo the bounds check of an access that it reaches.
  if ((divides && divisor <= 0) ||
      isa<arith::ShLIOp, arith::ShRSIOp, arith::ShRUIOp, arith::FPToSIOp, arith::FPToUIOp>(op))
    return LLVM::FreezeOp::create(gpu, value);
  return value;
}

Value Arithmetic::combine(tile::Combiner combiner, Value a, Value b) {
  if (a.getType().isInteger()) {
    Int x = gpu.integer(a);
    return combiner == tile::Combiner::Sum   ? x + b
           : combiner == tile::Combiner::Max ? x.max(b)
                                             : x.min(b);
  }
  if (combiner == tile::Combiner::Sum)
    return arith::AddFOp::create(gpu, a, b);
  if (combiner == tile::Combiner::Max)
    return arith::MaximumFOp::create(gpu, a, b);
  return arith::MinimumFOp::create(gpu, a, b);
}

Value Arithmetic::asBits(Value element) {
  if (element.getType().isInteger(1))
    return arith::ExtUIOp::create(gpu, gpu.getI8Type(), element);
  Type bits = gpu.getIntegerType(element.getType().getIntOrFloatBitWidth());
  return element.getType() == bits ? element : arith::BitcastOp::create(gpu, bits, element);
}

Value Arithmetic::packPair(Value low, Value high) {
  auto [lowSource, lowType] = narrowedFrom.lookup(low);
  auto [highSource, highType] = narrowedFrom.lookup(high);
  if (lowSource && highSource && lowType == highType)
    return convertPair(gpu, lowSource, highSource, lowType);
  low = asBits(low);
  unsigned bits = low.getType().getIntOrFloatBitWidth();
  auto extend = [&](Value half) {
    return gpu.integer(arith::ExtUIOp::create(gpu, gpu.getIntegerType(2 * bits), half));
  };
  return extend(low) | extend(asBits(high)) * (int64_t(1) << bits);
}

/// The word that `elements` were unpacked from, if they are all of it and in order.
Value Arithmetic::findWholeWord(ValueRange elements) {
  Value word = unpackedFrom.lookup(elements[0]).first;
  int64_t bit = 0;
  for (Value element : elements) {
    if (!word || unpackedFrom.lookup(element) != std::pair(word, bit))
      return nullptr;
    bit += 8 * tile::getElementBytes(element.getType());
  }
  return bit == word.getType().getIntOrFloatBitWidth() ? word : nullptr;
}

/// Up to 32 bits of elements as one integer.
Value Arithmetic::packWord(ValueRange elements) {
  if (Value word = findWholeWord(elements))
    return word;
  size_t half = elements.size() / 2;
  if (half <= 1)
    return half == 0 ? asBits(elements[0]) : packPair(elements[0], elements[1]);
  return packPair(packWord(elements.take_front(half)), packWord(elements.drop_front(half)));
}

Registers Arithmetic::pack(ValueRange elements) {
  size_t perWord =
      std::clamp<size_t>(4 / tile::getElementBytes(elements[0].getType()), 1, elements.size());
  Registers packed;
  for (size_t first = 0; first < elements.size(); first += perWord) {
    Value word = packWord(elements.slice(first, perWord));
    if (!word.getType().isInteger(64)) {
      packed.push_back(word);
      continue;
    }
    for (Value half : {word, Value(gpu.integer(word) / (int64_t(1) << 32))})
      packed.push_back(arith::TruncIOp::create(gpu, gpu.getI32Type(), half));
  }
  return packed;
}

Registers Arithmetic::unpack(ValueRange words, Type element) {
  element = getRegisterType(element);
  Registers elements;
  if (element.isInteger(64)) {
    for (size_t index = 0; index < words.size(); index += 2)
      elements.push_back(packPair(words[index], words[index + 1]));
    return elements;
  }
  int64_t step = 8 * tile::getElementBytes(element);
  Type bits = gpu.getIntegerType(element.getIntOrFloatBitWidth());
  for (Value word : words)
    for (int64_t shift = 0; shift < word.getType().getIntOrFloatBitWidth(); shift += step) {
      Value part = gpu.integer(word) / (int64_t(1) << shift);
      if (part.getType() != bits)
        part = arith::TruncIOp::create(gpu, bits, part);
      elements.push_back(element == bits ? part : arith::BitcastOp::create(gpu, element, part));
      unpackedFrom[elements.back()] = {word, shift};
    }
  return elements;
}
