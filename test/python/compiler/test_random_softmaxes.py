"""Random running softmaxes, split among CTAs, against the same sums in NumPy."""

import math
import random

import numpy as np
import pytest
from dsl_support import K, M, N, unwritten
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


def check_product(device, seed):
    """Statistics of the rows of a product, with the sizes and the split left to the cost model."""
    pick = random.Random(seed).choice
    has_softmax, other = pick([0, 1]), pick(["sum", "max", "min"])
    update = {"sum": lambda a, b: a + b, "max": g.maximum, "min": g.minimum}[other]
    start, is_transposed, has_inner_loop = pick([0.0, 3.0]), pick([0, 1]), pick([0, 1, 1])

    @g.kernel
    def kernel(x: bf16[M, K], w: bf16[N, K], sums: f32[M], others: f32[M]):
        for m in g.work(g.blocks(M)):
            top, total = g.var(g.full(m, -math.inf)), g.accumulator(m)
            gathered = g.var(g.full(m, start))
            for n in g.steps(N, g.auto):
                acc = g.accumulator(n, m) if is_transposed else g.accumulator(m, n)
                for k in g.steps(K, g.auto) if has_inner_loop else [slice(None)]:
                    acc += w[n, k] @ x[m, k].T if is_transposed else x[m, k] @ w[n, k].T
                gathered.set(update(gathered, getattr(acc, other)(axis=n)))
                if has_softmax:
                    new = g.maximum(top, acc.max(axis=n))
                    total.set(total * g.exp(top - new) + g.exp(acc - new).sum(axis=n))
                    top.set(new)
            sums[m], others[m] = top + g.log(total), gathered

    rng = np.random.default_rng(seed)
    rows, columns, depth = rng.integers(1, 150), rng.integers(1, 2000), pick([64, 96, 192])
    x, w = (rng.integers(-1, 2, (count, depth)).astype(bfloat16) for count in (rows, columns))
    sums, others = unwritten(rows), unwritten(rows)
    device(kernel, x, w, sums, others, num_sms=pick([4, 8, 32]))
    logits = x.astype(np.float64) @ w.astype(np.float64).T
    assert (others == getattr(logits, other)(1, initial=start)).all(), seed
    assert not has_softmax or np.allclose(sums, np.log(np.exp(logits).sum(1)), atol=1e-4), seed


@pytest.mark.parametrize("seed", range(3))
def test_random_reductions_of_products_agree_with_numpy(device, seed):
    check_product(device, seed)
