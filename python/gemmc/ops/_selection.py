"""Chooses the tiles and schedule of the dense kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..lang._schedule import Schedule


@dataclass(frozen=True)
class Choice:
    bm: int
    bn: int
    bk: int
    schedule: Schedule


def rank(
    m: int,
    n: int,
    k: int,
    *,
    sms: int,
    shared_memory: int,
    constant_weights: bool,
    batch_invariant: bool,
    out_bytes: int,
) -> Iterator[Choice]:
    """Choices from the best to the smallest. The op takes the first that compiles."""
    plain, swapped = Schedule(), Schedule(swap=True)
    tiles = [(128, 256, Schedule(cluster=(2, 1)) if sms > 1 else plain)] if m > 512 else []
    if m > 32:
        tiles += [(128, 128, plain), (64, 128, plain), (64, 64, plain)]
    if m > 16:
        tiles.append((32, 64, swapped))
    tiles.append((16, 64, swapped))
    for bm, bn, schedule in tiles:
        yield Choice(bm, bn, 128, schedule)
    # A shallower tile rounds differently, but every M reaches these under the same budgets.
    for bk in (64, 32):
        yield Choice(16, 64, bk, swapped)


def cover(
    n: int,
    k: int,
    *,
    sms: int,
    shared_memory: int,
    constant_weights: bool,
    batch_invariant: bool,
    out_bytes: int,
) -> list[Choice]:
    """Every choice that `rank` puts first for some M."""
    rankings = (
        rank(
            m,
            n,
            k,
            sms=sms,
            shared_memory=shared_memory,
            constant_weights=constant_weights,
            batch_invariant=batch_invariant,
            out_bytes=out_bytes,
        )
        for m in (16, 32, 512, 513)
    )
    return list(dict.fromkeys(map(next, rankings)))
