"""Chooses tiles for the two products of an expert layer, from how many rows an expert expects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ...lang._schedule import Schedule
from ...lang._sizes import cdiv


class Product(NamedTuple):
    width: int
    depth: int
    peers: int
    """How many CTAs side by side share a tile's rows."""
    schedule: Schedule


class Plan(NamedTuple):
    height: int
    tokens: Literal["by pairs", "gathered", "sorted"]
    """Whether each pair is multiplied alone, or else how an expert's tokens come together."""
    first: Product
    second: Product


_READ_ONCE = {"b": "first"}
_WRITTEN_ONCE = {"out": "first"}
_MOST_CHOICES_BY_PAIRS = 16
_MOST_PAIRS_ALONE = 32
# The bytes of the down projection's results that L2 keeps, if the weights are evicted first.
_KEPT_RESULTS = 40 << 20


def down_tiles(width: int, depth: int, peers: int = 1, **schedule: Any) -> Product:
    cluster = (1, peers) if peers > 1 else None
    return Product(width, depth, peers, Schedule(cluster=cluster, **schedule))


def swiglu_tiles(depth: int, peers: int = 1, **schedule: Any) -> Product:
    # The down projection reads its table and its weights without waiting.
    return down_tiles(128, depth, peers, **{"launch_after_wait": True, **schedule})


def for_experts(
    tokens: int, top: int, experts: int, everywhere: int | None, h: int, f: int, sms: int
) -> Iterator[Plan]:
    """Plans from the best to the smallest. `everywhere` counts the experts of an expert map."""
    pairs = tokens * top
    # A pair that is alone reads its weights again if another token has the same expert.
    is_sparse = tokens == 1 or pairs <= min(experts // 8, _MOST_PAIRS_ALONE)
    if is_sparse and everywhere is None and top <= _MOST_CHOICES_BY_PAIRS:
        yield _by_pairs(tokens, top, h, f, sms)
    mean = pairs / max(experts, everywhere or 0)
    # Under random routing, few experts get more than this.
    most = mean + 2.5 * mean**0.5
    results = 2 * h * mean * experts
    height = next((rows for rows in (8, 16, 32, 48) if most <= rows), None)
    if height is None:
        yield _tall(mean, most <= 128 and results <= _KEPT_RESULTS, h, f, sms)
        yield Plan(48, "gathered", swiglu_tiles(128), down_tiles(128, 128))
    else:
        yield _short(height, min(mean, 1) * experts, results, h, f, sms)
    yield Plan(16, "gathered", swiglu_tiles(128), down_tiles(64, 128))


def _depth(k: int) -> int:
    """Weights that are evicted first load much faster 256 bytes of a row at a time."""
    return 256 if k > 128 else 128


def _peers(columns: int, width: int, sms: int) -> int:
    return 2 if sms > 1 and cdiv(columns, width) % 2 == 0 else 1


def _by_pairs(tokens: int, top: int, h: int, f: int, sms: int) -> Plan:
    def split(items: int, steps: int) -> int:
        """Three SMs in four fill the memory's bandwidth, and the next kernel starts on the rest."""
        return max(1, min(sms * 3 // 4 // items, steps // 4, 6))

    parts = split(tokens * top * cdiv(f, 128), cdiv(h, 256))
    if parts > 1:
        first = swiglu_tiles(256, split_k=parts, eviction=_READ_ONCE)
    else:
        first = swiglu_tiles(128, stages=4, eviction=_READ_ONCE)
    parts = split(tokens * cdiv(h, 64), top * cdiv(f, 256))
    second = down_tiles(64, _depth(f), split_k=parts, eviction=_READ_ONCE)
    return Plan(cdiv(top, 8) * 8, "by pairs", first, second)


def _short(height: int, busy: float, results: float, h: int, f: int, sms: int) -> Plan:
    """Memory is the limit. About `busy` experts have tokens, and make `results` bytes."""
    if _KEPT_RESULTS / 5 < results <= _KEPT_RESULTS:
        first = swiglu_tiles(128, stages=4)
    else:
        has_few_items = sms > 1 and busy * cdiv(f, 128) <= 1.5 * sms and h >= 2048
        first = swiglu_tiles(_depth(h), split_k=2 if has_few_items else 1, eviction=_READ_ONCE)
    if results > _KEPT_RESULTS:
        second = down_tiles(256, 128, _peers(h, 256, sms), eviction=_WRITTEN_ONCE)
    elif height > 16:
        second = down_tiles(128, _depth(f), eviction=_READ_ONCE)
    else:
        second = down_tiles(64, _depth(f), ctas_per_sm=3, eviction=_READ_ONCE)
    return Plan(height, "gathered", first, second)


def _tall(mean: float, keeps_results: bool, h: int, f: int, sms: int) -> Plan:
    """Tiles of 128 rows, which multiply fastest."""
    is_narrow = f <= 1024
    if keeps_results:
        second = down_tiles(128, _depth(f), eviction=_READ_ONCE)
    else:
        second = down_tiles(128 if is_narrow else 256, 128, eviction=_WRITTEN_ONCE)
    # Each block of columns gathers the rows anew, so with many a sorted copy is cheaper.
    if is_narrow:
        # Each way is about 3% the faster, at an H of 7168 and of 2048.
        transfers = {"a_scale": "cp_async" if h >= 4096 else "direct"}
        first = swiglu_tiles(128, overlap_epilogue=False, transfers=transfers)
        return Plan(128, "gathered", first, second)
    if mean < 512:
        return Plan(128, "sorted", swiglu_tiles(128, overlap_epilogue=False), second)
    return Plan(128, "sorted", swiglu_tiles(128, _peers(f, 128, sms)), second)
