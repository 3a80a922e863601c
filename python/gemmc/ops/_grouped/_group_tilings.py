"""Chooses tiles for products whose groups' sizes only the device knows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ...lang._schedule import Schedule
from ...runtime import Argument
from .._dense._matmul import Recipe

_Walk = Literal["listed", "unlisted", "whole groups"]


class Tiling(NamedTuple):
    bm: int
    bn: int
    schedule: Schedule
    walk: _Walk = "listed"
    """A kernel first lists the tiles; or each item finds its own; or a CTA takes a whole group."""


_READ_ONCE = {"b": "first"}
_WRITTEN_ONCE = {"out": "first"}
_FEW_GROUPS = 8
_SMALLEST = Tiling(16, 64, Schedule())


def _height(rows: float, heights: Iterable[int]) -> int:
    """The least height that holds the rows, or else the one that multiplies fastest."""
    return next((height for height in heights if rows <= height), 128)


def for_product(
    rows: float, groups: int, n: int, k: int, sms: int, *, by_ids: bool
) -> Iterator[Tiling]:
    """Tilings for groups of about `rows` rows, from the best to the smallest."""
    most = 1.3 * rows
    height = _height(most, (16, 32, 48, 96))
    # Listing costs a launch.
    walk: _Walk = "unlisted" if groups <= _FEW_GROUPS and not by_ids else "listed"

    def wide(height: int, width: int, **options: Any) -> Tiling:
        """Two CTAs side by side share a tile's rows, so they never straddle two groups."""
        schedule = Schedule(cluster=(1, min(sms, 2)), stages=4, eviction=_WRITTEN_ONCE, **options)
        return Tiling(height, width, schedule, walk)

    if height <= 32:
        # Whole groups spread evenly only if they are few and wide, and seldom empty.
        is_even = groups <= 32 and rows >= 8 and n >= 2048 and not by_ids
        schedule = Schedule(ctas_per_sm=2, eviction=_READ_ONCE)
        yield Tiling(height, 64, schedule, "whole groups" if is_even else walk)
    elif height == 48:
        yield Tiling(height, 128, Schedule(eviction=_READ_ONCE), walk)
    elif height == 96:
        yield wide(height, 256)
    elif 192 < most <= 256 and not by_ids:
        yield wide(256, 128)
    else:
        yield wide(128, 256, unroll=8 if k >= 2048 else None)
    if height > 48:
        yield Tiling(64, 128, Schedule())
    yield _SMALLEST


def for_recipe(rows: float, recipe: Recipe, sms: int, *, to_fp8: bool) -> Iterator[Tiling]:
    """Tilings that leave registers for finer scales or a longer epilogue."""
    # The scales of an FP8 result need whole blocks of it in a tile.
    narrow = 128 if to_fp8 else 64
    columns, depth = recipe.block
    scales_each_column = depth is not None and math.gcd(columns or 0, recipe.offset[0]) < 8
    height = _height(1.3 * rows, (16, 32, 64))
    if height == 128 and not scales_each_column:
        yield Tiling(128, 128, Schedule(cluster=(1, min(sms, 2)), eviction=_WRITTEN_ONCE))
    if height >= 64:
        yield Tiling(64, narrow, Schedule(warpgroups=2))
    elif height == 32 and depth in (128, None):
        yield Tiling(32, narrow, Schedule())
    yield Tiling(16, narrow, Schedule())


def for_call(
    arguments: Sequence[Argument], recipe: Recipe, expected_rows: int | None, to_fp8: bool, sms: int
) -> Iterator[Tiling]:
    """Tilings for a call of `grouped_scaled_mm` that has some groups."""
    a, _, b, *_, group_ids, counts = arguments
    groups, n, k = b.shape
    most = a.shape[0] / groups if counts.kind == "none" else a.shape[1]
    rows = most if expected_rows is None else expected_rows
    if recipe == Recipe() and not to_fp8:
        return for_product(rows, groups, n, k, sms, by_ids=group_ids.kind != "none")
    return for_recipe(rows, recipe, sms, to_fp8=to_fp8)
