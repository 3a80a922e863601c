"""A batch of products under a mask. A tile that the mask leaves empty loads no operand."""

import numpy as np
from support import BF16, check, run

import gemmc as g
from gemmc import bf16, cdiv, i8, i32

B, M, N, K = g.Size("B", dynamic=True), g.Size("M", dynamic=True), g.Size("N"), g.Size("K")
TILE = 128


@g.kernel
def find_used_tiles(mask: i8[B, M, N], used: i32[B, cdiv(M, TILE), cdiv(N, TILE)]):
    for i, m, n in g.work(B, g.blocks(M, TILE), g.blocks(N, TILE)):
        used[i, m.index, n.index] = g.where(mask[i, m, n] != 0, 1, 0).max()


@g.kernel
def masked_matmul(
    a: bf16[B, M, K],
    b: bf16[B, N, K],
    mask: i8[B, M, N],
    used: i32[B, cdiv(M, TILE), cdiv(N, TILE)],
    out: bf16[B, M, N],
):
    for i, m, n in g.work(B, g.blocks(M, TILE), g.blocks(N, TILE)):
        acc = g.accumulator(m, n)
        with g.when(used[i, m.index, n.index] != 0):
            for k in g.steps(K, 64):
                acc += g.dot(a[i, m, k], b[i, n, k].T)
            acc.set(g.where(mask[i, m, n] != 0, acc, 0))
        out[i, m, n] = acc


def main(run=run):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (2, rows, 136)).astype(BF16) for rows in (300, 272))
    causal = np.tri(300, 272, dtype=np.int8)
    mask = np.stack([causal, causal - np.tri(300, 272, -40, dtype=np.int8)])
    used, out = np.zeros((2, 3, 3), np.int32), np.ones((2, 300, 272), BF16)
    run(find_used_tiles, mask, used)
    check(used, np.stack([np.tri(3), np.tri(3) - np.tri(3, k=-2)]), tolerance=0)
    run(masked_matmul, a, b, mask, used, out)
    check(out, a.astype(np.float64) @ b.astype(np.float64).swapaxes(1, 2) * mask, tolerance=0)
    return out


if __name__ == "__main__":
    main()
