// Lowers the sort of a CTA's items. A thread finds the place of each of its indices by counting the
// keys that come before. The keys are few and stay in L1, so that needs only one barrier.

#include "GlobalMemory.h"

using namespace gemmc;
using namespace gemmc::pipe;

static constexpr int64_t kIndexBytes = 2;
/// How many keys a thread asks for at once.
static constexpr int64_t kBatch = 8;

static Int getCount(Site &site, Value count) {
  return site.getInt(count).min(SortOp::kMostIndices).max(0);
}

static Int loadKey(Site &site, SortOp op, Int index) {
  tile::Access access{op.getView()};
  auto load = [&](int64_t offset) {
    GlobalPlace place = locate(site, access, {index}, {offset});
    return site.integer(site.loadGlobal(place.address, sizeof(int32_t), place.inside).front());
  };
  return op.getDifferences() ? load(1) - load(0) : load(0);
}

static Int findPlace(Site &site, SortOp op, Int index, Int count) {
  Int own = loadKey(site, op, index), zero = site.integer(0);
  auto loop = scf::ForOp::create(site, zero, count, site.integer(kBatch), ValueRange{zero});
  OpBuilder::InsertionGuard guard(site);
  site.setInsertionPointToStart(loop.getBody());
  Int place = site.integer(loop.getRegionIterArg(0));
  for (int64_t step = 0; step < kBatch; ++step) {
    Int other = site.integer(loop.getInductionVar()) + step, key = loadKey(site, op, other);
    Int comesBefore = ((own < key) | (own.equals(key) & (other < index))) & (other < count);
    place = comesBefore.select(place + 1, place);
  }
  scf::YieldOp::create(site, Value(place));
  return site.integer(loop.getResult(0));
}

static Registers lowerSort(SortOp op, Site &site) {
  Int count = getCount(site, op.getCount());
  site.when(site.integer(0) < count, [&] {
    if (site.kernel.schedule.dependentLaunch == true && !tile::Argument(op.getView()).isConstant())
      thread::GridWaitOp::create(site);
    auto loop = scf::ForOp::create(site, site.thread(), count,
                                   site.integer(int64_t(site.kernel.entry.getThreads())));
    site.setInsertionPointToStart(loop.getBody());
    Int index = site.integer(loop.getInductionVar());
    Int address = site.getAddress(op) + findPlace(site, op, index, count) * kIndexBytes;
    thread::StoreSharedOp::create(site, address,
                                  Value(arith::TruncIOp::create(site, site.getI16Type(), index)));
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
