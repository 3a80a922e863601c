"""A linear layer for a weight in any format, with the quantiser of its activations."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any, Literal

import gemmc as g

from .. import _rebased
from .._dense.matmul import ACTIVATIONS, K, M, N, real, weights
from .._quantize.quantize import quantized
from .._weight import Format, Matrix, Tensors, annotate, best_order, interleaved

Values, Scales, Zeros, Late = map(weights, annotate("weight"))

Method = Literal["plain", "interleaved", "rebased", "widened"]
"""The first two multiply the weight as it is, and the second has the rows in the order that suits
4 bits. The others are for MXFP4 and FP8 rows, and make the weight FP8: in registers, or in memory.
"""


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
    METHOD: Method = "plain",
    ACTIVATION: str | None = None,
    CONSTANT_WEIGHTS: bool = False,
    TILE: tuple[Any, Any, Any] = (g.auto,) * 3,
    SCHEDULE: g.Schedule | None = None,
) -> None:
    weight, dtype = Tensors(values, scales, zeros, late), g.e4m3 if QUANTIZE else x.dtype
    order = best_order(FORMAT, K, dtype) if METHOD in ("interleaved", "rebased") else None
    exact = Matrix(weight, FORMAT, order=order, meets=dtype)

    def multiply(a: Any, w: Matrix, m: g.Block, n: g.Block, depth: Any) -> None:
        acc = g.accumulator(m, n)
        for k in w.steps(K, depth):
            acc += g.dot(a[m, k], w[n, k].T)
        y = w.rescaled(acc, n)
        out[m, n] = ACTIVATIONS[ACTIVATION](y if bias is None else y + bias[n])

    def multiply_all(a: Any, w: Matrix) -> None:
        for m, n in g.work(g.blocks(M, TILE[0]), g.blocks(N, TILE[1]), schedule=SCHEDULE):
            multiply(a, w, m, n, TILE[2])

    if not QUANTIZE and order is None:
        multiply_all(x, exact)
        return
    # TMA is slow on rows outside a tensor, so these fill the shortest tile.
    padded = g.cdiv(M, 8) * 8
    rows = g.scratch(dtype[padded, K], "rows")
    row_scales = g.scratch(g.f32[padded, g.cdiv(K, 128)], "row_scales") if QUANTIZE else None

    def prepare(m: g.Block, k: g.Block) -> None:
        tile = x[m, k]
        if row_scales is not None:
            tile, row_scales[m, k // 128] = quantized(tile, dtype, 1, 128, POWER_OF_TWO)
        rows[m, k] = interleaved(tile, order)

    def prepared() -> Any:
        return rows if row_scales is None else g.scaled(rows, row_scales, (1, 128))

    if METHOD in ("plain", "interleaved"):
        for m, k in g.work(g.blocks(padded), g.blocks(K)):
            prepare(m, k)
        multiply_all(prepared(), exact)
        return

    height = _rebased.rows_to_scan(scales)
    scans, across = g.cdiv(N, height), g.cdiv(K, 512)
    bases, lost = g.scratch(g.u8[N], "bases"), g.scratch(g.i32[scans], "lost")
    for item in g.work(scans + g.cdiv(M, 8) * across, schedule=_rebased.SCANNING):
        with g.when(item < scans):
            lost[item] = _rebased.scan(values, scales, bases, g.span(item * height, height))
        with g.when(item >= scans):
            own = g.maximum(item - scans, 0)
            prepare(g.span(own // across * 8, 8), g.span(own % across * 512, 512))
    rebased = Matrix(weight, FORMAT, order=order, bases=bases)
    multiply_all(prepared(), rebased if METHOD == "rebased" else _widened(rebased))
    # This is rare, so its tile is one that compiles quickly.
    for part, n in g.work(4, g.blocks(N, 64), schedule=g.Schedule(stages=2, ctas_per_sm=3)):
        is_lost = sum(lost[n.start // height + i] for i in range(g.cdiv(64, height))) > 0
        for rows_of_all_parts in g.steps(g.where(is_lost, M, 0), 4 * 32):
            multiply(prepared(), exact, g.span(rows_of_all_parts.start + part * 32, 32), n, 128)


def _widened(rebased: Matrix) -> Matrix:
    """A copy of the weight in FP8, whose rows keep their bases."""
    wide = g.scratch(g.e4m3[N, K], "wide")
    for n, k in g.work(g.blocks(N, 32), g.blocks(K, 256)):
        wide[n, k] = rebased[n, k]
    return Matrix(Tensors(wide, None), Format(), bases=rebased.bases)
