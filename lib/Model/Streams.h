// The model of a kernel with no dots, which only streams memory through its threads.
#pragma once

#include "gemmc/Model/Estimate.h"

namespace gemmc::model {

/// What one iteration of each of the workload's bodies asks of a CTA of this many threads.
SmallVector<Demand::Stream, 3> measureStreams(const Workload &workload, const Sizes &sizes,
                                              int64_t threads);

/// `memory` is the time that the launch's bytes take at the card's best rate.
Estimate estimateStreams(const tile::Schedule &schedule, const Demand &demand, const Launch &launch,
                         double memory, const Coefficients &c);

} // namespace gemmc::model
