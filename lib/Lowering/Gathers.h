// Single elements of tiles that have no layout: a producer's index tiles, and scalars.
#pragma once

#include "Site.h"

namespace gemmc {

/// The element of `value` at `place`, or `value` itself if it is a scalar.
Value computeAt(Site &site, Value value, ArrayRef<Int> place);

/// The element of a pipe.hold at `place`. It takes the whole warp.
Int fetchHeld(Site &site, pipe::HoldOp hold, ArrayRef<Int> place);

/// In the view, of the tile's element at `place`, where the access's indices are `starts`.
SmallVector<Int> getCoordinatesAt(const tile::Access &access, ArrayRef<Int> starts,
                                  ArrayRef<Int> place);
SmallVector<Int> getCoordinatesAt(Site &site, const tile::Access &access, ArrayRef<Int> place);

Value loadElement(Site &site, const tile::Access &access, ArrayRef<Int> place);

} // namespace gemmc
