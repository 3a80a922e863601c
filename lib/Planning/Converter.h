// The converter's part of a kernel that is still one sequential program. Conversions.h says what a
// converter is.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// Its numbers among the producers and among the consumers of rings.
inline constexpr int64_t kConverterFills = 4, kConverterReads = 3;

/// Whether `load` is for a pipe.convert, before rings are formed.
bool feedsConverter(tile::LoadOp load);

/// Whether `op` is the converter's wait, read or release of a slot that producers have filled.
bool readsForConverter(Operation *op);

/// Whether `op` steps a ring or moves a tile, and a role other than the consumer will run it.
inline bool feedsConsumer(Operation *op) {
  return op->hasTrait<pipe::InProducer>() || readsForConverter(op);
}

/// The operations that make the converter's tiles, which have no layouts until they are cut.
DenseSet<Operation *> findUncutConversions(Operation *root);

/// The dimension of `matrix` that is contiguous where its largest source lies, and the bytes of
/// that source's elements.
std::pair<int64_t, int64_t> findSourceOrder(Value matrix);

} // namespace gemmc
