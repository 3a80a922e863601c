"""A gated pair of dots in one loop: silu(x @ gate.T) * (x @ up.T), with gate and up in `b`."""

import numpy as np
from support import BF16, check, quantised, run

import gemmc as g
from gemmc import bf16, cdiv, e4m3, f32

M, F, K = g.Size("M", dynamic=True), g.Size("F"), g.Size("K")


@g.kernel
def swiglu(
    a: e4m3[M, K],
    a_scale: f32[M, cdiv(K, 128)],
    b: e4m3[2 * F, K],
    b_scale: f32[cdiv(2 * F, 128), cdiv(K, 128)],
    out: bf16[M, F],
):
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, f in g.work(g.blocks(M), g.blocks(F)):
        gate, up = g.accumulator(m, f), g.accumulator(m, f)
        for k in g.steps(K, g.auto):
            tokens = x[m, k]
            gate += g.dot(tokens, w[f, k].T)
            up += g.dot(tokens, w[f + F, k].T)
        out[m, f] = g.silu(gate) * up


def main(run=run):
    rng = np.random.default_rng(0)
    a, a_scale, x = quantised(rng, 133, 384, 1)
    b, b_scale, w = quantised(rng, 2 * 256, 384, 128)
    out = np.zeros((133, 256), BF16)
    run(swiglu, a, a_scale, b, b_scale, out)
    gate, up = np.split(x @ w.T, 2, axis=1)
    check(out, gate / (1 + np.exp(-gate)) * up)
    return out


if __name__ == "__main__":
    main()
