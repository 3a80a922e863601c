"""Chooses tiles for products whose groups' sizes only the device knows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from .. import _compiler
from .._errors import CompileError
from ..lang._schedule import Schedule

_Plan = TypeVar("_Plan")


class Tiling(NamedTuple):
    bm: int
    bn: int
    schedule: Schedule
    listed: bool = True
    """Whether a kernel first lists the tiles. If not, one CTA takes all the rows of a group."""


_READ_ONCE = {"b": "first"}
_SMALLEST = Tiling(16, 64, Schedule())


def _height(rows: float, heights: Iterable[int]) -> int:
    """The least height that holds the rows, or else the one that multiplies fastest."""
    return next((height for height in heights if rows <= height), 128)


def _wide(height: int, width: int, sms: int, **options: Any) -> Tiling:
    """Two CTAs side by side share a tile's rows, so they never straddle two groups."""
    return Tiling(height, width, Schedule(cluster=(1, min(sms, 2)), stages=4, **options))


def for_product(
    rows: float, groups: int, n: int, k: int, sms: int, *, by_ids: bool
) -> Iterator[Tiling]:
    """Tilings for groups of about `rows` rows, from the best to the smallest."""
    most = 1.3 * rows
    height = _height(most, (16, 32, 48, 96))
    if height <= 32:
        # Listing costs a launch, which pays only if work would otherwise be spread unevenly.
        is_even = groups <= 32 and rows >= 8 and n >= 2048
        yield Tiling(height, 64, Schedule(ctas_per_sm=2, eviction=_READ_ONCE), listed=not is_even)
    elif height == 48:
        yield Tiling(height, 128, Schedule(eviction=_READ_ONCE))
    elif height == 96:
        yield _wide(height, 256, sms)
    elif 192 < most <= 256 and not by_ids:
        yield _wide(256, 128, sms)
    elif rows >= 512 and k >= 2048:
        yield _wide(128, 256, sms, unroll=8)
    else:
        yield _wide(128, 256, sms, band=16)
    if height > 48:
        yield Tiling(64, 128, Schedule())
    yield _SMALLEST


def first_that_fits(op: str, plans: Iterable[_Plan], run: Callable[[_Plan], None]) -> _Plan:
    """Runs the first plan whose kernels fit. `run` must write no result before its last kernel."""
    refusal = f"`{op}` has no tiles for this call"
    for plan in plans:
        try:
            run(plan)
        except CompileError as error:
            cause = str(error).partition("error: ")[2].partition("\n")[0]
            if not error._spills and "shared memory" not in cause:
                raise
            if error._spills:
                _compiler._warn(f"{op} passes over its best tiles: {cause}")
            refusal = str(error)
        else:
            return plan
    raise CompileError(refusal)
