"""Random running softmaxes, split among CTAs, against the same sums in NumPy."""

import math
import random

import numpy as np
import pytest
from dsl_support import K, M, unwritten
from ml_dtypes import bfloat16

import gemmc as g
from gemmc import bf16, f32


def draw(seed):
    """A kernel, the factor on its scores, and how far past the diagonal its rows look."""
    pick = random.Random(seed).choice
    exp, base = pick([(g.exp, 1.0), (g.exp2, math.log(2))])
    before, after = pick([(0.25, 1.0), (1.0, 0.25), (0.125, 3.0)])
    reach, is_guarded, is_transposed = pick([0, 70, 1000]), pick([0, 1]), pick([0, 1])
    uses_dot, start, step = pick([0, 1]), pick([-math.inf, -math.inf, 2.0]), pick([32, 64])

    @g.kernel
    def kernel(x: f32[M, K], v: bf16[K, 16], out: f32[M, 16], tops: f32[M]):
        for m in g.work(g.blocks(M, 64 if uses_dot else 4)):
            top, total = g.var(g.full(m, start)), g.accumulator(m)
            acc = g.accumulator(m, 16)
            for k in g.steps(K, step):
                is_seen = k.indices[None, :] <= m.indices[:, None] + reach
                s = g.where(is_seen, x[m, k] * before, -math.inf)
                s = s.T if is_transposed else s
                new = g.maximum(top, s.max(axis=k))
                safe = g.where(new > -math.inf, new, 0.0) if is_guarded else new
                p, shrink = exp((s - safe) * after), exp(after * (top - safe))
                total.set(p.sum(axis=k) + shrink * total)
                p = p.T if is_transposed else p
                if uses_dot:
                    acc.set(g.dot(p.to(bf16), v[k, :], acc * shrink[:, None]))
                else:
                    acc.set(acc * shrink[:, None] + (p[:, :, None] * v[k, :][None]).sum(axis=1))
                top.set(new)
            out[m, :], tops[m] = acc / total[:, None], top

    return kernel, before, after * base, reach, start


def check(device, seed):
    kernel, before, after, reach, start = draw(seed)
    rng = np.random.default_rng(seed)
    rows, keys = rng.integers(1, 100), 64 * rng.integers(1, 6)
    x = rng.normal(0, 9, (rows, keys)).astype(np.float32)
    v = rng.standard_normal((keys, 16)).astype(bfloat16)
    out, tops = unwritten((rows, 16)), unwritten(rows)
    schedule = g.Schedule(split_k=int(rng.integers(2, 5)), split_tail=bool(rng.integers(2)))
    device(kernel, x, v, out, tops, schedule=schedule, num_sms=4)
    s = np.where(np.arange(keys) <= np.arange(rows)[:, None] + reach, x * before, -np.inf)
    p = np.exp((s - s.max(1, keepdims=True)).astype(np.float64) * after)
    assert np.allclose(out, p @ v.astype(np.float64) / p.sum(1, keepdims=True), atol=2e-2), seed
    assert (tops == s.max(1, initial=start)).all(), seed


@pytest.mark.filterwarnings("ignore:.*slow")
@pytest.mark.parametrize("seed", range(4))
def test_random_softmaxes_agree_with_numpy(device, seed):
    check(device, seed)
