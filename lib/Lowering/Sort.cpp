// Lowers the sort of a CTA's items. A thread finds the place of each of its indices by counting the
// keys that come before. The lanes of a warp load 32 keys at a time, and pass them round by
// shuffles, so that needs only one barrier.

#include "GlobalMemory.h"

using namespace gemmc;
using namespace gemmc::pipe;

static constexpr int64_t kIndexBytes = 2;

static Int getCount(Site &site, Value count) {
  return site.getInt(count).min(SortOp::kMostIndices).max(0);
}

/// A key with its index in the low bits, so that one comparison also settles a tie. It is
/// negative beyond `count`.
static Int loadRank(Site &site, SortOp op, Int index, Int count) {
  tile::Access access{op.getView()};
  auto load = [&](int64_t offset) {
    GlobalPlace place = locate(site, access, {index}, {offset});
    return site.integer(site.loadGlobal(place.address, sizeof(int32_t), place.inside).front());
  };
  constexpr int64_t indices = SortOp::kMostIndices;
  Int key = (op.getDifferences() ? load(1) - load(0) : load(0)).max(0).min(INT32_MAX / indices);
  return (index < count)
      .select(key * indices + (site.integer(indices - 1) - index), site.integer(-1));
}

/// Every lane of a warp must run this.
static Int findPlace(Site &site, SortOp op, Int index, Int count) {
  Int own = loadRank(site, op, index, count), zero = site.integer(0);
  auto loop = scf::ForOp::create(site, zero, count, site.integer(kWarpThreads), ValueRange{zero});
  OpBuilder::InsertionGuard guard(site);
  site.setInsertionPointToStart(loop.getBody());
  Int place = site.integer(loop.getRegionIterArg(0));
  Int held = loadRank(site, op, site.integer(loop.getInductionVar()) + site.lane(), count);
  for (int64_t lane = 0; lane < kWarpThreads; ++lane) {
    Int other = site.integer(
        thread::ShuffleOp::create(site, held, site.integer(lane), /*butterfly=*/false));
    place = (own < other).select(place + 1, place);
  }
  scf::YieldOp::create(site, Value(place));
  return site.integer(loop.getResult(0));
}

static Registers lowerSort(SortOp op, Site &site) {
  Int count = getCount(site, op.getCount());
  site.when(site.integer(0) < count, [&] {
    if (site.kernel.schedule.dependentLaunch == true && !tile::Argument(op.getView()).isConstant())
      thread::GridWaitOp::create(site);
    auto loop = scf::ForOp::create(site, site.warp() * kWarpThreads, count,
                                   site.integer(int64_t(site.kernel.entry.getThreads())));
    site.setInsertionPointToStart(loop.getBody());
    Int index = site.integer(loop.getInductionVar()) + site.lane();
    Int address = site.getAddress(op) + findPlace(site, op, index, count) * kIndexBytes;
    site.when(index < count, [&] {
      thread::StoreSharedOp::create(site, address,
                                    Value(arith::TruncIOp::create(site, site.getI16Type(), index)));
    });
    site.setInsertionPointAfter(loop);
    thread::SyncCtaOp::create(site);
  });
  return {count};
}

static Registers lowerSortedAt(SortedAtOp op, Site &site) {
  auto sort = op.getSorted().getDefiningOp<SortOp>();
  Int position = site.getInt(op.getPosition());
  auto lookUp = [&]() -> Registers {
    Value bits = site.loadShared(site.getAddress(sort) + position * kIndexBytes, kIndexBytes)[0];
    return {site.createOrFold<arith::ExtUIOp>(site.getI32Type(), bits)};
  };
  return site.choose(position.within(getCount(site, op.getCount())), lookUp,
                     [&]() -> Registers { return {position}; });
}

void gemmc::addSortPatterns(Patterns &patterns) {
  patterns.add(lowerSort);
  patterns.add(lowerSortedAt);
}
