// The operand is made a *unit* at a time: 64 rows for each warpgroup, by up to 128 elements of K.
// With two MMAs in flight, each unit is converted while the one before it is multiplied:
//
//     %a0 = pipe.pack (convert (slice 0 of %loaded));  %f0 = pipe.mma.start %a0, %x[0, 0]
//     %a1 = pipe.pack (convert (slice 1 of %loaded));  %f1 = pipe.mma.start %a1, %x[0, 128]
//     promote (pipe.mma.await %f0)
//     promote (pipe.mma.await %f1)
//
// Here "rows" and "columns" are wgmma's, so with `swap` they are the dot's the other way round.

#include "ConvertedDots.h"

#include "Parts.h"
#include "Rewriting.h"

using namespace gemmc;
using namespace gemmc::pipe;

static ArrayRef<int64_t> shapeOf(Value tile) { return tile::getShape(tile.getType()); }

namespace {
class Expander {
public:
  Expander(Operation *dot, const DotPlan &plan, int64_t width)
      : builder(dot), dot(dot), scaled(dyn_cast<tile::ScaledDotOp>(dot)), swap(plan.swap),
        groups(plan.kGroups), overlaps(tile::Schedule::of(dot).inFlight == 2),
        rowMatrix(getMatrices(dot)[swap]), columnMatrix(getMatrices(dot)[!swap]),
        depth(shapeOf(rowMatrix)[1]), pieceRows(kMmaRows * plan.tiling.rowGroups / groups),
        pieceColumns(scaled ? width * plan.tiling.columnGroups : shapeOf(columnMatrix)[0]),
        pairsRows(findTransposedLoad(rowMatrix) &&
                  tile::getElementBytes(rowMatrix.getType()) == 1) {
    if (scaled) {
      rowScales = swap ? scaled.getRhsScale() : scaled.getLhsScale();
      columnScales = swap ? scaled.getLhsScale() : scaled.getRhsScale();
    }
    int64_t block = scaled ? std::min(getBlock(rowScales), getBlock(columnScales)) : depth;
    int64_t step = 32 / tile::getElementBytes(rowMatrix.getType());
    int64_t mostParts = plan.tiling.columnGroups > 1 ? 1 : countParts(width, block);
    auto suits = [&] {
      int64_t span = unitDepth * groups;
      auto fitsBlocks = [&](Value scales) {
        return !scales || unitDepth % getBlock(scales) == 0 || getBlock(scales) % span == 0 ||
               (getBlock(scales) % unitDepth == 0 && span % getBlock(scales) == 0);
      };
      return depth % span == 0 && unitDepth <= block * mostParts && fitsBlocks(rowScales) &&
             fitsBlocks(columnScales);
    };
    for (unitDepth = std::min(kConversionDepth, 8 * step); unitDepth > step && !suits();)
      unitDepth -= step;
    parts = std::max<int64_t>(unitDepth / block, 1);
  }

  Value run() {
    if (groups > 1)
      giveEachGroupASum();
    Value acc = orderRows(dot->getOperands().back(), swap);
    int64_t bands = shapeOf(rowMatrix)[0] / pieceRows;
    int64_t across = shapeOf(columnMatrix)[0] / pieceColumns;
    for (int64_t index = 0; index < bands * across; ++index) {
      Piece &piece = pieces.emplace_back(index / across * pieceRows, index % across * pieceColumns);
      piece.sum = builder.slice(builder.slice(acc, swap, piece.row, pieceRows * groups), !swap,
                                piece.column, pieceColumns);
    }
    for (int64_t k = 0; k < depth; k += unitDepth * groups) {
      Value words;
      for (Piece &piece : pieces) {
        words = piece.column == 0 ? convert(piece.row, k) : words;
        scaled ? multiplyScaled(piece, words, k) : multiply(piece, words, k);
      }
    }
    promotePending();

    SmallVector<Value> rows, row;
    for (Piece &piece : pieces) {
      row.push_back(isa<TensorType>(piece.sum.getType()) ? piece.sum : await(piece.sum));
      if (int64_t(row.size()) == across)
        rows.push_back(builder.concat(std::exchange(row, {}), !swap));
    }
    explain(dot, "an operand is converted in registers, {0} elements of K at a time", unitDepth);
    return orderRows(builder.concat(rows, swap), swap, /*back=*/true);
  }

private:
  /// A part of the result, whose sum may be in flight.
  struct Piece {
    int64_t row, column;
    Value sum;
  };
  /// A scaled dot's MMA that has yet to be promoted.
  struct Pending {
    Piece *piece;
    Value mma;
    int64_t k;
  };

