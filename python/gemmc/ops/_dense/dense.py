"""out = a @ b.T + bias in FP8, with a scale for each 1 x 128 of a and 128 x 128 of b."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import gemmc as g

from .edges import columns_inside, inside

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")
fp8 = g.e4m3 | g.e5m2
scale = g.f32 | g.bf16 | g.e8m0
real = g.bf16 | g.f16 | g.f32


@g.kernel
def dense(
    a: fp8[M, K],
    a_scale: scale[M, g.cdiv(K, 128)],
    b: g.constant(fp8[N, K], when="CONSTANT_WEIGHTS"),
    b_scale: g.constant(scale[g.cdiv(N, 128), g.cdiv(K, 128)], when="CONSTANT_WEIGHTS"),
    bias: g.constant(real[N], when="CONSTANT_WEIGHTS") | None,
    out: real[M, N],
    *,
    BM: int = 128,
    BN: int = 256,
    BK: int = 128,
    CONSTANT_WEIGHTS: bool = False,
) -> None:
    x = g.scaled(a, a_scale, (1, 128))
    w = g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M, BM), g.blocks(N, BN)):
        m, n = inside(m, M), columns_inside(n, int(N))
        acc = g.accumulator(m, n)
        for k in g.steps(K, BK):
            acc += g.dot(x[m, k], w[n, k].T)
        out[m, n] = acc if bias is None else acc + bias[n]
