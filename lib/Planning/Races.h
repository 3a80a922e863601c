// Refuses the uses of global memory that have no defined result.
//
// Within an item of work, a load may not follow a store that it could overlap: producers and the
// other CTAs of a cluster load at times of their own, so no barrier could order them. It may come
// before a store of the same elements, which is an update in place.
//
// Between items nothing has an order. A race is refused where it can be proved, and draws a warning
// where it needs only that an axis have a second item. The emulator reports the rest.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

LogicalResult checkRaces(func::FuncOp kernel);

} // namespace gemmc
