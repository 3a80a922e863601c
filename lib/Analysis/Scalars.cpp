#include "gemmc/Analysis/Scalars.h"

#include "llvm/ADT/SetVector.h"

#include <numeric>

using namespace gemmc;

namespace {
class Divisors {
public:
  int64_t of(Value value) {
    if (auto found = known.find(value); found != known.end())
      return found->second;
    int64_t divisor = compute(value);
    return known[value] = divisor;
  }

private:
  static int64_t multiply(int64_t a, int64_t b) {
    return a * b <= std::numeric_limits<int32_t>::max() ? a * b : std::max(a, b);
  }

  int64_t compute(Value value) {
    if (!value.getType().isInteger(32))
      return 1;
    if (std::optional<int64_t> constant = getConstantIntValue(value))
      return std::abs(*constant);
    if (scf::ForOp loop = scf::getForInductionVarOwner(value))
      return std::gcd(of(loop.getLowerBound()), of(loop.getStep()));
    Operation *op = value.getDefiningOp();
    if (!op)
      return 1;
    if (isa<arith::MulIOp>(op))
      return multiply(of(op->getOperand(0)), of(op->getOperand(1)));
    if (isa<arith::AddIOp, arith::SubIOp, arith::MinSIOp, arith::MaxSIOp, arith::MinUIOp,
            arith::MaxUIOp, arith::RemSIOp, arith::RemUIOp>(op))
      return std::gcd(of(op->getOperand(0)), of(op->getOperand(1)));
    if (isa<arith::SelectOp>(op))
      return std::gcd(of(op->getOperand(1)), of(op->getOperand(2)));
    if (isa<arith::DivSIOp, arith::FloorDivSIOp, arith::CeilDivSIOp>(op)) {
      int64_t by = std::abs(getConstantIntValue(op->getOperand(1)).value_or(0));
      return by && of(op->getOperand(0)) % by == 0 ? of(op->getOperand(0)) / by : 1;
    }
    return 1;
  }

  DenseMap<Value, int64_t> known;
};
} // namespace

int64_t gemmc::getDivisor(Value value) { return Divisors().of(value); }

static bool isNonNegative(Value value, DenseSet<Value> &proved) {
  if (!proved.insert(value).second)
    return true;
  auto holds = [&](Value operand) { return isNonNegative(operand, proved); };
  if (std::optional<int64_t> constant = getConstantIntValue(value))
    return *constant >= 0;
  if (scf::ForOp loop = scf::getForInductionVarOwner(value))
    return holds(loop.getLowerBound());
  auto argument = dyn_cast<BlockArgument>(value);
  Operation *op = argument ? argument.getOwner()->getParentOp() : value.getDefiningOp();
  if (auto work = dyn_cast<pipe::WorkOp>(op); work && value == work.getItem())
    return true;
  // By induction: `proved` already holds the carried value.
  if (isa<LoopLikeOpInterface>(op))
    return llvm::all_of(getIncomingValues(value), holds);
  if (isa<tile::DimOp, pipe::ClusterIdOp, pipe::ClusterCountOp, pipe::ClusterRankOp>(op))
    return true;
  if (isa<arith::DivUIOp, arith::RemUIOp, arith::RemSIOp, arith::MinUIOp>(op))
    return holds(op->getOperand(0));
  if (isa<arith::MaxSIOp>(op))
    return holds(op->getOperand(1));
  return isa<arith::AddIOp, arith::MulIOp, arith::DivSIOp, arith::FloorDivSIOp, arith::CeilDivSIOp,
             arith::MinSIOp>(op) &&
         llvm::all_of(op->getOperands(), holds);
}

bool gemmc::isNonNegative(Value value) {
  DenseSet<Value> proved;
  return ::isNonNegative(value, proved);
}

bool gemmc::isKnownToHost(Value value) {
  return !dependsOn(value, [](Operation *op) {
    if (isa<func::FuncOp, tile::DimOp>(op))
      return false;
    return !isa<arith::ConstantOp, arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::DivSIOp,
                arith::RemSIOp, arith::CeilDivSIOp, arith::FloorDivSIOp, arith::MinSIOp,
                arith::MaxSIOp, arith::CmpIOp, arith::SelectOp, arith::AndIOp, arith::OrIOp,
                arith::XOrIOp>(op) ||
           !op->getResult(0).getType().isInteger() ||
           (isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op) &&
            !op->getResult(0).getType().isInteger(1));
  });
}

