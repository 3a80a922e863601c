// The memory layouts that version 1 of the DLPack protocol fixes, as far as gemmc reads them.
#ifndef GEMMC_PYTHON_NATIVE_DLPACK_H
#define GEMMC_PYTHON_NATIVE_DLPACK_H

#include <cstdint>

namespace gemmc::python::dlpack {

constexpr uint32_t majorVersion = 1;
constexpr uint64_t readOnlyFlag = 1;
constexpr int32_t cpu = 1, cuda = 2, pinnedHost = 3, managed = 13;

enum class TypeCode : uint8_t {
  Int = 0,
  UInt = 1,
  Float = 2,
  BFloat = 4,
  Complex = 5,
  Bool = 6,
  E4M3 = 10,
  E5M2 = 12,
  E8M0 = 14
};

/// A capsule named "dltensor" starts with this.
struct Tensor {
  char *data;
  int32_t deviceType;
  int32_t deviceId;
  int32_t rank;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  int64_t *sizes;
  /// Null means row-major.
  int64_t *strides;
  uint64_t byteOffset;
};

/// In a capsule named "dltensor_versioned".
struct VersionedTensor {
  uint32_t major, minor;
  void *manager;
  void *deleter;
  uint64_t flags;
  Tensor tensor;
};

/// In a type's `__dlpack_c_exchange_api__`, a capsule named "dlpack_exchange_api".
struct ExchangeApi {
  uint32_t major, minor;
  void *olderApi;
  void *allocate;
  void *exportOwned;
  void *importOwned;
  /// Describes an object without allocating. May be null. On failure, sets a Python exception.
  int (*borrow)(void *object, Tensor *tensor);
};

} // namespace gemmc::python::dlpack

#endif // GEMMC_PYTHON_NATIVE_DLPACK_H
