// What the compiler knows about each GPU.
#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"

#include <optional>
#include <string>

namespace gemmc {

struct Target {
  llvm::StringRef name;
  int64_t sms;
  /// Multiply-adds of one-byte elements that one SM does in a nanosecond, by its data sheet.
  double productsPerNs = 7500;
  /// The best rate from memory: measured on the H100 and H200, and scaled from the others' data
  /// sheets.
  double bytesPerNs = 3150;
  int64_t l2Bytes = 50 << 20;
  int64_t sharedMemoryPerSm = 233472;
  /// What the driver keeps for itself out of each CTA's share.
  int64_t reservedSharedMemory = 1024;
  int64_t registersPerSm = 65536;
  int64_t threadsPerSm = 2048;

  static llvm::ArrayRef<Target> all();
  static std::optional<Target> find(llvm::StringRef name);
  static std::string listNames();

  /// The most shared memory that each of `ctas` resident CTAs can have.
  int64_t getSharedMemoryLimit(int64_t ctas) const;
  /// The most registers that each thread can have with `warps` warps resident.
  int64_t getRegisterLimit(int64_t warps) const;
};

} // namespace gemmc
