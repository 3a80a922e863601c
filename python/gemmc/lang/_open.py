"""Open sizes, which the compiler chooses, and hints that help it to choose.

Tracing always sees Python integers. A kernel with open sizes is first traced with a large stand-in
for each, the *probe*, and `tile.open_size` marks the loops that the probes measure. The compiler
works out from that trace what other sizes would cost. The sizes that it picks are traced again.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import ArgumentError
from . import _arithmetic, _trace
from ._dtypes import i32
from ._schedule import count_in
from ._tile import Tile, emit

# Two blocks of 128 scales, so that the trace shows which dimensions grow with the size.
PROBE = 256
# Each is tried if tracing fails with the one before.
PROBES = tuple(PROBE >> halvings for halvings in range(6))
# The most that the `tile` dialect lets a tile hold.
_MAX_ELEMENTS = 1 << 20

SizeKey = tuple[int, int]
"""Names an open size: how many `work` loops have ended, and how many sizes were taken since."""


@dataclass(frozen=True)
class Auto:
    """Leaves a size or a constant to the compiler. Call it to narrow the choice."""

    choices: tuple[Hashable, ...] = ()
    multiple_of: int = 1

    def __call__(self, *choices: Hashable, multiple_of: int = 1) -> Auto:
        """One of `choices` if any are given, and a multiple of `multiple_of`."""
        unit = count_in("multiple_of", multiple_of, 1, 2**20)
        try:
            hash(choices)
        except TypeError:
            raise ArgumentError(f"the choices of `auto` must be hashable, not {choices}") from None
        kept = [c for c in choices if unit == 1 or (isinstance(c, int) and c % unit == 0)]
        if choices and not kept:
            raise ArgumentError(f"none of the choices {list(choices)} is a multiple of {unit}")
        return Auto(tuple(kept), unit)

    def __repr__(self) -> str:
        parts = [*map(repr, self.choices)] or [f"multiple_of={self.multiple_of}"]
        return "auto" if self == auto else f"auto({', '.join(parts)})"


auto = Auto()
"""Leaves a block's size, or a constant, to the compiler's cost model.

`auto(64, 128)` lists the choices, and `auto(multiple_of=128)` limits them.

As the default of a constant, `*, BM=auto` serves as an open size unless a call sets it. There it
may also list values of any kind, as in `*, WAY=auto("a", "b")`. The kernel is traced with each, so
it may branch on the value.

