"""Kernels with no dots, as a user would write them, on which the cost model is measured."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import gemmc as g
from gemmc import bf16, f32

M, N = g.Size("M", dynamic=True), g.Size("N")


@g.kernel
def softmax(x: bf16[M, N], out: bf16[M, N]) -> None:
    for m in g.work(g.blocks(M)):
        rows = x[m, :]
        weights = g.exp(rows - rows.max(axis=1, keepdims=True))
        out[m, :] = weights / weights.sum(axis=1, keepdims=True)


@g.kernel
def layer_norm(x: bf16[M, N], gain: bf16[N], bias: bf16[N], out: bf16[M, N]) -> None:
    for m in g.work(g.blocks(M)):
        rows = x[m, :]
        centred = rows - rows.sum(axis=1, keepdims=True) / N
        variance = (centred * centred).sum(axis=1, keepdims=True) / N
        out[m, :] = centred * g.rsqrt(variance + 1e-5) * gain[:] + bias[:]


@g.kernel
def gate(x: bf16[M, N], y: bf16[M, N], out: bf16[M, N]) -> None:
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        out[m, n] = g.silu(x[m, n]) * y[m, n]


@g.kernel
def transpose(x: bf16[M, N], out: bf16[N, M]) -> None:
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        out[n, m] = x[m, n].T


@g.kernel
def column_sums(x: bf16[M, N], out: f32[N]) -> None:
    for n in g.work(g.blocks(N)):
        total = g.accumulator(n)
        for m in g.steps(M, g.auto):
            total += x[m, n].sum(axis=m)
        out[n] = total


@g.kernel
def log_sum_exp(x: bf16[M, N], out: f32[M]) -> None:
    for m in g.work(g.blocks(M)):
        top, total = g.var(g.full(m, -1e30)), g.var(g.full(m, 0.0))
        for n in g.steps(N, g.auto):
            part = x[m, n]
            new = g.maximum(top, part.max(axis=n))
            total.set(total * g.exp(top - new) + g.exp(part - new[:, None]).sum(axis=n))
            top.set(new)
        out[m] = top + g.log(total)


@g.kernel
def matrix_by_vector(w: bf16[M, N], x: bf16[N], out: bf16[M]) -> None:
    for m in g.work(g.blocks(M)):
        total = g.accumulator(m)
        for n in g.steps(N, g.auto):
            total += (w[m, n] * x[n]).sum(axis=n)
        out[m] = total
