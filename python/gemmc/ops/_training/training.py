"""Weight gradients: a @ b.T in FP32, with a scale for each 1 x 128 of both operands."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import gemmc as g

# K counts tokens, so here it is K that changes from call to call.
G, M, N, K = g.Size("G"), g.Size("M"), g.Size("N"), g.Size("K", dynamic=True)
fp8 = g.e4m3 | g.e5m2
scale = g.f32 | g.bf16 | g.e8m0


@g.kernel
def weight_gradient(
    a: fp8[M, K],
    a_scale: scale[M, g.cdiv(K, 128)],
    b: fp8[N, K],
    b_scale: scale[N, g.cdiv(K, 128)],
    out: g.f32[M, N],
    *,
    ACCUMULATE: bool = False,
) -> None:
    x, y = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (1, 128))
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, 128):
            acc += g.dot(x[m, k], y[n, k].T)
        out[m, n] = out[m, n] + acc if ACCUMULATE else acc


@g.kernel
def grouped_weight_gradient(
    a: fp8[M, K],
    a_scale: scale[M, g.cdiv(K, 128)],
    b: fp8[N, K],
    b_scale: scale[N, g.cdiv(K, 128)],
    out: g.f32[G, M, N],
    block_offsets: g.i32[G + 1],
    *,
    ACCUMULATE: bool = False,
) -> None:
    x, y = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (1, 128))
    for group, m, n in g.work(G, g.blocks(M), g.blocks(N)):
        first, last = (g.clamp(block_offsets[group + i], 0, g.cdiv(K, 128)) for i in (0, 1))
        acc = g.accumulator(m, n)
        for k in g.steps(last * 128, 128, start=first * 128):
            acc += g.dot(x[m, k], y[n, k].T)
        out[group, m, n] = out[group, m, n] + acc if ACCUMULATE else acc
