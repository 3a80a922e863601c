"""An expert layer for so few tokens that sorting them would cost more than it saves.

Each *pair* of a token and one of its experts is multiplied alone, so there is no routing. A pair's
hidden values fill one row of a tile of zeros, the row of its choice. The down projection can then
sum all a token's pairs into one accumulator, and still keep each in a row of its own.

Both kernels load their weights while the kernels before them run. So the one that quantises the
tokens must have `launch_after_wait`, and come just before them.
"""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any

import gemmc as g

from .._grouped.grouped import fp8, real, scale
from .._grouped.tiling import integer
from .._quantize.quantize import quantized
from .routing import TOP, E, H, Scales, T, Values, experts_of
from .swiglu import FIRST, ROWS, WF, F, activated, gate_and_up

P = g.Size("P", dynamic=True)


@g.kernel(schedule=FIRST)
def swiglu_of_pairs(
    a: Values,
    a_scale: Scales,
    ids: g.constant(integer[T, TOP]),
    b: g.constant(fp8[E, 2 * F, H]),
    b_scale: g.constant(scale[E, WF, g.cdiv(H, 128)]),
    bias: real[E, 2 * F] | None,
    out: g.e4m3[P, ROWS, F],
    out_scale: g.f32[P, ROWS, g.cdiv(F, 128)],
    *,
    ACTIVATION: tuple[float, float, float | None],
    POWER_OF_TWO: bool = False,
    OFFSET: int | None = None,
) -> None:
    x, (w1, w3) = g.scaled(a, a_scale, (1, 128)), gate_and_up(b, b_scale, OFFSET)
    for token, choice, f in g.work(T, TOP, g.blocks(F, 128)):
        expert = experts_of(ids, None, token, choice)
        own = (g.iota(ROWS) == choice) & (expert < E)
        gate, up = g.accumulator(ROWS, f), g.accumulator(ROWS, f)
        for k in g.steps(H, g.auto):
            tokens = x[g.where(own, token, -1), k]
            gate += g.dot(tokens, w1[expert, f, k].T)
            up += g.dot(tokens, w3[expert, f + F, k].T)
        if bias is not None:
            gate, up = gate + bias[expert, f], up + bias[expert, f + F]
        hidden = g.where(own[:, None], activated(gate, up, *ACTIVATION), 0.0)
        pair = token * TOP + choice
        out[pair, :, f], out_scale[pair, :, f // 128] = quantized(
            hidden, g.e4m3, 1, 128, POWER_OF_TWO
        )


@g.kernel
def down_of_pairs(
    a: g.e4m3[P, ROWS, F],
    a_scale: g.f32[P, ROWS, g.cdiv(F, 128)],
    ids: g.constant(integer[T, TOP]),
    weights: g.constant(real[T, TOP]),
    b: g.constant(fp8[E, H, F]),
    b_scale: g.constant(scale[E, g.cdiv(H, 128), WF]),
    bias: real[E, H] | None,
    out: real[T, H],
    *,
    OFFSET: int = 0,
    BK: Any = g.auto(128, 256),
) -> None:
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128), offset=(0, OFFSET))
    depth = g.cdiv(F, BK)
    for token, n in g.work(T, g.blocks(H)):
        experts = [experts_of(ids, None, token, choice) for choice in range(TOP)]
        factors = [g.where(e < E, weights[token, c], 0.0) for c, e in enumerate(experts)]
        results = g.accumulator(ROWS, n)
        for step in g.steps(TOP * depth):
            choice, k = step // depth, g.span(step % depth * BK, BK, stop=F)
            expert = experts_of(ids, None, token, choice)
            results += g.dot(x[token * TOP + choice, :, k], w[expert, n, k].T)
        total = g.full(n, 0.0)
        for choice, (expert, factor) in enumerate(zip(experts, factors, strict=True)):
            result = results[choice] if bias is None else results[choice] + bias[expert, n]
            total = g.fma(result.to(g.bf16), factor, total)
        out[token, n] = total
