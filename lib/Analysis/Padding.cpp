#include "gemmc/Analysis/Padding.h"

#include "gemmc/Analysis/Effects.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace gemmc;

/// A size's odd factor lies in the registers of one thread. Up to this many do no harm.
static constexpr int64_t kMostOddFactor = 32;

int64_t gemmc::getPaddedSize(int64_t size) {
  return int64_t(llvm::alignTo(size, std::max<uint64_t>(llvm::bit_floor(uint64_t(size)) / 8, 1)));
}

/// Whether `access` may go on past the end of each dimension of `size` elements.
static bool mayOverrun(const tile::Access &access, int64_t size) {
  auto view = cast<MemRefType>(access.view.getType());
  return llvm::all_of(llvm::enumerate(access.shape), [&](auto dim) {
    if (dim.value() != size)
      return true;
    std::optional<int64_t> viewDim = access.getViewDim(int64_t(dim.index()));
    if (!viewDim)
      return !isWritten(access.view);
    // A tile that moves is a block, whose size the author chose.
    std::optional<int64_t> start = getConstantIntValue(access.indices[*viewDim]);
    if (!start || !isWritten(access.view))
      return start.has_value();
    return !view.isDynamicDim(*viewDim) &&
           *start + size >= view.getDimSize(*viewDim) * access.block[*viewDim];
  });
}

static bool keepsPaddingApart(Operation *op, int64_t size) {
  auto getLongSizes = [](Value tile) {
    return llvm::filter_to_vector(tile::getShape(tile.getType()), [](int64_t n) { return n > 1; });
  };
  return TypeSwitch<Operation *, bool>(op)
      .Case(
          [&](tile::ViewAccessOpInterface access) { return mayOverrun(access.getAccess(), size); })
      .Case([](arith::ConstantOp constant) { return isa<SplatElementsAttr>(constant.getValue()); })
      .Case([&](tile::ReshapeOp reshape) {
        return getLongSizes(reshape.getSource()) == getLongSizes(reshape);
      })
      .Case<tile::SliceOp, tile::ConcatOp>([&](auto part) {
        auto spans = [&](Type type) { return tile::getShape(type)[part.getDim()] == size; };
        return !spans(part.getType()) && llvm::none_of(op->getOperandTypes(), spans);
      })
      .Case<tile::SplatOp, tile::IotaOp, tile::BroadcastOp, tile::TransposeOp, tile::ReduceOp,
            tile::CumsumOp, scf::ForOp, scf::IfOp, scf::YieldOp>([](auto) { return true; })
      // An integer division by the padding's zeros is not speculatable.
      .Default(op->hasTrait<OpTrait::Elementwise>() && isSpeculatable(op));
}

static bool canPad(func::FuncOp kernel, int64_t size) {
  auto has = [&](Type type) {
    return isa<TensorType>(type) && llvm::is_contained(tile::getShape(type), size);
  };
  // Every size is counted as padded, as the others may be too.
  auto growsTooLarge = [](Type type) {
    return isa<TensorType>(type) &&
           llvm::product_of(llvm::map_range(tile::getShape(type), getPaddedSize), int64_t(1)) >
               tile::kMaxTileElements;
  };
  auto check = [&](Operation *op) {
    if (llvm::none_of(op->getOperandTypes(), has) && llvm::none_of(op->getResultTypes(), has))
      return WalkResult::advance();
    bool isSafe = keepsPaddingApart(op, size) && llvm::none_of(op->getResultTypes(), growsTooLarge);
    return isSafe ? WalkResult::advance() : WalkResult::interrupt();
  };
  return !kernel.walk(check).wasInterrupted();
}

SmallVector<int64_t> gemmc::findPaddableSizes(func::FuncOp kernel) {
  SetVector<int64_t> sizes;
  for (tile::WorkOp work : kernel.getOps<tile::WorkOp>())
    work.walk([&](tile::ViewAccessOpInterface op) {
      tile::Access access = op.getAccess();
      for (auto [dim, size] : llvm::enumerate(access.shape))
        if (size >> llvm::countr_zero(uint64_t(size)) > kMostOddFactor &&
            access.getViewDim(int64_t(dim)))
          sizes.insert(size);
    });
  return llvm::filter_to_vector(sizes, [&](int64_t size) { return canPad(kernel, size); });
}
