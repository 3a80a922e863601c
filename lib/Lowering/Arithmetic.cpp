// Functions are expanded in place: a call anywhere would serialize every wgmma of the kernel.

#include "Arithmetic.h"

#include "PackedArithmetic.h"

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

Value Arithmetic::constant(Attribute value) {
  if (auto splat = dyn_cast<SplatElementsAttr>(value))
    value = splat.getSplatValue<Attribute>();
  if (auto real = dyn_cast<FloatAttr>(value); real && isFp8(real.getType()))
    value = site.getIntegerAttr(site.getI8Type(), real.getValue().bitcastToAPInt());
  return arith::ConstantOp::create(site, cast<TypedAttr>(value));
}

Value Arithmetic::widen(Value value, Type from) {
  if (from.isF32())
    return value;
  Type f32 = site.getF32Type();
  Value wide;
  if (isa<Float8E8M0FNUType>(from)) {
    // As an f32's exponent the byte is right, but for 0, which is the subnormal 2^-127, and 255,
    // which is NaN. With the fraction's top bit set, those two are right and the rest 1.5 times too
    // large. The difference below is right for all, and leaves the busy integer pipe alone.
    Int bits = PackedArithmetic(site).asInteger(value) * (1 << 23);
    auto asFloat = [&](Int word) { return arith::BitcastOp::create(site, f32, word); };
    wide = site.compute("fma.rn.f32", f32,
                        {asFloat(bits), site.real(-0.5F), asFloat(bits + (1 << 22))});
  } else if (isFp8(from)) {
    // One instruction widens two bytes, so a byte from a word takes its neighbour along. The two
    // conversions then merge.
    auto [word, bit] = origins.unpackedFrom.lookup(value);
    bool hasNeighbour = word && word.getType().isInteger(32);
    Value bytes = hasNeighbour ? unpack(word, site.getI16Type())[bit / 16]
                               : arith::ExtUIOp::create(site, site.getI16Type(), value);
    Value pair =
        site.compute(Twine("cvt.rn.f16x2.") + (isa<Float8E5M2Type>(from) ? "e5m2x2" : "e4m3x2"),
                     site.getI32Type(), {bytes});
    wide = arith::ExtFOp::create(site, f32,
                                 unpack(pair, site.getF16Type())[hasNeighbour ? bit / 8 % 2 : 0]);
  } else {
    wide = arith::ExtFOp::create(site, f32, value);
  }
  origins.widenedFrom[wide] = {value, from};
  return wide;
}

Value Arithmetic::narrow(Value value, Type to) {
  if (to.isF32())
    return value;
  Value narrowed;
  if (isFp8(to))
    narrowed = arith::TruncIOp::create(site, site.getI8Type(), convertPair(site, value, value, to));
  else
    narrowed = arith::TruncFOp::create(site, to, value);
  origins.narrowedFrom[narrowed] = {value, to};
  return narrowed;
}

Value Arithmetic::approximate(StringRef instruction, ValueRange operands) {
  return site.compute(instruction + ".approx.ftz.f32", site.getF32Type(), operands);
}

/// Highest power first.
Value Arithmetic::polynomial(Value x, ArrayRef<float> coefficients) {
  Value sum = site.real(coefficients.front());
  for (float coefficient : coefficients.drop_front())
    sum = math::FmaOp::create(site, sum, x, site.real(coefficient));
  return sum;
}

/// e to the power of `scale` times x.
Value Arithmetic::exp(Value x, float scale) {
  return approximate(
      "ex2", {arith::MulFOp::create(site, x, site.real(scale * std::numbers::log2e_v<float>))});
}

Value Arithmetic::tanh(Value x) {
  Value inverse = approximate("rcp", {arith::AddFOp::create(site, exp(x, 2), site.real(1))});
  Value far = polynomial(inverse, {-2, 1});
  // Near 0 that form cancels, and the Taylor series is exact to FP32.
  Value square = arith::MulFOp::create(site, x, x);
  Value near = arith::MulFOp::create(
      site, x, polynomial(square, {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1}));
  Value isNear = arith::CmpFOp::create(site, arith::CmpFPredicate::OLT, square, site.real(0.09F));
  return arith::SelectOp::create(site, isNear, near, far);
}

/// Formula 7.1.26 of Abramowitz and Stegun, whose absolute error is 1.5e-7.
Value Arithmetic::erf(Value x) {
  Value t = approximate("rcp", {polynomial(math::AbsFOp::create(site, x), {0.3275911F, 1})});
  Value series =
      polynomial(t, {-1.061405429F, 1.453152027F, -1.421413741F, 0.284496736F, -0.254829592F});
  Value decay = arith::MulFOp::create(site, t, exp(arith::MulFOp::create(site, x, x), -1));
  return math::CopySignOp::create(site, math::FmaOp::create(site, series, decay, site.real(1)), x);
}

