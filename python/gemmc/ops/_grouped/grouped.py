"""Block-scaled products in which each group of rows has weights of its own."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from collections.abc import Iterator
from typing import Any

import gemmc as g

from .._dense.matmul import ACTIVATIONS
from .._quantize.quantize import quantized
from .tiling import Banded, banded, integer, rows_of, unlisted

R = g.Size("R", dynamic=True)
G, N, K = g.Size("G"), g.Size("N"), g.Size("K")
# The shapes of the scales depend on the recipe.
AK, WN, WK = g.Size("blocks of K"), g.Size("blocks of N"), g.Size("blocks of b's K")
fp8 = g.e4m3 | g.e5m2
scale = g.f32 | g.bf16 | g.e8m0
real = g.bf16 | g.f16 | g.f32


def items(
    tiles: Any, bounds: Any, counted: bool, height: int, block: int, peers: int | None
) -> Iterator[Any]:
    """Each group, rows and columns to compute. With no `peers`, a CTA takes a whole group."""

    def rows(group: Any) -> tuple[Any, Any]:
        return rows_of(bounds, group, R, counted=counted)

    if peers is None:
        for group, n in g.work(G, g.blocks(N, block)):
            start, stop = rows(group)
            for m in g.steps(stop, height, start=start):
                yield group, m, n
    elif tiles is None:
        yield from unlisted(rows, int(G), height, int(N), block, peers)
    else:
        yield from banded(tiles, height, int(N), block, peers)


def multiply(
    views: tuple[Any, ...], recipe: Any, group: Any, rows: tuple[Any, ...], n: g.Block
) -> None:
    """Computes one tile. `rows` indexes `a` and `out`, and ends with a block.

    `recipe` has the `block`, `offset`, `activation` and `accumulate` of `scaled_mm`.
    """
    a, a_scale, b, b_scale, bias, out, out_scale = views
    # A scale that is the same all along K is applied once, after the loop.
    late = recipe.block[1] is None
    x = g.scaled(a, a_scale, (1, recipe.block[1]))
    w = b if late else g.scaled(b, b_scale, recipe.block, offset=recipe.offset)
    acc = g.accumulator(rows[-1], n)
    for k in g.steps(K, 128):
        acc += g.dot(x[(*rows, k)], w[group, n, k].T)
    y = acc * b_scale[group, n if recipe.block[0] else 0, 0] if late else acc
    y = ACTIVATIONS[recipe.activation](y if bias is None else y + bias[group, n])
    if recipe.accumulate:
        y = y + out[(*rows, n)]
    if out_scale is not None:
        y, out_scale[(*rows, n // 128)] = quantized(y, out.dtype, 1, 128)
    out[(*rows, n)] = y


@g.kernel
def grouped(
    a: fp8[R, K],
    a_scale: scale[R, AK],
    b: fp8[G, N, K],
    b_scale: scale[G, WN, WK],
    bias: real[G, N] | None,
    offsets: integer[G + 1] | None,
    tiles: Banded | None,
    out: (real | fp8)[R, N],
    out_scale: g.f32[R, g.cdiv(N, 128)] | None,
    *,
    BM: int,
    BN: int,
    PEERS: int | None,
    RECIPE: Any,
) -> None:
    """The groups' rows lie one after another."""
    for group, m, n in items(tiles, offsets, False, BM, BN, PEERS):
        multiply((a, a_scale, b, b_scale, bias, out, out_scale), RECIPE, group, (m,), n)


@g.kernel
def masked(
    a: fp8[G, R, K],
    a_scale: scale[G, R, AK],
    b: fp8[G, N, K],
    b_scale: scale[G, WN, WK],
    bias: real[G, N] | None,
    counts: integer[G] | None,
    tiles: Banded | None,
    out: (real | fp8)[G, R, N],
    out_scale: g.f32[G, R, g.cdiv(N, 128)] | None,
    *,
    BM: int,
    BN: int,
    PEERS: int | None,
    RECIPE: Any,
) -> None:
    """Each group has room for R rows, and uses the first few."""
    for group, m, n in items(tiles, counts, True, BM, BN, PEERS):
        # Spelling out that tiles start at multiples of BM lets TMA carry `a_scale`.
        m = g.span(m.start // BM * BM, BM, stop=m.stop)
        multiply((a, a_scale, b, b_scale, bias, out, out_scale), RECIPE, group, (group, m), n)
