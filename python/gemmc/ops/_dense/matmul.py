"""The general product: any block of scales or none, a batch, and every epilogue."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc, attr-defined"

import functools
from collections.abc import Callable
from typing import Any

import gemmc as g

from .._quantize.quantize import quantized

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")
# The shapes of the scales depend on BLOCK and OFFSET. Errors show these names.
AM, AK = g.Size("M or 1", dynamic=True), g.Size("blocks of K")
WN, WK = g.Size("blocks of N"), g.Size("blocks of b's K")
fp8 = g.e4m3 | g.e5m2
operand = fp8 | g.bf16 | g.f16
scale = g.f32 | g.bf16 | g.e8m0
real = g.bf16 | g.f16 | g.f32

ACTIVATIONS: dict[str | None, Callable[[g.Tile], g.Tile]] = {
    None: lambda x: x,
    "relu": g.relu,
    "gelu": g.gelu,
    "gelu_tanh": functools.partial(g.gelu, approximate="tanh"),
    "silu": g.silu,
}


def weights(annotation: Any) -> Any:
    return g.constant(annotation, when="CONSTANT_WEIGHTS")


@functools.cache
def matmul(batched: bool) -> g.Kernel:
    B = (g.Size("B", dynamic=True),) if batched else ()

    @g.kernel
    def product(
        a: operand[(*B, M, K)],
        a_scale: scale[(*B, AM, AK)] | None,
        b: weights(operand[(*B, N, K)]),
        b_scale: weights(scale[(*B, WN, WK)]) | None,
        bias: weights(real[N]) | None,
        out: (real | fp8)[(*B, M, N)],
        out_scale: g.f32[(*B, M, g.cdiv(N, 128))] | None = None,
        *,
        BLOCK: tuple[int | None, int | None] = (128, 128),
        A_ROWS: int | None = 1,
        OFFSET: tuple[int, int] = (0, 0),
        ACTIVATION: str | None = None,
        ACCUMULATE: bool = False,
        CONSTANT_WEIGHTS: bool = False,
        FAST_ACCUM: bool = False,
    ) -> None:
        x = a if a_scale is None else g.scaled(a, a_scale, (A_ROWS, BLOCK[1]))
        w = b if b_scale is None else g.scaled(b, b_scale, BLOCK, offset=OFFSET)
        for *i, m, n in g.work(*B, g.blocks(M), g.blocks(N)):
            acc = g.accumulator(m, n)
            for k in g.steps(K, g.auto):
                acc += g.dot(x[(*i, m, k)], w[(*i, n, k)].T, fast_accum=FAST_ACCUM)
            y = ACTIVATIONS[ACTIVATION](acc if bias is None else acc + bias[n])
            if ACCUMULATE:
                y = y + out[(*i, m, n)]
            if out_scale is not None:
                y, out_scale[(*i, m, n // 128)] = quantized(y, out.dtype, 1, 128)
            out[(*i, m, n)] = y

    return product
