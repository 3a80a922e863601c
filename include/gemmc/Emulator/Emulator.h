// Runs PTX for sm_90a on the CPU, and reports races, deadlocks and stray accesses.
// A device address is a host address. Nothing here throws. See docs/emulator.md.
#ifndef GEMMC_EMULATOR_EMULATOR_H
#define GEMMC_EMULATOR_EMULATOR_H

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gemmc::emulator {

/// Empty on success. Otherwise a report that names the PTX line and its `.loc` source line.
using Error = std::optional<std::string>;

/// A strided view of global memory. A kernel may touch its elements and nothing between them.
/// Regions may overlap: an access is legal if any of them allows it.
struct Region {
  std::string name;
  void *address = nullptr;
  uint32_t elementBytes = 1;
  /// Extents and strides in elements, in any order of dimensions. No dimensions means one element.
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  bool writable = false;
  /// No unfinished kernel writes it, so it may be read before `griddepcontrol.wait`.
  bool constant = false;
};

struct Launch {
  std::string entry;
  /// CTAs in the grid, CTAs in a cluster and threads in a CTA, all along x.
  uint32_t grid = 1;
  uint32_t cluster = 1;
  uint32_t threads = 1;
  uint32_t dynamicSharedBytes = 0;
  bool dependentLaunch = false;
  /// The bytes of each of the entry's parameters, in order.
  std::vector<std::vector<std::byte>> parameters;
  std::vector<Region> regions;
  /// Draws the order of warps and clusters, and of the completion of copies.
  uint64_t seed = 0;
  /// Each SM holds one CTA at a time, and at least one cluster is always resident.
  uint32_t smCount = 132;
};

/// What a launch means for a dependent launch that follows it, and may start before it ends.
struct Aftermath {
  /// For each of its regions, whether it wrote there.
  std::vector<bool> written;
  /// Whether every earlier kernel had ended by the time that it let the next one start.
  bool outlivesEarlierKernels = false;
};

/// The arguments of `cuTensorMapEncodeTiled`, without interleaving or element strides.
struct TensorMapSpec {
  /// Matters only to reductions. `Unsigned` is the unsigned integer of `elementBytes`.
  enum class Element : uint8_t { Unsigned, Signed, Float, BFloat };

  const void *address = nullptr;
  uint32_t elementBytes = 1;
  Element element = Element::Unsigned;
  /// In elements, innermost first.
  std::vector<uint64_t> sizes;
  /// In bytes, without the innermost dimension.
  std::vector<uint64_t> strides;
  std::vector<uint32_t> box;
  /// In bytes, 0 for none.
  uint32_t swizzle = 0;
  uint32_t l2Promotion = 0;
};

using TensorMapBytes = std::array<std::byte, 128>;

/// Refuses what `cuTensorMapEncodeTiled` refuses. The encoding is the emulator's own.
[[nodiscard]] Error encodeTensorMap(const TensorMapSpec &spec, TensorMapBytes &encoded);

/// A decoded PTX module. Launches do not change it, so threads may share one.
class Program {
public:
  /// Returns null and sets `error` if the text is malformed or uses an unknown instruction.
  static std::unique_ptr<Program> load(std::string_view ptx, std::string &error);
  ~Program();

  /// Runs the grid to its end or to its first fault, which leaves global memory partly written.
  [[nodiscard]] Error launch(const Launch &launch, Aftermath *aftermath = nullptr) const;

private:
  struct Impl;
  explicit Program(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl;
};

} // namespace gemmc::emulator

#endif // GEMMC_EMULATOR_EMULATOR_H
