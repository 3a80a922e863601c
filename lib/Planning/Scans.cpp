// A running sum across warps has three steps. Take 1024 elements laid out as
// [reg:2, warp:4, lane:32, reg:4], which are 8 *runs* of 128 that each lie within one warp:
//
//   1. Each warp sums its runs, as a tile of 8 x 128.
//   2. The 8 totals go through shared memory to every warp, which works out where each run starts.
//   3. The starts come back the same way, and are added to the running sums within the runs.

#include "Scans.h"

#include "Rewriting.h"

using namespace gemmc;
using namespace gemmc::pipe;

static Value reshape(ImplicitLocOpBuilder &builder, Value tile, ArrayRef<int64_t> shape) {
  Type type = withLayout(tile.getType(), *getLayout(tile).reshaped(shape));
  return builder.createOrFold<tile::ReshapeOp>(type, tile);
}

/// Spreads `count` elements over as many as it can of the lanes among `factors`.
static Factors spreadOverLanes(int64_t count, ArrayRef<Factor> factors) {
  Factors spread;
  for (Factor factor : llvm::make_filter_range(factors, std::mem_fn(&Factor::isLane))) {
    spread.push_back({std::gcd(count, factor.size), factor.stride});
    count /= spread.back().size;
  }
  spread.push_back({count});
  return spread;
}

Value gemmc::expandCumsum(tile::CumsumOp op, Exchange exchange) {
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  Layout layout = getLayout(op.getSource());
  int64_t dim = op.getDim();
  SmallVector<Digit> digits = layout.getDigits(dim);
  const Digit *warps = llvm::find_if(digits, [](Digit digit) { return digit.isWarp(); });
  if (warps == digits.end())
    return WarpCumsumOp::create(builder, op.getSource(), dim, /*exclusive=*/false);

  Coordinates ofRuns = layout.getShape();
  ofRuns[dim] /= warps->step;
  Coordinates split = ofRuns;
  split.insert(split.begin() + dim + 1, warps->step);
  Value runs = reshape(builder, op.getSource(), split);
  Type totalsType = withLayout(runs.getType(), getLayout(runs).warpReduced(dim + 1));
  Value totals = reshape(
      builder, WarpReduceOp::create(builder, totalsType, runs, tile::Combiner::Sum, dim + 1),
      ofRuns);

  Layout own = getLayout(totals);
  Value all = exchange(builder, totals,
                       own.with(dim, spreadOverLanes(ofRuns[dim], layout.getFactors(dim))));
  Value starts =
      exchange(builder, WarpCumsumOp::create(builder, all, dim, /*exclusive=*/true), own);
  starts = builder.createOrFold<tile::BroadcastOp>(
      runs.getType(), reshape(builder, starts, tile::getShape(totalsType)));

  Value within = WarpCumsumOp::create(builder, runs, dim + 1, /*exclusive=*/false);
  Value sums = getElementTypeOrSelf(within).isF32()
                   ? Value(arith::AddFOp::create(builder, starts, within))
                   : arith::AddIOp::create(builder, starts, within);
  return reshape(builder, sums, layout.getShape());
}

Value gemmc::expandHistogram(tile::HistogramOp op) {
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  auto bins = BufferType::get(op.getContext(), op.getType().getShape(), builder.getI32Type(),
                              /*minor=*/0, /*swizzle=*/0);
  auto counts = ShareOp::create(builder, bins, op.getSource());
  counts.setCounts(true);
  explain(op, "a histogram is counted by atomics, in {0} bytes of shared memory", bins.getBytes());
  return ReadOp::create(builder, op.getType(), counts, ValueRange{Int(builder, 0)},
                        ArrayRef<int64_t>{1});
}
