"""Chooses tiles for products whose groups' sizes only the device knows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from .. import _compiler
from .._errors import CompileError
from ..lang._schedule import Schedule

_Plan = TypeVar("_Plan")


class Tiling(NamedTuple):
    bm: int
    bn: int
    schedule: Schedule
    parts: int = 1
    """Parts of a tile's rows that are skipped when empty."""
    listed: bool = True
    """Whether a kernel first lists the tiles. If not, one CTA takes all the rows of a group."""


def for_product(rows: float, groups: int, n: int, k: int, sms: int) -> Iterator[Tiling]:
    """Tilings for groups of about `rows` rows, from the best to the smallest."""
    if rows > 48:
        yield Tiling(128, 256, Schedule(cluster=(1, min(sms, 2)), prefetch=0))
    yield Tiling(32, 64, Schedule(prefetch=0))


def for_experts(
    pairs: int, experts: int, h: int, f: int, sms: int
) -> Iterator[tuple[Tiling, Tiling]]:
    """Tilings of one height for the gate and up projections, and for the down projection."""
    if pairs > 48 * experts:
        wide = Tiling(128, 256, Schedule(cluster=(1, min(sms, 2)), prefetch=0))
        yield wide, wide
    yield Tiling(16, 256, Schedule(prefetch=0)), Tiling(16, 64, Schedule(prefetch=0))


def first_that_fits(op: str, plans: Iterable[_Plan], run: Callable[[_Plan], None]) -> _Plan:
    """Runs the first plan whose kernels fit. `run` must write no result before its last kernel."""
    refusal = CompileError(f"`{op}` has no tiles for this call")
    for plan in plans:
        try:
            run(plan)
        except CompileError as error:
            cause = str(error).partition("error: ")[2].partition("\n")[0]
            if not error._spills and "shared memory" not in cause:
                raise
            if error._spills:
                _compiler._warn(f"{op} passes over its best tiles: {cause}")
            refusal = error
        else:
            return plan
    raise refusal
