"""Calls of the grouped product and of an expert layer's products, with their tables of tiles."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..lang._dtypes import bf16, e4m3, f32, i32
from ..lang._signature import stand_in
from ..lang._sizes import cdiv
from ..ops._dense._recipe import Recipe
from ..ops._grouped.grouped import grouped
from ..ops._grouped.tiling import BAND
from . import _expert_stages as stages
from ._calls import Call, Tensor, by_columns

_TOP = 8


def _bands(sizes: Sequence[int], height: int) -> Iterator[tuple[int, int, int, range]]:
    """Each band's group, its first tile, the row at which the group stops, and its tiles' rows."""
    first = 0
    for group, (start, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
        for row in range(start, stop, BAND * height):
            rows = range(row, min(row + BAND * height, stop), height)
            yield group, first, stop, rows
            first += len(rows)


def _table(rows: Sequence[Sequence[int]]) -> list[int]:
    return [len(rows), *[0] * (len(rows[0]) - 1), *itertools.chain.from_iterable(rows)]


def _weights(groups: int, n: int, k: int) -> tuple[Tensor, Tensor, None]:
    return e4m3[groups, n, k], f32[groups, cdiv(n, 128), cdiv(k, 128)], None


def grouped_product(mean: int, groups: int, n: int, k: int) -> Call:
    draw = random.Random(0).uniform
    sizes = [cdiv(int(mean * draw(0.7, 1.3)), 4) * 4 for _ in range(groups)]

    def contents(chosen: Mapping[str, Any], _: random.Random) -> dict[str, list[int]]:
        bands = _bands(sizes, chosen["BM"])
        rows = [(g, row, stop, first, len(own)) for g, first, stop, own in bands for row in own]
        return {"tiles": _table(rows)}

    total = sum(sizes) + 256
    operands = e4m3[total, k], by_columns(total, k // 128), *_weights(groups, n, k)
    arguments = *operands, None, i32[total, 5], bf16[total, n], None, mean * groups, None, None
    return Call(grouped, arguments, {"RECIPE": Recipe()}, contents)


def _routed(tokens: int, experts: int, height: int) -> list[int]:
    """The table of an expert layer whose tokens choose at random."""
    rng, sizes = random.Random(0), [0] * experts
    for expert in rng.choices(range(experts), k=tokens * _TOP):
        sizes[expert] += 1
    bands = _bands(sizes, height)
    return _table([(g, own[0], first, stop) for g, first, stop, own in bands for _ in own])


def _hidden(count: int, height: int, f: int) -> tuple[Tensor, Tensor]:
    scales = stand_in(f32[count, height, f // 128], "")
    return e4m3[count, height, f], scales._replace(strides=(height * f // 128, 1, height))


def gate_and_up(tokens: int, experts: int, h: int, f: int) -> Call:
    count = tokens * _TOP
    is_sorted = f > 1024 and count > 48 * experts

    def contents(chosen: Mapping[str, Any], rng: random.Random) -> dict[str, list[int]]:
        sources = {} if is_sorted else {"sources": rng.choices(range(tokens), k=count)}
        return {"tiles": _routed(tokens, experts, chosen["BM"]), **sources}

    rows: Sequence[Tensor] = e4m3[tokens, h], f32[tokens, h // 128], i32[count]
    if is_sorted:
        rows = e4m3[count + 128, h], by_columns(count + 128, h // 128), None
    most = count // 32 + 2 * experts
    tensors = *rows, *_weights(experts, 2 * f, h), i32[count + 1, 4], *_hidden(most, 128, f)
    return Call(stages.swiglu, (*tensors, count), {}, contents)


def down(tokens: int, experts: int, h: int, f: int) -> Call:
    count = tokens * _TOP
    height = next((rows for rows in (8, 16, 32, 48) if 1.4 * count / experts + 3 <= rows), 128)
    inputs = *_hidden(count // height + experts, height, f), *_weights(experts, h, f)
    table = {"tiles": _routed(tokens, experts, height)}
    return Call(
        stages.down, (*inputs, i32[count + 1, 4], bf16[count, h], count), {}, lambda *_: table
    )


def _choices(tokens: int, experts: int) -> Any:
    return lambda _, rng: {"ids": rng.sample(range(experts), tokens * _TOP)}


def gate_and_up_of_pairs(tokens: int, experts: int, h: int, f: int) -> Call:
    inputs = e4m3[tokens, h], f32[tokens, h // 128], i32[tokens, _TOP], *_weights(experts, 2 * f, h)
    arguments = *inputs, *_hidden(tokens * _TOP, _TOP, f)
    return Call(stages.swiglu_of_pairs, arguments, {}, _choices(tokens, experts))


def down_of_pairs(tokens: int, experts: int, h: int, f: int) -> Call:
    inputs = *_hidden(tokens * _TOP, _TOP, f), i32[tokens, _TOP], f32[tokens, _TOP]
    arguments = *inputs, *_weights(experts, h, f), bf16[tokens, h]
    return Call(stages.down_of_pairs, arguments, {}, _choices(tokens, experts))
