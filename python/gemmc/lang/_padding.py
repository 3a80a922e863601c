"""Follows the padding of ragged tiles through a kernel, so that authors write no masks.

The last block of an axis may reach past the axis's end. What a tile holds there is padding: zero
when loaded from outside a tensor, and anything once computed on. Each tile carries an `Edge` for
every such block. Only operations through which padding could reach a real element look at them:
reductions, the K side of a dot, scatters, and updates of a variable.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ._blocks import Block


class Edge(NamedTuple):
    """Element `e` is real if `offset + sum(steps[d] * e[d])` is below the block's length."""

    block: Block
    steps: tuple[int, ...]
    offset: int = 0
    zero: bool = False
    """Whether the padding is known to hold zeros."""
    lost: bool = False
    """Whether the formula no longer holds. `steps` then only marks the dimensions affected."""


Edges = tuple[Edge, ...]


def merged(edges: Iterable[Edge]) -> Edges:
    return tuple(dict.fromkeys(edge for edge in edges if any(edge.steps)))


def computed(edges: Iterable[Edge]) -> Edges:
    return merged(edge._replace(zero=False) for edge in edges)


def moved(edges: Edges, sources: Sequence[int | None]) -> Edges:
    """The edges of a tile whose dimension `d` was dimension `sources[d]`, or is new."""
    return merged(
        edge._replace(steps=tuple(0 if d is None else edge.steps[d] for d in sources))
        for edge in edges
    )


def collapsed(edges: Edges, dim: int) -> Edges:
    """The edges of the tile's first slice along `dim`."""
    return merged(e._replace(steps=(*e.steps[:dim], 0, *e.steps[dim + 1 :])) for e in edges)


def sliced(edges: Edges, dim: int, start: int, size: int) -> Edges:
    edges = tuple(edge._replace(offset=edge.offset + start * edge.steps[dim]) for edge in edges)
    return collapsed(edges, dim) if size == 1 else edges


def joined(parts: Sequence[Edges], dim: int) -> Edges:
    return computed(
        edge._replace(lost=edge.lost or bool(edge.steps[dim])) for edges in parts for edge in edges
    )


def spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each dimension, its row-major stride and that of the dimension before it."""
    return [(math.prod(shape[d + 1 :]), math.prod(shape[d:])) for d in range(len(shape))]


def reshaped(edges: Edges, old: Sequence[int], new: Sequence[int]) -> Edges:
    """Splitting a dimension keeps an edge's formula; merging it with another loses it."""
    result = []
    for edge in edges:
        steps, lost = [0] * len(new), edge.lost
        for step, (low, high) in zip(edge.steps, spans(old), strict=True):
            for d, (inner, outer) in enumerate(spans(new)):
                if step and inner < outer and inner < high and low < outer:
                    inside = inner % low == 0 and high % outer == 0
                    steps[d] = step * inner // low if inside else 1
                    lost |= not inside
        result.append(edge._replace(steps=tuple(steps), lost=lost))
    return merged(result)
