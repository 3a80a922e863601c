#include "gemmc/Analysis/Operands.h"

#include "gemmc/Analysis/Scalars.h"

#include "llvm/ADT/SetVector.h"

#include <numeric>

using namespace gemmc;
using namespace gemmc::pipe;

/// The most registers that an operand may take if it cannot be made a part at a time.
static constexpr int64_t kMostOperandWords = 64;

std::array<Value, 2> gemmc::getMatrices(Operation *dot) {
  return {dot->getOperand(0), dot->getOperand(isa<tile::ScaledDotOp>(dot) ? 2 : 1)};
}

/// The load that `matrix` is a part of, and that load's dimension along the matrix's rows.
static std::pair<tile::LoadOp, int64_t> findLoad(Value matrix) {
  int64_t rows = 0;
  Operation *op = matrix.getDefiningOp();
  for (; isa_and_nonnull<tile::SliceOp, tile::TransposeOp>(op);
       op = op->getOperand(0).getDefiningOp())
    if (auto transpose = dyn_cast<tile::TransposeOp>(op))
      rows = transpose.getOrder()[rows];
  return {dyn_cast_or_null<tile::LoadOp>(op), rows};
}

tile::LoadOp gemmc::findTransposedLoad(Value matrix) {
  auto [load, rows] = findLoad(matrix);
  if (!load || load.getAccess().isGather() || load.getAccess().getContiguousTileDim() != rows)
    return nullptr;
  return load;
}

bool gemmc::isReadBothWays(Value matrix) {
  if (auto transpose = matrix.getDefiningOp<tile::TransposeOp>())
    matrix = transpose.getSource();
  auto isDot = [](Operation *user) { return user->hasTrait<tile::Dot>(); };
  auto transposesForDot = [&](Operation *user) {
    return isa<tile::TransposeOp>(user) && llvm::any_of(user->getUsers(), isDot);
  };
  return tile::getElementBytes(matrix.getType()) == 2 && llvm::any_of(matrix.getUsers(), isDot) &&
         llvm::any_of(matrix.getUsers(), transposesForDot);
}

bool gemmc::isDescriptorOffset(tile::SliceOp slice) {
  int64_t step = slice.getDim() == 0 ? 8 : 32 / tile::getElementBytes(slice.getType());
  return slice.getOffset() % step == 0 &&
         slice.getSource().getType().getDimSize(slice.getDim()) % step == 0;
}

Origin gemmc::getOrigin(Operation *dot, bool isRight) {
  Value matrix = getMatrices(dot)[isRight];
  auto loop = dot->getParentOfType<scf::ForOp>();
  auto isOutside = [&](Value value) { return loop && loop.isDefinedOutsideOfLoop(value); };
  if (auto [load, rows] = findLoad(matrix); load) {
    // wgmma transposes only 16-bit operands by itself.
    bool needsThreads = findTransposedLoad(matrix) && tile::getElementBytes(matrix.getType()) != 2;
    return needsThreads && !isOutside(load) ? Origin::Converted : Origin::Stored;
  }
  Value whole = matrix;
  for (tile::SliceOp slice;
       (slice = whole.getDefiningOp<tile::SliceOp>()) && isDescriptorOffset(slice);)
    whole = slice.getSource();
  if (isOutside(matrix) || isOutside(whole) || matchPattern(matrix, m_Constant()) ||
      (isReadBothWays(matrix) && tile::Schedule::of(dot).transposeInPlace != false))
    return Origin::Stored;
  return findConversion(matrix).empty() ? Origin::Computed : Origin::Converted;
}

SmallVector<Operation *> gemmc::findConversion(Value matrix) {
  SetVector<Operation *> steps;
  steps.insert(matrix.getDefiningOp());
  for (size_t next = 0; next < steps.size(); ++next) {
    Operation *op = steps[next];
    if (isa_and_nonnull<tile::LoadOp>(op))
      continue;
    if (!op || !(op->hasTrait<OpTrait::Elementwise>() || op->hasTrait<tile::Pointwise>() ||
                 isa<tile::UnpackOp, tile::ConcatOp, arith::ConstantOp>(op)))
      return {};
    for (Value operand : llvm::make_filter_range(op->getOperands(), isTile))
      steps.insert(operand.getDefiningOp());
  }
  return llvm::to_vector(steps);
}