ValueRange gemmc::getControls(Operation *op) {
  return op->getOperands().drop_back(isa<LoopLikeOpInterface>(op) ? op->getNumResults() : 0);
}

SmallVector<Value, 2> gemmc::getIncomingValues(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  Operation *op = argument ? argument.getOwner()->getParentOp() : value.getDefiningOp();
  if (!isa<RegionBranchOpInterface>(op) || (argument && argument.getArgNumber() == 0))
    return {};
  unsigned index = argument ? argument.getArgNumber() - 1 : cast<OpResult>(value).getResultNumber();
  SmallVector<Value, 2> incoming;
  if (auto loop = dyn_cast<LoopLikeOpInterface>(op))
    incoming.push_back(loop.getInits()[index]);
  for (Region &region : op->getRegions())
    incoming.push_back(region.front().getTerminator()->getOperand(index));
  return incoming;
}

bool gemmc::dependsOn(Value value, function_ref<bool(Operation *)> matches) {
  SetVector<Value> seen;
  seen.insert(value);
  for (size_t next = 0; next < seen.size(); ++next) {
    auto argument = dyn_cast<BlockArgument>(seen[next]);
    Operation *op = argument ? argument.getOwner()->getParentOp() : seen[next].getDefiningOp();
    if (matches(op))
      return true;
    seen.insert_range(getControls(op));
    seen.insert_range(getIncomingValues(seen[next]));
  }
  return false;
}

bool gemmc::controlDependsOn(Operation *op, function_ref<bool(Operation *)> matches) {
  for (Operation *parent = op->getParentOp(); parent; parent = parent->getParentOp())
    if (llvm::any_of(getControls(parent), [&](Value value) { return dependsOn(value, matches); }))
      return true;
  return false;
}

bool gemmc::isClusterRank(Operation *op, int64_t axis) {
  auto rank = dyn_cast<pipe::ClusterRankOp>(op);
  return rank && int64_t(rank.getAxis()) == axis;
}

/// `value` as a base, which is null for a constant, plus a constant. A sum that may wrap is a base.
static std::pair<Value, int64_t> splitOffset(Value value) {
  if (std::optional<int64_t> constant = getConstantIntValue(value))
    return {nullptr, *constant};
  auto sum = value.getDefiningOp<arith::AddIOp>();
  std::optional<int64_t> added = sum ? getConstantIntValue(sum.getRhs()) : std::nullopt;
  if (!added || !sum.hasNoSignedWrap())
    return {value, 0};
  auto [base, offset] = splitOffset(sum.getLhs());
  return {base, offset + *added};
}

std::optional<int64_t> gemmc::getTripCount(scf::ForOp loop) {
  auto [lowBase, low] = splitOffset(loop.getLowerBound());
  auto [highBase, high] = splitOffset(loop.getUpperBound());
  std::optional<int64_t> step = getConstantIntValue(loop.getStep());
  if (lowBase != highBase || !step || *step <= 0 || loop->hasAttr(tile::kWhileAttr))
    return std::nullopt;
  return high <= low ? 0 : llvm::divideCeil(high - low, *step);
}

/// Dynamic sizes count, as the launch plan refuses an empty view when there is work.
static bool isPositive(Value value) {
  if (auto ceiling = value.getDefiningOp<arith::CeilDivSIOp>())
    return isPositive(ceiling.getLhs()) && isPositive(ceiling.getRhs());
  if (auto size = value.getDefiningOp<tile::DimOp>())
    return size.getView().getType().getDimSize(size.getDim()) != 0;
  return getConstantIntValue(value).value_or(0) > 0;
}

bool gemmc::makesATrip(scf::ForOp loop) {
  if (std::optional<int64_t> iterations = getTripCount(loop))
    return *iterations > 0;
  return isZeroInteger(loop.getLowerBound()) && isPositive(loop.getUpperBound());
}
