"""An epilogue that quantises: FP8 out, with a scale from each row's maximum over 128 columns."""

import numpy as np
from support import E4M3, check, quantised, run

import gemmc as g
from gemmc import cdiv, e4m3, f32

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")
E4M3_MAX = 448


@g.kernel
def linear_fp8(
    a: e4m3[M, K],
    a_scale: f32[M, cdiv(K, 128)],
    b: e4m3[N, K],
    b_scale: f32[cdiv(N, 128), cdiv(K, 128)],
    out: e4m3[M, N],
    out_scale: f32[M, cdiv(N, 128)],
):
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            acc += g.dot(x[m, k], w[n, k].T)
        # `n // 128` also tells the compiler that the tile's width is a multiple of 128.
        groups, blocks = n // 128, acc.reshape(m.size, -1, 128)
        top = g.maximum(abs(blocks).max(axis=2), 1e-4)
        out[m, n] = (blocks * (E4M3_MAX / top)[:, :, None]).reshape(acc.shape)
        out_scale[m, groups] = top / E4M3_MAX


def main(run=run):
    rng = np.random.default_rng(0)
    a, a_scale, x = quantised(rng, 133, 384, 1)
    b, b_scale, w = quantised(rng, 320, 384, 128)
    out, out_scale = np.zeros((133, 320), E4M3), np.zeros((133, 3), np.float32)
    run(linear_fp8, a, a_scale, b, b_scale, out, out_scale)
    y = (x @ w.T).astype(np.float32)
    top = np.maximum.reduceat(abs(y), [0, 128, 256], axis=1)
    check(out_scale, top / E4M3_MAX, tolerance=0)
    expected = (y * (E4M3_MAX / top).repeat(128, 1)[:, :320]).astype(E4M3)
    check(out, expected.astype(np.float64), tolerance=0)
    return out


if __name__ == "__main__":
    main()