/// `x` less a whole number of turns. The GPU's sine and cosine are accurate only near [-pi, pi],
/// and a rotary embedding's angles reach millions. Two floats make up 2 pi to 48 bits.
Value Arithmetic::reduceAngle(Value x) {
  constexpr double turn = 2 * std::numbers::pi;
  constexpr auto high = float(turn), low = float(turn - high);
  Value turns =
      math::RoundEvenOp::create(site, arith::MulFOp::create(site, x, site.real(float(1 / turn))));
  return math::FmaOp::create(site, turns, site.real(-low),
                             math::FmaOp::create(site, turns, site.real(-high), x));
}

/// Null for a function that LLVM turns into one instruction.
Value Arithmetic::applyMath(Operation *op, ValueRange operands) {
  Value x = operands[0];
  auto log2 = [&] { return site.compute("lg2.approx.f32", x.getType(), x); };
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case([&](math::SqrtOp) { return site.compute("sqrt.rn.f32", x.getType(), x); })
      .Case([&](math::RsqrtOp) { return site.compute("rsqrt.approx.f32", x.getType(), x); })
      .Case([&](math::Exp2Op) { return approximate("ex2", x); })
      .Case([&](math::ExpOp) { return exp(x, 1); })
      .Case([&](math::Log2Op) { return log2(); })
      .Case([&](math::LogOp) {
        return arith::MulFOp::create(site, log2(), site.real(std::numbers::ln2_v<float>));
      })
      .Case([&](math::SinOp) { return approximate("sin", reduceAngle(x)); })
      .Case([&](math::CosOp) { return approximate("cos", reduceAngle(x)); })
      .Case([&](math::TanhOp) { return tanh(x); })
      .Case([&](math::ErfOp) { return erf(x); })
      .Default(Value());
}

/// LLVM gives poison for a long shift or a conversion out of range, and folds it to anything if the
/// operand is a constant. PTX clamps both, so these go to it directly. Null for other operations.
Value Arithmetic::applyUnbounded(Operation *op, ValueRange operands) {
  Type result = getElementTypeOrSelf(op->getResult(0));
  if (!result.isInteger(32) && !result.isInteger(64))
    return nullptr;
  unsigned bits = result.getIntOrFloatBitWidth();
  if (isa<arith::FPToSIOp, arith::FPToUIOp>(op))
    return site.compute(
        llvm::formatv("cvt.rzi.{0}{1}.f32", isa<arith::FPToSIOp>(op) ? 's' : 'u', bits), result,
        widen(operands[0], getElementTypeOrSelf(op->getOperand(0))));
  if (!isa<arith::ShLIOp, arith::ShRSIOp, arith::ShRUIOp>(op) ||
      uint64_t(getConstantIntValue(operands[1]).value_or(-1)) < bits)
    return nullptr;
  Value amount = operands[1];
  if (bits == 64)
    amount = arith::TruncIOp::create(site, site.getI32Type(), site.integer(amount).unsignedMin(64));
  StringRef shift = isa<arith::ShLIOp>(op) ? "shl.b" : isa<arith::ShRSIOp>(op) ? "shr.s" : "shr.u";
  return site.compute(shift + Twine(bits), result, {operands[0], amount});
}

Value Arithmetic::apply(Operation *op, ValueRange operands) {
  Type result = getElementTypeOrSelf(op->getResult(0));
  if (isa<math::MathDialect>(op->getDialect()))
    if (Value expanded = applyMath(op, operands))
      return expanded;
  if (Value clamped = applyUnbounded(op, operands))
    return clamped;
  // The registers of FP8 are bytes already.
  if (isa<arith::BitcastOp>(op) && operands[0].getType() == getRegisterType(result))
    return operands[0];
  if (isa<arith::ExtFOp, arith::TruncFOp>(op))
    return narrow(widen(operands[0], getElementTypeOrSelf(op->getOperand(0))), result);
  if (auto divide = dyn_cast<arith::DivFOp>(op);
      divide && result.isF32() &&
      bitEnumContainsAny(divide.getFastmath(), arith::FastMathFlags::afn))
    return arith::MulFOp::create(site, operands[0], approximate("rcp", operands[1]));

  // Coordinates are divided by constants all the time, and the general signed forms are long.
  int64_t divisor = getConstantIntValue(operands.back()).value_or(0);
  if (isa<arith::FloorDivSIOp>(op) && divisor > 0 && llvm::isPowerOf2_64(divisor))
    return arith::ShRSIOp::create(
        site, operands[0], site.integer(llvm::Log2_64(divisor), result.getIntOrFloatBitWidth()));
  if (isa<arith::CeilDivSIOp>(op) && divisor > 0 && isNonNegative(op->getOperand(0)))
    return (site.integer(operands[0]) + (divisor - 1)) / divisor;

  OperationState state(site.getLoc(), op->getName(), operands, getRegisterType(result),
                       op->getAttrs());
  bool divides = isa<arith::DivSIOp, arith::DivUIOp, arith::RemSIOp, arith::RemUIOp,
                     arith::CeilDivSIOp, arith::CeilDivUIOp, arith::FloorDivSIOp>(op);
  Value value = site.OpBuilder::create(state)->getResult(0);
  // A division by zero, a long shift or a conversion out of range may give any value, but poison
  // would also undo the bounds check of an access that it reaches.
  if ((divides && divisor <= 0) ||
      isa<arith::ShLIOp, arith::ShRSIOp, arith::ShRUIOp, arith::FPToSIOp, arith::FPToUIOp>(op))
    return thread::FreezeOp::create(site, value);
  return value;
}

