"""The halves of a transformer's MLP block: the norm that leads into it, and the gated MLP."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc, attr-defined"

import gemmc as g

from .._dense.matmul import fp8, real, scale, weights
from .._quantize.quantize import quantized

T, H, F = g.Size("T", dynamic=True), g.Size("H"), g.Size("F")


@g.kernel
def add_norm_quantize(
    x: real[T, H],
    residual: real[T, H] | None,
    weight: real[H],
    values: fp8[T, H],
    scales: g.f32[T, g.cdiv(H, 128)],
    total: real[T, H],
    eps: g.f32,
    *,
    IN_PLACE: bool = False,
    POWER_OF_TWO: bool = False,
) -> None:
    """With IN_PLACE, `total` starts as the residual."""
    # A row is one item, whose time is its latency. So it is spread over many threads.
    warpgroups = 4 if H > 4096 else 2 if H > 1024 else 1
    h = g.span(0, g.cdiv(H, 512 * warpgroups) * 512 * warpgroups, stop=H)
    added = total if IN_PLACE else residual
    for t in g.work(g.blocks(T, 1), schedule=g.Schedule(warpgroups=warpgroups)):
        # Loaded first, so that it is on its way while the row is summed.
        gain = weight[h]
        row = (x[t, h] if added is None else x[t, h] + added[t, h]).to(total.dtype)
        total[t, h] = row
        normed = row * g.rsqrt((row * row).sum(axis=1, keepdims=True) / H + eps) * gain
        values[t, h], scales[t, h // 128] = quantized(normed, values.dtype, 1, 128, POWER_OF_TWO)


def _product(a: g.View, a_scale: g.View, b: g.View, b_scale: g.View, out: g.View) -> None:
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for t, n in g.work(g.blocks(T), g.blocks(b.shape[0])):
        acc = g.accumulator(t, n)
        for k in g.steps(b.shape[1], g.auto):
            acc += g.dot(x[t, k], w[n, k].T)
        out[t, n] = acc


@g.kernel
def gated_mlp(
    x: fp8[T, H],
    x_scale: scale[T, g.cdiv(H, 128)],
    w2: weights(fp8[H, F]),
    w2_scale: weights(scale[g.cdiv(H, 128), g.cdiv(F, 128)]),
    w13: weights(fp8[2 * F, H]),
    w13_scale: weights(scale[g.cdiv(2 * F, 128), g.cdiv(H, 128)]),
    out: real[T, H],
    *,
    FUSED: bool,
    CONSTANT_WEIGHTS: bool = False,
    POWER_OF_TWO: bool = False,
) -> None:
    """With FUSED, SwiGLU is the first product's epilogue, and otherwise a stage of its own."""
    hidden = g.scratch(g.e4m3[T, F], "hidden")
    hidden_scale = g.scratch(g.f32[T, g.cdiv(F, 128)], "hidden_scale")

    def activate(t: g.Block, f: g.Block, gate: g.Tile, up: g.Tile) -> None:
        gated = g.silu(gate) * up
        hidden[t, f], hidden_scale[t, f // 128] = quantized(gated, g.e4m3, 1, 128, POWER_OF_TWO)

    if FUSED:
        a, w = g.scaled(x, x_scale, (1, 128)), g.scaled(w13, w13_scale, (128, 128))
        for t, f in g.work(g.blocks(T), g.blocks(F, 128)):
            gate, up = g.accumulator(t, f), g.accumulator(t, f)
            for k in g.steps(H, g.auto):
                gate += g.dot(a[t, k], w[f, k].T)
                up += g.dot(a[t, k], w[f + F, k].T)
            activate(t, f, gate, up)
    else:
        both = g.scratch(g.f32[T, 2 * F], "both")
        _product(x, x_scale, w13, w13_scale, both)
        for t, f in g.work(g.blocks(T), g.blocks(F)):
            activate(t, f, both[t, f], both[t, f + F])
    _product(hidden, hidden_scale, w2, w2_scale, out)
