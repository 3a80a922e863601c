// Says which bytes of host memory a launch may touch.
#ifndef GEMMC_LIB_EMULATOR_GLOBALMEMORY_H
#define GEMMC_LIB_EMULATOR_GLOBALMEMORY_H

#include "gemmc/Emulator/Emulator.h"

namespace gemmc::emulator {

class GlobalMemory {
public:
  /// What an access needs of its region.
  enum class Need : uint8_t {
    Read,
    Write,
    EarlyRead,       ///< The previous kernel may still be running.
    NonCoherentRead, ///< Through `ld.global.nc`, under dependent launch.
  };

  explicit GlobalMemory(const std::vector<Region> &regions);

  /// Fails unless every byte lies in a region that meets the need.
  std::byte *access(uint64_t address, uint64_t bytes, Need need) {
    const Run &run = lastRuns[static_cast<unsigned>(need)];
    if (address < run.begin || address >= run.end || bytes > run.end - address)
      check(address, bytes, need);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): device addresses are host addresses.
    return reinterpret_cast<std::byte *>(address);
  }

  /// Fails unless some byte lies between the ends of a region, and so the page is mapped.
  void checkNear(uint64_t address, uint64_t bytes) const;
  /// Whether `address` lies between the ends of a writable region.
  bool mayBeWritten(uint64_t address) const;
  uint64_t getWritableBytes() const;
  /// For each region, whether any of its bytes has been written.
  const std::vector<bool> &getWrittenRegions() const { return written; }
  /// "byte 12 of `a`", or the like for an address near a region.
  std::string describe(uint64_t address) const;

private:
  struct Dimension {
    uint64_t size;
    uint64_t stride;
    /// From the first byte to past the last, of the dimensions inside this one.
    uint64_t innerSpan;
  };
  /// A region as runs of contiguous bytes, repeated along dimensions of growing stride.
  struct View {
    const Region *region;
    uint64_t begin;
    uint64_t span;
    uint64_t runBytes;
    std::vector<Dimension> dimensions;

    /// How many bytes are contiguous from `offset`, in the innermost `depth` dimensions.
    uint64_t getRunFrom(uint64_t offset, size_t depth) const;
    uint64_t getRunAt(uint64_t address) const;
  };
  struct Run {
    uint64_t begin = 0;
    uint64_t end = 0;
  };

  static View makeView(const Region &region);
  void check(uint64_t address, uint64_t bytes, Need need);
  [[noreturn]] void report(uint64_t address, Need need) const;

  const Region *firstRegion;
  std::vector<bool> written;
  std::vector<View> views;
  std::array<Run, 4> lastRuns;
};

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_GLOBALMEMORY_H
