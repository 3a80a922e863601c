// Writes each dot as MMAs that are started and awaited.
//
//     %d = tile.scaled_dot %x by %sx, %w by %sw, %acc   =>   %mma = pipe.mma.start %x[0, 0], %w[0,
//     0]
//                                                            %scale = arith.mulf %rows, %columns
//                                                            %part = pipe.mma.await %mma
//                                                            %d = math.fma %part, %scale, %acc
//
// Needs: a resolved schedule.
// Leaves: pipe.mma operations on tiles, and no dots.
//
// A scaled dot becomes one MMA for each block of K and each *piece* of the result, a part narrow
// enough for its partial sum to fit in registers beside the whole running sum. The piece's scales
// are multiplied while its MMA runs. One FMA for each element then *promotes* the partial sum: it
// scales it, and adds it to the running sum in full FP32 precision.
//
// An operand on wgmma's 64-row side that threads make stays in registers, as the words of a
// pipe.pack (see Operands.h). If it is made from loads, ConvertedDots.cpp expands the dot.

#include "ConvertedDots.h"
#include "Orientations.h"
#include "Parts.h"
#include "Rewriting.h"

namespace gemmc {
#define GEN_PASS_DEF_EXPANDDOTS
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;
using namespace gemmc::pipe;

namespace {
/// A place in a tile from which an MMA reads.
struct Operand {
  Value tile;
  std::array<int64_t, 2> offsets;

  /// Looks through slices that wgmma can make by moving its descriptor.
  static Operand get(Value value, int64_t row, int64_t column) {
    Operand operand{value, {row, column}};
    while (auto slice = operand.tile.getDefiningOp<tile::SliceOp>()) {
      if (!isDescriptorOffset(slice))
        break;
      operand.offsets[slice.getDim()] += slice.getOffset();
      operand.tile = slice.getSource();
    }
    return operand;
  }
};

class Expander {
public:
  Expander(Operation *dot, const DotPlan &plan) : builder(dot), dot(dot), plan(plan) {}

  Value run() {
    int64_t whole = plan.tiling.width;
    int64_t width = std::min(whole, tile::Schedule::of(dot).piece.value_or(whole)) / 8 * 8;
    while (whole % width != 0)
      width -= 8;
    if (plan.rows == Origin::Converted)
      return expandConvertedDot(dot, plan, width);
    if (plan.rows == Origin::Computed)
      explain(dot, "wgmma reads an operand from the registers in which it is computed");
    if (auto scaled = dyn_cast<tile::ScaledDotOp>(dot))
      return expand(scaled, width);
    auto [lhs, rhs] = getMatrices(dot);
    Value acc = dot->getNumOperands() > 2 ? dot->getOperand(2) : nullptr;
    bool fromZero = acc && (matchPattern(acc, m_PosZeroFloat()) || matchPattern(acc, m_Zero()));
    Value mma = start({0, 0}, 0, tile::getShape(lhs.getType())[1], fromZero ? nullptr : acc,
                      tile::getShape(dot->getResult(0).getType()));
    return isa<tile::DotStartOp>(dot) ? mma : MmaAwaitOp::create(builder, mma);
  }

private:
  Value expand(tile::ScaledDotOp scaled, int64_t width) {
    ArrayRef<int64_t> shape = scaled.getType().getShape();
    std::array<int64_t, 2> piece{kMmaRows * plan.tiling.rowGroups,
                                 width * plan.tiling.columnGroups};
    if (plan.swap)
      std::swap(piece[0], piece[1]);

    int64_t blocks = std::max(scaled.getLhsScale().getType().getDimSize(1),
                              scaled.getRhsScale().getType().getDimSize(1));
    SmallVector<Value> bands;
    for (int64_t row = 0; row < shape[0]; row += piece[0]) {
      SmallVector<Value> sums;
      for (int64_t column = 0; column < shape[1]; column += piece[1]) {
        Value sum =
            builder.slice(builder.slice(scaled.getAcc(), 0, row, piece[0]), 1, column, piece[1]);
        for (int64_t block = 0; block < blocks; ++block)
          sum = promote(scaled, sum, row, column, block, blocks);
        sums.push_back(sum);
      }
      bands.push_back(builder.concat(sums, 1));
    }
    return builder.concat(bands, 0);
  }

