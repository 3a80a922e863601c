// Decides whether strided views share memory.
#ifndef GEMMC_RUNTIME_OVERLAP_H
#define GEMMC_RUNTIME_OVERLAP_H

#include <cstdint>
#include <optional>
#include <span>

namespace gemmc::runtime {

struct View {
  int64_t address;
  int64_t elementBytes;
  std::span<const int64_t> sizes;
  /// In elements, of either sign.
  std::span<const int64_t> strides;
};

/// From a view's lowest byte to just past its highest.
struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;
  bool empty() const { return begin == end; }
};

/// Nothing if the view leaves the address space. The other functions need views that do not.
std::optional<ByteRange> byteRange(const View &view);

/// False if each dimension steps past all the finer ones, as in any slice of a dense array.
bool mayOverlapItself(const View &view);

/// Exact, so that the column halves of a matrix count as apart; true if a bounded search cannot
/// tell.
bool mayOverlap(const View &first, const View &second);

} // namespace gemmc::runtime

#endif // GEMMC_RUNTIME_OVERLAP_H
