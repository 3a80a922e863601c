"""Products in other types, as a user would write them."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import gemmc as g
from gemmc import bf16, cdiv, e4m3, f32, i8, i32

M, E, N, K = g.Size("M", dynamic=True), g.Size("E"), g.Size("N"), g.Size("K")


@g.kernel
def product(a: (i8 | f32)[M, K], b: (i8 | f32)[N, K], out: (i32 | f32)[M, N]) -> None:
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n, dtype=out.dtype)
        for k in g.steps(K, g.auto):
            acc += g.dot(a[m, k], b[n, k].T, tf32=True)
        out[m, n] = acc


@g.kernel
def input_gradient(
    dy: e4m3[M, N],
    dy_scale: f32[M, N // 128],
    w: e4m3[E, N, K],
    w_scale: f32[E, N // 128, K // 128],
    experts: i32[cdiv(M, 128)],
    dx: bf16[M, K],
) -> None:
    """Each 128 rows have one expert. The sum runs along N, where `w` may not be contiguous."""
    x, weights = g.scaled(dy, dy_scale, (1, 128)), g.scaled(w, w_scale, (128, 128))
    for m, k in g.work(g.blocks(M, 128), g.blocks(K, 128)):
        acc = g.accumulator(m, k)
        for n in g.steps(N, 128):
            acc += g.dot(x[m, n], weights[experts[m.index], n, k])
        dx[m, k] = acc
