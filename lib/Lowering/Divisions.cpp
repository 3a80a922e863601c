// Lowers the division of a tile by a row, a column or a scalar.
//
// A correctly rounded division takes 15 instructions and a branch. Given the correctly rounded
// reciprocal, a product and two FMAs give the same bits, unless something overflows or underflows
// (Brisebarre, Muller and Raina, IEEE Transactions on Computers 53(8), 2004). So a thread's
// elements share that reciprocal and one check of their range, and are divided as usual only if it
// fails.

#include "Site.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

using namespace gemmc;

/// With fewer dividends, the reciprocal and the check cost more than they save.
static constexpr size_t kLeastDividends = 4;

static Int isInRange(Site &site, ArrayRef<Value> dividends, Value divisor) {
  auto isAtMost = [&](Value a, Value b) {
    return site.integer(arith::CmpFOp::create(site, arith::CmpFPredicate::OLE, a, b));
  };
  auto scaled = [&](float factor) -> Value {
    return arith::MulFOp::create(site, divisor, site.real(factor));
  };
  // Orders floats by magnitude, but with zero last.
  auto getRank = [&](Value x) {
    return site.integer(arith::BitcastOp::create(site, site.getI32Type(), x)) * 2 - 1;
  };
  Int smallest = getRank(dividends.front());
  Value largest = math::AbsFOp::create(site, dividends.front());
  for (Value x : dividends.drop_front()) {
    smallest = smallest.unsignedMin(getRank(x));
    largest = arith::MaximumFOp::create(site, largest, math::AbsFOp::create(site, x));
  }
  // The quotient must be normal, and its remainder, 46 bits below the dividend, exact.
  Value least = arith::MaximumFOp::create(site, scaled(0x1p-124F), site.real(0x1p-100F));
  Value most = arith::MinimumFOp::create(site, scaled(0x1p124F), site.real(0x1p126F));
  // A negative divisor would give a zero the wrong sign.
  return isAtMost(site.real(0x1p-125F), divisor) & isAtMost(divisor, site.real(0x1p125F)) &
         getRank(least).within(smallest) & isAtMost(largest, most);
}

static Registers divide(Site &site, ArrayRef<Value> dividends, Value divisor) {
  auto oneByOne = [&] {
    return llvm::map_to_vector(
        dividends, [&](Value x) -> Value { return arith::DivFOp::create(site, x, divisor); });
  };
  auto together = [&] {
    Value reciprocal = site.compute("rcp.rn.f32", site.getF32Type(), divisor);
    return llvm::map_to_vector(dividends, [&](Value x) -> Value {
      Value guess = arith::MulFOp::create(site, x, reciprocal);
      Value excess = math::FmaOp::create(site, divisor, guess, arith::NegFOp::create(site, x));
      return math::FmaOp::create(site, arith::NegFOp::create(site, excess), reciprocal, guess);
    });
  };
  if (dividends.size() < kLeastDividends)
    return oneByOne();
  return site.choose(isInRange(site, dividends, divisor), together, oneByOne);
}

static Registers lowerDivision(Operation *op, Site &site) {
  Registers dividends = site.get(op->getOperand(0)), divisors = site.get(op->getOperand(1));
  llvm::MapVector<Value, SetVector<Value>> byDivisor;
  for (auto [dividend, divisor] : llvm::zip_equal(dividends, divisors))
    byDivisor[divisor].insert(dividend);
  DenseMap<std::pair<Value, Value>, Value> quotients;
  for (auto &[divisor, own] : byDivisor)
    for (auto [dividend, quotient] : llvm::zip_equal(own, divide(site, own.getArrayRef(), divisor)))
      quotients[{dividend, divisor}] = quotient;
  Registers results;
  for (auto [dividend, divisor] : llvm::zip_equal(dividends, divisors))
    results.push_back(quotients.at({dividend, divisor}));
  return results;
}

void gemmc::addDivisionPatterns(Patterns &patterns) {
  auto isExact = [](Operation *op) {
    auto division = dyn_cast<arith::DivFOp>(op);
    return division && getElementTypeOrSelf(division.getType()).isF32() &&
           !bitEnumContainsAny(division.getFastmath(), arith::FastMathFlags::afn);
  };
  patterns.addWhere(isExact, lowerDivision, /*benefit=*/2);
}
