// Turns the author's grid of items into a persistent loop over clusters.
//
//     tile.work (%i, %j) in (%rows, %columns) {       pipe.grid at_most %items
//       ...                                       =>  pipe.work %item in %items {
//     }                                                 %i, %j = from %item and pipe.cluster_rank
//                                                       ...
//                                                     }
//
// Needs: a resolved schedule.
// Leaves: a pipe.grid, a pipe.work that has taken over the schedule's fields for the loop, and a
// pipe.sort if the items load their lengths.
//
// A CTA whose item lies past the edge repeats the last one with its stores switched off. Every CTA
// of a cluster therefore makes the same iterations, and the others still get their multicast loads.

#include "Balance.h"
#include "Rewriting.h"

#include "gemmc/Analysis/Footprint.h"

namespace gemmc {
#define GEN_PASS_DEF_DISTRIBUTEWORK
#include "include/gemmc/Passes.h.inc"
} // namespace gemmc

using namespace gemmc;

/// Leaves room for the loop's counter to step past its bound.
static constexpr int64_t kMaxItems = 1 << 30;

/// A band of uneven items lasts this many rounds of the grid. With fewer, a CTA may meet the same
/// part of every band. With more, the items in flight share less in L2.
static constexpr int64_t kRoundsPerBand = 4;

/// A short last band would read all that the columns need once more, so it joins the one before.
static Int getLastBand(Int rows, Int band) { return ((rows + band / 2) / band).max(1) - 1; }

/// Blocks go down a band of rows before they move across, so that those in flight share their
/// operands in L2.
static SmallVector<Int> locateInPlane(Int number, Int rows, Int columns, Int band) {
  // A division by a height that only the launch knows would delay the first load.
  if (band.getConstant() == 1)
    return {number / columns, number % columns};
  Int lastRow = getLastBand(rows, band) * band;
  Int firstRow = (number / columns / band * band).unsignedMin(lastRow);
  Int inBand = (number - firstRow * columns).max(0);
  Int height = firstRow.equals(lastRow).select(rows - lastRow, rows.min(band));
  return {firstRow + inBand % height, inBand / height};
}

/// Block `number`'s position along each axis.
static SmallVector<Int> locate(Int number, ArrayRef<Int> counts, Int band) {
  if (counts.size() == 1)
    return {number};
  Int rows = counts[counts.size() - 2], columns = counts.back();
  Int inPlane = counts.size() == 2 ? number : number % (rows * columns);
  SmallVector<Int> position = locateInPlane(inPlane, rows, columns, band);
  Int outer = number / (rows * columns);
  for (Int count : llvm::reverse(counts.drop_back(2))) {
    position.insert(position.begin(), outer % count);
    outer = outer / count;
  }
  return position;
}

/// Has the clusters take each round of items in the opposite order to the last, so that one that
/// had a longer item than the others next has a shorter one.
static Int mirrorRounds(Int item, Int total, Int clusters) {
  // Counted from the end, since only the last round may be short.
  Int round = item / clusters, isMirrored = (((total - 1) / clusters - round) & 1).equals(1);
  return isMirrored.select((round * 2 + 1) * clusters - 1 - item, item).max(0);
}

/// The same as locate(), where the items' lengths change along one axis. The other axes make the
/// rows of a plane.
///
/// Bands cross that axis forwards and backwards in turn, so the length changes smoothly, and ends
/// on the shortest items.
static SmallVector<Int> locateBalanced(Int number, Int total, ArrayRef<Int> counts,
                                       UnevenAxis uneven, Int band) {
  Int columns = counts[uneven.axis], rows = (total / columns).max(0);
  SmallVector<Int> place = locateInPlane(number, rows, columns, band);
  Int row = place[0].max(0), column = place[1], lastBand = getLastBand(rows, band);
  Int isBackwards = ((lastBand - (row / band).min(lastBand)) & 1).equals(uneven.grows ? 0 : 1);
  SmallVector<Int> position(counts.size(), isBackwards.select(columns - 1 - column, column).max(0));
  for (size_t axis : llvm::reverse(llvm::seq(counts.size())))
    if (axis != uneven.axis) {
      position[axis] = row % counts[axis];
      row = row / counts[axis];
    }
  return position;
}

/// The coordinate at `position` of an axis of `count`, of which `sort` orders some. The others come
/// first, so that the shortest items are last.
static Int locateSorted(ImplicitLocOpBuilder &builder, pipe::SortOp sort, Int position, Int count) {
  Int unsorted = count - sort.getCount();
  position = (position < unsorted).select(position + sort.getCount(), position - unsorted);
  return Int(builder, pipe::SortedAtOp::create(builder, sort, position, sort.getCount())).max(0);
}

namespace {
struct Balance {
  std::optional<UnevenAxis> uneven;
  std::optional<RaggedAxis> ragged;

  /// An author who sets `band` has chosen the order of the items.
  static Balance choose(tile::WorkOp work, Value total) {
    tile::Schedule requested = tile::Schedule::requested(work);
    if (!tile::Schedule::of(work).balance.value_or(!requested.band))
      return {};
    // The sort comes before the roles, where only what the host knows can be computed.
    Balance found{findUnevenAxis(work), isKnownToHost(total) ? findRaggedAxis(work) : std::nullopt};
    if (!found.uneven && !found.ragged && requested.balance)
      warnOfNoEffect(tile::getKernel(work), "`balance`",
                     "no loop with a dot grows or shrinks steadily along an axis of the work, or "
                     "loads its length by a coordinate");
    return found;
  }
};
} // namespace

