"""Multi-head latent attention over the rows that an indexer chose, from an FP8 cache.

A row of -1 in `chosen` is left out.
"""

import math

import numpy as np
from split_keys import merge, split, steps_of
from support import BF16, attend, check_overall, quantised, run

import gemmc as g
from gemmc import bf16, e4m3, f32, i32

B, R = g.Size("B", dynamic=True), g.Size("R", dynamic=True)
H, TOP = g.Size("H"), g.Size("TOP")


@g.kernel
def mla_sparse(
    q: bf16[B, H, 576],
    latent: e4m3[R, 512],
    latent_scale: f32[R, 4],
    rope: bf16[R, 64],
    chosen: i32[B, TOP],
    out: bf16[B, H, 512],
    *,
    BH=g.auto,
    BN=g.auto(32, 64),
):
    scale, cache = math.log2(math.e) / math.sqrt(576), g.scaled(latent, latent_scale, (1, 128))
    parts, results, logs = split(B, H)
    for b, part, h in g.work(B, parts, g.blocks(H, BH)):
        q_latent, q_rope, acc = q[b, h, :512], q[b, h, 512:], g.accumulator(h, 512)
        top, total = g.var(g.full((h, 1), -1e30)), g.var(g.full((h, 1), 1.0))
        for step in steps_of(part, parts, g.cdiv(TOP, BN)):
            rows = g.where(step * BN + g.iota(BN) < TOP, chosen[b, g.span(step * BN, BN)], -1)
            kv = cache[rows, :].to(bf16)
            s = g.dot(q_latent, kv.T, g.dot(q_rope, rope[rows, :].T)) * scale
            s = g.where(rows >= 0, s, -math.inf)
            new = g.maximum(top, s.max(axis=1, keepdims=True))
            p, shrink = g.exp2(s - new), g.exp2(top - new)
            total.set(total * shrink + p.sum(axis=1, keepdims=True))
            acc.set(g.dot(p.to(bf16), kv, acc * shrink))
            top.set(new)
        results[b, part, h, :], logs[b, part, h] = acc / total, (top + g.log2(total))[:, 0]
    merge(results, logs, out)


def main(run=run):
    rng = np.random.default_rng(0)
    q, rope = (rng.standard_normal(shape).astype(BF16) for shape in ((2, 64, 576), (300, 64)))
    latent, scales, values = quantised(rng, 300, 512, 1)
    chosen = rng.permutation(300)[:256].astype(np.int32).reshape(2, 128)
    chosen[1, 70:] = -1
    out = np.zeros((2, 64, 512), BF16)
    run(mla_sparse, q, latent, scales, rope, chosen, out)
    keys = np.hstack([values, rope.astype(np.float64)])[chosen]
    check_overall(out, attend(q, keys, values[chosen], chosen[:, None] >= 0), 1e-2)
    return out


if __name__ == "__main__":
    main()
