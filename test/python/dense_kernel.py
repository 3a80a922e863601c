"""The block-scaled product with stated sizes, for tests that must know its tiles."""

import gemmc as g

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
    BM=128,
    BN=256,
    BK=128,
    CONSTANT_WEIGHTS=False,
):
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M, BM), g.blocks(N, BN)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, BK):
            acc += g.dot(x[m, k], w[n, k].T)
        out[m, n] = acc if bias is None else acc + bias[n]
