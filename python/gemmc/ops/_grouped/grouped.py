"""Block-scaled products in which each group of rows has weights of its own."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import functools
from collections.abc import Iterator
from typing import Any

import gemmc as g

from .._dense.matmul import ACTIVATIONS
from .._quantize.quantize import quantized
from .._weight import Format, Matrix, Tensors, annotate
from .tiling import Banded, banded, integer, rows_of, unlisted, usual_tiles

R = g.Size("R", dynamic=True)
G, N, K = g.Size("G"), g.Size("N"), g.Size("K")
# The shapes of the scales depend on the recipe.
AK, WN, WK = g.Size("blocks of K"), g.Size("blocks of N"), g.Size("blocks of b's K")
fp8 = g.e4m3 | g.e5m2
operand = fp8 | g.bf16 | g.f16
scale = g.f32 | g.bf16 | g.e8m0
real = g.bf16 | g.f16 | g.f32
Values, Scales, Zeros, Late = annotate("b", G)
HEIGHTS, WIDTHS = g.auto(16, 32, 48, 64, 96, 128, 256), g.auto(64, 128, 256)


def items(
    tiles: Any, bounds: Any, counted: bool, rows: Any, height: int, block: int
) -> Iterator[Any]:
    """Each group, rows and columns to compute. The groups usually have `rows` rows between them."""
    g.expect(R, g.cdiv(rows, G) if counted else rows)
    usual = usual_tiles(rows, G, height)
    if tiles is not None:
        return banded(tiles, usual, height, int(N), block)
    find_rows = functools.partial(rows_of, bounds, rows=R, counted=counted)
    return unlisted(find_rows, int(G), usual, height, int(N), block)


def multiply(
    views: tuple[Any, ...],
    recipe: Any,
    form: Format | None,
    group: Any,
    rows: tuple[Any, ...],
    n: g.Block,
) -> None:
    """Computes one tile. `rows` indexes `a` and `out`, and ends with a block.

    `recipe` has the `block`, `offset`, `activation` and `accumulate` of `scaled_mm`. `form` is
    that of a Weight, which has a block of its own.
    """
    a, a_scale, weight, bias, out, out_scale = views
    form = form or Format(block=recipe.block)
    x = a if a_scale is None else g.scaled(a, a_scale, (1, recipe.block[1]))
    w = Matrix(weight, form, recipe.offset)
    acc = g.accumulator(rows[-1], n)
    for k in g.steps(K, g.auto):
        acc += g.dot(x[(*rows, k)], w[group, n, k].T)
    y = w.rescaled(acc, group, n)
    y = ACTIVATIONS[recipe.activation](y if bias is None else y + bias[group, n])
    if recipe.accumulate:
        y = y + out[(*rows, n)]
    if out_scale is not None:
        y, out_scale[(*rows, n // 128)] = quantized(y, out.dtype, 1, 128)
    out[(*rows, n)] = y


@g.kernel
def grouped(
    a: operand[R, K],
    a_scale: scale[R, AK] | None,
    b: Values,
    b_scale: Scales,
    bias: real[G, N] | None,
    offsets: integer[G + 1] | None,
    tiles: Banded | None,
    out: (real | fp8)[R, N],
    out_scale: g.f32[R, g.cdiv(N, 128)] | None,
    usual_rows: g.i32,
    b_zeros: Zeros = None,
    b_late: Late = None,
    *,
    BM: Any = HEIGHTS,
    BN: Any = WIDTHS,
    RECIPE: Any,
    FORMAT: Format | None = None,
) -> None:
    """The groups' rows lie one after another."""
    views = a, a_scale, Tensors(b, b_scale, b_zeros, b_late), bias, out, out_scale
    for group, m, n in items(tiles, offsets, False, usual_rows, BM, BN):
        multiply(views, RECIPE, FORMAT, group, (m,), n)


@g.kernel
def masked(
    a: operand[G, R, K],
    a_scale: scale[G, R, AK] | None,
    b: Values,
    b_scale: Scales,
    bias: real[G, N] | None,
    counts: integer[G] | None,
    tiles: Banded | None,
    out: (real | fp8)[G, R, N],
    out_scale: g.f32[G, R, g.cdiv(N, 128)] | None,
    usual_rows: g.i32,
    b_zeros: Zeros = None,
    b_late: Late = None,
    *,
    BM: Any = HEIGHTS,
    BN: Any = WIDTHS,
    RECIPE: Any,
    FORMAT: Format | None = None,
) -> None:
    """Each group has room for R rows, and uses the first few."""
    views = a, a_scale, Tensors(b, b_scale, b_zeros, b_late), bias, out, out_scale
    for group, m, n in items(tiles, counts, True, usual_rows, BM, BN):
        # Spelling out that tiles start at multiples of BM lets TMA carry `a_scale`.
        m = g.span(m.start // BM * BM, BM, stop=m.stop)
        multiply(views, RECIPE, FORMAT, group, (group, m), n)