  int64_t getBlock(Value scales) const { return depth / shapeOf(scales)[1]; }
  Value await(Value mma) { return MmaAwaitOp::create(builder, mma); }

  SmallVector<int64_t> orient(int64_t rows, int64_t columns) const {
    return swap ? SmallVector<int64_t>{columns, rows} : SmallVector<int64_t>{rows, columns};
  }

  void giveEachGroupASum() {
    auto loop = cast<scf::ForOp>(dot->getParentOp());
    auto carried = cast<BlockArgument>(dot->getOperands().back());
    OpOperand *init = loop.getTiedLoopInit(carried);
    Value start = init->get(), result = loop.getTiedLoopResult(carried);
    auto type = cast<RankedTensorType>(start.getType());
    SmallVector<OpOperand *> uses(llvm::make_pointer_range(result.getUses()));

    TileBuilder outside(loop);
    RankedTensorType wide = type.clone(orient(groups * pieceRows, type.getDimSize(!swap)));
    init->set(arith::ConstantOp::create(outside, outside.getZeroAttr(wide)));
    carried.setType(wide);
    result.setType(wide);

    outside.setInsertionPointAfter(loop);
    SmallVector<int64_t> shape(type.getShape());
    shape.insert(shape.begin() + swap, groups);
    Value apart = outside.reshape(result, shape);
    // With the groups first, they meet in shared memory without bank conflicts.
    if (swap)
      apart = outside.transpose(apart, {1, 0, 2});
    shape = {1, type.getDimSize(0), type.getDimSize(1)};
    Value total = outside.reshape(
        tile::ReduceOp::create(outside, type.clone(shape), apart, tile::Combiner::Sum, 0),
        type.getShape());
    if (!type.getElementType().isF32())
      total = outside.createOrFold<arith::AddIOp>(total, start);
    else if (!matchPattern(start, m_AnyZeroFloat()))
      total = arith::AddFOp::create(outside, total, start);
    for (OpOperand *use : uses)
      use->set(total);
    explain(dot, "{0} groups of warpgroups share out K, and add their sums after the loop", groups);
  }

  /// ldmatrix transposes pairs of bytes, so it gives a thread two neighbouring rows of an 8-bit
  /// matrix where wgmma expects two that lie 8 apart. Rows may be in any order, as long as the sums
  /// and scales follow, and reordering them only changes a layout.
  Value orderRows(Value matrix, int64_t dim, bool back = false) {
    if (!pairsRows)
      return matrix;
    SmallVector<int64_t> whole(shapeOf(matrix)), shape = whole, order{0, 1, 2, 3};
    shape[dim] /= 16;
    shape.insert(shape.begin() + dim + 1, {back ? 2 : 8, back ? 8 : 2});
    std::swap(order[dim + 1], order[dim + 2]);
    return builder.reshape(builder.transpose(builder.reshape(matrix, shape), order), whole);
  }

  Value convert(int64_t row, int64_t k) {
    Value unit =
        builder.remake(builder.remake(rowMatrix, 0, row, pieceRows), 1, k, unitDepth * groups);
    unit = orderRows(unit, 0);
    if (groups > 1) {
      unit = builder.transpose(builder.reshape(unit, {pieceRows, groups, unitDepth}), {1, 0, 2});
      unit = builder.reshape(unit, {groups * pieceRows, unitDepth});
    }
    return builder.pack(unit);
  }

  Value start(const Piece &piece, Value words, int64_t k, Value acc) {
    Type element = getElementTypeOrSelf(rowMatrix);
    auto type = RankedTensorType::get(orient(pieceRows * groups, pieceColumns * parts),
                                      tile::getSumType(element));
    std::array<Value, 2> operands{words, columnMatrix};
    std::array<std::array<int64_t, 2>, 2> offsets{{{0, 0}, {piece.column, k}}};
    return MmaStartOp::create(builder, tile::InFlightType::get(type), operands[swap], offsets[swap],
                              operands[!swap], offsets[!swap], unitDepth, acc, swap, nullptr,
                              /*isolated=*/false, TypeAttr::get(element), parts, groups);
  }