  /// Starts the MMA for the part of the result that has this corner and shape.
  Value start(std::array<int64_t, 2> corner, int64_t k, int64_t depth, Value acc,
              ArrayRef<int64_t> shape) {
    std::array<Value, 2> matrices = getMatrices(dot);
    std::array<Operand, 2> operands{Operand::get(matrices[0], corner[0], k),
                                    Operand::get(matrices[1], corner[1], k)};
    Value rows = matrices[plan.swap];
    TypeAttr element;
    if (plan.rows == Origin::Computed) {
      Value &words = packed[{corner[plan.swap], k}];
      if (!words)
        words = builder.pack(builder.slice(
            builder.slice(rows, 0, corner[plan.swap], shape[plan.swap]), 1, k, depth));
      operands[plan.swap] = {words, {0, 0}};
      element = TypeAttr::get(getElementTypeOrSelf(rows));
    }
    auto result = RankedTensorType::get(shape, tile::getSumType(rows.getType()));
    return MmaStartOp::create(builder, tile::InFlightType::get(result), operands[0].tile,
                              operands[0].offsets, operands[1].tile, operands[1].offsets, depth,
                              acc, plan.swap, nullptr, /*isolated=*/false, element);
  }

  /// Adds one block of K to the piece of the sum that starts at (row, column).
  Value promote(tile::ScaledDotOp scaled, Value sum, int64_t row, int64_t column, int64_t block,
                int64_t blocks) {
    ArrayRef<int64_t> shape = tile::getShape(sum.getType());
    int64_t depth = scaled.getLhs().getType().getDimSize(1) / blocks;
    Value mma = start({row, column}, block * depth, depth, nullptr, shape);
    auto scalesOf = [&](Value scales, int64_t first, int64_t count) {
      int64_t own = block * tile::getShape(scales.getType())[1] / blocks;
      return builder.slice(builder.slice(scales, 1, own, 1), 0, first, count);
    };
    Value rows = scalesOf(scaled.getLhsScale(), row, shape[0]);
    Value columns = builder.transpose(scalesOf(scaled.getRhsScale(), column, shape[1]), {1, 0});
    rows = builder.broadcast(rows, shape);
    columns = builder.broadcast(columns, shape);
    Value scale = builder.createOrFold<arith::MulFOp>(rows, columns);
    Value part = MmaAwaitOp::create(builder, mma);
    if (part.getType() != sum.getType())
      part = arith::SIToFPOp::create(builder, sum.getType(), part);
    return math::FmaOp::create(builder, part, scale, sum);
  }

  TileBuilder builder;
  Operation *dot;
  DotPlan plan;
  /// The words of a computed operand, by their first row and column.
  DenseMap<std::pair<int64_t, int64_t>, Value> packed;
};

struct ExpandDots : gemmc::impl::ExpandDotsBase<ExpandDots> {
  void runOnOperation() override {
    func::FuncOp kernel = getOperation();
    // Every dot is planned first, as a plan depends on the dots around it.
    SmallVector<std::pair<Operation *, DotPlan>> dots;
    for (Operation *op : collect<Operation *>(kernel)) {
      if (!op->hasTrait<tile::Dot>())
        continue;
      std::optional<DotPlan> plan = DotPlan::get(op, tile::Schedule::of(op));
      if (!plan) {
        refuse(op, {Refusal::Tiling}) << "the schedule's warpgroups cannot cover this dot";
        return signalPassFailure();
      }
      dots.emplace_back(op, *plan);
    }
    IRRewriter rewriter(kernel);
    for (auto &[dot, plan] : dots)
      rewriter.replaceOp(dot, Expander(dot, plan).run());
    for (tile::DotAwaitOp await : collect<tile::DotAwaitOp>(kernel)) {
      rewriter.setInsertionPoint(await);
      rewriter.replaceOpWithNewOp<MmaAwaitOp>(await, await.getMma());
    }
    expanded += dots.size();
    if (tile::Schedule::of(kernel).transposeInPlace != false && !dots.empty() &&
        transposeInPlace(kernel) == 0 && tile::Schedule::requested(kernel).transposeInPlace)
      warnOfNoEffect(kernel, "`transpose_in_place`",
                     "no dot takes the transpose of a 16-bit tile that is in shared memory anyway");
    eraseDeadCode(kernel);
  }
};
} // namespace
