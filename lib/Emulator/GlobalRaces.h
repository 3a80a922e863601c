// Finds stores to global memory that race. Each byte remembers its last store, and a new store must
// be ordered after that one, or else store the same value. As in shared memory, the check asks what
// the program guarantees, so it finds a race even though clusters run one after another.
//
// A load is never reported by itself: kernels load the padding of ragged tiles, which may belong to
// another CTA, and then drop it. It does end the allowance for equal values, since two updates in
// place can agree in one order and lose an update in another.
#ifndef GEMMC_LIB_EMULATOR_GLOBALRACES_H
#define GEMMC_LIB_EMULATOR_GLOBALRACES_H

#include "Clock.h"

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>

namespace gemmc::emulator {

struct Step;

class GlobalRaces {
public:
  /// An index into `uses`; 0 is none.
  using UseId = uint32_t;

  /// One thread's instruction.
  struct Use {
    enum class Kind : uint8_t { Load, Store, BulkStore, BulkReduction };

    /// The event at which it is complete, on the clocks of its own cluster.
    Stamp end;
    uint32_t pc = 0;
    uint32_t cta = 0;
    uint8_t warp = 0;
    uint8_t lane = 0;
    Kind kind = Kind::Load;

    bool operator==(const Use &) const = default;
  };

  /// Notes the instruction that `step` runs in `lane`. A bulk copy stays in flight until `finish`.
  UseId begin(const Step &step, unsigned lane, Use::Kind kind);
  void finish(UseId id, Stamp end) { uses[id].end = end; }

  void load(const Step &step, uint64_t address, uint64_t bytes);
  /// Checks and records a store of `data`.
  void store(const Step &step, UseId id, uint64_t address, std::span<const std::byte> data);

private:
  /// Histories are immutable, so the bytes of one access nearly always share one.
  struct History {
    UseId store = 0;
    /// An earlier store of the same value, which nothing orders before `store`.
    UseId twin = 0;
    UseId load = 0;
  };
  static constexpr uint64_t kPageBytes = 1024;
  struct Page {
    std::array<uint32_t, kPageBytes> histories{};
    /// What the last store wrote. Memory itself lags behind the bulk copies.
    std::array<std::byte, kPageBytes> values{};
  };

  Page &getPage(uint64_t address);
  History update(const Step &step, History history, UseId id, bool sameValue, uint64_t address);
  bool isOrdered(const Step &step, const Use &earlier, const Use &later) const;
  void checkProxy(const Step &step, UseId earlier, UseId later, uint64_t address) const;
  /// A line of a report that says where a use was made.
  std::string note(const Step &step, const char *what, UseId id) const;

  std::vector<Use> uses{1};
  std::vector<History> histories{1};
  std::unordered_map<uint64_t, std::unique_ptr<Page>> pages;
  uint64_t lastPageNumber = 0;
  Page *lastPage = nullptr;
};

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_GLOBALRACES_H
