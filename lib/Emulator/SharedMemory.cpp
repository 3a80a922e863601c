#include "Machine.h"

namespace gemmc::emulator {

void SharedMemory::reset(Cluster &owner, uint32_t first, uint32_t limit) {
  cluster = &owner;
  start = first;
  bytes.resize(limit);
  cells.assign(limit, {});
  links.assign(1, {});
  lastAccess = 0;
}

void SharedMemory::checkBounds(uint32_t offset, uint32_t size) const {
  if (offset < start || uint64_t{offset} + size > bytes.size())
    fail({"out of bounds: ", size, " bytes at shared address ", hex(offset),
          ", but the CTA's shared memory runs from ", hex(start), " to ", hex(bytes.size())});
}

std::byte *SharedMemory::access(uint32_t offset, uint32_t size, AccessId id, const Clock &clock) {
  checkBounds(offset, size);
  // Copies and MMAs move whole chunks, whose bytes nearly always share one history.
  constexpr unsigned kStride = 16;
  Cell *cell = cells.data() + offset;
  for (Cell *end = cell + size; cell != end;) {
    const Cell before = *cell;
    if (id != lastAccess || before != lastBefore) {
      lastAfter = update(before, cell - cells.data(), id, clock);
      lastBefore = before;
      lastAccess = id;
    }
    auto isUniform = [&] {
      uint64_t difference = 0;
      for (unsigned index = 0; index < kStride; ++index)
        difference |= std::bit_cast<uint64_t>(cell[index]) ^ std::bit_cast<uint64_t>(before);
      return !difference;
    };
    if (end - cell >= kStride && isUniform())
      cell = std::fill_n(cell, kStride, lastAfter);
    else
      *cell++ = lastAfter;
  }
  return getBytes(offset);
}

SharedMemory::Cell SharedMemory::update(Cell cell, uint32_t offset, AccessId id,
                                        const Clock &clock) {
  const Access &access = cluster->accesses[id];
  if (cell.write)
    checkOrder(cell.write, id, offset, clock);
  else if (access.has(Access::Reads))
    fail({"uninitialised read: shared address ", hex(offset), " is read before it was written"});
  for (uint32_t link = cell.since; link; link = links[link].next)
    checkOrder(links[link].access, id, offset, clock);

  if (access.has(Access::Writes) && (!access.has(Access::Strong) || !cell.write))
    return {id, 0};
  return {cell.write, addToList(cell.since, id, clock)};
}

void SharedMemory::checkOrder(AccessId earlierId, AccessId id, uint32_t offset,
                              const Clock &clock) const {
  const Access &earlier = cluster->accesses[earlierId];
  const Access &access = cluster->accesses[id];
  bool wrote = earlier.has(Access::Writes);
  bool writes = access.has(Access::Writes);
  if (earlierId == id || (!wrote && !writes) ||
      (earlier.has(Access::Strong) && access.has(Access::Strong)))
    return;
  const char *verb = writes ? " is overwritten" : " is read";
  const char *noun = wrote ? "write" : "read";
  if (!clock.hasSeen(earlier.end)) {
    std::string note = cluster->note(concat({"the ", noun}), earlier);
    if (earlier.has(Access::Deferred))
      fail({"race: shared address ", hex(offset), verb, " while a copy or MMA may still ", noun,
            " it"},
           note);
    fail({"race: shared address ", hex(offset), verb,
          " with nothing to order that after another warp's ", noun},
         note);
  }
  if (wrote && access.has(Access::AsyncProxy) && !earlier.has(Access::AsyncProxy) &&
      !clock.hasFenced(earlier.end))
    fail({"missing proxy fence: shared address ", hex(offset), verb,
          " by a bulk copy or MMA with no fence.proxy.async since an ordinary write"},
         cluster->note("the write", earlier));
}

uint32_t SharedMemory::addToList(uint32_t list, AccessId id, const Clock &clock) {
  const Access &access = cluster->accesses[id];
  if (list && access.end.time != Stamp::kInFlight) {
    const Access &newest = cluster->accesses[links[list].access];
    if (newest.end == access.end && newest.flags == access.flags)
      return list;
  }
  // Whoever is ordered after the new access is also ordered after those that it follows.
  uint32_t kept = 0;
  for (uint32_t link = list; link; link = links[link].next) {
    AccessId otherId = links[link].access;
    const Access &other = cluster->accesses[otherId];
    if (otherId == id || (other.flags == access.flags && clock.hasSeen(other.end)))
      continue;
    links.push_back({otherId, kept});
    kept = links.size() - 1;
  }
  links.push_back({id, kept});
  return links.size() - 1;
}

} // namespace gemmc::emulator
