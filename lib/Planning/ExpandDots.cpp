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
      int64_t step = slice.getDim() == 0 ? 8 : 32 / tile::getElementBytes(value.getType());
      if (slice.getOffset() % step != 0 ||
          slice.getSource().getType().getDimSize(slice.getDim()) % step != 0)
        break;
      operand.offsets[slice.getDim()] += slice.getOffset();
      operand.tile = slice.getSource();
    }
    return operand;
  }
};

class Expander {
public:
  explicit Expander(Operation *dot)
      : builder(dot->getLoc(), dot), schedule(tile::Schedule::of(dot)) {}

  Value start(Value lhs, Value rhs, Value acc, RankedTensorType result) {
    bool fromZero = acc && matchPattern(acc, m_PosZeroFloat());
    return start(Operand::get(lhs, 0, 0), Operand::get(rhs, 0, 0), tile::getShape(lhs.getType())[1],
                 fromZero ? nullptr : acc, result);
  }

  Value await(Value mma) { return MmaAwaitOp::create(builder, mma); }

  FailureOr<Value> expand(tile::ScaledDotOp dot) {
    ArrayRef<int64_t> shape = dot.getType().getShape();
    std::optional<MmaTiling> tiling =
        MmaTiling::get(shape, swap(), schedule.warpgroups.value_or(1));
    if (!tiling)
      return refuse(dot, {Refusal::Tiling}) << "the schedule's warpgroups cannot cover this dot";
    int64_t width = std::min(tiling->width, schedule.piece.value_or(tiling->width)) / 8 * 8;
    while (tiling->width % width != 0)
      width -= 8;
    std::array<int64_t, 2> piece{kMmaRows * tiling->rowGroups, width * tiling->columnGroups};
    if (swap())
      std::swap(piece[0], piece[1]);

    int64_t blocks = std::max(dot.getLhsScale().getType().getDimSize(1),
                              dot.getRhsScale().getType().getDimSize(1));
    SmallVector<Value> bands;
    for (int64_t row = 0; row < shape[0]; row += piece[0]) {
      SmallVector<Value> sums;
      for (int64_t column = 0; column < shape[1]; column += piece[1]) {
        Value sum = slice(slice(dot.getAcc(), 0, row, piece[0]), 1, column, piece[1]);
        for (int64_t block = 0; block < blocks; ++block)
          sum = promote(dot, sum, row, column, block, blocks);
        sums.push_back(sum);
      }
      bands.push_back(concat(sums, 1));
    }
    return concat(bands, 0);
  }

private:
  bool swap() const { return schedule.swap.value_or(false); }

  static RankedTensorType resized(Value value, int64_t dim, int64_t size) {
    SmallVector<int64_t> shape(tile::getShape(value.getType()));
    shape[dim] = size;
    return RankedTensorType::get(shape, getElementTypeOrSelf(value));
  }

  Value slice(Value value, int64_t dim, int64_t offset, int64_t size) {
    return builder.createOrFold<tile::SliceOp>(resized(value, dim, size), value, dim, offset);
  }

  Value concat(ArrayRef<Value> parts, int64_t dim) {
    int64_t size = tile::getShape(parts[0].getType())[dim] * parts.size();
    return builder.createOrFold<tile::ConcatOp>(resized(parts[0], dim, size), parts, dim);
  }

  Value start(Operand lhs, Operand rhs, int64_t depth, Value acc, RankedTensorType result) {
    return MmaStartOp::create(builder, tile::InFlightType::get(result), lhs.tile, lhs.offsets,
                              rhs.tile, rhs.offsets, depth, acc, swap(), nullptr);
  }

  /// Adds one block of K to the piece of the sum that starts at (row, column).
  Value promote(tile::ScaledDotOp dot, Value sum, int64_t row, int64_t column, int64_t block,
                int64_t blocks) {
    auto type = cast<RankedTensorType>(sum.getType());
    int64_t depth = dot.getLhs().getType().getDimSize(1) / blocks;
    Value mma = start(Operand::get(dot.getLhs(), row, block * depth),
                      Operand::get(dot.getRhs(), column, block * depth), depth, nullptr, type);
    auto scalesOf = [&](Value scales, int64_t first, int64_t count) {
      int64_t own = block * tile::getShape(scales.getType())[1] / blocks;
      return slice(slice(scales, 1, own, 1), 0, first, count);
    };
    Value rows = scalesOf(dot.getLhsScale(), row, type.getDimSize(0));
    Value columns = builder.createOrFold<tile::TransposeOp>(
        resized(sum, 0, 1), scalesOf(dot.getRhsScale(), column, type.getDimSize(1)),
        ArrayRef<int64_t>{1, 0});
    rows = builder.createOrFold<tile::BroadcastOp>(type, rows);
    columns = builder.createOrFold<tile::BroadcastOp>(type, columns);
    Value scale = builder.createOrFold<arith::MulFOp>(rows, columns);
    return math::FmaOp::create(builder, await(mma), scale, sum);
  }

  ImplicitLocOpBuilder builder;
  tile::Schedule schedule;
};

struct ExpandDots : gemmc::impl::ExpandDotsBase<ExpandDots> {
  static FailureOr<Value> expand(Operation *op) {
    Expander expander(op);
    if (auto dot = dyn_cast<tile::ScaledDotOp>(op))
      return expander.expand(dot);
    if (auto dot = dyn_cast<tile::DotOp>(op))
      return expander.await(
          expander.start(dot.getLhs(), dot.getRhs(), dot.getAcc(), dot.getType()));
    if (auto dot = dyn_cast<tile::DotStartOp>(op))
      return expander.start(dot.getLhs(), dot.getRhs(), dot.getAcc(), dot.getType().getTile());
    return expander.await(op->getOperand(0));
  }

  void runOnOperation() override {
    for (Operation *op : collect<Operation *>(getOperation())) {
      if (!op->hasTrait<tile::Dot>() && !isa<tile::DotAwaitOp>(op))
        continue;
      FailureOr<Value> result = expand(op);
      if (failed(result))
        return signalPassFailure();
      op->getResult(0).replaceAllUsesWith(*result);
      expanded += op->hasTrait<tile::Dot>();
      op->erase();
    }
    eraseDeadCode(getOperation());
  }
};
} // namespace
