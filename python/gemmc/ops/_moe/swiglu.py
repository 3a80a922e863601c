"""An expert's two products: the gate and up projections with SwiGLU, and the down projection.

Between them the hidden values are in FP8, in whole tiles.
"""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any

import gemmc as g

from .._grouped.grouped import fp8, real, scale
from .._grouped.tiling import usual_tiles
from .._quantize.quantize import quantized
from .routing import E, H, R, T, Table, walk

Q, F, ROWS = g.Size("Q", dynamic=True), g.Size("F"), g.Size("ROWS")
# How many scales the weights have along F, which depends on OFFSET.
WF = g.Size("WF")


def gate_and_up(b: g.View, b_scale: g.View, offset: int | None) -> tuple[Any, Any]:
    """`b` as each projection scales it. With an `offset`, each has rows of scales to itself."""
    if offset is None:
        both = g.scaled(b, b_scale, (128, 128))
        return both, both
    gap = 128 * g.cdiv(offset + F, 128) - F
    gate, up = (g.scaled(b, b_scale, (128, 128), offset=(offset + i, 0)) for i in (0, gap))
    return gate, up


def activated(gate: Any, up: Any, alpha: float, beta: float, limit: float | None) -> Any:
    if limit is not None:
        gate, up = g.minimum(gate, limit), g.clamp(up, -limit, limit)
    gated = g.silu(gate) if alpha == 1 else gate * g.sigmoid(alpha * gate)
    return gated * (up + beta if beta else up)


# The down projection can then read its table and its weights without waiting.
FIRST = g.Schedule(launch_after_wait=True)


@g.kernel(schedule=FIRST)
def swiglu(
    a: fp8[T, H],
    a_scale: scale[T, g.cdiv(H, 128)],
    sources: g.i32[R] | None,
    b: fp8[E, 2 * F, H],
    b_scale: scale[E, WF, g.cdiv(H, 128)],
    bias: real[E, 2 * F] | None,
    tiles: Table,
    out: g.e4m3[Q, ROWS, F],
    out_scale: g.f32[Q, ROWS, g.cdiv(F, 128)],
    usual_pairs: g.i32,
    *,
    BM: Any = g.auto(8, 16, 32, 48, 64, 128),
    ACTIVATION: tuple[float, float, float | None] = (1.0, 0.0, None),
    POWER_OF_TWO: bool = False,
    OFFSET: int | None = None,
) -> None:
    """Fills each tile from its rows of `a`, or from the rows that `sources` names for them."""
    x, (w1, w3) = g.scaled(a, a_scale, (1, 128)), gate_and_up(b, b_scale, OFFSET)
    g.expect(T, usual_pairs)
    for tile, expert, m, f in walk(tiles, usual_tiles(usual_pairs, E, BM), BM, F, 128):
        rows = m if sources is None else g.where(m.indices < m.stop, sources[m], -1)
        gate, up = g.accumulator(m, f), g.accumulator(m, f)
        for k in g.steps(H, g.auto):
            gate += g.dot(x[rows, k], w1[expert, f, k].T)
            up += g.dot(x[rows, k], w3[expert, f + F, k].T)
        if bias is not None:
            gate, up = gate + bias[expert, f], up + bias[expert, f + F]
        hidden = g.where(m.indices < m.stop, activated(gate, up, *ACTIVATION), 0.0)
        values, scales = quantized(hidden, g.e4m3, 1, 128, POWER_OF_TWO)
        out[tile, :BM, f], out_scale[tile, :BM, f // 128] = values, scales


@g.kernel
def down(
    a: g.e4m3[Q, ROWS, F],
    a_scale: g.f32[Q, ROWS, g.cdiv(F, 128)],
    b: g.constant(fp8[E, H, F]),
    b_scale: g.constant(scale[E, g.cdiv(H, 128), WF]),
    bias: real[E, H] | None,
    tiles: g.constant(Table),
    out: g.bf16[R, H],
    usual_pairs: g.i32,
    *,
    OFFSET: int = 0,
    BN: Any = g.auto(64, 128, 256),
) -> None:
    """Projects each tile down, into its rows of `out`.

    The kernel before it must have `launch_after_wait`, as only the hidden values are waited for.
    """
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128), offset=(0, OFFSET))
    usual = usual_tiles(usual_pairs, E, int(ROWS))
    g.expect(Q, usual)
    g.expect(R, usual_pairs)
    for tile, expert, m, n in walk(tiles, usual, ROWS, H, BN):
        acc = g.accumulator(m, n)
        for k in g.steps(F, g.auto):
            acc += g.dot(x[tile, :, k], w[expert, n, k].T)
        out[m, n] = acc if bias is None else acc + bias[expert, n]