Inside the kernel, an open block's `size` is an ordinary integer. A size at which tracing fails, as
by an `assert`, is passed over. Nothing outside the kernel may depend on the size, so the block's
`index` is refused.
"""


class OpenSize(int):
    """A size that the compiler chose, or its probe. Arithmetic on it gives plain integers."""

    marker: Marker | None = None


@dataclass
class Marker:
    """One open size of a trace."""

    name: str
    key: SizeKey
    allowed: Auto
    multiple_of: int
    """Grows as the kernel divides its blocks into groups."""
    scalar: Tile | None = None
    """The `tile.open_size`, if this trace is a probe."""
    is_used: bool = False


class Accepted(BaseException):
    """Ends a trace that only had to show that its first `work` loops accept their sizes."""


class OpenSizes:
    """Hands out a trace's open sizes in the order that the kernel asks for them."""

    def __init__(
        self,
        chosen: Sequence[int] | None = None,
        probe: int = PROBE,
        fixed: Mapping[SizeKey, int] | None = None,
        loops: int | None = None,
    ) -> None:
        """With nothing `chosen`, the trace is a probe of the sizes that are not `fixed`.

        With `loops`, it raises `Accepted` after so many `work` loops.
        """
        self.chosen, self.probe, self._fixed, self.loops = chosen, probe, fixed or {}, loops
        self.by_key: dict[SizeKey, OpenSize] = {}
        self.sizes: list[OpenSize] = []
        self._shared: dict[Hashable, OpenSize] = {}
        self._lines: list[tuple[_trace.Line, Marker]] = []

    def take(self, allowed: Auto, name: str, shared_by: Hashable = None) -> OpenSize:
        """The next size; or the one that was taken before with the same `shared_by`."""
        if (known := self._shared.get(shared_by)) is not None:
            return known
        choices = [count_in("a block's size", size, 1, 2**30) for size in allowed.choices]
        stage = len(_trace.current().loops)
        key = stage, sum(known[0] == stage for known in self.by_key)
        marker = Marker(name, key, allowed, allowed.multiple_of)
        if key in self._fixed:
            size = OpenSize(self._fixed[key])
        elif self.chosen is None:
            rounded = -(-self.probe // allowed.multiple_of) * allowed.multiple_of
            size = OpenSize(min(choices, key=lambda c: abs(c - self.probe), default=rounded))
            self._mark(marker, size)
        elif len(self.sizes) < len(self.chosen):
            size = OpenSize(self.chosen[len(self.sizes)])
        else:
            raise _trace.error("which open sizes a kernel has must not depend on their values")
        size.marker = marker
        self.sizes.append(size)
        self.by_key[key] = size
        if shared_by is not None:
            self._shared[shared_by] = size
        return size

    def _mark(self, marker: Marker, probe: int) -> None:
        trace = _trace.current()
        with trace.at_root():
            marker.scalar = emit(f"tile.open_size {_trace.quote(marker.name)} = {probe} ", i32, ())
            self._lines.append((trace.scope.lines[-1], marker))

    def check_tile(self, shape: Sequence[int]) -> None:
        """Refuses open sizes that make a tile too large, so that smaller ones are tried."""
        if self.sizes and math.prod(shape) > _MAX_ELEMENTS:
            raise _trace.error(
                f"this tile is {list(shape)}, but may hold at most {_MAX_ELEMENTS} elements; "
                "loop over its long dimension with `steps`"
            )

    def marked_in(self, lines: Sequence[_trace.Line]) -> tuple[SizeKey, ...]:
        return tuple(marker.key for line, marker in self._lines if line in lines)

    def finish(self) -> None:
        """Completes the markers, whose limits are known only once the whole kernel is traced."""
        for line, marker in self._lines:
            if not marker.is_used:
                raise _trace.error(
                    f"`{marker.name}` is open, but no loop runs over blocks of that size; if the "
                    "kernel uses it otherwise, list its choices, as in `auto(64, 128)`"
                )
            head, _, location = line.text.rpartition(" loc(")
            among = f"among {list(marker.allowed.choices)} " if marker.allowed.choices else ""
            line.text = f"{head}{among}multiple_of {marker.multiple_of} loc({location}"


def divisor(size: int) -> Any:
    """What a loop's length is divided by to count its blocks."""
    marker = size.marker if isinstance(size, OpenSize) else None
    if marker is None or marker.scalar is None:
        return int(size)
    marker.is_used = True
    return marker.scalar


def in_groups(size: int, unit: int) -> int:
    """`size // unit`. An open size must from now on be a multiple of `unit`."""
    if not isinstance(size, OpenSize):
        return size // unit
    if size.marker:
        size.marker.multiple_of = math.lcm(size.marker.multiple_of, unit)
    return OpenSize(size // unit)


def expect(value: Any, usual: Any) -> Any:
    """`value`, with a hint that it is usually about `usual`, for the choice of open sizes.

    It serves a count or a bound that is read from memory, or a dynamic size. `usual` is computed
    from sizes, constants and scalar arguments. A wrong hint costs only speed.
    """
    actual = _arithmetic.integer(value, "what `expect` describes")
    hint = _arithmetic.integer(usual, "the usual value")
    if _arithmetic.formula_of(hint) is None:
        raise _trace.error("the usual value must come from sizes, constants and scalar arguments")
    if not isinstance(actual, Tile) or _trace.current().open.chosen is not None:
        return actual
    result = emit(f"tile.expect {actual._ssa} usually {_arithmetic.operand(hint)._ssa}", i32, ())
    trace = _trace.current()
    if trace.scope is trace.root and actual._formula is not None:
        trace.facts.append((trace.root.lines[-1], None))
    result._multiple, result._formula = actual._multiple, actual._formula
    result._is_natural, result._loops = actual._is_natural, actual._loops
    return result
