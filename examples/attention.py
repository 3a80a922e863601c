"""Tutorial: FlashAttention's forward pass in BF16, causal or not, with grouped queries."""

# %% [markdown]
# # Attention
#
# This tutorial writes `softmax(q @ k.T / sqrt(D)) @ v` as the textbook loop, and shows how the
# compiler overlaps it. It builds on [the first tutorial](bias_gelu.py), and runs as
# `.venv/bin/python examples/attention.py`.
#
# ## The online softmax
#
# The scores are S × S, far too many to store. So an item takes a block of queries, and walks over
# the keys. For each query it keeps three things:
#
# | Variable | Holds |
# |---|---|
# | `top` | The largest score so far |
# | `total` | The sum of `exp(score - top)` |
# | `acc` | The sum of the values, each weighted by `exp(score - top)` |
#
# When a block of keys raises `top`, the two sums shrink by `exp(old top - new top)`. At the end,
# `acc / total` is the result. The GPU computes powers of 2, so `scale` has a factor of log2(e).
#
# ## The kernel

# %%
import math

import numpy as np
from support import BF16, attend, check_overall, race, run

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


# %% [markdown]
# - `B` and `H` are counts, so `b` and `h` are integers. `H // HKV` query heads share each head of
#   keys and values.
# - `g.var` makes a variable. Python runs the loop's body only once, while tracing, so only a
#   variable can carry a value from one iteration to the next.
# - `CAUSAL` is a constant, so Python's own `if` picks the code. The causal loop stops at the
#   diagonal, which halves the work.
# - Keys beyond S need no mask. They are [padding](../docs/dsl.md#padding), which `max`, `sum` and
#   `dot` leave out.
#
# ## Check it
#
# `p` is rounded to BF16 between the dots, so the check is on the norm of the error.


# %%
def main(run=run):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, heads, 300, 128)).astype(BF16) for heads in (2, 1, 1))
    out = np.zeros_like(q)
    run(attention, q, k, v, out)
    check_overall(out, attend(q, k, v, np.tri(300, dtype=bool)), 5e-3)
    return out


# %% [markdown]
# ## Read the explanation
#
# `BM` and `BN` default to `g.auto`, and a call may set them. Here they are FlashAttention's usual
# tiles, at which the results of both dots fit in registers at once.


# %%
def explain(s=4096):
    q, kv = bf16[4, 32, s, 128], bf16[4, 8, s, 128]
    return attention.compile(q, kv, kv, q, BM=128, BN=128).explanation


# %% [markdown]
# Run as it is written, the loop would leave the tensor cores idle during each softmax. These lines
# say what the compiler did about that. [Chains of dots](../docs/chains.md) explains each.
#
# - `rotate = true`: the next block's scores are started together with this block's second dot, so
#   the softmax runs under an MMA.
# - `ping_pong = true`: the warpgroups take turns, one multiplying while the other exponentiates.
# - `skip_masks = true`: the mask is computed only in the blocks that the diagonal crosses.
# - `balance = true`: later queries see more keys, so each CTA gets both long and short items.
#
# None of those changes a bit of the result. To see what one is worth, switch it off.
#
# ## Time it


# %%
def contenders(device, b=1, h=2, hkv=1, s=64):
    import torch
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    q, k, v = (
        torch.randn(b, heads, s, 128, device=device, dtype=torch.bfloat16)
        for heads in (h, hkv, hkv)
    )
    out = torch.empty_like(q)

    def fused(**keywords):
        attention(q, k, v, out, **keywords)
        return out

    return {
        "this kernel": fused,
        "with tiles of 128": lambda: fused(BM=128, BN=128),
        "and not rotated": lambda: fused(BM=128, BN=128, schedule=g.Schedule(rotate=False)),
        "PyTorch": lambda: sdpa(q, k, v, is_causal=True, enable_gqa=True),
    }


if __name__ == "__main__":
    main()
    print(explain())
    race(contenders, b=4, h=32, hkv=8, s=4096)

# %% [markdown]
# ## Go further
#
# A sliding window, a bias or a cap on the scores is one more line in the loop.
# [`attention_fp8.py`](attention_fp8.py) multiplies in FP8, and [`mla_decode.py`](mla_decode.py)
# and [`mla_sparse.py`](mla_sparse.py) are DeepSeek's latent attention.
