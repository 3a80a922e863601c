"""An expert layer in Triton. Its products gather and scatter their rows, so nothing is permuted."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl

from ._data import BLOCK, cdiv
from ._moe import TOP, Layer
from ._work import Shape

_PAIRS_A_PROGRAM = 256


class Tiling(NamedTuple):
    rows: int
    columns: int  # Divides 128, so a tile has one weight scale a K block.
    warps: int
    stages: int


def _tilings(mean_rows: float) -> list[Tiling]:
    always = [Tiling(64, 128, 4, 3), Tiling(64, 128, 4, 4)]
    if mean_rows <= 16:
        return [Tiling(16, 32, 2, 5), Tiling(16, 64, 4, 5), Tiling(16, 128, 4, 4), always[1]]
    return [*always, Tiling(64, 64, 4, 4), Tiling(128, 128, 8, 4)]


def _count_program(
    ids: tl.tensor, counts: tl.tensor, ranks: tl.tensor, pairs: tl.constexpr, SIZE: tl.constexpr
) -> None:
    pair = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    real = pair < pairs
    rank = tl.atomic_add(counts + tl.load(ids + pair, real, 0), 1, real, sem="relaxed")
    tl.store(ranks + pair, rank, real)


def _place_program(
    ids: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    order: tl.tensor,
    heights: tl.tensor,
    pairs: tl.constexpr,
    SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Lists the pairs by expert, padded to whole tiles, and each tile's count of real rows."""
    pair = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    real = pair < pairs
    expert, rank = tl.load(ids + pair, real, 0), tl.load(ranks + pair, real, 0)
    tiles = tl.cdiv(tl.load(counts + tl.arange(0, EXPERTS)), ROWS)
    place = tl.gather(tl.cumsum(tiles, 0) - tiles, expert, 0) * ROWS + rank
    tl.store(order + place, pair, real)
    tl.store(heights + place // ROWS, tl.load(counts + expert) - rank, real & (rank % ROWS == 0))


def _quantise_program(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    blocks: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    block = tl.program_id(0) * 16 + tl.arange(0, 16)
    real, element = block[:, None] < blocks, block[:, None] * 128 + tl.arange(0, 128)
    if GATED:
        source = x + element + block[:, None] * 128 // WIDTH * WIDTH
        gate = tl.load(source, real).to(tl.float32)
        wide = gate * tl.sigmoid(gate) * tl.load(source + WIDTH, real).to(tl.float32)
    else:
        wide = tl.load(x + element, real).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide), 1), 1e-10) / 448
    tl.store(values + element, (wide * (1 / scale)[:, None]).to(tl.float8e4nv), real)
    tl.store(scales + block, scale, block < blocks)


def _product_program(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    heights: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, first_column = tl.program_id(1), tl.program_id(0) * COLUMNS
    height = tl.load(heights + tile)
    if height == 0:
        return
    real = tl.arange(0, ROWS) < height
    pair = tl.load(order + tile * ROWS + tl.arange(0, ROWS), real, 0)
    expert = tl.load(ids + tl.load(order + tile * ROWS)).to(tl.int64)
    row, column, depth = (
        pair // PAIRS_A_ROW,
        first_column + tl.arange(0, COLUMNS),
        tl.arange(0, 128),
    )
    x = a + row[:, None] * K + depth
    w = b + expert * N * K + column * K + depth[:, None]
    w_scale = b_scale + (expert * (N // 128) + first_column // 128) * (K // 128)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(K // 128):
        scales = tl.load(a_scale + row * (K // 128) + block, real, 0) * tl.load(w_scale + block)
        part = tl.dot(tl.load(x + block * 128, real[:, None], 0.0), tl.load(w + block * 128))
        total += part * scales[:, None]
    tl.store(out + pair[:, None] * N + column, total.to(tl.bfloat16), real[:, None])


def _combine_program(
    results: tl.tensor, weights: tl.tensor, out: tl.tensor, H: tl.constexpr, CHOICES: tl.constexpr
) -> None:
    token, column = tl.program_id(1), tl.program_id(0) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        total += tl.load(results + pair * H + column, column < H) * tl.load(weights + pair)
    tl.store(out + token * H + column, total.to(tl.bfloat16), column < H)


_count, _place, _quantise, _product, _combine = map(
    triton.jit,
    (_count_program, _place_program, _quantise_program, _product_program, _combine_program),
)


def _layer(tiling: Tiling, layer: Layer) -> None:
    tokens, (experts, h, _) = len(layer.x), layer.w2.shape
    pairs, slots = tokens * TOP, triton.next_power_of_2(experts)
    tiles = min(pairs, pairs // tiling.rows + experts)
    counts, heights = layer.ids.new_zeros(slots + tiles).split([slots, tiles])
    ranks, order = layer.ids.new_empty(pairs), layer.ids.new_empty(tiles * tiling.rows)
    grid = (cdiv(pairs, _PAIRS_A_PROGRAM),)
    _count[grid](layer.ids, counts, ranks, pairs, _PAIRS_A_PROGRAM)
    _place[grid](
        layer.ids, counts, ranks, order, heights, pairs, _PAIRS_A_PROGRAM, slots, tiling.rows
    )

    x = layer.x
    for b, b_scale, gated in (
        (layer.w13, layer.w13_scale, False),
        (layer.w2, layer.w2_scale, True),
    ):
        _, n, k = b.shape
        a, a_scale = b.new_empty(len(x), k), b_scale.new_empty(len(x), k // BLOCK)
        _quantise[(cdiv(a_scale.numel(), 16),)](x, a, a_scale, a_scale.numel(), k, gated)
        x = x.new_empty(pairs, n)
        _product[n // tiling.columns, tiles](
            *(a, a_scale, b, b_scale, x, layer.ids, order, heights),
            *(n, k, 1 if gated else TOP, tiling.rows, tiling.columns),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    _combine[cdiv(h, 1024), tokens](x, layer.weights, layer.out, h, TOP)


def variants(shape: Shape) -> dict[str, Callable[[Layer], None]]:
    return {
        f"{tiling.rows}x{tiling.columns}, {tiling.stages} stages": functools.partial(_layer, tiling)
        for tiling in _tilings(shape[0] * TOP / shape[1])
    }
