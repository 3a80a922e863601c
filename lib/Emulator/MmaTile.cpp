#include "MmaTile.h"

#include "TensorMap.h"

#include <cstring>

namespace gemmc::emulator {
namespace {

constexpr unsigned kChunkBytes = 16;

bool isWide(Format format) { return format == Format::F16 || format == Format::BF16; }

unsigned getBits(Format format) { return format == Format::F32 ? 32 : isWide(format) ? 16 : 8; }

/// The tensor core ignores the bits that TF32 lacks.
float truncateToTf32(uint32_t bits) { return toFloat(bits & 0xffffe000); }

std::vector<float> tabulate(Format format) {
  std::vector<float> values(isWide(format) ? 1 << 16 : 1 << 8);
  for (size_t bits = 0; bits < values.size(); ++bits)
    values[bits] = format == Format::None ? static_cast<float>(signExtend(bits, 8))
                                          : static_cast<float>(decodeFloat(bits, format));
  return values;
}

/// The value of every bit pattern of a format of up to 16 bits.
const float *getValues(Format format) {
  static const std::vector<float> kTables[] = {tabulate(Format::None), tabulate(Format::E4M3),
                                               tabulate(Format::E5M2), tabulate(Format::F16),
                                               tabulate(Format::BF16)};
  return format == Format::F32 ? nullptr : kTables[static_cast<int>(format)].data();
}

/// An operand is made of core matrices: eight rows of 16 bytes, which run along K if it is K-major
/// and along M or N if not.
class Descriptor {
public:
  explicit Descriptor(uint64_t bits)
      : start(lowBits(bits, 14) << 4), leading(lowBits(bits >> 16, 14) << 4),
        stride(lowBits(bits >> 32, 14) << 4), swizzle(bits >> 62 ? 256 >> (bits >> 62) : 0) {
    if (lowBits(bits >> 49, 3))
      fail({"invalid descriptor: the emulator does not model a base offset, as in ", hex(bits)});
  }

  /// Where chunk 0 or 1 of the 32 bytes of K lies for one index of M or N.
  uint32_t locateKMajor(uint32_t index, uint32_t chunk) const {
    uint32_t within = swizzle ? index % 8 * swizzle + chunk * kChunkBytes
                              : index % 8 * kChunkBytes + chunk * leading;
    return swizzleAddress(start + index / 8 * stride + within, swizzle);
  }

  /// Where a chunk of eight indices of M or N lies for one k.
  uint32_t locateMnMajor(uint32_t chunk, uint32_t k) const {
    if (!swizzle)
      return start + chunk * stride + k / 8 * leading + k % 8 * kChunkBytes;
    uint32_t byte = chunk * kChunkBytes;
    return swizzleAddress(start + byte / swizzle * leading + byte % swizzle + k / 8 * stride +
                              k % 8 * swizzle,
                          swizzle);
  }

private:
  uint32_t start;
  uint32_t leading;
  uint32_t stride;
  uint32_t swizzle;
};

template <typename Bits> void widen(const std::byte *chunk, const float *values, float *to) {
  std::array<Bits, kChunkBytes / sizeof(Bits)> elements;
  std::memcpy(elements.data(), chunk, kChunkBytes);
  for (Bits bits : elements)
    *to++ = sizeof(Bits) == 4 ? truncateToTf32(bits) : values[bits];
}

} // namespace

void MmaTile::read(MmaOperand operand, uint64_t bits, unsigned first, unsigned count, Line *lines) {
  Descriptor descriptor(bits);
  const float *values = getValues(operand.format);
  auto readChunk = [&](uint32_t offset) {
    return shared.access(offset, kChunkBytes, access, clock);
  };
  if (operand.isTransposed) {
    for (unsigned index = 0; index < count; index += 8) {
      for (unsigned k = 0; k < 16; ++k) {
        std::array<float, 8> across;
        widen<uint16_t>(readChunk(descriptor.locateMnMajor((first + index) / 8, k)), values,
                        across.data());
        for (unsigned element = 0; element < across.size(); ++element)
          lines[index + element][k] = across[element];
      }
    }
    return;
  }
  for (unsigned index = 0; index < count; ++index) {
    for (size_t half = 0; half < 2; ++half) {
      const std::byte *chunk = readChunk(descriptor.locateKMajor(first + index, half));
      if (operand.format == Format::F32)
        widen<uint32_t>(chunk, values, &lines[index][half * 4]);
      else if (isWide(operand.format))
        widen<uint16_t>(chunk, values, &lines[index][half * 8]);
      else
        widen<uint8_t>(chunk, values, &lines[index][half * 16]);
    }
  }
}

void MmaTile::readA(MmaOperand operand, uint64_t descriptor, unsigned firstRow) {
  read(operand, descriptor, firstRow, kRows, a.data());
}

void MmaTile::readB(MmaOperand operand, uint64_t descriptor, unsigned columns) {
  read(operand, descriptor, 0, columns, b.data());
}

void MmaTile::setWordOfA(Format format, unsigned row, unsigned word, uint32_t bits) {
  if (format == Format::F32) {
    a[row][word] = truncateToTf32(bits);
    return;
  }
  unsigned width = getBits(format);
  unsigned count = 32 / width;
  for (unsigned element = 0; element < count; ++element)
    a[row][word * count + element] = getValues(format)[lowBits(bits >> (element * width), width)];
}

void MmaTile::multiply(Format format, unsigned columns) {
  unsigned depth = kMaxDepth * 8 / getBits(format);
  // With the rows innermost, the sums of two columns fill the host's vector registers.
  std::array<std::array<float, kRows>, kMaxDepth> transposed;
  for (unsigned k = 0; k < depth; ++k)
    for (unsigned row = 0; row < kRows; ++row)
      transposed[k][row] = a[row][k];
  for (unsigned column = 0; column < columns; column += 2) {
    std::array<float, kRows> even{};
    std::array<float, kRows> odd{};
    for (unsigned k = 0; k < depth; ++k) {
      for (unsigned row = 0; row < kRows; ++row) {
        even[row] += transposed[k][row] * b[column][k];
        odd[row] += transposed[k][row] * b[column + 1][k];
      }
    }
    products[column] = even;
    products[column + 1] = odd;
  }
}

} // namespace gemmc::emulator
