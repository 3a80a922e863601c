// Evaluates the lengths of a workload's loops for given sizes of its arguments.
#pragma once

#include "gemmc/Model/Workload.h"

namespace gemmc::model {

/// The dimensions and scalar arguments on which the lengths depend.
SmallVector<Variable> findVariables(const Workload &workload);

} // namespace gemmc::model
