// A tiled tensor map, and the pieces that one of its boxes is copied in.
#ifndef GEMMC_LIB_EMULATOR_TENSORMAP_H
#define GEMMC_LIB_EMULATOR_TENSORMAP_H

#include "Numbers.h"
#include "gemmc/Emulator/Emulator.h"

namespace gemmc::emulator {

/// Swizzling permutes the 16-byte chunks within each `span` bytes of shared memory, by bits 7 and
/// up of the address. TMA and wgmma agree because both apply it to the address, not to an offset.
inline uint32_t swizzleAddress(uint32_t address, uint32_t span) {
  return span ? address ^ (address >> 3 & (span - 16)) : address;
}

/// A row of a box: `bytes` at `global` are inside the tensor and belong `skip` bytes into the row.
struct BoxRow {
  uint64_t global = 0;
  uint32_t skip = 0;
  uint32_t bytes = 0;
};

struct TensorMap {
  static constexpr unsigned kMaxRank = 5;
  static constexpr uint64_t kMagic = 0x70616d636d6d6567;

  /// Fails unless `encodeTensorMap` made these bytes.
  static TensorMap read(const std::byte *bytes);

  uint32_t getRowBytes() const { return box[0] * elementBytes; }
  uint64_t getBoxBytes() const;
  Type getElementType() const;
  /// The rows of the box that starts at `start`, in the order that shared memory holds them.
  std::vector<BoxRow> getRows(const std::array<int32_t, kMaxRank> &start) const;

  uint64_t magic = kMagic;
  uint64_t address = 0;
  std::array<uint64_t, kMaxRank> sizes{};
  std::array<uint64_t, kMaxRank> strides{};
  std::array<uint16_t, kMaxRank> box{};
  uint16_t swizzle = 0;
  uint16_t rank = 0;
  uint8_t elementBytes = 0;
  TensorMapSpec::Element element = TensorMapSpec::Element::Unsigned;
};

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_TENSORMAP_H
