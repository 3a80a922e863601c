// Integer arithmetic on IR values, written with C++ operators and folded as it is built.
#pragma once

#include "dialects/Tile/Tile.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

namespace gemmc {

class Int {
public:
  Int(ImplicitLocOpBuilder &builder, Value value) : builder(&builder), value(value) {}
  Int(ImplicitLocOpBuilder &builder, int64_t constant, unsigned bits = 32)
      : Int(builder, arith::ConstantIntOp::create(builder, builder.getLoc(), constant, bits)) {}

  operator Value() const { return value; } // NOLINT(google-explicit-constructor)
  std::optional<int64_t> getConstant() const { return getConstantIntValue(value); }

  template <typename T> Int operator+(T other) const { return apply<arith::AddIOp>(other); }
  template <typename T> Int operator-(T other) const { return apply<arith::SubIOp>(other); }
  template <typename T> Int operator*(T other) const { return apply<arith::MulIOp>(other); }
  template <typename T> Int operator&(T other) const { return apply<arith::AndIOp>(other); }
  template <typename T> Int operator|(T other) const { return apply<arith::OrIOp>(other); }
  template <typename T> Int operator^(T other) const { return apply<arith::XOrIOp>(other); }
  /// A sum that the caller knows not to overflow, so that loops between such sums can be counted.
  template <typename T> Int plusExactly(T other) const {
    return {*builder, builder->createOrFold<arith::AddIOp>(value, operand(other),
                                                           arith::IntegerOverflowFlags::nsw)};
  }
  /// `/` and `%` are unsigned.
  template <typename T> Int operator/(T other) const { return apply<arith::DivUIOp>(other); }
  template <typename T> Int operator%(T other) const { return apply<arith::RemUIOp>(other); }
  template <typename T> Int floorDiv(T other) const { return apply<arith::FloorDivSIOp>(other); }
  template <typename T> Int ceilDiv(T other) const { return apply<arith::CeilDivSIOp>(other); }
  template <typename T> Int min(T other) const { return apply<arith::MinSIOp>(other); }
  template <typename T> Int max(T other) const { return apply<arith::MaxSIOp>(other); }
  template <typename T> Int unsignedMin(T other) const { return apply<arith::MinUIOp>(other); }

  template <typename T> Int operator<(T other) const { return compare(Predicate::slt, other); }
  template <typename T> Int equals(T other) const { return compare(Predicate::eq, other); }
  /// Whether 0 <= this < size.
  template <typename T> Int within(T size) const { return compare(Predicate::ult, size); }

  Int select(Value ifTrue, Value ifFalse) const {
    return {*builder, builder->createOrFold<arith::SelectOp>(value, ifTrue, ifFalse)};
  }
  Int widened() const {
    return {*builder, builder->createOrFold<arith::ExtSIOp>(builder->getI64Type(), value)};
  }

private:
  using Predicate = arith::CmpIPredicate;

  static Value operand(Value other) { return other; }
  Value operand(int64_t other) const {
    return Int(*builder, other, value.getType().getIntOrFloatBitWidth());
  }
  template <typename Op, typename T> Int apply(T other) const {
    return {*builder, builder->createOrFold<Op>(value, operand(other))};
  }
  template <typename T> Int compare(Predicate predicate, T other) const {
    return {*builder, builder->createOrFold<arith::CmpIOp>(predicate, value, operand(other))};
  }

  ImplicitLocOpBuilder *builder;
  Value value;
};

} // namespace gemmc
