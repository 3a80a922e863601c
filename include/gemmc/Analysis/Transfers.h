// What TMA and vector instructions can do with an access.
#pragma once

#include "dialects/Pipe/Pipe.h"

#include "llvm/Support/Error.h"

namespace gemmc {

/// The arguments of a pipe.tensor_map.
struct TensorMapPlan {
  SmallVector<int64_t> order;
  SmallVector<int64_t> box;
};

/// The largest boxes in which `ctas` CTAs can each copy an equal part of `buffer`. The error says,
/// in the user's terms, why TMA cannot.
llvm::Expected<TensorMapPlan> planTensorMap(const tile::Access &access, pipe::BufferType buffer,
                                            int64_t ctas, bool isStore);

/// One TMA copy.
struct Box {
  /// From the access's indices, along each dimension of the view.
  SmallVector<int64_t> viewOffsets;
  int64_t bufferOffset;
};

/// The copies that cover a buffer, for each of the CTAs that share them; nothing if they cannot
/// share them equally.
SmallVector<SmallVector<Box>> getBoxes(const tile::Access &access, pipe::BufferType buffer,
                                       pipe::TensorMapOp map, int64_t ctas);

/// The most elements along `tileDim`, up to 16 bytes, that one aligned instruction can move. Unless
/// `mayStraddle`, no vector lies partly outside the view.
int64_t getVectorWidth(const tile::Access &access, int64_t tileDim, bool mayStraddle = false);

/// Where rows may end anywhere, no vector is safe. But only the last tile of a row meets its end,
/// so the others can branch to a copy of the access that has vectors. Their width for `op`, whose
/// threads hold runs of `run` elements; nothing if there is no such copy.
std::optional<int64_t> getInnerTileWidth(tile::ViewAccessOpInterface op, int64_t run);

/// The vector of a cp_async or staged copy, in elements.
int64_t getCopyVectorWidth(const tile::Access &access, pipe::BufferType buffer,
                           tile::Transfer transfer);

/// Whether a thread may load an element of `view` that another stores from a tile of this layout.
bool isReadByOtherThreads(Value view, const pipe::Layout &stored, int64_t threads);

/// The elements that one prefetch instruction brings into L2.
int64_t getPrefetchWidth(const tile::Access &access, pipe::BufferType buffer);

} // namespace gemmc