static LogicalResult distribute(tile::WorkOp work) {
  tile::Schedule schedule = tile::Schedule::of(work);
  schedule.cluster.resize(work.getCounts().size(), 1);
  ImplicitLocOpBuilder builder(work.getLoc(), work);
  SmallVector<Int> blocks;
  Int total(builder, 1);
  uint64_t knownItems = 1;
  for (auto [count, ctas] : llvm::zip_equal(work.getCounts(), schedule.cluster)) {
    blocks.push_back(Int(builder, count).max(0).ceilDiv(ctas));
    total = total * blocks.back();
    knownItems =
        llvm::SaturatingMultiply<uint64_t>(knownItems, blocks.back().getConstant().value_or(1));
  }
  if (knownItems >= kMaxItems)
    return work.emitError("the work loop has 2^30 or more items");
  Value limit = isKnownToHost(total) ? Value(total) : nullptr;
  if (limit)
    tile::RequireOp::create(builder, total < kMaxItems, "has 2^30 or more items of work", nullptr);
  pipe::GridOp::create(builder, limit, nullptr, nullptr);
  if (int64_t band = tile::Schedule::requested(work).band.value_or(1);
      band > 1 && blocks.size() == 1)
    emitWarning(work.getLoc(), "`band` has no effect: the work loop has only one axis");
  bool isBandRequested = tile::Schedule::requested(work).band.has_value();
  auto [uneven, ragged] = Balance::choose(work, total);
  Value clusters = uneven || ragged ? Value(pipe::ClusterCountOp::create(builder)) : nullptr;
  if (clusters) {
    tile::Schedule chosen = tile::Schedule::chosenFor(tile::getKernel(work));
    chosen.balance = true;
    chosen.attachTo(tile::getKernel(work));
  }
  if (uneven)
    explain(work, "balance = true: items {0} along axis {1}, so each CTA takes long and short ones",
            uneven->grows ? "grow" : "shrink", uneven->axis);
  pipe::SortOp sort;
  if (ragged) {
    // In a single round, the order makes no difference.
    Int count = Int(builder, work.getCounts()[ragged->axis]).min(pipe::SortOp::kMostIndices).max(0);
    count = (Int(builder, clusters) < total).select(count, Int(builder, 0));
    sort = pipe::SortOp::create(builder, ragged->view, count, ragged->differences, nullptr);
    explain(work,
            "balance = true: each CTA sorts axis {0} by `{1}`, and takes long and short items",
            ragged->axis, tile::Argument(ragged->view).getName());
  }
  auto loop = pipe::WorkOp::create(builder, total, ValueRange());
  tile::Schedule::moveLoopFields(tile::getKernel(work), loop);

  builder.setInsertionPointToStart(loop.getBody());
  builder.setInsertionPoint(pipe::YieldOp::create(builder));
  Int number(builder, loop.getItem());
  Int band(builder, schedule.band.value_or(1));
  if (uneven && !isBandRequested)
    band = ((Int(builder, clusters) * kRoundsPerBand - 1) / blocks[uneven->axis].max(1) + 1).max(1);
  if (clusters)
    number = mirrorRounds(number, total, Int(builder, clusters));
  // A sorted axis must change slowly, or a round would hold items of all lengths.
  size_t slowest = ragged && !uneven ? ragged->axis : 0;
  if (ragged && !uneven && blocks.size() == 2)
    band = Int(builder, 1);
  std::rotate(blocks.begin(), blocks.begin() + slowest, blocks.begin() + slowest + 1);
  SmallVector<Int> position =
      uneven ? locateBalanced(number, total, blocks, *uneven, band) : locate(number, blocks, band);
  std::rotate(position.begin(), position.begin() + 1, position.begin() + slowest + 1);
  Int live(builder, 1, /*bits=*/1);
  for (auto [axis, ctas] : llvm::enumerate(schedule.cluster)) {
    Int item = position[axis], count(builder, work.getCounts()[axis]);
    if (ctas > 1) {
      item = item * ctas + Value(pipe::ClusterRankOp::create(builder, axis));
      if (getDivisor(count) % ctas != 0) {
        live = live & (item < count);
        item = item.unsignedMin(count - 1);
      }
    }
    if (ragged && ragged->axis == axis)
      item = locateSorted(builder, sort, item, count);
    work.getBody()->getArgument(axis).replaceAllUsesWith(item);
  }
  loop.getBody()->getOperations().splice(builder.getInsertionPoint(),
                                         work.getBody()->getOperations());
  if (!live.getConstant())
    for (auto store : collect<tile::StoreOpInterface>(loop))
      restrictStore(store, live);
  explain(work, "cluster = [{0}]{1}: persistent CTAs take the items in turn, on the {2} SMs of {3}",
          llvm::iterator_range(schedule.cluster),
          band.getConstant() ? ", band = " + std::to_string(*band.getConstant()) : "",
          getTarget(work).sms, getTarget(work).name);
  work.erase();
  return success();
}

namespace {
struct DistributeWork : gemmc::impl::DistributeWorkBase<DistributeWork> {
  void runOnOperation() override {
    for (tile::WorkOp work : collect<tile::WorkOp>(getOperation()))
      if (failed(distribute(work)))
        return signalPassFailure();
  }
};
} // namespace
