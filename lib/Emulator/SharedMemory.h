// A CTA's shared memory. Each byte remembers its last write and the accesses since, and a new
// access must be ordered after those it conflicts with. The check asks what the program guarantees,
// not what happened to come first, so a race is found whichever side of it runs first.
#ifndef GEMMC_LIB_EMULATOR_SHAREDMEMORY_H
#define GEMMC_LIB_EMULATOR_SHAREDMEMORY_H

#include "Clock.h"

#include <cstddef>

namespace gemmc::emulator {

struct Cluster;

/// An index into Cluster::accesses; 0 is no access.
using AccessId = uint32_t;

/// One instruction's use of shared memory.
struct Access {
  enum Flags : uint8_t {
    Reads = 1,
    Writes = 2,
    /// Atomic, volatile or the like. Two such accesses do not race.
    Strong = 4,
    /// It ends some time after its instruction.
    Deferred = 8,
    /// It goes through the async proxy, so it sees ordinary writes only after a proxy fence.
    AsyncProxy = 16,
  };

  /// The event at which it is complete.
  Stamp end;
  uint32_t pc = 0;
  uint16_t warp = 0;
  uint8_t flags = 0;

  bool has(Flags flag) const { return flags & flag; }
  bool operator==(const Access &) const = default;
};

class SharedMemory {
public:
  /// Forgets everything, and makes the addresses from `first` to `limit` valid.
  void reset(Cluster &owner, uint32_t first, uint32_t limit);

  /// Checks and records an access made by someone who knows `clock`. Returns the bytes.
  std::byte *access(uint32_t offset, uint32_t size, AccessId id, const Clock &clock);
  std::byte *getBytes(uint32_t offset) { return bytes.data() + offset; }
  AccessId getLastWrite(uint32_t offset) const { return cells[offset].write; }
  void checkBounds(uint32_t offset, uint32_t size) const;

private:
  struct Cell {
    AccessId write = 0;
    /// The reads and strong accesses since that write, as a list in `links`.
    uint32_t since = 0;

    bool operator==(const Cell &) const = default;
  };
  /// Lists are immutable, so bytes with the same history share one.
  struct Link {
    AccessId access = 0;
    uint32_t next = 0;
  };

  Cell update(Cell cell, uint32_t offset, AccessId id, const Clock &clock);
  void checkOrder(AccessId earlierId, AccessId id, uint32_t offset, const Clock &clock) const;
  uint32_t addToList(uint32_t list, AccessId id, const Clock &clock);

  Cluster *cluster = nullptr;
  uint32_t start = 0;
  std::vector<std::byte> bytes;
  std::vector<Cell> cells;
  std::vector<Link> links;
  /// The last call of update(), which neighbouring bytes nearly always repeat.
  AccessId lastAccess = 0;
  Cell lastBefore;
  Cell lastAfter;
};

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_SHAREDMEMORY_H
