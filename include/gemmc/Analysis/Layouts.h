// What operations do to the registers of tiles that have layouts.
#pragma once

#include "dialects/Pipe/Pipe.h"

namespace gemmc {

/// For an operation that Rearranges: the layout of its result, given that of its operands. Nothing
/// if it would move elements between threads, or if it is a broadcast, which could have several.
std::optional<pipe::Layout> getRearrangedLayout(Operation *op, const pipe::Layout &source);
/// The other way round.
std::optional<pipe::Layout> getSourceLayout(Operation *op, const pipe::Layout &result,
                                            unsigned operand = 0);

/// For an operation that Rearranges: where each register of its result is, among those of all its
/// operands in turn.
SmallVector<int64_t> getSourceRegisters(Operation *op);

/// How many neighbouring bytes of a tile a thread should hold. In a long row, more than an aligned
/// vector would only set a warp's lanes apart.
int64_t getRunBytes(Operation *op, const tile::Access &access);
inline constexpr int64_t kLongRow = 128;

/// For a tile that no MMA constrains: the longest vectors along `minor`, of at most `widest`
/// elements, that keep `threads` busy.
pipe::Layout getCoalescedLayout(ArrayRef<int64_t> shape, int64_t minor, int64_t widest,
                                int64_t threads);

/// The layout in which each element along `dim` is replaced by `count` in the same thread.
pipe::Layout splitElements(const pipe::Layout &layout, int64_t dim, int64_t count);
/// The other way round; nothing unless threads hold runs of `count`.
std::optional<pipe::Layout> joinElements(const pipe::Layout &layout, int64_t dim, int64_t count);

/// The layout of the words that an MMA with `packed` reads. The MMA must have a tiling.
pipe::Layout getFragmentLayout(pipe::MmaStartOp mma);
/// The layout that the source of `pack` needs to give words of this layout, with no shuffles.
pipe::Layout getPackedLayout(pipe::PackOp pack, const pipe::Layout &words);
/// Whether `pack` has an 8-bit source in an accumulator's layout, which shuffles can make words of.
bool packsByShuffles(pipe::PackOp pack);

/// A load with a `block` reads element (start + coordinate) / block, where `divisor` divides start.
/// Gives the granule to which the register's part of a coordinate along `dim` can be rounded down
/// with no change to that, so that the registers of one granule can share a load.
int64_t getGranule(const pipe::Layout &layout, int64_t dim, int64_t divisor, int64_t block);
/// Those of each dimension of a tile.load or a pipe.read; nothing for any other operation.
std::optional<pipe::Coordinates> getLoadGranules(Operation *op);

} // namespace gemmc
