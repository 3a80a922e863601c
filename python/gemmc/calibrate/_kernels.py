"""Kernels as a user would write them, with open sizes, on which the cost model is measured."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import math

import gemmc as g
from gemmc import bf16, cdiv, e4m3, f32, i32

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")
P, RANK, PARTS, H, D = (g.Size(name) for name in ("P", "RANK", "PARTS", "H", "D"))
Rows, RowScales = e4m3[M, K], f32[M, cdiv(K, 128)]
Weights, WeightScales = e4m3[N, K], f32[cdiv(N, 128), cdiv(K, 128)]


@g.kernel
def linear(
    a: Rows,
    a_scale: RowScales,
    b: Weights,
    b_scale: WeightScales,
    bias: f32[N] | None,
    out: bf16[M, N],
    *,
    BM: int = g.auto,  # type: ignore[assignment]
    BN: int = g.auto,  # type: ignore[assignment]
    BK: int = g.auto,  # type: ignore[assignment]
    GELU: bool = False,
) -> None:
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M, BM), g.blocks(N, BN)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, BK):
            acc += g.dot(x[m, k], w[n, k].T)
        y = acc if bias is None else acc + bias[n]
        out[m, n] = g.gelu(y) if GELU else y


@g.kernel
def four_bit(
    x: bf16[M, K], codes: g.u8[N, K // 2], scales: (g.e8m0 | bf16)[N, PARTS], out: bf16[M, N]
) -> None:
    """The weights are MXFP4 or, with scales in BF16, INT4."""
    values = g.packed(codes, g.e2m1 if scales.dtype is g.e8m0 else g.i4)
    w = g.scaled(values, scales, (1, K // PARTS))
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            acc += g.dot(x[m, k], w[n, k].T)
        out[m, n] = acc


@g.kernel
def swiglu(
    a: Rows,
    a_scale: RowScales,
    b: e4m3[2 * N, K],
    b_scale: f32[cdiv(2 * N, 128), cdiv(K, 128)],
    out: bf16[M, N],
) -> None:
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        gate, up = g.accumulator(m, n), g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            gate += g.dot(x[m, k], w[n, k].T)
            up += g.dot(x[m, k], w[n + N, k].T)
        out[m, n] = g.silu(gate) * up


@g.kernel
def rope(
    a: Rows,
    a_scale: RowScales,
    b: Weights,
    b_scale: WeightScales,
    positions: i32[M],
    cos_sin: f32[P, 128],
    out: bf16[M, N],
) -> None:
    """Rotates each head of 128 by angles from a table."""
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M), g.blocks(N, g.auto(multiple_of=128))):
        acc = g.accumulator(m, n)
        for k in g.steps(K, g.auto):
            acc += g.dot(x[m, k], w[n, k].T)
        cos, sin = cos_sin[positions[m], :64], cos_sin[positions[m], 64:]
        for first in range(0, n.size, 128):
            u, v = acc[:, first : first + 64], acc[:, first + 64 : first + 128]
            head = g.concat([u * cos - v * sin, v * cos + u * sin], 1)
            out[m, g.span(n.start + first, 128)] = head


@g.kernel
def lora(
    a: Rows,
    a_scale: RowScales,
    b: Weights,
    b_scale: WeightScales,
    down: e4m3[RANK, K],
    down_scale: f32[1, cdiv(K, 128)],
    up: bf16[N, RANK],
    out: bf16[M, N],
) -> None:
    """out = a @ b.T + (a @ down.T) @ up.T"""
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    narrow = g.scaled(down, down_scale, (None, 128))
    for m, n in g.work(g.blocks(M), g.blocks(N)):
        acc, low = g.accumulator(m, n), g.accumulator(m, RANK)
        for k in g.steps(K, g.auto):
            acc += g.dot(x[m, k], w[n, k].T)
            low += g.dot(x[m, k], narrow[:, k].T)
        out[m, n] = g.dot(low.to(bf16), up[n, :].T, acc)


@g.kernel
def cross_entropy(
    x: bf16[M, K], w: bf16[N, K], targets: i32[M], lse: f32[M, PARTS], picked: f32[M, PARTS]
) -> None:
    """For each part of the vocabulary, the log of its sum and the target's logit."""
    share = cdiv(cdiv(N, 256), PARTS) * 256
    for m, part in g.work(g.blocks(M), PARTS):
        top, total, hit = (g.var(g.full((m, 1), value)) for value in (-1e30, 0.0, 0.0))
        for n in g.steps(g.minimum(part * share + share, N), g.auto, start=part * share):
            acc = g.accumulator(m, n)
            for k in g.steps(K, g.auto):
                acc += g.dot(x[m, k], w[n, k].T)
            new = g.maximum(top, acc.max(axis=n, keepdims=True))
            total.set(total * g.exp(top - new) + g.exp(acc - new).sum(axis=n, keepdims=True))
            top.set(new)
            is_target = n.indices[None, :] == targets[m][:, None]
            hit += g.where(is_target, acc, 0.0).sum(axis=n, keepdims=True)
        lse[m, g.span(part, 1)], picked[m, g.span(part, 1)] = top + g.log(total), hit


@g.kernel
def attention(q: bf16[H, M, D], k: bf16[H, M, D], v: bf16[H, M, D], out: bf16[H, M, D]) -> None:
    scale = math.log2(math.e) / math.sqrt(int(D))
    for h, m in g.work(H, g.blocks(M)):
        rows = q[h, m, :]
        top, total = g.var(g.full((m, 1), -math.inf)), g.var(g.full((m, 1), 0.0))
        acc = g.accumulator(m, D)
        for n in g.steps(M, g.auto):
            scores = g.dot(rows, k[h, n, :].T) * scale
            new = g.maximum(top, scores.max(axis=1, keepdims=True))
            weights, shrink = g.exp2(scores - new), g.exp2(top - new)
            total.set(total * shrink + weights.sum(axis=1, keepdims=True))
            acc.set(g.dot(weights.to(bf16), v[h, n, :], acc * shrink))
            top.set(new)
        out[h, m, :] = acc / total
