"""The README's product: a user's own kernel, with no size or schedule in it."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import gemmc as g
from gemmc import bf16, cdiv, e4m3, f32

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")


@g.kernel
def linear(
    a: e4m3[M, K],
    a_scale: f32[M, cdiv(K, 128)],
    b: e4m3[N, K],
    b_scale: f32[cdiv(N, 128), cdiv(K, 128)],
    bias: f32[N],
    out: bf16[M, N],
) -> None:
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            acc += g.dot(x[m, k], w[n, k].T)
        out[m, n] = acc + bias[n]
