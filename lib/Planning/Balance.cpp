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

/// How far `index` lies beyond `coordinate`, if that is 0 or 1.
static std::optional<int64_t> findDistance(Value index, Value coordinate) {
  auto sum = index.getDefiningOp<arith::AddIOp>();
  if (sum && sum.getLhs() == coordinate && isOneInteger(sum.getRhs()))
    return 1;
  return index == coordinate ? std::optional<int64_t>(0) : std::nullopt;
}

// Any order of the items is correct, so it is enough that the larger key is likely to mean the
// longer loop. That holds if the loop's stop depends on it.
static std::optional<RaggedAxis> findRaggedAxis(scf::ForOp loop, BlockArgument coordinate) {
  auto findView = [&](Value bound, int64_t distance) {
    Value view;
    dependsOn(bound, [&](Operation *op) {
      auto load = dyn_cast<tile::LoadOp>(op);
      if (load && load.getType().isInteger(32) && load.getIndices().size() == 1 &&
          !load.getAccess().isBlocked() && !isWritten(load.getView()) &&
          findDistance(load.getIndices()[0], coordinate) == distance)
        view = load.getView();
      return bool(view);
    });
    return view;
  };
  if (Value ends = findView(loop.getUpperBound(), 1))
    return RaggedAxis{coordinate.getArgNumber(), ends, /*differences=*/true};
  if (Value lengths = findView(loop.getUpperBound(), 0))
    return RaggedAxis{coordinate.getArgNumber(), lengths, /*differences=*/false};
  return std::nullopt;
}

std::optional<RaggedAxis> gemmc::findRaggedAxis(tile::WorkOp work) {
  for (BlockArgument coordinate : work.getBody()->getArguments())
    for (scf::ForOp loop : collect<scf::ForOp>(work))
      if (contains<tile::DotOp, tile::ScaledDotOp, tile::DotStartOp>(loop))
        if (std::optional<RaggedAxis> found = ::findRaggedAxis(loop, coordinate))
          return found;
  return std::nullopt;
}
