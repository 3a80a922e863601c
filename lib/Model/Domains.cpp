#include "Domains.h"

using namespace gemmc;
using namespace gemmc::model;

/// Beyond this many combinations of sizes, the longest domains are thinned out.
static constexpr double kMostCombinations = 1500;
/// One row of a swizzled tile, which is what a step along K should fill.
static constexpr int64_t kRowBytes = 128;

namespace {
/// What the dots make of a block size.
struct Role {
  /// The size at which a dot's side is 1 long; 0 if it is no side.
  int64_t sideUnit = 0;
  /// The size at which a dot's depth fills one row; 0 if it is no depth.
  int64_t row = 0;
  bool hasFineScales = false;
  /// Whether each multiple of `row` adds the same partial sums in the same order.
  bool keepsOrder = true;
};
} // namespace

static Role getRole(const Workload &workload, int size) {
  Role role;
  for (const Body &body : workload.bodies)
    for (const Dot &dot : body.dots) {
      for (const Extent &side : dot.sides)
        if (side.size == size)
          role.sideUnit = std::max<int64_t>(side.probe / side.written, 1);
      if (dot.depth.size != size)
        continue;
      // An iteration may hand its block to several dots in parts, but it is loaded whole.
      role.row = std::max(role.row, dot.isPacked ? 2 * kRowBytes : kRowBytes / dot.elementBytes);
      role.hasFineScales |= dot.isPacked;
      role.hasFineScales |= dot.scaleDepth > 0 && dot.scaleDepth * dot.elementBytes < kRowBytes;
      role.keepsOrder &= body.dots.size() <= body.carried.size() &&
                         (!dot.isScaled || (dot.scaleDepth > 0 && role.row % dot.scaleDepth == 0));
    }
  return role;
}

static Domain getUsualValues(const Role &role, bool modest, bool batchInvariant) {
  if (role.row > 0 && role.sideUnit > 0)
    return modest ? Domain{16, 32} : Domain{64, 96, 128, 192, 256};
  if (role.row > 0 && modest)
    return {role.row / 4, role.row / 2};
  if (role.row > 0 && batchInvariant)
    return role.keepsOrder ? Domain{role.row, 2 * role.row} : Domain{role.row};
  if (role.row > 0)
    return {role.hasFineScales ? role.row / 2 : role.row, role.row, 2 * role.row};
  if (role.sideUnit > 0)
    return modest ? Domain{8, 16, 32, 64, 128}
                  : Domain{8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256};
  Domain powers;
  for (int64_t value = 1; value <= (modest ? 128 : 8192); value *= 2)
    powers.push_back(value);
  return powers;
}

/// The length of the longest loop over this size's blocks, if no call can change it.
static std::optional<int64_t> getStaticLength(const Workload &workload, int size) {
  SmallVector<Length> lengths;
  for (const Axis &axis : workload.axes)
    lengths.push_back(axis.length);
  for (const Body &body : workload.bodies)
    lengths.push_back(body.length);
  int64_t longest = 0;
  for (const Length &length : lengths) {
    if (length.size != size)
      continue;
    std::optional<int64_t> elements = getConstantIntValue(length.elements);
    if (!elements)
      return std::nullopt;
    longest = std::max(longest, *elements * length.factor);
  }
  return longest;
}

static Domain getDomain(const Workload &workload, int index, const SearchOptions &options,
                        bool modest) {
  const BlockSize &size = workload.sizes[index];
  if (!size.isOpen)
    return {size.probe};
  if (!size.among.empty())
    return Domain(llvm::make_filter_range(
        size.among, [&](int64_t value) { return value % size.multipleOf == 0; }));
  Role role = getRole(workload, index);
  Domain values = getUsualValues(role, modest, options.batchInvariant);
  for (int64_t &value : values)
    value = int64_t(llvm::alignTo(value * std::max<int64_t>(role.sideUnit, 1), size.multipleOf));
  values.erase(llvm::unique(values), values.end());
  // Of the sizes that cover the whole loop, only the least is of use, and the least that can be
  // wgmma's rows.
  if (std::optional<int64_t> length = getStaticLength(workload, index)) {
    const int64_t *covering = llvm::lower_bound(values, *length);
    int64_t least = covering == values.end() ? values.back() : *covering;
    llvm::erase_if(values, [&](int64_t value) {
      return value > least && (role.sideUnit == 0 || value != int64_t(llvm::alignTo(least, 64)));
    });
  }
  return values;
}

SmallVector<Domain> model::getDomains(const Workload &workload, const SearchOptions &options,
                                      bool modest) {
  SmallVector<Domain> domains;
  for (size_t index = 0; index < workload.sizes.size(); ++index)
    domains.push_back(getDomain(workload, int(index), options, modest));
  auto countCombinations = [&] {
    double count = 1;
    for (const Domain &domain : domains)
      count *= double(domain.size());
    return count;
  };
  while (countCombinations() > kMostCombinations) {
    Domain &longest = *llvm::max_element(
        domains, [](const Domain &a, const Domain &b) { return a.size() < b.size(); });
    Domain powers(llvm::make_filter_range(longest, llvm::isPowerOf2_64));
    // Once only powers of two are left, the value furthest from 128 goes.
    if (!powers.empty() && powers.size() < longest.size())
      longest = powers;
    else
      longest.erase(longest.front() * longest.back() < 128 * 128 ? longest.begin()
                                                                 : longest.end() - 1);
  }
  return domains;
}
