"""Causal attention in FP8, with a scale for each token of Q and for each 128 tokens of K and V."""

import math

import numpy as np
from support import BF16, attend, check_overall, quantised, run

import gemmc as g
from gemmc import bf16, cdiv, e4m3, f32

B, S = g.Size("B", dynamic=True), g.Size("S", dynamic=True)
H, HKV, D = g.Size("H"), g.Size("HKV"), g.Size("D")


@g.kernel
def attention_fp8(
    q: e4m3[B, H, S, D],
    q_scale: f32[B, H, S, 1],
    k: e4m3[B, HKV, S, D],
    k_scale: f32[B, HKV, cdiv(S, 128), 1],
    v: e4m3[B, HKV, S, D],
    v_scale: f32[B, HKV, cdiv(S, 128), 1],
    out: bf16[B, H, S, D],
    *,
    BM=g.auto,
):
    for b, h, m in g.work(B, H, g.blocks(S, BM)):
        kv, rows = h // (H // HKV), q[b, h, m, :]
        row_scale = q_scale[b, h, m, :] * (math.log2(math.e) / math.sqrt(q.shape[3]))
        top, total = g.var(g.full((m, 1), -math.inf)), g.var(g.full((m, 1), 0.0))
        acc = g.accumulator(m, D)
        for n in g.steps(g.minimum(m.start + m.size, S), 128):
            s, scale = g.dot(rows, k[b, kv, n, :].T), row_scale * k_scale[b, kv, n.index, 0]
            s = g.where(n.indices[None, :] <= m.indices[:, None], s, -math.inf)
            # V's scale goes into the weights, which reach 2^8 rather than 1 to fill E4M3's range.
            unit = g.log2(g.maximum(v_scale[b, kv, n.index, 0], 1e-20))
            new = g.maximum(top, s.max(axis=1, keepdims=True) * scale + unit)
            p, shrink = g.exp2(g.fma(s, scale, 8 + unit - new)), g.exp2(top - new)
            total.set(total * shrink + p.sum(axis=1, keepdims=True) * g.exp2(-unit))
            acc.set(g.dot(p.to(e4m3), v[b, kv, n, :], acc * shrink))
            top.set(new)
        out[b, h, m, :] = acc / total


def main(run=run):
    rng = np.random.default_rng(0)
    q, k, v = ([x[None, None] for x in quantised(rng, 304, 128, rows)] for rows in (1, 128, 128))
    out = np.zeros(q[0].shape, BF16)
    run(attention_fp8, *q[:2], *k[:2], *v[:2], out)
    check_overall(out, attend(q[2], k[2], v[2], np.tri(304, dtype=bool)), 4e-2)
    return out


if __name__ == "__main__":
    main()
