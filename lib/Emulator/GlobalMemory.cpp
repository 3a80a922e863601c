#include "GlobalMemory.h"

#include "Support.h"

#include <algorithm>

namespace gemmc::emulator {

GlobalMemory::GlobalMemory(const std::vector<Region> &regions)
    : firstRegion(regions.data()), written(regions.size()) {
  for (const Region &region : regions) {
    if (region.sizes.size() != region.strides.size())
      fail({"invalid launch: `", region.name, "` needs as many strides as sizes"});
    if (std::all_of(region.sizes.begin(), region.sizes.end(), [](int64_t n) { return n > 0; }))
      views.push_back(makeView(region));
  }
}

GlobalMemory::View GlobalMemory::makeView(const Region &region) {
  View view{&region, reinterpret_cast<uint64_t>(region.address), region.elementBytes,
            region.elementBytes};
  std::vector<std::pair<uint64_t, uint64_t>> stridesAndSizes;
  for (size_t axis = 0; axis < region.sizes.size(); ++axis) {
    uint64_t size = region.sizes[axis];
    uint64_t stride = std::abs(region.strides[axis]) * static_cast<uint64_t>(region.elementBytes);
    if (region.strides[axis] < 0)
      view.begin -= (size - 1) * stride;
    if (size > 1 && stride)
      stridesAndSizes.emplace_back(stride, size);
  }
  std::sort(stridesAndSizes.begin(), stridesAndSizes.end());
  for (auto [stride, size] : stridesAndSizes) {
    if (view.dimensions.empty() && stride <= view.runBytes)
      view.runBytes += (size - 1) * stride;
    else
      view.dimensions.push_back({size, stride, view.span});
    view.span += (size - 1) * stride;
  }
  return view;
}

uint64_t GlobalMemory::View::getRunFrom(uint64_t offset, size_t depth) const {
  if (depth == 0)
    return offset < runBytes ? runBytes - offset : 0;
  // Dimensions may interleave, so more than one index can hold the offset.
  const Dimension &outer = dimensions[depth - 1];
  for (uint64_t count = std::min(outer.size, offset / outer.stride + 1); count; --count) {
    uint64_t inner = offset - (count - 1) * outer.stride;
    if (inner >= outer.innerSpan)
      break;
    if (uint64_t run = getRunFrom(inner, depth - 1))
      return run;
  }
  return 0;
}

uint64_t GlobalMemory::View::getRunAt(uint64_t address) const {
  return address - begin < span ? getRunFrom(address - begin, dimensions.size()) : 0;
}

void GlobalMemory::check(uint64_t address, uint64_t bytes, Need need) {
  uint64_t covered = 0;
  while (covered < bytes) {
    uint64_t longest = 0;
    for (const View &view : views)
      if (need == Need::Read ||
          (need == Need::Write ? view.region->writable : view.region->constant))
        longest = std::max(longest, view.getRunAt(address + covered));
    if (!longest)
      report(address + covered, need);
    for (const View &view : views)
      if (need == Need::Write && view.getRunAt(address + covered))
        written[view.region - firstRegion] = true;
    covered += longest;
  }
  lastRuns[static_cast<unsigned>(need)] = {address, address + covered};
}

void GlobalMemory::report(uint64_t address, Need need) const {
  std::string place = describe(address);
  if (std::none_of(views.begin(), views.end(), [&](const View &v) { return v.getRunAt(address); }))
    fail({"out of bounds: a global ", need == Need::Write ? "write" : "read", " of ", place});
  if (need == Need::Write)
    fail({"out of bounds: a write of ", place, ", which is read-only"});
  if (need == Need::EarlyRead)
    fail({"early access: ", place,
          " is read before griddepcontrol.wait, but is not declared constant"});
  fail({"early access: ", place,
        " is read through ld.global.nc under dependent launch, but is not declared constant"});
}

std::string GlobalMemory::describe(uint64_t address) const {
  constexpr uint64_t kNear = 1 << 24;
  const View *nearest = nullptr;
  uint64_t least = kNear;
  for (const View &view : views) {
    if (view.getRunAt(address))
      return concat({"byte ", address - view.begin, " of `", view.region->name, "`"});
    uint64_t last = view.begin + view.span - 1;
    uint64_t distance =
        address < view.begin ? view.begin - address : address - std::min(address, last);
    if (distance < least) {
      least = distance;
      nearest = &view;
    }
  }
  if (!nearest)
    return concat({"address ", hex(address), ", which is near no operand"});
  const char *where = least == 0                 ? "between the elements of"
                      : address < nearest->begin ? "before the start of"
                                                 : "past the end of";
  return concat({"byte ", address - nearest->begin, ", ", where, " `", nearest->region->name, "`"});
}

void GlobalMemory::checkNear(uint64_t address, uint64_t bytes) const {
  if (std::none_of(views.begin(), views.end(), [&](const View &view) {
        return address + bytes > view.begin && address < view.begin + view.span;
      }))
    report(address, Need::Read);
}

bool GlobalMemory::mayBeWritten(uint64_t address) const {
  return std::any_of(views.begin(), views.end(), [&](const View &view) {
    return address - view.begin < view.span && view.region->writable;
  });
}

uint64_t GlobalMemory::getWritableBytes() const {
  uint64_t total = 0;
  for (const View &view : views)
    total += view.region->writable ? view.span : 0;
  return total;
}

} // namespace gemmc::emulator
