#include "gemmc/Runtime/Overlap.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>
#include <vector>

namespace gemmc::runtime {
namespace {

/// Beyond any real address, and small enough that sums of a few cannot overflow.
constexpr int64_t addressLimit = int64_t{1} << 60;
constexpr int searchBudget = 100000;

/// Asks whether `low <= sum of step[i] * x[i] <= high` for some `0 <= x[i] <= last[i]`.
class Search {
public:
  /// `lastOfStep` is ordered from the finest step up.
  explicit Search(const std::map<int64_t, int64_t> &lastOfStep) {
    int64_t reach = 0, divisor = 0;
    for (auto [step, last] : lastOfStep) {
      divisor = std::gcd(divisor, step);
      terms.push_back({step, last, reach, divisor});
      reach += step * last;
    }
  }

  bool mayReach(int64_t low, int64_t high) { return visit(terms.size(), low, high); }

private:
  struct Term {
    int64_t step;
    int64_t last;
    /// The most that the finer terms can add.
    int64_t finerReach;
    /// Divides every sum of this and the finer terms.
    int64_t divisor;
  };

  bool visit(size_t count, int64_t low, int64_t high) {
    if (high < 0)
      return false;
    if (low <= 0 || --budget < 0)
      return true;
    if (count == 0)
      return false;
    const Term &term = terms[count - 1];
    if (high - high % term.divisor < low)
      return false;
    int64_t first = std::max<int64_t>(0, (low - term.finerReach + term.step - 1) / term.step);
    for (int64_t x = first; x <= std::min(term.last, high / term.step); ++x)
      if (visit(count - 1, low - x * term.step, high - x * term.step))
        return true;
    return false;
  }

  std::vector<Term> terms;
  int budget = searchBudget;
};

} // namespace

std::optional<ByteRange> byteRange(const View &view) {
  if (std::find(view.sizes.begin(), view.sizes.end(), 0) != view.sizes.end())
    return ByteRange{};
  if (view.address < 0 || view.address > addressLimit)
    return std::nullopt;
  ByteRange range{view.address, view.address + view.elementBytes};
  for (size_t d = 0; d < view.sizes.size(); ++d) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(view.sizes[d] - 1, view.strides[d], &reach) ||
        __builtin_mul_overflow(reach, view.elementBytes, &reach) || reach < -range.begin ||
        reach > addressLimit - range.end)
      return std::nullopt;
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

bool mayOverlapItself(const View &view) {
  for (size_t d = 0; d < view.sizes.size(); ++d) {
    if (view.sizes[d] <= 1)
      continue;
    int64_t step = std::abs(view.strides[d]), finerReach = 0;
    for (size_t other = 0; other < view.sizes.size(); ++other)
      if (other != d && view.sizes[other] > 1 && std::abs(view.strides[other]) <= step)
        finerReach += (view.sizes[other] - 1) * std::abs(view.strides[other]);
    if (step <= finerReach)
      return true;
  }
  return false;
}

bool mayOverlap(const View &first, const View &second) {
  ByteRange up = byteRange(first).value_or(ByteRange{});
  ByteRange down = byteRange(second).value_or(ByteRange{});
  if (up.empty() || down.empty() || up.end <= down.begin || down.end <= up.begin)
    return false;
  // Count up from the first view's lowest byte and down from the second's highest. They meet if
  // their steps can add up to the distance, less what lies inside one element of each.
  std::map<int64_t, int64_t> lastOfStep;
  for (const View *view : {&first, &second})
    for (size_t d = 0; d < view->sizes.size(); ++d)
      if (view->sizes[d] > 1 && view->strides[d] != 0)
        lastOfStep[std::abs(view->strides[d]) * view->elementBytes] += view->sizes[d] - 1;
  int64_t distance = down.end - 1 - up.begin;
  return Search(lastOfStep)
      .mayReach(distance - (first.elementBytes - 1) - (second.elementBytes - 1), distance);
}

} // namespace gemmc::runtime
