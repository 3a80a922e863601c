// Combines the times of things that happen at once.
#pragma once

#include "gemmc/Model/Estimate.h"

#include <cmath>

namespace gemmc::model {

/// The norm of order 2^Doublings.
template <int Doublings, typename... Times> double overlap(Times... times) {
  auto raise = [](double time) {
    for (int step = 0; step < Doublings; ++step)
      time *= time;
    return time;
  };
  double sum = (raise(times) + ...);
  for (int step = 0; step < Doublings; ++step)
    sum = std::sqrt(sum);
  return sum;
}

inline Estimate longest(std::initializer_list<Estimate> parts) {
  return *llvm::max_element(
      parts, [](const Estimate &a, const Estimate &b) { return a.nanoseconds < b.nanoseconds; });
}

} // namespace gemmc::model
