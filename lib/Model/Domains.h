// The values that the search tries for each block size.
#pragma once

#include "gemmc/Model/Search.h"

namespace gemmc::model {

using Domain = SmallVector<int64_t, 16>;

/// With `modest`, only small powers of two: these are for where shared memory or registers are
/// short, and are slow otherwise.
SmallVector<Domain> getDomains(const Workload &workload, const SearchOptions &options, bool modest);

} // namespace gemmc::model
