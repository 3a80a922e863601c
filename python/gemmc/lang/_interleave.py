"""Reorders K so that a thread's part of a 4-bit operand is whole words of it.

Four threads share each row of wgmma's register operand. Of 32 elements of K, thread 1 needs

    at 8 bits     4 5 6 7   20 21 22 23
    at 16 bits    2 3   10 11   18 19   26 27

which are a few bits of several words. A dot's terms may come in any order, so if both operands are
reordered alike, it can instead take elements 8 to 15: one word, which ldmatrix delivers.
"""

from __future__ import annotations

import math
from typing import Any

from . import _arithmetic, _shapes, _trace
from ._blocks import Block
from ._dtypes import as_dtype
from ._padding import Edge, Edges
from ._scaled import ScaledTile
from ._tile import Tile

_RUN = 32
# By the bytes of the multiplied type: the digits of a position in a run, and their new order. At
# 16 bits a register gets codes that lie 16 bits apart, so that one mask picks both.
_ORDERS = {1: ((4, 2, 4), (1, 0, 2)), 2: ((4, 2, 4), (2, 0, 1))}


def _keeps_its_place(edge: Edge, dim: int) -> bool:
    """Whether each run is all real or all padding."""
    cut = edge.cut
    if not edge.steps[dim]:
        return True
    if not isinstance(cut, Block) or edge.steps != tuple(d == dim for d in range(len(edge.steps))):
        return False
    ends = map(_arithmetic.multiple_of, (cut.stop, cut._origin))
    return math.gcd(*ends, cut.size, edge.offset) % _RUN == 0


def _reordered(tile: Tile, dim: int, itemsize: int) -> Tile:
    digits, order = _ORDERS[itemsize]
    shape = (*tile.shape[:dim], tile.shape[dim] // _RUN, *digits, *tile.shape[dim + 1 :])
    dims = list(range(len(shape)))
    dims[dim + 1 : dim + 4] = (dim + 1 + digit for digit in order)
    runs = _shapes.reshape(_shapes.relabelled(tile, (None,) * len(tile.shape), ()), shape)
    result = _shapes.reshape(_shapes.transpose(runs, dims), tile.shape)
    edges = tuple(e if _keeps_its_place(e, dim) else e.forgotten() for e in tile._edges)
    return _shapes.relabelled(result, tile._axes, edges)


class _InterleavedTile(ScaledTile):
    def __init__(self, source: ScaledTile, dim: int, itemsize: int) -> None:
        super().__init__(_reordered(source._values, dim, itemsize), source._scale_dtype)
        self._source, self._dim, self._itemsize = source, dim, itemsize
        self._has_zeros = source._has_zeros

    @property
    def T(self) -> ScaledTile:
        return _InterleavedTile(self._source.T, len(self.shape) - 1 - self._dim, self._itemsize)

    def _moved(self, tile: Tile) -> Tile:
        is_shared = tile.shape[self._dim] < self.shape[self._dim]
        return tile if is_shared else _reordered(tile, self._dim, self._itemsize)

    def _centred(self) -> Tile:
        return self._moved(self._source._centred())

    def _element_scales(self) -> Tile:
        return self._moved(self._source._element_scales())

    def _piece(self) -> int:
        piece = self._source._piece()
        return piece if self._dim == 0 or piece % _RUN == 0 else 1

    def _scales(self, piece: int, depth_edges: Edges) -> Tile:
        return self._moved(self._source._scales(piece, depth_edges))


def interleave(tile: Any, dtype: Any) -> Any:
    """`tile`, plain or scaled, with each 32 along its last dimension reordered.

    In that order a 4-bit operand is unpacked fastest to `dtype`, the 8-bit or 16-bit type that the
    dot multiplies in. A dot is unchanged if both its operands are reordered along K, so an earlier
    stage should store the other operand that way.

    K must be a multiple of 32, or some elements would be moved past the end of a tensor.
    """
    tile = tile if isinstance(tile, ScaledTile) else _arithmetic.operand(tile)
    element = as_dtype(dtype)
    if element._bits not in (8, 16):
        raise _trace.error(f"`interleave` is for a dot in a type of 8 or 16 bits, not in {element}")
    if not tile.shape or tile.shape[-1] % _RUN:
        raise _trace.error(f"`interleave` needs a last dimension of whole 32s, not {tile!r}")
    reorder = _InterleavedTile if isinstance(tile, ScaledTile) else _reordered
    return reorder(tile, len(tile.shape) - 1, element.itemsize)