  void multiply(Piece &piece, Value words, int64_t k) {
    bool isZero = matchPattern(piece.sum, m_PosZeroFloat()) || matchPattern(piece.sum, m_Zero());
    piece.sum = start(piece, words, k, isZero ? nullptr : piece.sum);
    if (!overlaps)
      piece.sum = await(piece.sum);
    else if (k > 0 || &piece != pieces.begin())
      MmaRetireOp::create(builder);
  }

  void multiplyScaled(Piece &piece, Value words, int64_t k) {
    Value mma = start(piece, words, k, nullptr);
    promotePending();
    pending = {&piece, mma, k};
    if (!overlaps)
      promotePending();
  }

  /// One side's scale for each element of a piece: one tile for each part, or one for all of them.
  SmallVector<Value> getScales(const Pending &unit, bool ofRows) {
    Value scales = ofRows ? rowScales : columnScales;
    int64_t block = getBlock(scales), count = ofRows ? pieceRows : pieceColumns;
    int64_t blocks = std::max<int64_t>(unitDepth * groups / block, 1);
    int64_t ownParts = std::max<int64_t>(unitDepth / block, 1), ownGroups = blocks / ownParts;
    scales = builder.remake(scales, 0, ofRows ? unit.piece->row : unit.piece->column, count);
    scales = builder.remake(scales, 1, unit.k / block, blocks);
    scales = builder.reshape(ofRows ? orderRows(scales, 0) : scales, {count, ownGroups, ownParts});

    SmallVector<Value> all;
    for (int64_t part = 0; part < (ownParts == 1 ? 1 : parts); ++part) {
      // To groups x (groups that share a scale) x rows x columns.
      Value own = builder.slice(scales, 2, part * ownParts / parts, 1);
      own = builder.reshape(builder.transpose(own, {1, 0, 2}),
                            {ownGroups, 1, ofRows ? count : 1, ofRows ? 1 : count});
      own = builder.broadcast(own, {ownGroups, groups / ownGroups, pieceRows, pieceColumns});
      own = builder.reshape(own, {groups * pieceRows, pieceColumns});
      all.push_back(swap ? builder.transpose(own, {1, 0}) : own);
    }
    return all;
  }

  void promotePending() {
    if (!pending)
      return;
    SmallVector<Value> fine = getScales(*pending, true), coarse = getScales(*pending, false);
    if (fine.size() < coarse.size())
      std::swap(fine, coarse);
    // A scale that all the parts have in common is applied once, to their sum.
    bool isNested = fine.size() > coarse.size() && !matchPattern(coarse[0], m_OneFloat());
    if (!isNested)
      for (auto [part, scale] : llvm::enumerate(fine))
        scale = builder.createOrFold<arith::MulFOp>(scale, coarse[part % coarse.size()]);

    Value products = await(pending->mma), &sum = pending->piece->sum;
    Value inner = isNested ? nullptr : sum;
    for (auto [part, scale] : llvm::enumerate(fine)) {
      Value own = builder.slice(products, !swap, int64_t(part) * pieceColumns, pieceColumns);
      if (!getElementTypeOrSelf(own).isF32())
        own = arith::SIToFPOp::create(builder, sum.getType(), own);
      inner = inner ? Value(math::FmaOp::create(builder, own, scale, inner))
                    : Value(arith::MulFOp::create(builder, own, scale));
    }
    sum = PinOp::create(
        builder, isNested ? Value(math::FmaOp::create(builder, inner, coarse[0], sum)) : inner);
    pending.reset();
  }

  TileBuilder builder;
  Operation *dot;
  tile::ScaledDotOp scaled;
  bool swap;
  int64_t groups;
  bool overlaps;
  Value rowMatrix, columnMatrix, rowScales, columnScales;
  /// A piece's rows are those of one group.
  int64_t depth, pieceRows, pieceColumns;
  bool pairsRows;
  /// The elements of K that each group multiplies in one MMA, and the blocks of scales in those.
  int64_t unitDepth, parts;
  SmallVector<Piece> pieces;
  std::optional<Pending> pending;
};
} // namespace

Value gemmc::expandConvertedDot(Operation *dot, const DotPlan &plan, int64_t width) {
  return Expander(dot, plan, width).run();
}
