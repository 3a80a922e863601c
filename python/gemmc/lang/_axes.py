"""Lines up the dimensions of two tiles by the blocks that they run along.

Blocks of equal size broadcast together under NumPy's rule, even where one holds rows and the other
columns. So each block knows which loops move it, and two blocks that no one loop moves are said to
*cross*. `n` and `n + F` do not cross, nor do `n` and a span that starts at `n.start`. A block that
never moves, such as a static slice, crosses none.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import _trace

if TYPE_CHECKING:
    from ._blocks import Block
    from ._tile import Axes, Tile


def _cross(one: Block | None, other: Block | None) -> bool:
    return bool(one and other and one._loops and other._loops and not one._loops & other._loops)


def _move_together(one: Block | None, other: Block | None) -> bool:
    return bool(one and other and (one is other or one._loops & other._loops))


def of_coordinates(start: Tile, offsets: Tile) -> Axes:
    """The axes of `start + offsets` if that spells out a block's `.indices`; otherwise none."""
    block = start._start_of
    if not (block and offsets._is_iota and block.size > 1 and block.size in offsets.shape):
        return ()
    return tuple(block._root if size > 1 else None for size in offsets.shape)


def sized_by(size: object) -> Block | None:
    """The block whose open size this is. A dimension of that size can suit no other block."""
    blocks: list[Block] = getattr(size, "blocks", [])
    visible = [block for block in blocks if not block._scope.closed]
    return visible[0] if len(visible) == 1 else None


def positions_among(tile: Tile, shape: Sequence[int], axes: Axes, *, grows: bool) -> list[int]:
    """Where the tile's dimensions go among `axes`: by their blocks, or else last, as in NumPy.

    Where the last dimensions would cross the tile's, it looks for others that suit. If the shape
    `grows`, one of size 1 is free for any block.
    """
    own, rank = tile._axes, len(axes)
    trailing = list(range(rank - len(own), rank))
    if len(own) == rank:
        return trailing
    if all(axis and axes.count(axis) == 1 for axis in own):
        found = [axes.index(axis) for axis in own]
        if found == sorted(set(found)):
            return found
    dims = list(zip(tile.shape, own, strict=True))
    if not any(
        size > 1 and shape[d] > 1 and _cross(axis, axes[d])
        for d, (size, axis) in zip(trailing, dims, strict=True)
    ):
        return trailing

    def suits(d: int, size: int, axis: Block | None) -> bool:
        if size == 1 or (grows and shape[d] == 1 and not axes[d]):
            return True
        return size == shape[d] and (not axis or _move_together(axis, axes[d]))

    def matches(positions: Sequence[int]) -> int:
        return sum(_move_together(axis, axes[d]) for d, axis in zip(positions, own, strict=True))

    candidates = [
        list(positions)
        for positions in itertools.combinations(range(rank), len(own))
        if all(suits(d, *dim) for d, dim in zip(positions, dims, strict=True))
    ]
    return max(reversed(candidates), key=matches, default=trailing)


def _name_of(block: Block | Tile) -> str | None:
    """What the author calls a loop's block or index."""
    for frame in _trace.author_frames():
        for name, value in frame.f_locals.items():
            if value is block:
                return f"`{name}`"
    return None


def check_meeting(one: Block | None, other: Block | None) -> None:
    """Objects if element `i` along one block is about to meet element `i` along one it crosses."""
    if not (one and other and _cross(one, other)) or 1 in (one.size, other.size):
        return
    is_open = one._is_open or other._is_open
    if one.size != other.size and not is_open:
        return  # The caller refuses the shapes.
    first, second = _name_of(one) or "one block", _name_of(other) or "another block"
    why = "whose open sizes need not be equal" if is_open else "only because their sizes are equal"
    message = (
        f"a dimension along {first} meets a dimension along {second}, {why}; line them up with "
        "`[:, None]` or `.T`, or if this is meant, give both one block with `.reshape(block)`"
    )
    notes = [(one._made, f"{first} is made here"), (other._made, f"{second} is made here")]
    if is_open:
        raise _trace.error(message, *notes)
    _trace.warn(message, *notes)


def check_all_meet(own: Axes, axes: Axes) -> None:
    for one, other in zip(own, axes, strict=True):
        if one is not other:
            check_meeting(one, other)


def check_named_sizes(tensor: str, declared: Sequence[str], parts: Sequence[object]) -> None:
    """Warns if a loop over one size indexes a dimension that another open loop runs over.

    Loads beyond a tensor give zero, so a forgotten transpose or batch index would otherwise run.
    With no such other loop, the author may well mean to pad or to crop. Or they may mean to read
    the start of a longer table, if the tensor has no dimension of the loop's own size.
    """
    trace = _trace.current()
    loops = [loop for scope in trace.scopes for loop in scope.runs_over]
    for dim, (size, part) in enumerate(zip(declared, parts, strict=False)):
        for own, item in (loop for loop in loops if loop[1] is part and loop[0] != size):
            stop, extent = trace.sizes.get(own), trace.sizes.get(size)
            fits = isinstance(stop, int) and isinstance(extent, int) and stop <= extent
            rivals = [other for name, other in loops if name == size]
            if rivals and (own in declared or not fits):
                used, meant = _name_of(item) or "this index", _name_of(rivals[-1]) or "another"
                _trace.warn(
                    f"{used} runs over {own}, but indexes dimension {dim} of `{tensor}`, which is "
                    f"declared [{', '.join(declared)}], and {meant} runs over {size}; check the "
                    "number and order of the indices, or if this is meant, add 0 to the index"
                )
