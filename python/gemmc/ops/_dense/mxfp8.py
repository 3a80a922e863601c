"""MXFP8 with many rows, multiplied in BF16.

In FP8, each 32 of K costs two FP32 instructions for each element of the result, which take three
times as long as BF16's MMAs. A scale that is a power of two can instead be multiplied into its
values: those of `a` in a pass of their own, and those of `b` on their way to the tensor cores. If
BF16 cannot hold some value, the product is made in FP8 after all.
"""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from collections.abc import Mapping, Sequence
from typing import Any

import gemmc as g

from ...runtime import Argument
from .._options import FP8
from .matmul import ACTIVATIONS, K, M, N, fp8, real, weights

LEAST_ROWS = 512
# BF16 holds every E4M3 or E5M2 value times a scale with one of these bytes.
_LEAST_SCALE, _MOST_SCALE = 10, 239
_ROWS, _COLUMNS = 16, 512


def constants_for(arguments: Sequence[Argument], usual: Mapping[str, Any]) -> dict[str, Any] | None:
    """The constants of `widened`, if it can stand in for this call of `matmul`."""
    a, a_scale, _, b_scale, _, _, out_scale = arguments
    is_mxfp8 = a.dtype in FP8 and a_scale.dtype == b_scale.dtype == "e8m0"
    is_plain = len(a.shape) == 2 and out_scale.kind == "none" and not usual["batch_invariant"]
    if not (is_mxfp8 and is_plain and usual["BLOCK"] == (1, 32) and not any(usual["OFFSET"])):
        return None
    return {name: usual[name] for name in ("ACTIVATION", "ACCUMULATE", "CONSTANT_WEIGHTS")}


@g.kernel
def widened(
    a: fp8[M, K],
    a_scale: g.e8m0[M, g.cdiv(K, 32)],
    b: weights(fp8[N, K]),
    b_scale: weights(g.e8m0[N, g.cdiv(K, 32)]),
    bias: weights(real[N]) | None,
    out: real[M, N],
    out_scale: g.f32[M, 1] | None = None,
    *,
    ACTIVATION: str | None = None,
    ACCUMULATE: bool = False,
    CONSTANT_WEIGHTS: bool = False,
) -> None:
    """It takes the arguments of `matmul`, but no `out_scale`."""
    x, w = g.scaled(a, a_scale, (1, 32)), g.scaled(b, b_scale, (1, 32))
    wide, is_inexact = g.scratch(g.bf16[M, K], "wide"), g.scratch(g.i32[1], "is_inexact")
    for _ in g.work(1):
        is_inexact[0] = 0

    across, checks = g.cdiv(K, _COLUMNS), (g.cdiv(M, _ROWS), g.cdiv(N, _ROWS))
    direct = dict.fromkeys(("a", "a_scale", "b", "b_scale"), "direct")
    schedule = g.Schedule(warpgroups=2, ctas_per_sm=4, transfers=direct)
    for item in g.work(sum(checks) + checks[0] * across, schedule=schedule):
        with g.when(item < checks[0]):
            _check(a, a_scale, item, is_inexact)
        with g.when((item >= checks[0]) & (item < sum(checks))):
            _check(b, b_scale, g.maximum(item - checks[0], 0), is_inexact)
        with g.when(item >= sum(checks)):
            own = g.maximum(item - sum(checks), 0)
            m, k = g.span(own // across * _ROWS, _ROWS), g.span(own % across * _COLUMNS, _COLUMNS)
            wide[m, k] = x[m, k].to(g.bf16)

    def finish(acc: Any, m: g.Block, n: g.Block) -> None:
        y = ACTIVATIONS[ACTIVATION](acc if bias is None else acc + bias[n])
        out[m, n] = y + out[m, n] if ACCUMULATE else y

    # Only one of these two products has any columns.
    columns = g.expect(g.where(is_inexact[0] > 0, 0, N), N)
    for m, n in g.work(g.blocks(M), g.blocks(columns)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            # `dot` would mask a block that stops at K, not knowing that `.to` kept its zeros.
            whole = g.span(k.start, k.size)
            acc += g.dot(wide[m, whole], w[n, whole].to(g.bf16).T)
        finish(acc, m, n)
    for m, n in g.work(g.blocks(M, 128), g.blocks(g.where(is_inexact[0] > 0, N, 0), 64)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, 128):
            acc += g.dot(x[m, k], w[n, k].T)
        finish(acc, m, n)


def _check(values: g.View, scales: g.View, block: Any, is_inexact: Any) -> None:
    """Sets `is_inexact` if BF16 may not hold one of the values in a block of rows."""
    rows = g.span(block * _ROWS, _ROWS, stop=values.shape[0])

    def is_extreme(k: g.Block) -> g.Tile:
        own = scales[rows, k].bitcast(g.u8)
        return g.where((own < _LEAST_SCALE) | (own > _MOST_SCALE), 1, 0)

    for k in g.steps(scales.shape[1], 256):
        # A block of zeros often has the least scale, which does no harm.
        with g.when(is_extreme(k).max() > 0):
            for part in g.steps(256, 8):
                own = g.span(k.start + part.start, 8)
                magnitudes = values[rows, g.span(32 * own.start, 256)].bitcast(g.u8) & 0x7F
                is_used = magnitudes.reshape(rows, own, 32).max(axis=2) > 0
                with g.when(g.where(is_used, is_extreme(own), 0).max() > 0):
                    g.atomic_max(is_inexact, 0, 1)
