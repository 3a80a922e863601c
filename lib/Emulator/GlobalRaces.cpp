#include "Machine.h"

namespace gemmc::emulator {

using Kind = GlobalRaces::Use::Kind;

static bool isBulk(Kind kind) { return kind == Kind::BulkStore || kind == Kind::BulkReduction; }

GlobalRaces::UseId GlobalRaces::begin(const Step &step, unsigned lane, Kind kind) {
  Use use{isBulk(kind) ? Stamp{} : step.warp.now(),
          step.path.pc,
          step.cta.index,
          static_cast<uint8_t>(step.warp.index),
          static_cast<uint8_t>(lane),
          kind};
  if (isBulk(kind) || use != uses.back())
    uses.push_back(use);
  return uses.size() - 1;
}

GlobalRaces::Page &GlobalRaces::getPage(uint64_t address) {
  if (!lastPage || lastPageNumber != address / kPageBytes) {
    lastPageNumber = address / kPageBytes;
    std::unique_ptr<Page> &page = pages[lastPageNumber];
    if (!page)
      page = std::make_unique<Page>();
    lastPage = page.get();
  }
  return *lastPage;
}

void GlobalRaces::load(const Step &step, uint64_t address, uint64_t bytes) {
  std::optional<uint32_t> before;
  for (uint64_t end = address + bytes; address < end; ++address) {
    uint32_t &cell = getPage(address).histories[address % kPageBytes];
    if (histories[cell].load)
      continue;
    if (cell != before) {
      before = cell;
      History history = histories[cell];
      history.load = begin(step, 0, Kind::Load);
      histories.push_back(history);
    }
    cell = histories.size() - 1;
  }
}

void GlobalRaces::store(const Step &step, UseId id, uint64_t address,
                        std::span<const std::byte> data) {
  step.cluster.work += 16; // So that an endless loop stops before it fills the host's memory.
  std::optional<std::pair<uint32_t, bool>> before;
  for (std::byte value : data) {
    Page &page = getPage(address);
    uint32_t &cell = page.histories[address % kPageBytes];
    bool sameValue = std::exchange(page.values[address % kPageBytes], value) == value &&
                     histories[cell].store != 0;
    if (before != std::pair(cell, sameValue)) {
      before = {cell, sameValue};
      histories.push_back(update(step, histories[cell], id, sameValue, address));
    }
    cell = histories.size() - 1;
    ++address;
  }
}

bool GlobalRaces::isOrdered(const Step &step, const Use &earlier, const Use &later) const {
  uint32_t ctas = step.cluster.ctas.size();
  // Clocks do not span clusters, so an order that is made with flags in memory is taken on trust.
  if (earlier.cta / ctas != later.cta / ctas)
    return step.cluster.readsGlobalFlags;
  // A warp's time moves on at each barrier. Between two, its lanes have no order.
  if (earlier.end == step.warp.now())
    return earlier.lane == later.lane;
  return step.warp.clock.hasSeen(earlier.end);
}

void GlobalRaces::checkProxy(const Step &step, UseId earlier, UseId later, uint64_t address) const {
  const Use &use = uses[earlier];
  uint32_t ctas = step.cluster.ctas.size();
  if (isBulk(use.kind) || !isBulk(uses[later].kind) || use.cta / ctas != step.cta.index / ctas)
    return;
  const Warp &writer = step.cluster.ctas[use.cta % ctas].warps[use.warp];
  if (!writer.globalProxyFenced.hasSeen(use.end) && !step.warp.globalProxyFenced.hasSeen(use.end))
    fail({"missing proxy fence: ", step.cluster.device.global.describe(address),
          " is overwritten by a bulk copy with no fence.proxy.async since an ordinary store"},
         note(step, "the store", earlier));
}

GlobalRaces::History GlobalRaces::update(const Step &step, History history, UseId id,
                                         bool sameValue, uint64_t address) {
  History next{id, 0, history.load};
  for (UseId earlier : {history.store, history.twin}) {
    if (!earlier)
      continue;
    bool adds = uses[id].kind == Kind::BulkReduction || uses[earlier].kind == Kind::BulkReduction;
    if (isOrdered(step, uses[earlier], uses[id])) {
      if (!sameValue || adds)
        checkProxy(step, earlier, id, address);
      continue;
    }
    next.twin = earlier;
    if (sameValue && !adds && !history.load)
      continue;
    fail({"race: ", step.cluster.device.global.describe(address),
          adds || history.load ? " is updated in place twice" : " is stored with two values",
          ", and nothing orders the two stores"},
         note(step, "the other store", earlier) +
             (history.load ? note(step, "the load", history.load) : ""));
  }
  return next;
}

std::string GlobalRaces::note(const Step &step, const char *what, UseId id) const {
  const Use &use = uses[id];
  return concat({"\n  ", what, ": ", step.cluster.device.kernel.describe(use.pc), ", in warp ",
                 use.warp, " of CTA ", use.cta});
}

} // namespace gemmc::emulator
