// Rounds up a size with few factors of 2, such as that of a whole row, so that all threads can
// share it. Padding.h says when that is safe. Needs: a checked kernel. Leaves: every other size
// unchanged.
//
//   %x = tile.load ... -> tensor<4x1001xf32>      %x = tile.load ... -> tensor<4x1024xf32>
//   %s = tile.reduce %x sum dim 1             =>  %real = arith.select (iota < 1001), %x, 0
//                                                 %s = tile.reduce %real sum dim 1

#include "Rewriting.h"

#include "gemmc/Analysis/Padding.h"
#include "gemmc/Analysis/Reductions.h"

namespace gemmc {
#define GEN_PASS_DEF_PADTILES
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

static void leaveOutPadding(tile::ReduceOp reduce, int64_t size) {
  ImplicitLocOpBuilder builder(reduce.getLoc(), reduce);
  auto type = cast<RankedTensorType>(reduce.getSource().getType());
  SmallVector<int64_t> line(type.getRank(), 1);
  line[reduce.getDim()] = size;
  auto integers = RankedTensorType::get(line, builder.getI32Type());
  Value isReal = arith::CmpIOp::create(
      builder, arith::CmpIPredicate::slt, tile::IotaOp::create(builder, integers, reduce.getDim()),
      arith::ConstantOp::create(builder, DenseElementsAttr::get(integers, int32_t(size))));
  isReal = tile::BroadcastOp::create(builder, type.clone(builder.getI1Type()), isReal);
  Value identity = arith::ConstantOp::create(builder, getIdentity(reduce.getCombiner(), type));
  reduce.getSourceMutable().assign(
      arith::SelectOp::create(builder, isReal, reduce.getSource(), identity));
}

static void pad(func::FuncOp kernel, int64_t size) {
  for (tile::ReduceOp reduce : collect<tile::ReduceOp>(kernel))
    if (tile::getShape(reduce.getSource().getType())[reduce.getDim()] == size)
      leaveOutPadding(reduce, size);

  AttrTypeReplacer replacer;
  replacer.addReplacement([&](RankedTensorType type) {
    SmallVector<int64_t> shape(type.getShape());
    llvm::replace(shape, size, getPaddedSize(size));
    return type.clone(shape);
  });
  replacer.addReplacement([&](SplatElementsAttr splat) -> Attribute {
    return splat.resizeSplat(cast<ShapedType>(replacer.replace(splat.getType())));
  });
  replacer.recursivelyReplaceElementsIn(kernel, /*replaceAttrs=*/true, /*replaceLocs=*/false,
                                        /*replaceTypes=*/true);
  explain(kernel, "tiles of {0} are padded to {1}, which more threads can share", size,
          getPaddedSize(size));
}

namespace {
struct PadTiles : gemmc::impl::PadTilesBase<PadTiles> {
  void runOnOperation() override {
    if (!tile::fallsBack(getOperation(), tile::Fallback::ExactSizes))
      for (int64_t size : findPaddableSizes(getOperation()))
        pad(getOperation(), size);
  }
};
} // namespace
