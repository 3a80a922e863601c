"""The nearest neighbour, and the nearest few, without writing the matrix of distances.

|q - p|^2 is |q|^2 + |p|^2 - 2 q.p, and the first term does not change the order.
"""

import numpy as np
from support import BF16, check, run

import gemmc as g
from gemmc import bf16, f32, i32
from gemmc.ops._dense.argmin import argmin, least

M, N, K, TOP = g.Size("M", dynamic=True), g.Size("N"), g.Size("K"), g.Size("TOP")


@g.kernel
def top_k(a: bf16[M, K], b: bf16[N, K], bias: f32[N], values: f32[M, TOP], indices: i32[M, TOP]):
    """The least elements of each row of a @ b.T + bias, in order, with ties to the first."""
    for m in g.work(g.blocks(M, 64)):
        rows = a[m, :]
        ranks = range(values.shape[1])
        kept = [(g.var(g.full((m, 1), np.inf)), g.var(g.full((m, 1), -1))) for _ in ranks]
        for n in g.steps(N, 64):
            scores = g.dot(rows, b[n, :].T) + bias[n]
            for _ in ranks:
                low, column = least(scores, n)
                scores = g.where(n.indices == column, np.inf, scores)
                # Insertion into the sorted list, from its end.
                for rank in reversed(ranks):
                    above = kept[rank - 1] if rank else (-np.inf, -1)
                    is_passed, is_moved = low < kept[rank][0], low < above[0]
                    for slot, new, moved in zip(kept[rank], (low, column), above, strict=True):
                        slot.set(g.where(is_moved, moved, g.where(is_passed, new, slot)))
        for rank, (value, index) in enumerate(kept):
            values[m, rank : rank + 1], indices[m, rank : rank + 1] = value, index


def main(run=run):
    rng = np.random.default_rng(0)
    queries, points = rng.integers(-2, 3, (2, 133, 64)), rng.integers(-2, 3, (2, 600, 64))
    a, b = (-2 * queries).astype(BF16), points.astype(BF16)
    norms = (points**2).sum(-1).astype(np.float32)
    scores = norms[:, None] - 2 * queries @ points.swapaxes(1, 2)
    order = scores.argsort(-1, kind="stable")

    values, indices = np.zeros((2, 133, 1), np.float32), np.zeros((2, 133, 1), np.int32)
    run(argmin, a, b, norms, values, indices)
    check(values, scores.min(-1, keepdims=True), tolerance=0)
    check(indices, order[..., :1], tolerance=0)

    values, indices = np.zeros((133, 4), np.float32), np.zeros((133, 4), np.int32)
    run(top_k, a[0], b[0], norms[0], values, indices)
    check(values, np.sort(scores[0])[:, :4], tolerance=0)
    check(indices, order[0, :, :4], tolerance=0)
    return indices


if __name__ == "__main__":
    main()
