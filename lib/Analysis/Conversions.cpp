#include "gemmc/Analysis/Conversions.h"

#include "gemmc/Analysis/Gathers.h"
#include "gemmc/Analysis/Scalars.h"

using namespace gemmc;
using pipe::isTile;

/// Whether `op` gives a scalar that only the consumer can know.
static bool isConsumersAlone(Operation *op) {
  auto load = dyn_cast<tile::LoadOp>(op);
  return isa<tile::ExtractOp, pipe::OwnsSumOp>(op) || (load && isWritten(load.getView()));
}

static bool canGoThroughRing(tile::LoadOp load) {
  std::optional<tile::Transfer> transfer = load.getTransfer();
  transfer = transfer ? transfer : tile::Schedule::of(load).getTransfer(load.getView());
  return transfer != tile::Transfer::Direct && !gathersBlocks(load.getAccess()) &&
         llvm::all_of(llvm::make_filter_range(load.getIndices(), isTile), canComputePointwise);
}

static bool onlyChangesUnitDims(tile::ReshapeOp reshape) {
  auto getLongSides = [](Value tile) {
    return llvm::filter_to_vector(tile::getShape(tile.getType()),
                                  [](int64_t size) { return size > 1; });
  };
  return getLongSides(reshape.getSource()) == getLongSides(reshape);
}

namespace {
class Finder {
public:
  /// `columns` is the dimension of `tile` that becomes the operand's second; -1 if none.
  bool add(Value tile, int64_t columns) {
    // Each part is made again for each way that leads to it, so the ways must be few.
    constexpr int64_t mostVisits = 256;
    Operation *op = tile.getDefiningOp();
    if (!op || ++visits > mostVisits)
      return false;
    auto load = dyn_cast<tile::LoadOp>(op);
    if (load ? !canGoThroughRing(load) : !addOperands(op, columns))
      return false;
    if (!llvm::is_contained(found.steps, op)) {
      found.steps.push_back(op);
      if (load)
        found.loads.push_back(load);
    }
    return true;
  }

  Conversion found;

private:
  bool addOperands(Operation *op, int64_t columns) {
    if (auto transpose = dyn_cast<tile::TransposeOp>(op))
      return add(transpose.getSource(), columns < 0 ? -1 : transpose.getOrder()[columns]);
    if (auto reshape = dyn_cast<tile::ReshapeOp>(op))
      return onlyChangesUnitDims(reshape) && add(reshape.getSource(), -1);
    // The two halves of a byte must stay in one thread, which has neighbours only along a row.
    if (auto slice = dyn_cast<tile::SliceOp>(op))
      return add(slice.getSource(), slice.getOffset() % 2 == 0 ? columns : -1);
    if (auto unpack = dyn_cast<tile::UnpackOp>(op))
      return int64_t(unpack.getDim()) == columns && add(unpack.getSource(), -1);
    return (op->hasTrait<OpTrait::Elementwise>() ||
            isa<arith::ConstantOp, tile::SplatOp, tile::IotaOp, tile::BroadcastOp>(op)) &&
           llvm::all_of(llvm::make_filter_range(op->getOperands(), isTile),
                        [&](Value operand) { return add(operand, columns); });
  }

  int64_t visits = 0;
};
} // namespace

std::optional<Conversion> Conversion::find(Value matrix) {
  Finder finder;
  if (!finder.add(matrix, 1) || finder.found.loads.empty() || dependsOn(matrix, isConsumersAlone) ||
      controlDependsOn(matrix.getDefiningOp(), isConsumersAlone))
    return std::nullopt;
  return std::move(finder.found);
}

bool Conversion::hasArithmetic() const {
  return llvm::any_of(steps, [](Operation *op) { return op->hasTrait<OpTrait::Elementwise>(); });
}

int64_t gemmc::chooseConverterWarps(bool hasArithmetic, int64_t warpgroups) {
  return hasArithmetic && warpgroups <= 2 ? 4 : 2;
}
