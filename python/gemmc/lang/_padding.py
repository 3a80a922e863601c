"""Follows the padding of ragged tiles through a kernel, so that authors write no masks.

The last block of an axis may reach past the axis's end. What a tile holds there is padding: zero
when loaded from outside a tensor, and anything once computed on. Each tile carries an `Edge` for
every such block. Only operations through which padding could reach a real element look at them:
reductions, the K side of a dot, scatters, and updates of a variable.

For a block `m` with 5 real rows of 16:

    tile                     steps     offset    element `e` is real if
    x[m, :]                  (1, 0)    0         e[0] < 5
    x[m, :][8:]              (1, 0)    8         8 + e[0] < 5
    x[m, :][8]               (0,)      8         8 < 5, so the whole row is padding
    x[m, 0].reshape(4, 4)    (4, 1)    0         4 * e[0] + e[1] < 5
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ._blocks import Block
    from ._limits import Limit

Steps = tuple[int, ...]


class Edge(NamedTuple):
    """Element `e` is real if `offset + sum(steps[d] * e[d])` is below the length of `cut`."""

    cut: Block | Limit
    steps: Steps
    offset: int = 0
    zero: bool = False
    """Whether the padding is known to hold zeros."""
    lost: bool = False
    """Whether the formula no longer holds. `steps` then only marks the dimensions affected."""
    run: int = 0
    """If a merge lost it, the formula still holds for `e[d] // run`, and a split can restore it."""

    @property
    def is_whole(self) -> bool:
        """Whether the tile is all real or all padding."""
        return not any(self.steps)

    def forgotten(self) -> Edge:
        """The edge with its place lost for good."""
        return self._replace(lost=True, run=0)

    def without(self, dims: Iterable[int]) -> Edge:
        """The edge of the tile's first slice along each of `dims`."""
        gone = set(dims)
        return self._replace(steps=tuple(0 if d in gone else s for d, s in enumerate(self.steps)))


Edges = tuple[Edge, ...]


def unit_steps(dim: int, rank: int) -> Steps:
    return tuple(int(d == dim) for d in range(rank))


def merged(edges: Iterable[Edge]) -> Edges:
    return tuple(dict.fromkeys(edges))


def computed(edges: Iterable[Edge]) -> Edges:
    return merged(edge._replace(zero=False) if edge.zero else edge for edge in edges)


def moved(edges: Iterable[Edge], sources: Sequence[int | None]) -> Edges:
    """The edges of a tile whose dimension `d` was dimension `sources[d]`, or is new."""
    return merged(
        edge._replace(steps=tuple(0 if d is None else edge.steps[d] for d in sources))
        for edge in edges
    )


def reduced(edges: Edges, dims: Sequence[int]) -> Edges:
    """The edges that are left once `dims` are reduced, with their padding left out."""
    return computed(
        edge.without(dims)
        for edge in edges
        if not edge.without(dims).is_whole or (edge.is_whole and len(dims) < len(edge.steps))
    )


def sliced(edges: Edges, dim: int, start: int, size: int) -> Edges:
    def keeps_padding(edge: Edge) -> bool:
        is_first = size == 1 and edge.offset == 0 and edge.without([dim]).is_whole
        return edge.lost or not (is_first and edge.cut._is_never_empty)

    edges = tuple(edge.forgotten() if edge.run and edge.steps[dim] else edge for edge in edges)
    shifted = (edge._replace(offset=edge.offset + start * edge.steps[dim]) for edge in edges)
    return merged(filter(keeps_padding, shifted))


def joined(parts: Sequence[Edges], dim: int) -> Edges:
    """The edges of a `concat`, which has no formula for padding that lies inside the result."""
    parts = [computed(edges) for edges in parts]

    def after(edge: Edge) -> Edge:
        if edge.is_whole and not all(edge in edges for edges in parts):
            return edge._replace(steps=unit_steps(dim, len(edge.steps))).forgotten()
        return edge.forgotten() if edge.steps[dim] else edge

    return merged(after(edge) for edges in parts for edge in edges)


def spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each dimension, its row-major stride and that of the dimension before it."""
    return [(math.prod(shape[d + 1 :]), math.prod(shape[d:])) for d in range(len(shape))]


def reshaped(edges: Edges, old: Sequence[int], new: Sequence[int]) -> Edges:
    """Splitting a dimension keeps an edge's formula; merging it with another loses it."""
    return merged(_reshaped(edge, spans(old), spans(new)) for edge in edges)


def _reshaped(edge: Edge, old: list[tuple[int, int]], new: list[tuple[int, int]]) -> Edge:
    steps, lost = [0] * len(new), edge.lost and not edge.run
    ragged = [
        (step, low * (edge.run or 1), high)
        for step, (low, high) in zip(edge.steps, old, strict=True)
        if step
    ]
    if len(ragged) == 1 and not lost:
        step, low, high = ragged[0]
        for d, (inner, outer) in enumerate(new):
            if inner < low < high == outer and low % inner == 0:
                steps[d] = step
                return edge._replace(steps=tuple(steps), lost=True, run=low // inner)
    for step, low, high in ragged:
        if low == high and (low, high) in new:
            steps[new.index((low, high))] = step
        for d, (inner, outer) in enumerate(new):
            # It is unaffected only if it steps over the whole ragged dimension, or inside one row.
            if low < high and inner < outer and inner % high and low % outer:
                inside = inner % low == 0 and high % outer == 0
                steps[d] = step * inner // low if inside else 1
                lost |= not inside
    return edge._replace(steps=tuple(steps), lost=lost, run=0)
