"""The least element of each row of a @ b.T + bias, and where it is. No product is written."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import math

import gemmc as g

B, M, N, K = g.Size("B", dynamic=True), g.Size("M", dynamic=True), g.Size("N"), g.Size("K")


def least(scores: g.Tile, n: g.Block) -> tuple[g.Tile, g.Tile]:
    """The minimum of each row, and the first column that has it."""
    low = scores.min(axis=1, keepdims=True)
    column = g.where(scores == low, g.iota(n.size), n.size).min(axis=1, keepdims=True)
    return low, n.start + column


@g.kernel(schedule=g.Schedule(in_flight=1, unroll=1))
def argmin(
    a: (g.bf16 | g.f16)[B, M, K],
    b: (g.bf16 | g.f16)[B, N, K],
    bias: g.f32[B, N] | None,
    values: g.f32[B, M, 1],
    indices: g.i32[B, M, 1],
    *,
    BM: int = 128,
    BN: int = 256,
) -> None:
    for i, m in g.work(B, g.blocks(M, BM)):
        rows = a[i, m, :]
        best, place = g.var(g.full((m, 1), math.inf)), g.var(g.full((m, 1), 0))
        for n in g.steps(N, BN):
            scores = g.dot(rows, b[i, n, :].T)
            low, column = least(scores if bias is None else scores + bias[i, n], n)
            place.set(g.where(low < best, column, place))
            best.set(g.minimum(best, low))
        values[i, m, :], indices[i, m, :] = best, place
