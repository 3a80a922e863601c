// One warp's share of an MMA: 16 rows of A times all of B, read through matrix descriptors.
#ifndef GEMMC_LIB_EMULATOR_MMATILE_H
#define GEMMC_LIB_EMULATOR_MMATILE_H

#include "Numbers.h"
#include "SharedMemory.h"

namespace gemmc::emulator {

struct MmaOperand {
  /// None for s8, and F32 for TF32.
  Format format = Format::None;
  /// MN-major rather than K-major.
  bool isTransposed = false;

  bool isInteger() const { return format == Format::None; }
};

class MmaTile {
public:
  static constexpr unsigned kRows = 16;
  static constexpr unsigned kMaxColumns = 256;

  /// The reads of shared memory are checked and recorded as `access`.
  MmaTile(SharedMemory &shared, const Clock &clock, AccessId access)
      : shared(shared), clock(clock), access(access) {}

  void readA(MmaOperand operand, uint64_t descriptor, unsigned firstRow);
  /// Sets the elements in one of the eight 32-bit words of a row of A.
  void setWordOfA(Format format, unsigned row, unsigned word, uint32_t bits);
  void readB(MmaOperand operand, uint64_t descriptor, unsigned columns);
  /// Sums the products in f32, in order of K.
  void multiply(Format format, unsigned columns);
  float getProduct(unsigned row, unsigned column) const { return products[column][row]; }

private:
  static constexpr unsigned kMaxDepth = 32;
  using Line = std::array<float, kMaxDepth>;

  void read(MmaOperand operand, uint64_t descriptor, unsigned first, unsigned count, Line *lines);

  SharedMemory &shared;
  const Clock &clock;
  AccessId access;
  std::array<Line, kRows> a;
  std::array<Line, kMaxColumns> b;
  std::array<std::array<float, kRows>, kMaxColumns> products;
};

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_MMATILE_H
