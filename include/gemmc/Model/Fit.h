// Fits the cost model's coefficients to measured times.
#pragma once

#include "gemmc/Model/Estimate.h"

namespace gemmc::model {

struct Trial {
  tile::Schedule schedule;
  Demand demand;
  Launch launch;
  Gpu gpu;
  double nanoseconds;
};

/// Ways of doing the same work, of which the search would pick one.
using Contest = std::vector<Trial>;

/// Stays near `start` in whatever the trials do not settle.
Coefficients fit(ArrayRef<Contest> contests, const Coefficients &start);

} // namespace gemmc::model