Value Arithmetic::combine(tile::Combiner combiner, Value a, Value b) {
  if (a.getType().isInteger()) {
    Int x = site.integer(a);
    return combiner == tile::Combiner::Sum   ? x + b
           : combiner == tile::Combiner::Max ? x.max(b)
                                             : x.min(b);
  }
  if (combiner == tile::Combiner::Sum)
    return arith::AddFOp::create(site, a, b);
  if (combiner == tile::Combiner::Max)
    return arith::MaximumFOp::create(site, a, b);
  return arith::MinimumFOp::create(site, a, b);
}

Value Arithmetic::asBits(Value element) {
  if (element.getType().isInteger(1))
    return arith::ExtUIOp::create(site, site.getI8Type(), element);
  Type bits = site.getIntegerType(element.getType().getIntOrFloatBitWidth());
  return element.getType() == bits ? element : arith::BitcastOp::create(site, bits, element);
}

Value Arithmetic::packPair(Value low, Value high) {
  auto [lowSource, lowType] = origins.narrowedFrom.lookup(low);
  auto [highSource, highType] = origins.narrowedFrom.lookup(high);
  if (lowSource && highSource && lowType == highType)
    return convertPair(site, lowSource, highSource, lowType);
  low = asBits(low);
  unsigned bits = low.getType().getIntOrFloatBitWidth();
  // Spelt so, ptxas has the second conversion write beside the first one's result.
  if (bits == 16 && low.getDefiningOp<thread::ComputeOp>() &&
      high.getDefiningOp<thread::ComputeOp>())
    return site.compute("mov.b32", site.getI32Type(), {low, high});
  auto extend = [&](Value half) {
    return site.integer(arith::ExtUIOp::create(site, site.getIntegerType(2 * bits), half));
  };
  return extend(low) | extend(asBits(high)) * (int64_t(1) << bits);
}

/// The word that `elements` were unpacked from, if they are all of it and in order.
Value Arithmetic::findWholeWord(ValueRange elements) {
  Value word = origins.unpackedFrom.lookup(elements[0]).first;
  int64_t bit = 0;
  for (Value element : elements) {
    if (!word || origins.unpackedFrom.lookup(element) != std::pair(word, bit))
      return nullptr;
    bit += 8 * tile::getElementBytes(element.getType());
  }
  return bit == word.getType().getIntOrFloatBitWidth() ? word : nullptr;
}

/// A word of narrow elements that can be computed together, or picked from two words; else null.
Value Arithmetic::packAtOnce(ValueRange elements) {
  Type type = origins.narrowedFrom.lookup(elements[0]).second;
  Registers sources;
  for (Value element : elements)
    if (auto [source, to] = origins.narrowedFrom.lookup(element); source && to == type)
      sources.push_back(source);
  if (sources.size() == elements.size())
    return PackedArithmetic(site).narrow(sources, type);

  SmallVector<Value, 2> words;
  int64_t selector = 0, digit = 0;
  for (Value element : elements) {
    auto [word, bit] = origins.unpackedFrom.lookup(element);
    int64_t place = llvm::find(words, word) - words.begin();
    if (!word || !word.getType().isInteger(32) || element.getType().isInteger(1) || place == 2)
      return nullptr;
    if (place == int64_t(words.size()))
      words.push_back(word);
    for (int64_t byte = 0; byte < tile::getElementBytes(element.getType()); ++byte)
      selector |= (4 * place + bit / 8 + byte) << 4 * digit++;
  }
  return permuteBytes(site, words.front(), words.back(), site.integer(selector));
}

/// Up to 32 bits of elements as one integer.
Value Arithmetic::packWord(ValueRange elements) {
  if (Value word = findWholeWord(elements))
    return word;
  if (elements.size() > 1 && elements.size() * tile::getElementBytes(elements[0].getType()) == 4)
    if (Value word = packAtOnce(elements))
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
    for (Value half : {word, Value(site.integer(word) / (int64_t(1) << 32))})
      packed.push_back(arith::TruncIOp::create(site, site.getI32Type(), half));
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
  Type bits = site.getIntegerType(element.getIntOrFloatBitWidth());
  for (Value word : words)
    for (int64_t shift = 0; shift < word.getType().getIntOrFloatBitWidth(); shift += step) {
      Value part = site.integer(word) / (int64_t(1) << shift);
      if (part.getType() != bits)
        part = arith::TruncIOp::create(site, bits, part);
      elements.push_back(element == bits ? part : arith::BitcastOp::create(site, element, part));
      origins.unpackedFrom[elements.back()] = {word, shift};
    }
  return elements;
}
