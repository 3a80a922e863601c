// Equal instructions are emitted freely here, as common subexpression elimination merges them.

#include "PackedArithmetic.h"

#include "Arithmetic.h"

#include "llvm/ADT/MapVector.h"

using namespace gemmc;
using tile::Packing;

static constexpr std::array<float, 8> kE2M1Magnitudes{0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
/// Times a 16-bit value, this repeats it in both halves of a word.
static constexpr uint32_t kBothHalves = 0x00010001;

static StringRef spellPair(Type type) {
  if (type.getIntOrFloatBitWidth() == 8)
    return isa<Float8E5M2Type>(type) ? "e5m2x2" : "e4m3x2";
  return type.isBF16() ? "bf16x2" : "f16x2";
}

Int gemmc::permuteBytes(Emitter &emitter, Value low, Value high, Int selector) {
  return emitter.integer(emitter.compute("prmt.b32", emitter.getI32Type(), {low, high, selector}));
}

Value gemmc::convertPair(Emitter &emitter, Value low, Value high, Type to) {
  unsigned bits = to.getIntOrFloatBitWidth();
  return emitter.compute(Twine("cvt.rn.") + (bits == 8 ? "satfinite." : "") + spellPair(to) +
                             ".f32",
                         emitter.getIntegerType(2 * bits), {high, low});
}

/// The bits of `value` in `type`, and whether that is exact.
static std::pair<uint32_t, bool> encode(APFloat value, Type type) {
  bool isInexact = false;
  value.convert(cast<FloatType>(type).getFloatSemantics(), APFloat::rmNearestTiesToEven,
                &isInexact);
  return {value.bitcastToAPInt().getZExtValue(), !isInexact};
}

static Int asWord(Emitter &emitter, Value bits) {
  return emitter.integer(bits.getType().isInteger(32)
                             ? bits
                             : arith::ExtUIOp::create(emitter, emitter.getI32Type(), bits));
}

static Int constant(Emitter &emitter, uint32_t bits) { return emitter.integer(int32_t(bits)); }

Int PackedArithmetic::shiftRight(Value word, int64_t bits) {
  return bits >= 0 ? site.integer(word) / (int64_t(1) << bits)
                   : site.integer(word) * (int64_t(1) << -bits);
}

/// `word & mask ^ flips`. ptxas would take two instructions for it, where both are constants.
Int PackedArithmetic::maskAndFlip(Value word, uint32_t mask, Value flips) {
  return site.integer(site.compute("lop3.b32", site.getI32Type(),
                                   {word, constant(site, mask), flips, site.integer(0x6a)}));
}

/// A constant that stays in a register. prmt has room for one constant, and ptxas would copy a
/// second into a fresh register before each use. Grids have one dimension, so `ctaid.z` is 0.
Int PackedArithmetic::heldConstant(uint32_t bits) {
  Value &held = site.kernel.heldConstants[{site.lane(), bits}];
  if (!held) {
    OpBuilder::InsertionGuard guard(site);
    site.setInsertionPointAfterValue(site.lane());
    Value zero = thread::SpecialOp::create(site, site.getI32Type(), "ctaid.z");
    held = (site.lane() & zero) ^ constant(site, bits);
  }
  return site.integer(held);
}

Int PackedArithmetic::splat(double value, Type type) {
  return constant(site, encode(APFloat(value), type).first * kBothHalves);
}

Value PackedArithmetic::apply(StringRef instruction, Type type, ValueRange operands) {
  return site.compute(instruction + ".rn." + spellPair(type), site.getI32Type(), operands);
}

Int PackedArithmetic::asInteger(Value byte) {
  // LLVM would pick a byte of a word with a shift and a mask, where prmt is one instruction.
  auto [word, bit] = origins.unpackedFrom.lookup(byte);
  if (word && word.getType().isInteger(32))
    return permuteBytes(site, word, site.integer(0), site.integer(0x4440 + bit / 8));
  return asWord(site, byte);
}

Value PackedArithmetic::unpack(Value byte, bool isHigh, Packing packing) {
  auto [word, bit] = origins.unpackedFrom.lookup_or(byte, std::pair<Value, int64_t>(byte, 0));
  Nibble nibble{word, bit + (isHigh ? 4 : 0), packing};
  Int code = shiftRight(asWord(site, word), nibble.bit) & 15;
  Value element = packing == Packing::I4 ? (code ^ 8) - 8 : code;
  if (packing == Packing::E2M1) {
    // As the low bits of an f32's exponent and the top of its fraction, the magnitude is 2^-126 of
    // its value, whether it is subnormal or not.
    Int bits = code * ((1 << 22) + (1 << 28)) & int32_t(0x81c00000);
    element = arith::MulFOp::create(site, arith::BitcastOp::create(site, site.getF32Type(), bits),
                                    site.real(0x1p126F));
  }
  origins.decodedFrom[element] = nibble;
  return element;
}

std::optional<PackedArithmetic::Code> PackedArithmetic::findCode(Value value) const {
  Value zero;
  if (auto conversion = value.getDefiningOp<arith::SIToFPOp>()) {
    value = conversion.getIn();
    if (auto less = value.getDefiningOp<arith::SubIOp>();
        less && !origins.decodedFrom.contains(value))
      std::tie(value, zero) = std::pair(less.getLhs(), less.getRhs());
  }
  auto found = origins.decodedFrom.find(value);
  if (found == origins.decodedFrom.end())
    return std::nullopt;
  // The zero is added to a bias of 128 or 136, and BF16 holds the integers up to 256.
  std::optional<std::pair<int64_t, int64_t>> range =
      zero ? findRange(zero) : std::pair<int64_t, int64_t>();
  if (!range || range->first < -128 ||
      range->second > (found->second.packing == Packing::U4 ? 128 : 120))
    return std::nullopt;
  return Code{found->second, zero};
}

/// The least and the greatest value of an i32, where they are plain to see.
std::optional<std::pair<int64_t, int64_t>> PackedArithmetic::findRange(Value integer) const {
  if (std::optional<int64_t> known = getConstantIntValue(integer))
    return std::pair(*known, *known);
  if (origins.decodedFrom.contains(integer))
    return std::pair(-8, 15);
  if (auto wide = integer.getDefiningOp<arith::ExtSIOp>();
      wide && wide.getIn().getType().isInteger(8))
    return std::pair(-128, 127);
  if (auto masked = integer.getDefiningOp<arith::AndIOp>())
    if (int64_t mask = getConstantIntValue(masked.getRhs()).value_or(-1); mask >= 0)
      return std::pair(0, mask);
  if (auto sum = integer.getDefiningOp<arith::AddIOp>()) {
    std::optional<int64_t> step = getConstantIntValue(sum.getRhs());
    if (auto range = step ? findRange(sum.getLhs()) : std::nullopt;
        range && llvm::isInt<32>(range->first + *step) && llvm::isInt<32>(range->second + *step))
      return std::pair(range->first + *step, range->second + *step);
  }
  APInt least, most;
  auto atLeast = [&](auto inner) { return m_Op<arith::MaxSIOp>(inner, m_ConstantInt(&least)); };
  auto atMost = [&](auto inner) { return m_Op<arith::MinSIOp>(inner, m_ConstantInt(&most)); };
  if (Operation *op = integer.getDefiningOp();
      op && (matchPattern(op, atMost(atLeast(matchers::m_Any()))) ||
             matchPattern(op, atLeast(atMost(matchers::m_Any())))))
    return std::minmax({least.getSExtValue(), most.getSExtValue()});
  return std::nullopt;
}

/// Whether a 16-bit `type` holds the f32 `value`, whatever it is.
bool PackedArithmetic::isExact(Value value, Type type) const {
  if (findCode(value))
    return true;
  if (Type from = origins.widenedFrom.lookup(value).second)
    return from == type ||
           (from.getIntOrFloatBitWidth() == 8 && (type.isBF16() || !isa<Float8E8M0FNUType>(from)));
  APFloat known(0.0F);
  return matchPattern(value, m_ConstantFloat(&known)) && encode(known, type).second;
}

/// A word with `low` at some bit, which is 0 or 4, and `high` 16 bits above it. The rest is junk.
std::pair<Int, int64_t> PackedArithmetic::gatherPair(const Nibble &low, const Nibble &high) {
  Int word = asWord(site, low.word);
  if (low.word == high.word && high.bit == low.bit + 16)
    return {shiftRight(word, low.bit / 8 * 8), low.bit % 8};
  if (low.word == high.word && low.bit % 8 == 0 && high.bit == low.bit + 4)
    return {(shiftRight(word, low.bit) & 255) * 0x1001, 0};
  return {(shiftRight(word, low.bit) & 15) |
              (shiftRight(asWord(site, high.word), high.bit - 16) & 0xf0000),
          0};
}

/// Two E2M1 values times 2^-126, in BF16. The magnitude's three bits become the low two of the
/// exponent and the top one of the fraction, which is right for the subnormal 0.5 too.
Value PackedArithmetic::decodeTiny(const Nibble &low, const Nibble &high) {
  auto [word, bit] = gatherPair(low, high);
  // One product makes two copies of each code: one has the magnitude in place, and one the sign.
  Value copies = site.compute("mul.lo.u32", site.getI32Type(),
                              {word & (0x000f000f << bit), site.integer(0x1040 >> bit)});
  return site.integer(copies) & int32_t(0x81c081c0);
}

Value PackedArithmetic::decodeFloats(const Nibble &low, const Nibble &high, Type type) {
  if (type.isBF16())
    return apply("mul", type, {decodeTiny(low, high), splat(0x1p126, type)});
  auto [word, bit] = gatherPair(low, high);
  Int signs = shiftRight(word, bit - 12) & int32_t(0x80008000);
  return apply("mul", type,
               {maskAndFlip(shiftRight(word, bit - 9), 0x0e000e00, signs), splat(0x1p14, type)});
}

/// In the fraction of the float whose last place is 1, a code adds itself to that float.
Value PackedArithmetic::decodeIntegers(const Code &low, const Code &high, Type type) {
  int64_t base = type.isBF16() ? 128 : 1024;
  int64_t bias = base + (low.nibble.packing == Packing::I4 ? 8 : 0);
  auto [word, bit] = gatherPair(low.nibble, high.nibble);
  Int biased = maskAndFlip(shiftRight(word, bit), 0x000f000f, splat(double(bias), type));
  auto getOffset = [&](Value zero) -> Value {
    return arith::SIToFPOp::create(site, site.getF32Type(),
                                   zero ? site.integer(zero) + bias : site.integer(bias));
  };
  std::optional<int64_t> known = low.zero ? getConstantIntValue(low.zero) : 0;
  Value offsets = known && low.zero == high.zero
                      ? Value(splat(double(bias + *known), type))
                      : convertPair(site, getOffset(low.zero), getOffset(high.zero), type);
  return apply("sub", type, {biased, offsets});
}

/// Packs two f32 that `type` holds exactly.
Value PackedArithmetic::packExact(Value low, Value high, Type type) {
  std::optional<Code> first = findCode(low), second = findCode(high);
  if (first && second && first->nibble.packing == second->nibble.packing)
    return first->nibble.packing == Packing::E2M1
               ? decodeFloats(first->nibble, second->nibble, type)
               : decodeIntegers(*first, *second, type);
  auto [narrowLow, from] = origins.widenedFrom.lookup(low);
  auto [narrowHigh, highFrom] = origins.widenedFrom.lookup(high);
  if (!from || from != highFrom)
    return convertPair(site, low, high, type);
  if (from == type)
    return Arithmetic(site).pack({narrowLow, narrowHigh}).front();
  if (isa<Float8E8M0FNUType>(from)) {
    if (low != high)
      return convertPair(site, low, high, type);
    // The exponent's bits, but for 0, which is the subnormal 2^-127, and 255, which is NaN. That
    // one alone gives infinity here, and infinity times 0 is NaN.
    Int bits = (asWord(site, narrowLow) * (kBothHalves << 7)).max(kBothHalves << 6);
    return apply("fma", type, {bits, site.integer(0), bits});
  }
  Value halves = site.compute("cvt.rn.f16x2." + spellPair(from), site.getI32Type(),
                              Arithmetic(site).pack({narrowLow, narrowHigh}));
  if (type.isF16())
    return halves;
  Registers wide = Arithmetic(site).unpack(halves, site.getF16Type());
  for (Value &half : wide)
    half = arith::ExtFOp::create(site, site.getF32Type(), half);
  return convertPair(site, wide[0], wide[1], type);
}

std::optional<PackedArithmetic::ScaledCodes> PackedArithmetic::findScaledCodes(Value low,
                                                                               Value high) const {
  auto first = low.getDefiningOp<arith::MulFOp>(), second = high.getDefiningOp<arith::MulFOp>();
  for (unsigned side = 0; first && second && side < 2; ++side) {
    auto one = origins.decodedFrom.find(first.getOperand(side));
    auto other = origins.decodedFrom.find(second.getOperand(side));
    if (one != origins.decodedFrom.end() && other != origins.decodedFrom.end() &&
        first.getOperand(1 - side) == second.getOperand(1 - side))
      return ScaledCodes{one->second, other->second, first.getOperand(1 - side)};
  }
  return std::nullopt;
}

/// `scale` times 2^126, if BF16 is sure to hold that: it is E4M3 times a small power of two.
Value PackedArithmetic::findEnlarged(Value scale) {
  auto product = scale.getDefiningOp<arith::MulFOp>();
  APFloat factor(0.0F);
  if (!product || !matchPattern(product.getRhs(), m_ConstantFloat(&factor)) ||
      !isa_and_nonnull<Float8E4M3FNType>(origins.widenedFrom.lookup(product.getLhs()).second))
    return nullptr;
  int power = factor.getExactLog2();
  if (power < -100 || power > -7)
    return nullptr;
  return arith::MulFOp::create(site, product.getLhs(), site.real(std::ldexp(1.0F, 126 + power)));
}

// Each pair needs one multiplication, by its scale times 2^126, where BF16 holds that. It does for
// scales below 2, as all are in a trained model. A thread that has a larger one takes a branch, in
// which it first multiplies by 2^126 alone.
Registers PackedArithmetic::packScaledCodes(ValueRange elements) {
  Type type = site.getBF16Type();
  SmallVector<ScaledCodes> pairs;
  llvm::MapVector<Value, size_t> scales;
  assert(elements.size() % 2 == 0 && "a fragment has an even count of registers");
  for (size_t index = 0; index < elements.size(); index += 2) {
    auto [low, lowType] = origins.narrowedFrom.lookup(elements[index]);
    auto [high, highType] = origins.narrowedFrom.lookup(elements[index + 1]);
    std::optional<ScaledCodes> pair =
        lowType == type && highType == type ? findScaledCodes(low, high) : std::nullopt;
    if (!pair ||
        !isa_and_nonnull<Float8E8M0FNUType>(origins.widenedFrom.lookup(pair->scale).second))
      return {};
    pairs.push_back(*pair);
    scales.try_emplace(pair->scale, scales.size());
  }
  // The scales, and then the pairs that they multiply.
  Registers factors;
  Int anyBits = site.integer(0);
  for (Value scale : scales.keys()) {
    Int exponent = asInteger(origins.widenedFrom.lookup(scale).first);
    anyBits = anyBits | exponent;
    factors.push_back(exponent * (kBothHalves << 7) + 126 * (kBothHalves << 7));
  }
  for (const ScaledCodes &pair : pairs)
    factors.push_back(decodeTiny(pair.low, pair.high));
  auto inTwoSteps = [&] {
    Registers exact;
    for (Value scale : scales.keys())
      exact.push_back(packExact(scale, scale, type));
    for (Value tiny : ArrayRef(factors).drop_front(scales.size()))
      exact.push_back(apply("mul", type, {tiny, splat(0x1p126, type)}));
    return exact;
  };
  factors = site.choose(anyBits.within(128), [&] { return factors; }, inTwoSteps);

  Registers words;
  for (auto [pair, codes] : llvm::zip_equal(pairs, ArrayRef(factors).drop_front(scales.size())))
    words.push_back(apply("mul", type, {codes, factors[scales[pair.scale]]}));
  return words;
}

// f32 has more than twice the bits of either 16-bit type. A sum or product of two such values
// therefore rounds to the same result whether or not it is first rounded to f32.
Value PackedArithmetic::narrowPair(Value low, Value high, Type to) {
  if (isExact(low, to) && isExact(high, to))
    return packExact(low, high, to);
  if (std::optional<ScaledCodes> pair = to.isBF16() ? findScaledCodes(low, high) : std::nullopt)
    if (Value scale = findEnlarged(pair->scale))
      return apply("mul", to,
                   {decodeTiny(pair->low, pair->high), convertPair(site, scale, scale, to)});
  Operation *first = low.getDefiningOp(), *second = high.getDefiningOp();
  if (!isa_and_nonnull<arith::AddFOp, arith::SubFOp, arith::MulFOp>(first) || !second ||
      first->getName() != second->getName())
    return nullptr;
  for (Operation *op : {first, second})
    if (!isExact(op->getOperand(0), to) || !isExact(op->getOperand(1), to))
      return nullptr;
  return apply(first->getName().stripDialect().drop_back(), to,
               {packExact(first->getOperand(0), second->getOperand(0), to),
                packExact(first->getOperand(1), second->getOperand(1), to)});
}

/// The first of `values`, if they are the codes of one half of a word, in order.
std::optional<PackedArithmetic::Code> PackedArithmetic::findRun(ValueRange values) const {
  std::optional<Code> first = findCode(values[0]);
  if (!first || first->nibble.bit % 16 != 0)
    return std::nullopt;
  for (auto [index, value] : llvm::enumerate(values)) {
    std::optional<Code> code = findCode(value);
    if (!code || code->zero != first->zero || code->nibble.word != first->nibble.word ||
        code->nibble.packing != first->nibble.packing ||
        code->nibble.bit != first->nibble.bit + 4 * int64_t(index))
      return std::nullopt;
  }
  return first;
}

// prmt is a table of eight bytes that four codes index at once. A code of 8 or more gets its
// entry's top bit in all eight bits, which is 0 in a table whose entries are all below 128. So one
// prmt serves the codes below 8, another those from 8, and their results add up. Negative entries
// are even, so they are stored halved.
Value PackedArithmetic::lookUp(const Code &run, Type to) {
  std::optional<int64_t> zero = run.zero ? getConstantIntValue(run.zero) : 0;
  if (!zero)
    return nullptr;
  Packing packing = run.nibble.packing;
  Int sum = site.integer(0);
  for (int64_t half : {0, 1}) {
    uint64_t table = 0;
    for (int64_t code = 7; code >= 0; --code) {
      int64_t whole = code + (packing == Packing::I4 ? -8 : 8) * half - *zero;
      float value =
          packing == Packing::E2M1 ? (half ? -1.0F : 1.0F) * kE2M1Magnitudes[code] : float(whole);
      table = table << 8 | encode(APFloat(value), to).first;
    }
    int64_t factor = (table & 0x8080808080808080) != 0 ? 2 : 1;
    if (factor == 2 && (table & 0x0101010101010101) != 0)
      return nullptr;
    table /= factor;
    Int codes = asWord(site, run.nibble.word) ^ int32_t(half ? 0x88888888 : 0);
    sum = sum + permuteBytes(site, heldConstant(table), constant(site, table >> 32),
                             shiftRight(codes, run.nibble.bit)) *
                    factor;
  }
  return sum;
}

/// The f32's exponent field, if that is all it has, and each E2M1 times it is a normal `type`.
Value PackedArithmetic::findModestExponent(Value scale, Type type) const {
  auto bitcast = scale.getDefiningOp<arith::BitcastOp>();
  Value bits = bitcast ? bitcast.getIn() : nullptr;
  if (auto frozen = bits ? bits.getDefiningOp<thread::FreezeOp>() : nullptr)
    bits = frozen->getOperand(0);
  auto shift = bits ? bits.getDefiningOp<arith::ShLIOp>() : nullptr;
  auto range =
      shift && getConstantIntValue(shift.getRhs()) == 23 ? findRange(shift.getLhs()) : std::nullopt;
  const llvm::fltSemantics &format = cast<FloatType>(type).getFloatSemantics();
  // The magnitudes lie between 2^-1 and 1.5 times 2^2.
  bool fits = range && range->first - 127 - 1 >= APFloat::semanticsMinExponent(format) &&
              range->second - 127 + 2 <= APFloat::semanticsMaxExponent(format);
  return fits ? shift.getLhs() : Value();
}

/// `integer` again, but that a clamp from 0 is the one instruction that LLVM does not make of it.
static Int withFusedClamp(Emitter &emitter, Value integer) {
  if (auto sum = integer.getDefiningOp<arith::AddIOp>())
    return withFusedClamp(emitter, sum.getLhs()) + sum.getRhs();
  auto atLeast = integer.getDefiningOp<arith::MaxSIOp>();
  auto atMost = atLeast ? atLeast.getLhs().getDefiningOp<arith::MinSIOp>() : nullptr;
  if (atMost && getConstantIntValue(atLeast.getRhs()) == 0)
    integer = emitter.compute("min.relu.s32", emitter.getI32Type(), atMost.getOperands());
  return emitter.integer(integer);
}

/// Four of E2M1's magnitudes, from that of the code `first`, each times `scale`.
Int PackedArithmetic::makeTable(size_t first, Value scale, Type to) {
  if (Value exponent = findModestExponent(scale, to)) {
    // Doubling a normal value adds a constant to its bits.
    uint32_t table = 0, steps = 0;
    for (size_t code = first + 4; code-- > first;) {
      uint32_t once = encode(APFloat(kE2M1Magnitudes[code]), to).first;
      table = table << 8 | once;
      steps = steps << 8 | (encode(APFloat(2 * kE2M1Magnitudes[code]), to).first - once);
    }
    return withFusedClamp(site, exponent) * constant(site, steps) +
           constant(site, table - 127 * steps);
  }
  auto times = [&](size_t code) -> Value {
    return arith::MulFOp::create(site, scale, site.real(kE2M1Magnitudes[code]));
  };
  return permuteBytes(site, asWord(site, convertPair(site, times(first), times(first + 1), to)),
                      asWord(site, convertPair(site, times(first + 2), times(first + 3), to)),
                      site.integer(0x5410));
}

/// The table holds the eight magnitudes times the scale, and each sign is put in afterwards.
Value PackedArithmetic::lookUpScaled(const Nibble &run, Value scale, Type to) {
  Int word = asWord(site, run.word);
  Int magnitudes = permuteBytes(site, makeTable(0, scale, to), makeTable(4, scale, to),
                                shiftRight(word & 0x77777777, run.bit));
  Int signs = permuteBytes(site, word * 16, word, site.integer(run.bit == 0 ? 0x5140 : 0x7362));
  return maskAndFlip(signs, 0x80808080, magnitudes);
}

Value PackedArithmetic::narrowFour(ValueRange sources, Type to) {
  if (std::optional<Code> run = findRun(sources))
    return lookUp(*run, to);
  for (unsigned side : {0, 1}) {
    Registers codes, scales;
    for (Value source : sources)
      if (auto product = source.getDefiningOp<arith::MulFOp>()) {
        codes.push_back(product.getOperand(side));
        scales.push_back(product.getOperand(1 - side));
      }
    std::optional<Code> run = codes.size() == sources.size() ? findRun(codes) : std::nullopt;
    if (run && run->nibble.packing == Packing::E2M1 && llvm::all_equal(scales))
      return lookUpScaled(run->nibble, scales[0], to);
  }
  return nullptr;
}

Value PackedArithmetic::narrow(ValueRange sources, Type to) {
  assert(sources.size() * to.getIntOrFloatBitWidth() == 32 && "the results fill one word");
  return sources.size() == 2 ? narrowPair(sources[0], sources[1], to) : narrowFour(sources, to);
}
