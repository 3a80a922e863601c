"""Chooses tiles for the two products of an expert layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..lang._schedule import Schedule
from ..lang._sizes import cdiv


class Tiling(NamedTuple):
    bm: int
    bn: int
    schedule: Schedule
    gathers: bool = False
    """Whether an expert's tokens are read where they lie, and not from a sorted copy."""


_READ_ONCE = {"b": "first"}
_SMALLEST = Tiling(16, 64, Schedule())


def _wide(height: int, width: int, sms: int) -> Tiling:
    return Tiling(height, width, Schedule(cluster=(1, min(sms, 2)), stages=4))


def for_experts(
    pairs: int, experts: int, h: int, f: int, sms: int
) -> Iterator[tuple[Tiling, Tiling]]:
    """Tilings of one height for the gate and up projections, and for the down projection."""
    mean = pairs / experts
    # Under random routing, few experts get more than this.
    height = next((h for h in (8, 16, 32, 48) if mean + 2.5 * mean**0.5 <= h), 128)
    if height == 128:
        yield _wide(height, 256, sms), _wide(height, 256 if f > 256 else 128, sms)
    else:
        is_sparse = 4 * min(pairs, experts) * cdiv(f, 128) <= sms and h >= 4096
        schedule = Schedule(split_k=2 if is_sparse else 1, eviction=_READ_ONCE)
        yield (
            Tiling(height, 256, schedule, gathers=pairs > 64),
            Tiling(
                height, 128, Schedule(ctas_per_sm=2 if height <= 16 else 1, eviction=_READ_ONCE)
            ),
        )
    yield _SMALLEST, _SMALLEST
