#include "Balance.h"

#include "Rewriting.h"

using namespace gemmc;

namespace {
/// How a value may change as one coordinate increases. Both bits are set where that is not known.
enum Trend : uint8_t { Flat = 0, Rises = 1, Falls = 2, Unknown = 3 };

Trend join(Trend a, Trend b) { return Trend(a | b); }
Trend negate(Trend trend) { return Trend((trend & Rises) << 1 | (trend & Falls) >> 1); }

class Trends {
public:
  explicit Trends(Value coordinate) { known[coordinate] = Rises; }

  Trend of(Value value) {
    if (auto found = known.find(value); found != known.end())
      return found->second;
    Trend trend = compute(value.getDefiningOp());
    return known[value] = trend;
  }

private:
  Trend compute(Operation *op) {
    if (!op)
      return Flat;
    if (isa<arith::SubIOp>(op))
      return join(of(op->getOperand(0)), negate(of(op->getOperand(1))));
    Trend any = Flat;
    for (Value operand : op->getOperands())
      any = join(any, of(operand));
    if (any == Flat || isa<arith::AddIOp, arith::MinSIOp, arith::MaxSIOp>(op))
      return any;
    bool scales = isa<arith::MulIOp, arith::DivSIOp, arith::FloorDivSIOp, arith::CeilDivSIOp>(op);
    return scales && getConstantIntValue(op->getOperand(1)).value_or(0) > 0 ? any : Unknown;
  }

  DenseMap<Value, Trend> known;
};
} // namespace

std::optional<UnevenAxis> gemmc::findUnevenAxis(tile::WorkOp work) {
  for (BlockArgument coordinate : llvm::reverse(work.getBody()->getArguments())) {
    Trends trends(coordinate);
    for (scf::ForOp loop : work.getOps<scf::ForOp>()) {
      if (!contains<tile::DotOp, tile::ScaledDotOp, tile::DotStartOp>(loop))
        continue;
      Trend length = join(trends.of(loop.getUpperBound()), negate(trends.of(loop.getLowerBound())));
      if (length == Rises || length == Falls)
        return UnevenAxis{coordinate.getArgNumber(), length == Rises};
    }
  }
  return std::nullopt;
}
