"""A block-scaled FP8 linear layer, with its bias and GELU fused."""

import math

import numpy as np
from support import BF16, check, quantised, run

import gemmc as g
from gemmc import bf16, cdiv, e4m3, f32

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")


@g.kernel
def linear_gelu(
    a: e4m3[M, K],
    a_scale: f32[M, cdiv(K, 128)],
    b: e4m3[N, K],
    b_scale: f32[cdiv(N, 128), cdiv(K, 128)],
    bias: f32[N],
    out: bf16[M, N],
):
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            acc += g.dot(x[m, k], w[n, k].T)
        out[m, n] = g.gelu(acc + bias[n])


def main(run=run):
    rng = np.random.default_rng(0)
    a, a_scale, x = quantised(rng, 133, 384, 1)
    b, b_scale, w = quantised(rng, 200, 384, 128)
    bias = rng.standard_normal(200, np.float32)
    out = np.zeros((133, 200), BF16)
    run(linear_gelu, a, a_scale, b, b_scale, bias, out)
    y = x @ w.T + bias
    check(out, y / 2 * (1 + np.vectorize(math.erf)(y / math.sqrt(2))))
    return out


if __name__ == "__main__":
    main()
