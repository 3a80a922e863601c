"""A linear layer for a weight in any format, with the quantiser of its activations."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any

import gemmc as g

from .._dense.matmul import ACTIVATIONS, K, M, N, real, weights
from .._quantize.quantize import quantized
from .._weight import Format, Tensors, annotate, matrix, rescaled

Values, Scales, Zeros, Late = map(weights, annotate("weight"))

# E2M1's largest value, 6, times 2^6 is just inside E4M3.
_HEADROOM = 6
# E4M3 would hold scales 14 binades apart, but the tensor cores' FP8 sums keep only this range.
_RANGE = 10


@g.kernel
def linear(
    x: (g.bf16 | g.f16)[M, K],
    values: Values,
    scales: Scales,
    zeros: Zeros,
    late: Late,
    bias: weights(real[N]) | None,
    out: real[M, N],
    *,
    FORMAT: Format,
    QUANTIZE: bool = False,
    POWER_OF_TWO: bool = False,
    WIDEN: bool = False,
    ACTIVATION: str | None = None,
    CONSTANT_WEIGHTS: bool = False,
) -> None:
    """WIDEN needs QUANTIZE, and first rewrites an MXFP4 weight in FP8, which pays for many rows."""
    weight = Tensors(values, scales, zeros, late)

    def multiply(a: Any, w: Any, rows: Any = M, tile: Any = (g.auto,) * 3) -> None:
        for m, n in g.work(g.blocks(rows, tile[0]), g.blocks(N, tile[1])):
            acc = g.accumulator(m, n)
            for k in g.steps(K, tile[2]):
                acc += g.dot(a[m, k], w[n, k].T)
            y = rescaled(acc, weight, FORMAT, n)
            out[m, n] = ACTIVATIONS[ACTIVATION](y if bias is None else y + bias[n])

    if not WIDEN:
        multiply(_quantize(x, POWER_OF_TWO) if QUANTIZE else x, matrix(weight, FORMAT))
        return
    is_inexact = g.scratch(g.i32[1], "is_inexact")
    a = _quantize(x, POWER_OF_TWO, is_inexact)
    multiply(a, _widen(values, scales, is_inexact))
    # This product has no rows, unless the first must be done again from 4 bits. That is rare, so
    # its tile is one that compiles quickly.
    multiply(a, matrix(weight, FORMAT), g.where(is_inexact[0] > 0, M, 0), (64, 128, 128))


def _quantize(x: g.View, power_of_two: bool, flag: Any = None) -> Any:
    """`x` in FP8. This stage also clears `flag`."""
    values = g.scratch(g.e4m3[M, K], "rows")
    scales = g.scratch(g.f32[M, g.cdiv(K, 128)], "row_scales")
    for m, k in g.work(g.blocks(M), g.blocks(K)):
        values[m, k], scales[m, k // 128] = quantized(x[m, k], g.e4m3, 1, 128, power_of_two)
        if flag is not None:
            with g.when((m.start == 0) & (k.start == 0)):
                flag[0] = 0
    return g.scaled(values, scales, (1, 128))


def _power_of_two(exponent: g.Tile) -> g.Tile:
    bits: g.Tile = g.clamp(exponent + 127, 0, 254) << 23
    return bits.bitcast(g.f32)


def _widen(codes: g.View, exponents: g.View, is_inexact: Any) -> Any:
    """An MXFP4 weight as FP8 in blocks of 128 x 128. Sets `is_inexact` if those cannot hold it.

    Each block takes its largest scale, and the rest of each scale goes into the values.
    """
    values = g.scratch(g.e4m3[N, K], "wide")
    scales = g.scratch(g.f32[g.cdiv(N, 128), g.cdiv(K, 128)], "wide_scales")
    for n, k in g.work(g.blocks(N, 128), g.blocks(K, 128)):
        own = exponents[n, k // 32].bitcast(g.u8).reshape(n, 4, 1)
        base = own.max(keepdims=True)
        groups = g.packed(codes, g.e2m1)[n, k].reshape(n, 4, 32)
        values[n, k] = (groups * _power_of_two(own - base + _HEADROOM)).reshape(n, k)
        scales[n // 128, k // 128] = _power_of_two(base - 127 - _HEADROOM).reshape(1, 1)
        # A group of zeros often has the least scale, which does no harm. 255 is NaN.
        is_used = (codes[n, k // 2] & 0x77).reshape(n, 4, 16).max(axis=2, keepdims=True) > 0
        is_lost = is_used & ((own < base - _RANGE) | (base < 32)) | (own > 222)
        with g.when(g.where(is_lost, 1, 0).max() > 0):
            g.atomic_max(is_inexact, 0, 1)
    return g.scaled(values, scales, (128, 128))
