"""The first half of an expert: its gate and up projections, and SwiGLU, with the result in FP8."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any

import gemmc as g

from .grouped import fp8, real, scale
from .quantize import quantized
from .tiling import Table, read_tile

T, R = g.Size("T", dynamic=True), g.Size("R", dynamic=True)
E, F, H = g.Size("E"), g.Size("F"), g.Size("H")


def activated(gate: Any, up: Any, alpha: float, beta: float, limit: float | None) -> Any:
    if limit is not None:
        gate, up = g.minimum(gate, limit), g.clamp(up, -limit, limit)
    gated = g.silu(gate) if alpha == 1 else gate * g.sigmoid(alpha * gate)
    return gated * (up + beta if beta else up)


@g.kernel
def swiglu(
    a: fp8[T, H],
    a_scale: scale[T, g.cdiv(H, 128)],
    sources: g.i32[R] | None,
    b: fp8[E, 2 * F, H],
    b_scale: scale[E, g.cdiv(2 * F, 128), g.cdiv(H, 128)],
    bias: real[E, 2 * F] | None,
    tiles: Table,
    out: g.e4m3[R, F],
    out_scale: g.f32[R, g.cdiv(F, 128)],
    *,
    BM: int,
    ACTIVATION: tuple[float, float, float | None] = (1.0, 0.0, None),
) -> None:
    """Row `r` of the result comes from row `sources[r]` of `a`, or else from row `r`."""
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for number, f in g.work(tiles[0, 0], g.blocks(F, 128)):
        expert, m = read_tile(tiles, number, BM)
        rows = m if sources is None else sources[m]
        gate, up = g.accumulator(m, f), g.accumulator(m, f)
        for k in g.steps(H, 128):
            tokens = x[rows, k]
            gate += g.dot(tokens, w[expert, f, k].T)
            up += g.dot(tokens, w[expert, f + F, k].T)
        if bias is not None:
            gate, up = gate + bias[expert, f], up + bias[expert, f + F]
        hidden = activated(gate, up, *ACTIVATION)
        out[m, f], out_scale[m, f // 128] = quantized(hidden, g.e4m3, 1, 128)
