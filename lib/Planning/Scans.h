// Writes running sums and histograms with the operations of one warp, and shared memory.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Brings a tile to another layout, through shared memory.
using Exchange = function_ref<Value(ImplicitLocOpBuilder &, Value, const pipe::Layout &)>;

/// Each takes an operation whose tiles have their layouts, and returns what replaces its result.
Value expandCumsum(tile::CumsumOp op, Exchange exchange);
Value expandHistogram(tile::HistogramOp op);

} // namespace gemmc
