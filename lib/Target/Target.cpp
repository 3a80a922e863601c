#include "gemmc/Target/Target.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/MathExtras.h"

using namespace gemmc;

llvm::ArrayRef<Target> Target::all() {
  static const Target targets[] = {{"h100", 132},
                                   {"h100-pcie", 114, 6640, 1800},
                                   {"h200", 132, 7500, 4350},
                                   {"h800", 132},
                                   {"h20", 78, 1900, 3600}};
  return targets;
}

std::optional<Target> Target::find(llvm::StringRef name) {
  for (const Target &target : all())
    if (target.name == name)
      return target;
  return std::nullopt;
}

std::string Target::listNames() {
  return llvm::join(llvm::map_range(all(), [](const Target &each) { return each.name; }), ", ");
}

int64_t Target::getSharedMemoryLimit(int64_t ctas) const {
  constexpr int64_t granule = 128;
  return sharedMemoryPerSm / ctas / granule * granule - reservedSharedMemory;
}

int64_t Target::getRegisterLimit(int64_t warps) const {
  // Each of an SM's four schedulers has a quarter of the registers, and hands them out in eights.
  int64_t perScheduler = llvm::divideCeil(warps, 4);
  return std::min<int64_t>(registersPerSm / 4 / perScheduler / 32 / 8 * 8, 255);
}
