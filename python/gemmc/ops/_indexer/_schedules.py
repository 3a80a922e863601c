"""What the indexer tells the compiler: the tilings to choose among, and each one's schedule.

The cost model picks the tiling. The op states the CTAs on an SM, because it must cut the work into
as many shares as run at once, and with them the few fields that were measured to suit that count.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ...lang._dtypes import BY_NAME
from ...lang._layouts import MAX_ALIGNMENT
from ...lang._open import Auto, auto
from ...lang._schedule import Schedule
from ...lang._sizes import cdiv
from ...runtime import Argument
from .indexer import KEYS, Tiling

_MOST_COLUMNS = 256


class Occupancy(NamedTuple):
    ctas: int
    """On each SM."""
    stages: int
    """For heads of 128 elements."""
    setup: int
    """What it costs to start a group of tokens, in tiles of keys."""


def occupancy(tiling: Tiling, gathers: bool) -> Occupancy:
    """Measured with 64 heads of 128. `gathers` says that a tile of keys may span pages."""
    columns = tiling.tokens * tiling.heads
    if tiling.warpgroups > 1:
        # They take turns on the tensor cores. A lone one needs other CTAs for that.
        return Occupancy(1, 4, 2)
    if columns > 128:
        return Occupancy(2, 4, 4)
    # The warps that gather need registers too, and so does a second token.
    if columns > 64:
        return Occupancy(3 - gathers, 3, 3)
    return Occupancy(4 if gathers or tiling.tokens > 1 else 5, 2, 1)


def _tiling(warpgroups: int, tokens: int, heads: int) -> Tiling:
    columns = tokens * heads
    # Two CTAs on an SM lack the registers to start with more than 128 columns in one MMA.
    pieces = 2 if warpgroups == 1 and columns > 128 else 1
    # Threads can share the reordering of several tokens only in powers of two.
    step = 8 if warpgroups * tokens == 1 else 1 << (columns - 1).bit_length()
    step = min(max(step, 8), 32)
    return Tiling(warpgroups, tokens, cdiv(columns, step) * step // tokens, pieces)


def _all_tilings(warpgroups: int, tokens: int | None, heads: int) -> list[Tiling]:
    found = []
    for own in (1, 2, 4, 8):
        # The bounds and addresses of sixteen tokens leave registers for half the columns.
        room = _MOST_COLUMNS // 2 if warpgroups * own == 16 else _MOST_COLUMNS
        if own * heads <= room and (tokens is None or warpgroups * own < 2 * tokens):
            found.append(_tiling(warpgroups, own, heads))
    return found


def tilings(warpgroups: int, tokens: int | None, heads: int) -> Auto:
    """For `tokens` that share their keys, or for any number if that is None."""
    found = _all_tilings(warpgroups, tokens, heads)
    # Each group reads its sequence's pages from memory again, which the cost model cannot see.
    # Nor does it see how much a lone warpgroup gains from the widest tile.
    return auto(*found[-1:] if tokens or warpgroups == 1 else found)


def small_tilings(tokens: int | None, heads: int) -> Auto:
    """Those of one warpgroup, and ones that take a token's heads in passes."""
    passes = [_tiling(1, 1, count) for count in (64, 32, 16, 8) if count < heads]
    return auto(*_all_tilings(1, tokens, heads), *passes)


def count_warpgroups(tokens: int | None, heads: int) -> int:
    """A second one pays only for tokens that do not fit in the first one's MMA."""
    # Two would have sixteen tokens, and so only half the columns each: 20% slower at 32 heads.
    if tokens is None and _MOST_COLUMNS // 2 < 8 * heads <= _MOST_COLUMNS:
        return 1
    return 1 if tokens and (1 << (tokens - 1).bit_length()) * heads <= _MOST_COLUMNS else 2


def open_schedule(warpgroups: int) -> Schedule:
    """What the kernel's order of columns assumes. The compiler chooses the rest."""
    # Several warpgroups will have an SM to themselves, as `occupancy` says.
    ctas = 1 if warpgroups > 1 else None
    return Schedule(warpgroups=warpgroups, swap=False, unroll=1, prefetch=0, ctas_per_sm=ctas)


def stated_schedule(tiling: Tiling, tensors: Mapping[str, Argument], gathers: bool) -> Schedule:
    ctas, stages, _ = occupancy(tiling, gathers)
    # Memory bounds a few tokens over paged keys: keys then leave L2 first, and only they are worth
    # fetching ahead. Contiguous keys are read by every group, and should stay.
    streams = "block_table" in tensors and tiling.warpgroups == tiling.pieces == 1
    evicted = ("k", "k_scale") if streams and not gathers else ()
    ahead = ("q", "weights") if tiling.warpgroups > 1 or tiling.pieces > 1 else ()
    transfers = {name: "tma" for name in ahead if _suits_tma(tensors[name])}
    if gathers:
        # With pages of one key the planner would load these directly, which measured 23% slower.
        transfers["k_scale"] = "cp_async"
    # A mask shares the keys' slots. Without one, shallower keys need more of them to keep as many
    # bytes in flight.
    has_mask = "mask" in tensors and tensors["mask"].kind == "tensor"
    return Schedule(
        warpgroups=tiling.warpgroups,
        ctas_per_sm=ctas,
        stages=None if gathers else stages if has_mask else stages * 128 // tensors["q"].shape[-1],
        in_flight=tiling.pieces,
        unroll=1,
        prefetch=0,
        transfers=transfers,
        eviction={name: "first" for name in evicted if _suits_tma(tensors[name])},
    )


def spans_pages(page: int) -> bool:
    return page % KEYS != 0


def _suits_tma(tensor: Argument) -> bool:
    """Whether its rows are contiguous, apart, and whole multiples of 16 bytes."""
    *outer, unit = tensor.strides
    steps = [step for step, size in zip(outer, tensor.shape, strict=False) if size > 1]
    period = MAX_ALIGNMENT // BY_NAME[tensor.dtype].itemsize
    is_aligned = all(step > 0 and step % period == 0 for step in (*steps, tensor.shape[-1]))
    is_aligned &= tensor.address % MAX_ALIGNMENT == 0
    return unit == 1 and is_aligned and 0 not in tensor.shape
