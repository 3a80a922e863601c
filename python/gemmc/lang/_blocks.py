"""Blocks: runs of consecutive coordinates, whose length is static and whose start need not be."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NoReturn

from . import _trace
from ._arithmetic import (
    formula_of,
    greater,
    integer,
    is_natural,
    lesser,
    loops_of,
    multiple_of,
    where,
)
from ._open import Auto, OpenSize, auto, divisor, in_groups
from ._padding import Edge, Edges, unit_steps
from ._shapes import iota, positive, relabelled
from ._sizes import Size, cdiv
from ._tile import NotATile, Tile

_LEAST, _GREATEST = -(2**31), 2**31 - 1


def plus(x: Any, y: Any) -> Any:
    """`x + y`, without an operation for adding 0."""
    return y if isinstance(x, int) and x == 0 else x if isinstance(y, int) and y == 0 else x + y


def minus(x: Any, y: Any) -> Any:
    return x if isinstance(y, int) and y == 0 else x - y


def _distance(start: Any, stop: Any, *, is_ordered: bool = False) -> Any:
    """`stop - start`. Where that would wrap in i32, it is 0 or the greatest i32 instead."""
    may_be_too_low = not (is_ordered or is_natural(stop) or (isinstance(start, int) and start <= 0))
    if not is_natural(start):
        stop = lesser(stop, lesser(start, 0) + _GREATEST)
    return minus(greater(stop, start) if may_be_too_low else stop, start)


def _shifted_stop(stop: Any, distance: Any) -> Any:
    """`stop + distance`, held within i32, so that a stop of "no limit" stays one."""
    plain = plus(stop, distance)
    if isinstance(plain, int):
        return max(min(plain, _GREATEST), _LEAST)
    if plain is stop or plain is distance:
        return plain
    if not (isinstance(distance, int) and distance < 0):
        stop = lesser(stop, _GREATEST - greater(distance, 0))
    if not (is_natural(stop) or is_natural(distance)):
        stop = greater(stop, _LEAST - lesser(distance, 0))
    held = stop + distance
    # The two differ only beyond the end of every tensor.
    held._formula, held._multiple = plain._formula, plain._multiple
    return held


class Block(NotATile):
    """A run of coordinates, from `work`, `steps` or `span`. It indexes a tensor as a slice does.

    Like a slice, it is cut short at its stop, for any i32 bounds. `n + F` shifts it, and `n // 128`
    is the block of 128-wide groups that it covers.

    Tiles line up by their blocks, and tracing warns where dimensions along different blocks meet.
    Blocks of two loops, or of two axes of `work`, are different. `f` and `f + F` count as the same,
    and so do `m` and a span whose start is computed from `m.start`. A static slice, or a span that
    no loop moves, counts as the same as any block. `m.start + iota(m.size)` runs along `m`, as
    `m.indices` does.

    Attributes:
        start: The first coordinate.
        size: How many coordinates it has, counting any from `stop` on. A Python integer.
        stop: Coordinates from here on are padding.
        index: Its number among the blocks of its loop. A block of open size has none.
    """

    __module__ = "gemmc"
    _as_operand = "a block's coordinates are its `.indices`, and the first is its `.start`"

    def __init__(self, index: Any, size: int, origin: Any, stop: Any, root: Block | None = None):
        self._index = index
        self.size = size
        self.stop = stop
        self._origin = origin
        # The block that this is a shift of, which stands for both in a tile's axes and edges.
        self._root: Block = root or self
        self._scope = _trace.current().scope
        self._depth: int = self._scope.depth
        self._made = _trace.here()
        self._is_never_empty = isinstance(index, Tile)
        # The indices of the loops that move it, which tell it from blocks of the same size.
        self._loops: frozenset[str] = loops_of(index if isinstance(index, Tile) else origin)
        self.start = self._start_in(1, 0)
        if self._is_never_empty and root is None:
            self.start._start_of = self
            if isinstance(size, OpenSize):
                vars(size).setdefault("blocks", []).append(self)
        self._is_ragged: bool = root._is_ragged if root else self._may_be_cut()

    @property
    def index(self) -> Any:
        if isinstance(self.size, OpenSize) and self.size.marker:
            raise _trace.error(
                "the `.index` of a block whose size is open would change with the compiler's "
                "choice; use its `.start`, or `block // 128` for groups of 128, or state its size"
            )
        return self._index

    @property
    def _is_open(self) -> bool:
        return isinstance(self.size, OpenSize)

    def _may_be_cut(self) -> bool:
        if self.stop is None:
            return False
        if isinstance(self.stop, int) and isinstance(self._origin, int):
            if isinstance(self._index, int):
                return self.stop - self._origin < self.size
            return (self.stop - self._origin) % self.size != 0
        if isinstance(self._index, int):
            return True
        return math.gcd(multiple_of(self.stop), multiple_of(self._origin)) % self.size != 0

    def _start_in(self, unit: int, offset: Any) -> Any:
        """`(start + offset) / unit`, for a unit that divides it and the size."""
        steps, origin = self.size // unit, plus(self._origin, offset)
        return plus(
            self._index * steps if steps > 1 else self._index,
            origin // unit if unit > 1 else origin,
        )

    def _axis(self) -> Block:
        _trace.check_visible(self._scope, "this block", self._made)
        return self._root

    def _length(self) -> Any:
        """How many coordinates lie between the start and the stop; it may exceed the size."""
        return _distance(self.start, self.stop, is_ordered=self._is_never_empty)

    def _edges(self, dim: int, rank: int, zero: bool = False) -> Edges:
        return (Edge(self._root, unit_steps(dim, rank), zero=zero),) if self._is_ragged else ()

    def _is_clipped_by(self, extent: Any) -> bool:
        """Whether all the coordinates from the stop on lie outside a dimension of this extent."""
        if not self._is_ragged:
            return True
        if isinstance(self.stop, int) and isinstance(extent, int):
            return self.stop >= extent
        return formula_of(extent) is not None and formula_of(self.stop) == formula_of(extent)

    @property
    def indices(self) -> Tile:
        """The coordinates, as an i32 tile."""
        return relabelled(plus(iota(self.size), self.start), (self._axis(),), self._edges(0, 1))

    def _shifted(self, distance: Any) -> Block:
        stop = None if self.stop is None else _shifted_stop(self.stop, distance)
        return Block(self._index, self.size, plus(self._origin, distance), stop, self._axis())

    def __add__(self, distance: Any) -> Block:
        return self._shifted(integer(distance, "a block's shift"))

    __radd__ = __add__

    def __sub__(self, distance: Any) -> Block:
        return self._shifted(-integer(distance, "a block's shift"))

    def __floordiv__(self, group: Any) -> Block:
        """The groups of `group` coordinates that the block covers, as for storing scales."""
        unit = positive(group, "a block's divisor")
        if math.gcd(self.size, multiple_of(self._origin)) % unit:
            raise _trace.error(f"{self!r} does not start and end at multiples of {unit}")
        stop = None if self.stop is None else cdiv(self.stop, unit)
        return Block(self._index, in_groups(self.size, unit), self._origin // unit, stop)

    __iter__ = None

    def __getitem__(self, key: object) -> NoReturn:
        raise _trace.error(
            f"a block cannot be indexed; {self._as_operand}, and `span` makes a shorter block"
        )

    def __repr__(self) -> str:
        return f"a block of {self.size}"


def _block_size(size: Any, what: str) -> int:
    return size if isinstance(size, OpenSize) else positive(size, what)


def span(start: Any, size: Any, *, stop: Any = None) -> Block:
    """One block of `size` coordinates from `start`, cut short at `stop` if that is given.

    `start` and `stop` may be loaded from memory. A store drops what lies beyond the stop, so
    `out[g.span(start, 128, stop=end), n]` writes the last tile of an unpadded group. With one such
    block, TMA still carries the parts of the tile that lie wholly before the stop, if the start is
    known not to be negative, as after `g.maximum(start, 0)`. With two, the store is a scatter.
    """
    first = integer(start, "a span's start")
    end = None if stop is None else integer(stop, "a span's stop")
    if isinstance(size, Auto):
        raise _trace.error("only a loop can leave its size open; a span may take a block's `.size`")
    return Block(0, _block_size(size, "a span's size"), first, end)


@dataclass(frozen=True, eq=False)
class Range:
    """The coordinates from `start` up to `stop`, one by one or in blocks of `size`."""

    start: Any
    stop: Any
    size: int | None
    covers: str | None = None
    """The name of the size, if this runs from 0 to one."""

    def count(self) -> Any:
        start, stop, size = self.start, self.stop, divisor(self.size or 1)
        if not self.size:
            return _distance(start, stop)
        # A probe's count only guides the choice of a size, so it may be cut short too.
        if is_natural(start) or isinstance(size, Tile) or size <= 2:
            return cdiv(_distance(start, stop), size)
        # From a negative start, the length may not fit in i32 though the count does.
        is_past = stop % size > start % size
        return (
            stop // size
            - start // size
            + (where(is_past, 1, 0) if isinstance(is_past, Tile) else is_past)
        )

    def item(self, index: Tile) -> Any:
        if self.size is None:
            item = plus(index, self.start)
        else:
            item = Block(index, self.size, self.start, self.stop)
        if self.covers:
            _trace.current().scope.runs_over.append((self.covers, item))
        return item

    def __iter__(self) -> Any:
        raise _trace.error("`blocks` makes an axis for `work`; to loop in order, use `steps`")


def make_range(start: Any, stop: Any, size: Any, shared_by: Hashable = None) -> Range:
    """Ranges with the same `shared_by` get the same value for an open size."""
    if isinstance(size, Auto):
        name = repr(stop) if isinstance(stop, Size) else f"line {_trace.here()[0].line}"
        size = _trace.current().open.take(size, name, shared_by)
    length = None if size is None else _block_size(size, "a block's size")
    first, end = integer(start, "a loop's start"), integer(stop, "a loop's stop")
    is_whole = isinstance(stop, Size) and isinstance(first, int) and first == 0
    return Range(first, end, length, repr(stop) if is_whole else None)


def blocks(stop: Any, size: Any = auto, *, start: Any = 0) -> Range:
    """An axis for `work`: the coordinates from `start` up to `stop`, in blocks of `size`.

    The compiler chooses a size that is left out.
    """
    return make_range(start, stop, auto if size is None else size)
