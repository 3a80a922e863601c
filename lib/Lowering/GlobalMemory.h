// Addresses in views, for the patterns whose threads load and store them.
#pragma once

#include "Site.h"

namespace gemmc {

/// An address in a view, and whether it lies inside.
struct GlobalPlace {
  Int address, inside;
};

Int getSize(Site &site, Value view, int64_t dim);

/// Of the element at `starts`, plus any `offsets`.
GlobalPlace locate(Site &site, const tile::Access &access, ArrayRef<Int> starts,
                   ArrayRef<int64_t> offsets = {});

/// Visits each run of a tile's registers that one instruction can move. Runs at one address get one
/// place. With `isInside`, the tile is known to end before its view does along its rows.
void forEachGlobalRun(Site &site, const tile::Access &access, const pipe::Layout &layout,
                      function_ref<void(ArrayRef<int64_t> registers, const GlobalPlace &)> visit,
                      bool isInside = false);

/// Emits `body` for the threads that write `store`'s tile: one for each element, and only if the
/// store's condition holds.
void whenStoring(Site &site, tile::StoreOpInterface store, function_ref<void()> body);

} // namespace gemmc
