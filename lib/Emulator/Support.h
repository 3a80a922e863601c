// Small pieces that every part of the emulator uses.
#ifndef GEMMC_LIB_EMULATOR_SUPPORT_H
#define GEMMC_LIB_EMULATOR_SUPPORT_H

#include <array>
#include <bit>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace gemmc::emulator {

inline constexpr unsigned kWarpSize = 32;
inline constexpr unsigned kWarpsPerGroup = 4;

/// A set of a warp's threads, one bit each.
using LaneMask = uint32_t;
inline constexpr LaneMask kAllLanes = UINT32_MAX;
/// One register of a warp. Readers ignore the bits above the width of their type.
using Lanes = std::array<uint64_t, kWarpSize>;

inline unsigned firstLane(LaneMask lanes) { return std::countr_zero(lanes); }
inline LaneMask laneBit(unsigned lane) { return LaneMask{1} << lane; }

template <typename Visit> void forEachLane(LaneMask lanes, Visit &&visit) {
  for (; lanes; lanes &= lanes - 1)
    visit(firstLane(lanes));
}

inline uint64_t lowBits(uint64_t value, unsigned bits) {
  return bits >= 64 ? value : value & ((uint64_t{1} << bits) - 1);
}
inline int64_t signExtend(uint64_t value, unsigned bits) {
  return static_cast<int64_t>(value << (64 - bits)) >> (64 - bits);
}
inline uint64_t alignUp(uint64_t value, uint64_t alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

/// A string or an integer in a message.
struct Piece {
  Piece(const char *text) : text(text) {}
  Piece(std::string_view text) : text(text) {}
  Piece(const std::string &text) : text(text) {}
  template <typename Integer, typename = std::enable_if_t<std::is_integral_v<Integer>>>
  Piece(Integer number) : number(static_cast<int64_t>(number)), isNumber(true) {}

  std::string_view text;
  int64_t number = 0;
  bool isNumber = false;
};

std::string concat(std::initializer_list<Piece> pieces);
std::string hex(uint64_t value);

/// Ends a load or a launch. Whoever knows the instruction at fault puts its position between the
/// message and the notes. It never crosses the library's interface.
struct Fault : std::exception {
  Fault(std::string message, std::string notes)
      : message(std::move(message)), notes(std::move(notes)) {}

  std::string message;
  std::string notes;
};

[[noreturn]] void fail(std::initializer_list<Piece> message, std::string notes = {});

/// SplitMix64, so that a seed means the same with every standard library.
class Random {
public:
  explicit Random(uint64_t seed) : state(seed) {}

  uint64_t next() {
    uint64_t mixed = state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
    return mixed ^ (mixed >> 31);
  }
  uint32_t below(uint64_t limit) { return ((next() >> 32) * limit) >> 32; }

private:
  uint64_t state;
};

} // namespace gemmc::emulator

#endif // GEMMC_LIB_EMULATOR_SUPPORT_H
