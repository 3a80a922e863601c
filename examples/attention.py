"""FlashAttention's forward pass in BF16, causal or not, with grouped queries."""

import math

import numpy as np
from support import BF16, attend, check_overall, run

import gemmc as g
from gemmc import bf16

B, S = g.Size("B", dynamic=True), g.Size("S", dynamic=True)
H, HKV, D = g.Size("H"), g.Size("HKV"), g.Size("D")


@g.kernel
def attention(
    q: bf16[B, H, S, D],
    k: bf16[B, HKV, S, D],
    v: bf16[B, HKV, S, D],
    out: bf16[B, H, S, D],
    *,
    CAUSAL=True,
    BM=g.auto,
    BN=g.auto,
):
    scale = math.log2(math.e) / math.sqrt(q.shape[3])
    for b, h, m in g.work(B, H, g.blocks(S, BM)):
        kv, rows = h // (H // HKV), q[b, h, m, :]
        top, total = g.var(g.full((m, 1), -math.inf)), g.var(g.full((m, 1), 0.0))
        acc = g.accumulator(m, D)
        for n in g.steps(g.minimum(m.start + m.size, S) if CAUSAL else S, BN):
            s = g.dot(rows, k[b, kv, n, :].T) * scale
            if CAUSAL:
                s = g.where(n.indices[None, :] <= m.indices[:, None], s, -math.inf)
            new = g.maximum(top, s.max(axis=1, keepdims=True))
            p, shrink = g.exp2(s - new), g.exp2(top - new)
            total.set(total * shrink + p.sum(axis=1, keepdims=True))
            acc.set(g.dot(p.to(bf16), v[b, kv, n, :], acc * shrink))
            top.set(new)
        out[b, h, m, :] = acc / total


def main(run=run):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, heads, 300, 128)).astype(BF16) for heads in (2, 1, 1))
    out = np.zeros_like(q)
    run(attention, q, k, v, out)
    check_overall(out, attend(q, k, v, np.tri(300, dtype=bool)), 5e-3)
    return out


if __name__ == "__main__":
    main()
