"""DeepSeek's multi-head latent attention at decode. All heads share one paged cache, whose rows of
576 are the keys, and whose first 512 columns are also the values."""

import math

import numpy as np
from split_keys import merge, split, steps_of
from support import BF16, attend, check_overall, run

import gemmc as g
from gemmc import bf16, i32

B, PAGES, WIDTH = (g.Size(name, dynamic=True) for name in ("B", "PAGES", "WIDTH"))
H = g.Size("H")


@g.kernel
def mla_decode(
    q: bf16[B, H, 576],
    cache: bf16[PAGES, 64, 576],
    table: i32[B, WIDTH],
    lengths: i32[B],
    out: bf16[B, H, 512],
    *,
    BH=g.auto,
):
    """The rest of a sequence's last page must be finite, as 0 * NaN would reach the result."""
    scale, (parts, results, logs) = math.log2(math.e) / math.sqrt(576), split(B, H)
    for b, part, h in g.work(B, parts, g.blocks(H, BH)):
        rows, length, acc = q[b, h, :], lengths[b], g.accumulator(h, 512)
        top, total = g.var(g.full((h, 1), -1e30)), g.var(g.full((h, 1), 1.0))
        for page in steps_of(part, parts, g.cdiv(length, 64)):
            kv = cache[table[b, page], :, :]
            s = g.dot(rows, kv.T) * scale
            s = g.where(page * 64 + g.iota(64)[None, :] < length, s, -math.inf)
            new = g.maximum(top, s.max(axis=1, keepdims=True))
            p, shrink = g.exp2(s - new), g.exp2(top - new)
            total.set(total * shrink + p.sum(axis=1, keepdims=True))
            acc.set(g.dot(p.to(bf16), kv[:, :512], acc * shrink))
            top.set(new)
        results[b, part, h, :], logs[b, part, h] = acc / total, (top + g.log2(total))[:, 0]
    merge(results, logs, out)


def main(run=run):
    rng = np.random.default_rng(0)
    q, cache = (rng.standard_normal(shape).astype(BF16) for shape in ((2, 64, 576), (6, 64, 576)))
    table, lengths = rng.permutation(6).astype(np.int32).reshape(2, 3), np.int32([150, 7])
    out = np.zeros((2, 64, 512), BF16)
    run(mla_decode, q, cache, table, lengths, out)
    keys, present = cache[table].reshape(2, 192, 576), np.arange(192) < lengths[:, None, None]
    check_overall(out, attend(q, keys, keys[..., :512], present), 5e-3)
    return out


if __name__ == "__main__":
    main()
