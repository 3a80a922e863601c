// The part of an element's coordinates that depends on the thread. See Layout.h.
#pragma once

#include "Site.h"

namespace gemmc {

/// The part of a coordinate that the thread of this warp and lane gets from `digits`.
Int getThreadPart(Site &site, ArrayRef<pipe::Digit> digits, Int warp, Int lane);

/// This thread's part along `dim`, less the digits that stay within a granule (see getGranule).
Int getThreadPart(Site &site, const pipe::Layout &layout, int64_t dim, int64_t granule = 1);

/// Whether this thread is the first of those that hold the same elements, which alone writes them.
Int holdsFirstCopy(Site &site, const pipe::Layout &layout);

/// Groups a layout's registers into runs of `width` neighbours along `dim`.
void forEachRun(
    const pipe::Layout &layout, int64_t dim, int64_t width,
    function_ref<void(ArrayRef<int64_t> registers, const pipe::Coordinates &first)> visit);

} // namespace gemmc
