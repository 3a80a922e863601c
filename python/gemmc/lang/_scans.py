"""Running sums and histograms."""

from __future__ import annotations

from typing import Any

from . import _arithmetic, _padding, _shapes, _trace
from ._dtypes import f32, i32
from ._tile import Tile, emit, type_text


def cumsum(tile: Tile, axis: Any) -> Tile:
    dtype = _arithmetic.common_dtype([tile])
    if dtype not in (f32, i32) or not tile.shape:
        raise _trace.error(f"`cumsum` takes a tile of floats or i32, not {tile!r}")
    if axis is None and len(tile.shape) > 1:
        raise _trace.error(f"`cumsum` of {tile!r} needs an `axis`: a dimension or a block")
    dim = _shapes.dimension(tile, 0 if axis is None else axis)
    tile = _arithmetic.convert(tile, dtype)
    # Padding lies after the real elements and so joins no sum of theirs, unless its place is lost.
    lost = [edge for edge in tile._edges if edge.lost and edge.steps[dim]]
    tile = _shapes.fill_padding(tile, lost, 0)
    text = f"tile.cumsum {tile._ssa} dim {dim} : {tile._type}"
    return emit(text, dtype, tile.shape, tile._axes, _padding.computed(tile._edges))


def histogram(values: Any, bins: Any, *, where: Any = None) -> Tile:
    """How many of a tile's integers are 0, 1, ..., `bins` - 1, as an i32 vector.

    Other values are not counted, nor is padding, nor any element for which `where` is false. The
    counts are built in shared memory.
    """
    tile, size = _arithmetic.operand(values), _shapes.positive(bins, "the number of bins")
    if _arithmetic.common_dtype([tile]) is not i32 or not tile.shape:
        raise _trace.error(f"`histogram` takes a tile of i32, not {tile!r}; convert it with `.to`")
    shape, tile = tile.shape, _arithmetic.convert(tile, i32)
    if where is not None:
        tile = _arithmetic.where(where, tile, -1)
        if tile.shape != shape:
            raise _trace.error(f"`where` must broadcast to the tile's shape, {list(shape)}")
    edges = [edge for edge in tile._edges if where is None or not edge.lost]
    tile = _shapes.fill_padding(tile, edges, -1)
    text = f"tile.histogram {tile._ssa} : {tile._type} -> {type_text(i32, (size,))}"
    return emit(text, i32, (size,))
