"""Ranks the indexer's tilings. The constants were measured with 64 heads of 128."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ...lang._schedule import Schedule
from ...lang._sizes import cdiv
from .indexer import KEYS, Tiling

# Warpgroups, tokens in each, and the most heads that their registers then hold.
_SHAPES = ((2, 8, 24), (1, 8, 32), (2, 4, 64), (1, 4, 64), (2, 2, 128), (1, 2, 128), (1, 1, 128))
_SM_BYTES = 228 * 1024
_RESERVED_BYTES = 1024
# For barriers and padding.
_SPARE_BYTES = 1024


class _Tuning(NamedTuple):
    ctas: int
    stages: int
    """0 leaves them to the compiler."""
    setup: int
    streams: bool = False
    """For work that memory bounds: keys leave L2 first, and only they are worth fetching ahead."""


# Two warpgroups take turns on the tensor cores. Lone ones, listed by their most columns, need as
# many CTAs as the registers hold.
_PAIRED = _Tuning(ctas=1, stages=4, setup=2)
_LONE = {
    64: _Tuning(ctas=5, stages=2, setup=1, streams=True),
    128: _Tuning(ctas=3, stages=3, setup=3, streams=True),
    256: _Tuning(ctas=2, stages=4, setup=4),
}


class Choice(NamedTuple):
    tiling: Tiling
    schedule: Schedule
    setup: int
    """What it costs to start a group of tokens, in tiles of keys."""


def _tiling(warpgroups: int, tokens: int, heads: int) -> Tiling:
    # Two CTAs on an SM lack the registers to start with more than 128 columns in one MMA.
    pieces = 2 if warpgroups == 1 and tokens * heads > 128 else 1
    columns = tokens * heads
    # Threads can share the reordering of several tokens only in powers of two.
    step = 8 if warpgroups * tokens == 1 else 1 << (columns - 1).bit_length()
    step = min(max(step, 8), 32)
    return Tiling(warpgroups, tokens, cdiv(columns, step) * step // tokens, pieces)


def _choice(tiling: Tiling, tuning: _Tuning, transfers: Mapping[str, str] | None = None) -> Choice:
    schedule = Schedule(
        warpgroups=tiling.warpgroups,
        ctas_per_sm=tuning.ctas,
        stages=tuning.stages or None,
        in_flight=tiling.pieces,
        unroll=1,
        prefetch=0,
        transfers=transfers or None,
        eviction={"k": "first", "k_scale": "first"} if tuning.streams else None,
    )
    return Choice(tiling, schedule, tuning.setup)


def rank(
    tokens: int | None,
    heads: int,
    depth: int,
    shared_memory: int,
    *,
    by_tma: Collection[str] = (),
    gathers: bool = False,
) -> Iterator[Choice]:
    """Choices, best first, for `tokens` that share their keys, or for any number if that is None.

    `by_tma` names the operands, of `q` and `weights`, whose layouts let TMA fetch them ahead.
    `gathers` says that a tile of keys may span pages.
    """
    row = depth + 4
    # With pages of one key the planner would load these directly, which measured 23% slower.
    scales = {"k_scale": "cp_async"} if gathers else {}
    for warpgroups, own, most_heads in _SHAPES:
        tiling = _tiling(warpgroups, own, heads)
        if heads > most_heads or (tokens is not None and tiling.group >= 2 * tokens):
            continue
        columns = own * tiling.heads
        best = _PAIRED if warpgroups > 1 else _LONE[min(top for top in _LONE if columns <= top)]
        # Every group reads the same contiguous keys, so they should stay in L2.
        best = best if tokens else best._replace(streams=False)
        queries = tiling.group * tiling.heads * row
        # Contiguous keys may come with a mask.
        slot = KEYS * (row + (4 * tiling.group if tokens is None else 0))
        # The warps that gather need registers too.
        most = best.ctas - 1 if gathers and best.ctas > 2 else best.ctas
        for ctas in range(most, most // 2, -1):
            room = min(shared_memory, _SM_BYTES // ctas - _RESERVED_BYTES) - _SPARE_BYTES - queries
            # Several tokens change their order on the way, and so need a second buffer.
            second = queries if tiling.group > 1 else 0
            ahead = by_tma if not best.streams and room - second >= 3 * slot else ()
            # Shallower keys need more slots to keep as many bytes in flight.
            stages = min(best.stages * 128 // depth, (room - (second if ahead else 0)) // slot)
            if stages >= 2:
                tuning = best._replace(ctas=ctas, stages=0 if gathers else stages)
                yield _choice(tiling, tuning, dict.fromkeys(ahead, "tma") | scales)
    # One token's heads go in passes, through two slots if there is room.
    fitting = (shared_memory - _SPARE_BYTES - KEYS * row) // (2 * row) // 8 * 8
    for ctas in (3, 2, 1):
        yield _choice(_tiling(1, 1, max(1, min(fitting, heads, 64))), _Tuning(ctas, 0, 0), scales)