static ArrayRef<int64_t> getResultShape(Operation *dot) {
  return tile::getShape(dot->getResult(0).getType());
}

static bool hasWholeRows(Operation *dot, bool swap) {
  return getResultShape(dot)[swap] % kMmaRows == 0 && getResultShape(dot)[!swap] % 8 == 0;
}

std::optional<bool> gemmc::getPreferredSwap(Operation *dot) {
  for (bool swap : {false, true})
    if (getOrigin(dot, swap) == Origin::Converted && getOrigin(dot, !swap) == Origin::Stored &&
        hasWholeRows(dot, swap) && !isa<tile::DotStartOp>(dot))
      return swap;
  return std::nullopt;
}

bool gemmc::isOnlyAccumulated(Operation *dot) {
  auto loop = dyn_cast<scf::ForOp>(dot->getParentOp());
  auto carried = dyn_cast<BlockArgument>(dot->getOperands().back());
  return loop && carried && !isa<tile::DotStartOp>(dot) && carried.getOwner() == loop.getBody() &&
         carried.hasOneUse() && dot->hasOneUse() &&
         loop.getTiedLoopYieldedValue(carried)->get() == dot->getResult(0);
}

/// Dots that add to one sum need one layout for it, so they must agree on `swap`.
static bool sharesSum(Operation *dot) {
  auto isMma = [](Operation *op) {
    return op && (op->hasTrait<tile::Dot>() || isa<MmaAwaitOp, MmaStartOp>(op));
  };
  auto isSum = [&](OpOperand &use) {
    return isMma(use.getOwner()) && &use == &use.getOwner()->getOpOperands().back();
  };
  return isa<tile::DotStartOp>(dot) || isMma(dot->getOperands().back().getDefiningOp()) ||
         llvm::any_of(dot->getUses(), isSum);
}

static bool chooseSwap(Operation *dot, bool usual, int64_t warpgroups) {
  if (tile::Schedule::requested(dot).swap || sharesSum(dot))
    return usual;
  auto covers = [&](bool swap) { return MmaTiling::get(getResultShape(dot), swap, warpgroups); };
  bool wantsOther =
      getPreferredSwap(dot) == !usual && !tile::fallsBack(dot, tile::Fallback::SharedOperands);
  return (wantsOther || !hasWholeRows(dot, usual)) && covers(!usual) ? !usual : usual;
}

int64_t gemmc::countRowsSharing(Value scales) {
  int64_t dim = 0;
  Operation *op = scales.getDefiningOp();
  for (; isa_and_nonnull<arith::ExtFOp, arith::BitcastOp, tile::TransposeOp>(op);
       op = op->getOperand(0).getDefiningOp())
    dim = isa<tile::TransposeOp>(op) ? 1 - dim : dim;
  if (isa_and_nonnull<arith::ConstantOp>(op))
    return 0;
  auto load = dyn_cast_or_null<tile::LoadOp>(op);
  if (!load || load.getAccess().isGather())
    return 1;
  tile::Access access = load.getAccess();
  std::optional<int64_t> viewDim = access.getViewDim(dim);
  return viewDim ? std::gcd(access.block[*viewDim], getDivisor(access.indices[*viewDim])) : 0;
}

int64_t gemmc::countParts(int64_t width, int64_t block) {
  constexpr int64_t mostColumns = 64;
  return std::max<int64_t>(std::min(mostColumns / width, kConversionDepth / block), 1);
}

int64_t gemmc::countConversionRegisters(int64_t elementBytes, int64_t width, int64_t block,
                                        int64_t inFlight) {
  int64_t parts = block > 0 ? countParts(width, block) : 1;
  int64_t depth = block > 0 ? std::min(parts * block, kConversionDepth) : kConversionDepth;
  int64_t words = std::min<int64_t>(depth * elementBytes / 8, 32);
  // The parts are summed in registers of their own.
  return inFlight * (words + (parts - 1) * width / 2) + (parts > 1 ? width / 2 : 0);
}

