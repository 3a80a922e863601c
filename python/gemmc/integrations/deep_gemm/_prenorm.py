"""The product before the norm of DeepSeek-V4's hyper-connections."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import math
from typing import Any

import gemmc as g

from ...lang._schedule import count_in
from ._checks import expect, tensor
from ._settings import settings

PARTS, M = g.Size("num_splits", dynamic=True), g.Size("M", dynamic=True)
N, K = g.Size("N"), g.Size("K")
_ROWS, _DEPTH, _MOST_COLUMNS = 64, 64, 32
# TF32 drops this many of FP32's bits.
_DROPPED_BITS = 13


def _tf32_in_two(x: g.Tile) -> tuple[g.Tile, g.Tile]:
    """Two BF16 tiles whose sum is `x`, rounded to TF32 by Veltkamp's splitting."""
    stretched = g.fma(x, 2.0**_DROPPED_BITS, x)
    is_finite = g.abs(stretched) < math.inf
    rounded = g.where(is_finite, stretched - (stretched - x), x)
    high = rounded.to(g.bf16)
    return high, g.where(g.abs(high) < math.inf, rounded - high, 0.0).to(g.bf16)


@g.kernel
def prenorm(
    a: g.bf16[M, K], b: g.f32[N, K], d: g.f32[PARTS, M, N], squares: g.f32[PARTS, M]
) -> None:
    """Each part sums its own run of K. Only the first block of columns stores the squares."""
    width = min(g.cdiv(N, 8) * 8, _MOST_COLUMNS)
    for part, m, n in g.work(PARTS, g.blocks(M, _ROWS), g.blocks(N, width)):
        run = g.cdiv(g.cdiv(K, _DEPTH), PARTS)
        acc, sums = g.accumulator(m, n), g.var(g.full((m, _DEPTH), 0.0))
        for step in g.steps(g.minimum((part + 1) * run, g.cdiv(K, _DEPTH)), start=part * run):
            k = g.span(step * _DEPTH, _DEPTH)
            for term in _tf32_in_two(b[n, k]):
                acc += g.dot(a[m, k], term.T)
            x = a[m, k].to(g.f32)
            sums.set(g.fma(x, x, sums))
        d[part, m, n] = acc
        total = sums.sum(axis=1)
        with g.when(n.start == 0):
            squares[part, m] = total


def tf32_hc_prenorm_gemm(
    a: Any, b: Any, d: Any, sqr_sum: Any, num_splits: int | None = None
) -> None:
    """`d = a @ b.T` for BF16 `a` and FP32 `b`, and in `sqr_sum` the sum of each row's squares.

    With `num_splits`, both results have that many parts in front, which the caller adds up.

    It is one kernel, which is not tuned. It rounds `b` to TF32, and multiplies by that as two BF16
    terms.
    """
    m, n = tensor(a, "a", 2).shape[0], tensor(b, "b", 2).shape[0]
    parts = () if num_splits is None else (count_in("num_splits", num_splits, 1, 2**16),)
    count_in("N", n, 1, 2**31 - 1)
    expect(d, "d", (*parts, m, n), "f32")
    expect(sqr_sum, "sqr_sum", (*parts, m), "f32")
    if not parts:
        d, sqr_sum = d[None], sqr_sum[None]
    prenorm(a, b, d, sqr_sum, num_sms=settings.num_sms)
