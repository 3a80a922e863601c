#include "TensorMap.h"

#include <algorithm>
#include <cstring>

namespace gemmc::emulator {
namespace {

static_assert(sizeof(TensorMap) <= sizeof(TensorMapBytes));

bool isOneOf(uint32_t value, std::initializer_list<uint32_t> values) {
  return std::find(values.begin(), values.end(), value) != values.end();
}

Error checkSpec(const TensorMapSpec &spec) {
  using Element = TensorMapSpec::Element;
  size_t rank = spec.sizes.size();
  if (rank < 1 || rank > TensorMap::kMaxRank)
    return concat({"its rank, ", rank, ", is not between 1 and 5"});
  if (spec.box.size() != rank || spec.strides.size() + 1 != rank)
    return "it needs a box extent for each dimension, and a stride for each but the innermost";
  if (!isOneOf(spec.elementBytes, {1, 2, 4, 8}) ||
      (spec.element == Element::Signed && spec.elementBytes < 4) ||
      (spec.element == Element::Float && spec.elementBytes < 2) ||
      (spec.element == Element::BFloat && spec.elementBytes != 2))
    return concat({"there is no such element type of ", spec.elementBytes, " bytes"});
  if (!spec.address || reinterpret_cast<uintptr_t>(spec.address) % 16)
    return "its address is null or not a multiple of 16";
  for (uint64_t size : spec.sizes)
    if (size < 1 || size > uint64_t{1} << 32)
      return concat({"a size of ", size, " is not between 1 and 2^32"});
  for (uint64_t stride : spec.strides)
    if (stride % 16 || stride >> 40)
      return concat({"a stride of ", stride, " bytes is not a multiple of 16 below 2^40"});
  for (uint32_t extent : spec.box)
    if (extent < 1 || extent > 256)
      return concat({"a box extent of ", extent, " is not between 1 and 256"});
  uint32_t rowBytes = spec.box[0] * spec.elementBytes;
  if (rowBytes % 16)
    return concat({"the box's rows have ", rowBytes, " bytes, which is not a multiple of 16"});
  if (!isOneOf(spec.swizzle, {0, 32, 64, 128}))
    return concat({"a swizzle of ", spec.swizzle, " bytes is not 0, 32, 64 or 128"});
  if (spec.swizzle && rowBytes > spec.swizzle)
    return concat(
        {"the box's rows have ", rowBytes, " bytes, more than the swizzle's ", spec.swizzle});
  if (!isOneOf(spec.l2Promotion, {0, 64, 128, 256}))
    return concat({"an L2 promotion of ", spec.l2Promotion, " bytes is not 0, 64, 128 or 256"});
  return std::nullopt;
}

} // namespace

Error encodeTensorMap(const TensorMapSpec &spec, TensorMapBytes &encoded) {
  if (Error error = checkSpec(spec))
    return "invalid tensor map: " + *error;
  TensorMap map;
  map.address = reinterpret_cast<uintptr_t>(spec.address);
  map.rank = spec.sizes.size();
  map.elementBytes = spec.elementBytes;
  map.element = spec.element;
  map.swizzle = spec.swizzle;
  for (unsigned axis = 0; axis < map.rank; ++axis) {
    map.sizes[axis] = spec.sizes[axis];
    map.strides[axis] = axis ? spec.strides[axis - 1] : spec.elementBytes;
    map.box[axis] = spec.box[axis];
  }
  encoded = {};
  std::memcpy(encoded.data(), &map, sizeof map);
  return std::nullopt;
}

TensorMap TensorMap::read(const std::byte *bytes) {
  TensorMap map;
  std::memcpy(&map, bytes, sizeof map);
  if (map.magic != kMagic || map.rank > kMaxRank || !map.getBoxBytes())
    fail({"invalid copy: its operand is not a tensor map"});
  return map;
}

uint64_t TensorMap::getBoxBytes() const {
  uint64_t bytes = elementBytes;
  for (unsigned axis = 0; axis < rank; ++axis)
    bytes *= box[axis];
  return bytes;
}

Type TensorMap::getElementType() const {
  using Element = TensorMapSpec::Element;
  Type type{static_cast<uint8_t>(elementBytes * 8), element == Element::Signed};
  if (element == Element::BFloat)
    type.format = Format::BF16;
  else if (element == Element::Float)
    type.format = elementBytes == 2 ? Format::F16 : elementBytes == 4 ? Format::F32 : Format::F64;
  return type;
}

std::vector<BoxRow> TensorMap::getRows(const std::array<int32_t, kMaxRank> &start) const {
  int64_t first = std::max(start[0], 0);
  int64_t last = std::min(int64_t{start[0]} + box[0], static_cast<int64_t>(sizes[0]));
  std::vector<BoxRow> rows(getBoxBytes() / getRowBytes());
  for (size_t row = 0; first < last && row < rows.size(); ++row) {
    uint64_t global = address + first * elementBytes;
    bool isInside = true;
    for (size_t axis = 1, rest = row; axis < rank; rest /= box[axis++]) {
      uint64_t index = int64_t{start[axis]} + rest % box[axis];
      isInside &= index < sizes[axis];
      global += index * strides[axis];
    }
    if (isInside)
      rows[row] = {global, static_cast<uint32_t>((first - start[0]) * elementBytes),
                   static_cast<uint32_t>((last - first) * elementBytes)};
  }
  return rows;
}

} // namespace gemmc::emulator