int64_t gemmc::countKGroups(int64_t rows, int64_t columns, int64_t depth, int64_t warpgroups) {
  // With more, the groups' sums crowd the ring out of shared memory as they are added up.
  constexpr int64_t mostColumns = 32;
  if (rows % kMmaRows != 0 || warpgroups % (rows / kMmaRows) != 0 || columns > mostColumns)
    return 1;
  int64_t groups = warpgroups / (rows / kMmaRows);
  return depth % (groups * kConversionDepth) == 0 ? groups : 1;
}

static int64_t chooseKGroups(Operation *dot, bool swap, int64_t warpgroups) {
  int64_t depth = tile::getShape(dot->getOperand(0).getType())[1];
  int64_t groups =
      countKGroups(getResultShape(dot)[swap], getResultShape(dot)[!swap], depth, warpgroups);
  auto suits = [&](Value scales) {
    int64_t block = depth / tile::getShape(scales.getType())[1];
    return kConversionDepth % block == 0 || block % (groups * kConversionDepth) == 0;
  };
  auto scaled = dyn_cast<tile::ScaledDotOp>(dot);
  if (scaled && !(suits(scaled.getLhsScale()) && suits(scaled.getRhsScale())))
    return 1;
  return isOnlyAccumulated(dot) ? groups : 1;
}

static bool isAwaitedInItsBlock(Operation *start) {
  return llvm::all_of(start->getUsers(), [&](Operation *user) {
    return isa<tile::DotAwaitOp>(user) && user->getBlock() == start->getBlock();
  });
}

std::optional<DotPlan> DotPlan::get(Operation *dot, const tile::Schedule &schedule) {
  int64_t warpgroups = schedule.warpgroups.value_or(1);
  bool swap = chooseSwap(dot, schedule.swap.value_or(false), warpgroups);
  Origin rows = getOrigin(dot, swap);
  // An MMA that is started by hand is one MMA, and cannot keep registers round a loop.
  if (isa<tile::DotStartOp>(dot) && rows != Origin::Stored)
    rows = isAwaitedInItsBlock(dot) ? Origin::Computed : Origin::Stored;
  if (tile::fallsBack(dot, tile::Fallback::SharedOperands))
    rows = Origin::Stored;

  int64_t kGroups = rows == Origin::Converted ? chooseKGroups(dot, swap, warpgroups) : 1;
  SmallVector<int64_t, 2> shape(getResultShape(dot));
  shape[swap] *= kGroups;
  std::optional<MmaTiling> tiling = MmaTiling::get(shape, swap, warpgroups);
  if (!tiling)
    return std::nullopt;
  Type matrix = getMatrices(dot)[swap].getType();
  int64_t words =
      tiling->rowRepeats * tile::getShape(matrix)[1] * tile::getElementBytes(matrix) / 8;
  // Warpgroups that share out the columns would each need the whole tile, which none of them has.
  if (rows == Origin::Computed && (tiling->columnGroups > 1 || words > kMostOperandWords ||
                                   findLoad(getMatrices(dot)[swap]).first))
    rows = Origin::Stored;
  return DotPlan{swap, rows, kGroups, *tiling};
}

bool gemmc::feedsOnlyPackedOperands(Value tile, function_ref<bool(MmaStartOp)> accepts) {
  SetVector<Value> reached;
  reached.insert(tile);
  for (size_t next = 0; next < reached.size(); ++next)
    for (OpOperand &use : reached[next].getUses()) {
      Operation *user = use.getOwner();
      if (auto mma = dyn_cast<MmaStartOp>(user)) {
        if (!mma.readsRegisters(use) || (accepts && !accepts(mma)))
          return false;
      } else if (isPure(user) && user->getNumResults() == 1 && user->getNumRegions() == 0) {
        reached.insert(user->getResult(0));
      } else {
        return false;
      }
    }
  return !tile.use_empty();
}
