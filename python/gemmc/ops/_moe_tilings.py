"""Chooses tiles for the two products of an expert layer, from how many rows an expert expects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ..lang._schedule import Schedule
from ..lang._sizes import cdiv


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
    mean = tokens * top / max(experts, everywhere or 0)
    if tokens == 1 and everywhere is None and top <= _MOST_CHOICES_BY_PAIRS:
        yield _by_pairs(tokens, top, h, f, sms)
    # Under random routing, few experts get more than this.
    height = next((rows for rows in (8, 16, 32, 48) if mean + 2.5 * mean**0.5 <= rows), 128)
    if height == 128:
        yield Plan(height, "sorted", swiglu_tiles(128), down_tiles(256, 128))
    else:
        first = swiglu_tiles(256, eviction=_READ_ONCE)
        yield Plan(height, "gathered", first, down_tiles(128, 256, eviction=_READ_ONCE))
    yield Plan(16, "gathered", swiglu_tiles(128), down_tiles(64, 128))


def _by_pairs(tokens: int, top: int, h: int, f: int, sms: int) -> Plan:
    def split(items: int, steps: int) -> int:
        """Three SMs in four fill the memory's bandwidth, and the next kernel starts on the rest."""
        return max(1, min(sms * 3 // 4 // items, steps // 4, 6))

    first = split(tokens * top * cdiv(f, 128), cdiv(h, 128))
    second = split(tokens * cdiv(h, 64), top * cdiv(f, 256))
    return Plan(
        cdiv(top, 8) * 8,
        "by pairs",
        swiglu_tiles(128, split_k=first, stages=4, eviction=_READ_ONCE),
        down_tiles(64, 256, split_k=second, eviction=_READ_ONCE),
    )
