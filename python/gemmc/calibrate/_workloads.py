"""Kernels for the sweep that the library does not have."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import gemmc as g

M, N, K, T = (g.Size(name) for name in "MNKT")


@g.kernel
def product(
    a: (g.e4m3 | g.bf16)[T, K],
    rows: g.i32[M] | None,
    row_scale: g.f32[T] | None,
    b: (g.e4m3 | g.bf16)[N, K],
    residual: g.bf16[M, N] | None,
    out: g.bf16[M, N],
    *,
    BM: int,
    BN: int,
) -> None:
    """out = (a @ b.T * row_scale)[rows] + residual."""
    for m, n in g.work(g.blocks(M, BM), g.blocks(N, BN)):
        sources, acc = m if rows is None else rows[m], g.accumulator(m, n)
        for k in g.steps(K, 128 if a.dtype == g.e4m3 else 64):
            acc += g.dot(a[sources, k], b[n, k].T)
        result = acc if row_scale is None else acc * row_scale[sources][:, None]
        out[m, n] = result if residual is None else result + residual[m, n]


@g.kernel
def row_norms(x: g.bf16[M, K], out: g.f32[M], *, BM: int, BK: int) -> None:
    for m in g.work(g.blocks(M, BM)):
        squares = g.var(g.full((m, BK), 0.0))
        for k in g.steps(K, BK):
            squares += x[m, k] ** 2
        out[m] = g.sqrt(squares.sum(axis=1))
