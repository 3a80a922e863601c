"""A plain BF16 matrix product, with no scales."""

import numpy as np
from support import BF16, check, run

import gemmc as g
from gemmc import bf16

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")


@g.kernel
def matmul(a: bf16[M, K], b: bf16[N, K], out: bf16[M, N], *, BM=128, BN=256, BK=64):
    for m, n in g.work(g.blocks(M, BM), g.blocks(N, BN)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, BK):
            acc += g.dot(a[m, k], b[n, k].T)
        out[m, n] = acc


def main(run=run):
    rng = np.random.default_rng(0)
    a = rng.integers(-4, 5, (133, 200)).astype(BF16)
    b = rng.integers(-4, 5, (328, 200)).astype(BF16)
    out = np.zeros((133, 328), BF16)
    run(matmul, a, b, out)
    check(out, a.astype(np.float64) @ b.astype(np.float64).T)
    return out


if __name__ == "__main__":
    main()
