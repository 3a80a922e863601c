"""An expert layer in Triton. Its products gather and scatter their rows, so nothing is permuted."""

import functools
from collections.abc import Callable, Mapping

import triton
import triton.language as tl

from ._data import BLOCK, cdiv
from ._moe import TOP, Layer
from ._work import Shape

_PAIRS_A_PROGRAM = 256
# For each height: columns, which divide 128 so that a tile has one weight scale a K block; whether
# the weights are the dot's first operand; warps; stages.
_TILINGS = {
    16: [
        *((32, False, 2, 5), (32, False, 4, 10), (64, False, 4, 5), (128, False, 4, 4)),
        *((64, True, 4, 3), (64, True, 4, 5), (64, True, 4, 10), (128, True, 4, 4)),
    ],
    32: [(64, True, 4, 3), (64, True, 4, 5), (128, True, 4, 3), (128, True, 8, 5)],
    64: [(64, False, 4, 4), (128, False, 4, 2), (128, False, 4, 3), (128, False, 4, 4)],
    128: [(64, False, 4, 3), (128, False, 8, 2), (128, False, 8, 3), (128, False, 8, 4)],
}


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
    pairs: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SWAP: tl.constexpr,
) -> None:
    """With no `order`, each pair has a tile to itself. `pairs` only keys the autotuner."""
    tile, first_column = tl.program_id(1), tl.program_id(0) * COLUMNS
    if order is None:
        real, pair = tl.arange(0, ROWS) < 1, tile + tl.zeros((ROWS,), tl.int32)
        expert = tl.load(ids + tile).to(tl.int64)
    else:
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
    w = b + expert * N * K + column[:, None] * K + depth
    w_scale = b_scale + (expert * (N // 128) + first_column // 128) * (K // 128)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if SWAP:
        total = total.T
    for block in range(K // 128):
        scales = tl.load(a_scale + row * (K // 128) + block, real, 0) * tl.load(w_scale + block)
        tokens, weights = tl.load(x + block * 128, real[:, None], 0.0), tl.load(w + block * 128)
        if SWAP:
            total += tl.dot(weights, tokens.T) * scales[None, :]
        else:
            total += tl.dot(tokens, weights.T) * scales[:, None]
    if SWAP:
        total = total.T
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
_tuned_products = {
    rows: triton.autotune(
        [
            triton.Config({"COLUMNS": columns, "SWAP": swap}, num_warps=warps, num_stages=stages)
            for columns, swap, warps, stages in tilings
        ],
        key=["pairs", "N", "K"],
        do_bench=functools.partial(triton.testing.do_bench, warmup=1, rep=4),
    )(_product)
    for rows, tilings in _TILINGS.items()
}


def _layer(rows: int, layer: Layer) -> None:
    tokens, (experts, h, _) = len(layer.x), layer.w2.shape
    pairs, slots = tokens * TOP, triton.next_power_of_2(experts)
    tiles = min(pairs, pairs // rows + experts)
    order = heights = None
    # One token's experts all differ, so there is nothing to sort.
    if tokens > 1:
        counts, heights = layer.ids.new_zeros(slots + tiles).split([slots, tiles])
        ranks, order = layer.ids.new_empty(pairs), layer.ids.new_empty(tiles * rows)
        grid = (cdiv(pairs, _PAIRS_A_PROGRAM),)
        _count[grid](layer.ids, counts, ranks, pairs, _PAIRS_A_PROGRAM)
        _place[grid](layer.ids, counts, ranks, order, heights, pairs, _PAIRS_A_PROGRAM, slots, rows)

    def programs(arguments: Mapping[str, int]) -> tuple[int, int]:
        return arguments["N"] // arguments["COLUMNS"], tiles

    x = layer.x
    for b, b_scale, gated in (
        (layer.w13, layer.w13_scale, False),
        (layer.w2, layer.w2_scale, True),
    ):
        _, n, k = b.shape
        a, a_scale = b.new_empty(len(x), k), b_scale.new_empty(len(x), k // BLOCK)
        _quantise[(cdiv(a_scale.numel(), 16),)](x, a, a_scale, a_scale.numel(), k, gated)
        x = x.new_empty(pairs, n)
        _tuned_products[rows][programs](
            *(a, a_scale, b, b_scale, x, layer.ids, order, heights, pairs),
            *(n, k, 1 if gated else TOP, rows),
        )
    _combine[cdiv(h, 1024), tokens](x, layer.weights, layer.out, h, TOP)


def variants(shape: Shape) -> dict[str, Callable[[Layer], None]]:
    """The two products share a height. The rest of each one's tiling is tuned at its first call."""
    mean = shape[0] * TOP / shape[1]
    heights = (16,) if mean <= 8 else (32, 64) if mean <= 32 else (64, 128)
    return {f"{rows} rows": functools.partial(_layer, rows) for rows in heights}
