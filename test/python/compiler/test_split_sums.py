"""`split_k` on loops other than a plain dot's, and `split_tail`."""

import re

import numpy as np
import pytest
from dense_kernel import dense
from dsl_support import K, M, N, Problem, assert_exact, matrices, small_integers, unwritten
from ml_dtypes import bfloat16

import gemmc as g
from gemmc import bf16, f32, i32


@g.kernel
def statistics(x: f32[M, K], sums: f32[M], tops: f32[M], lows: i32[M], counts: i32[M]):
    for m in g.work(g.blocks(M, 4)):
        total, top = g.var(g.full(m, 5.0)), g.var(g.full((m, 32), -1.5))
        low, count = g.var(g.full(m, 9)), g.var(g.full(m, 0))
        for k in g.steps(K, 32):
            tile = x[m, k]
            total -= tile.sum(axis=k)
            top.set(g.maximum(tile, top))
            low.set(g.minimum(low, tile.to(i32).min(axis=k)))
            with g.when(k.index % 2 == 1):
                for _ in g.steps(2):
                    count += (tile > 0).sum(axis=k)
        sums[m], tops[m], lows[m], counts[m] = total, top.max(axis=1), low, count


@pytest.mark.parametrize(("split", "tail"), [(2, False), (3, True), (8, False)])
def test_sums_maxima_and_minima(device, split, tail):
    x = np.random.default_rng(0).integers(-99, 9, (31, 150)).astype(np.float32)
    x[3] = -7
    results = unwritten(31), unwritten(31), unwritten(31, np.int32), unwritten(31, np.int32)
    schedule = g.Schedule(split_k=split, split_tail=tail)
    device(statistics, x, *results, schedule=schedule, num_sms=8)
    odd = np.arange(150) // 32 % 2 == 1
    expected = 5 - x.sum(1), np.maximum(x.max(1), -1.5), x.min(1), 2 * (x[:, odd] > 0).sum(1)
    for result, wanted in zip(results, expected, strict=True):
        assert_exact(result, wanted)


def test_a_dot_beside_a_sum_of_squares(device):
    @g.kernel(schedule=g.Schedule(split_k=4))
    def kernel(a: bf16[M, K], b: bf16[32, K], out: f32[M, 32]):
        for m in g.work(g.blocks(M, 64)):
            acc, squares = g.accumulator(m, 32), g.accumulator(m)
            for k in g.steps(K, 64):
                acc += g.dot(a[m, k], b[:, k].T)
                squares += (a[m, k] ** 2).sum(axis=k)
            out[m, :] = acc + squares

    (a, b), (x, y) = matrices((70, 320), (32, 320))
    device(kernel, a, b, out := unwritten((70, 32)))
    assert_exact(out, x @ y.T + (x * x).sum(1, keepdims=True))


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)])
@pytest.mark.parametrize("rows", [60, 256, 330, 700])
def test_only_the_last_wave_is_split(device, cluster, rows):
    problem, out = Problem.draw(rows, 128, 384), unwritten((rows, 128))
    schedule = g.Schedule(cluster=cluster, split_k=2, split_tail=True)
    device(dense, *problem, None, out, BM=64, BN=64, schedule=schedule, num_sms=8)
    assert_exact(out, problem.product())


def test_an_update_in_place_happens_once(device):
    @g.kernel(schedule=g.Schedule(split_k=2, split_tail=True))
    def kernel(x: f32[M, K], out: f32[M, 128]):
        for row in g.work(M):
            total = g.var(out[row, :])
            for k in g.steps(K, 128):
                total += x[row, k]
            out[row, :] = total

    rng = np.random.default_rng(0)
    x, out = small_integers(rng, (11, 384), np.float32), small_integers(rng, (11, 128), np.float32)
    expected = out + x.reshape(11, 3, 128).sum(1)
    device(kernel, x, out, num_sms=4)
    assert_exact(out, expected)


@pytest.mark.parametrize(
    "update",
    [
        lambda v, w, x: (v.set(x - v), w.set(w + x)),
        lambda v, w, x: (v.set(g.maximum(v + x, x)), w.set(w + x)),
        lambda v, w, x: (v.set(g.where(x > 0, v + x, x)), w.set(w + x)),
        lambda v, w, x: (w.set(w + v), v.set(v + x)),
        lambda v, w, x: (v.set(v + (v + x)), w.set(w + x)),
    ],
    ids=["negated", "two kinds", "replaced", "read by another", "doubled"],
)
def test_what_is_no_reduction_is_refused(update):
    @g.kernel(schedule=g.Schedule(split_k=2))
    def kernel(x: f32[K], out: f32[128]):
        for _ in g.work(1):
            v, w = g.accumulator(128), g.accumulator(128)
            for k in g.steps(K, 128):
                update(v, w, x[k])
            out[:] = v * w

    with pytest.raises(g.CompileError, match="only gather a sum, a maximum or a minimum"):
        kernel.compile(f32[512], f32[128])


@g.kernel
def log_sum_exp(x: f32[M, K], count: i32[1], tops: f32[M], sums: f32[M], means: f32[M], *, STEP):
    for m in g.work(g.blocks(M, 4)):
        top, total = g.var(g.full(m, -np.inf)), g.var(g.full(m, 0.0))
        weighted, seen = g.accumulator(m), g.accumulator(m)
        for k in g.steps(count[0], 32):
            seen += g.where(x[m, k] > -np.inf, 1.0, 0.0).sum(axis=k)
            STEP(x[m, k], k, top, total, weighted)
        tops[m], sums[m], means[m] = top, total + seen, weighted


def online(x, k, top, total, weighted, exp=g.exp, guard=lambda new: new):
    new = g.maximum(top, x.max(axis=k))
    p, shrink = exp(x - guard(new)), exp(top - guard(new))
    total.set(total * shrink + p.sum(axis=k))
    weighted.set(g.fma(weighted, shrink, (p * k.indices).sum(axis=k)))
    top.set(new)


def guarded(*arguments):
    return online(
        *arguments,
        exp=lambda x: g.exp2(x * np.log2(np.e)),
        guard=lambda new: g.where(new == -np.inf, 0.0, new),
    )


@pytest.mark.parametrize(
    ("step", "split", "tail", "count"),
    [
        (online, 2, False, 150),
        (guarded, 3, True, 150),
        (online, 8, False, 70),
        (online, 2, False, 0),
    ],
)
def test_a_running_softmax(device, step, split, tail, count):
    x = np.random.default_rng(0).normal(0, 20, (31, 150)).astype(np.float32)
    # Some CTAs have nothing but masked elements of these rows.
    x[3, 20:], x[4, 1:] = -np.inf, -np.inf
    x[5] = -1e30
    results = [unwritten(31) for _ in range(3)]
    schedule = g.Schedule(split_k=split, split_tail=tail)
    device(log_sum_exp, x, np.int32([count]), *results, STEP=step, schedule=schedule, num_sms=8)
    x = x[:, :count].astype(np.float64)
    top = x.max(1, initial=-np.inf)
    p = np.exp(x - top[:, None])
    assert_exact(results[0], top)
    assert np.allclose(results[1], p.sum(1) + np.isfinite(x).sum(1), rtol=1e-5)
    assert np.allclose(results[2], p @ np.arange(count), rtol=1e-5, atol=1e-30)


def softmax_with(shrink=g.exp, term=lambda x, new, old: g.exp(x - new)):
    def step(x, k, top, total, weighted):
        new = g.maximum(top, x.max(axis=k))
        total.set(total * shrink(top - new) + term(x, new, top).sum(axis=k))
        weighted += x.sum(axis=k)
        top.set(new)

    return step


@pytest.mark.parametrize(
    "step",
    [
        softmax_with(shrink=g.exp2),
        softmax_with(shrink=lambda gap: g.exp(gap) * 0.9),
        softmax_with(shrink=lambda gap: g.exp(gap - 1)),
        softmax_with(shrink=lambda gap: 1.0),
        softmax_with(term=lambda x, new, old: g.exp(x - old)),
        softmax_with(term=lambda x, new, old: g.exp(x - new) + 1),
        softmax_with(term=lambda x, new, old: g.exp(x - new) ** 2),
        softmax_with(term=lambda x, new, old: g.exp(x - new) * (x - new)),
        softmax_with(term=lambda x, new, old: g.where(x > 0, g.exp(x - new), 1.0)),
        softmax_with(term=lambda x, new, old: g.where(x > new - 5, g.exp(x - new), 0.0)),
        softmax_with(term=lambda x, new, old: g.exp(x - new).sum(axis=0, keepdims=True) * x),
        softmax_with(term=lambda x, new, old: x),
    ],
)
def test_what_only_looks_like_a_running_softmax_is_refused(step):
    tensors = f32[8, 512], i32[1], f32[8], f32[8], f32[8]
    log_sum_exp.mlir(*tensors, STEP=step)
    with pytest.raises(g.CompileError, match="those of a running softmax"):
        log_sum_exp.compile(*tensors, STEP=step, schedule=g.Schedule(split_k=2))


@g.kernel
def decode(q: bf16[M, 64], k: bf16[K, 64], v: bf16[K, 64], out: f32[M, 64], *, BM=g.auto):
    for m in g.work(g.blocks(M, BM)):
        top, total = g.var(g.full((m, 1), -np.inf)), g.var(g.full((m, 1), 0.0))
        acc = g.accumulator(m, 64)
        for n in g.steps(K, 64):
            s = g.dot(q[m, :], k[n, :].T) * 0.125
            s = g.where(n.indices[None, :] <= 3 * m.indices[:, None], s, -np.inf)
            new = g.maximum(top, s.max(axis=1, keepdims=True))
            p, shrink = g.exp(s - new), g.exp(top - new)
            total.set(total * shrink + p.sum(axis=1, keepdims=True))
            acc.set(g.dot(p.to(bf16), v[n, :], acc * shrink))
            top.set(new)
        out[m, :] = acc / total


@pytest.mark.parametrize(("height", "split"), [(64, 3), (128, 2)])
def test_attention_with_its_keys_split(device, height, split):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((rows, 64)).astype(bfloat16) for rows in (300, 400, 400))
    out, schedule = unwritten((300, 64)), g.Schedule(split_k=split)
    device(decode, q, k, v, out, BM=height, schedule=schedule, num_sms=split)
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    p = np.exp(q @ k.T / 8) * (np.arange(400) <= 3 * np.arange(300)[:, None])
    assert np.allclose(out, p @ v / p.sum(1, keepdims=True), atol=1e-2)


def test_the_cost_model_splits_the_keys_of_a_few_queries():
    def is_split(rows):
        keys = bf16[16384, 64]
        return "split_k = 1" not in decode.mlir(bf16[rows, 64], keys, keys, f32[rows, 64])

    assert is_split(64) and not is_split(65536)


@pytest.mark.filterwarnings("error")
def test_the_cost_model_splits_keys_whose_count_is_loaded(device):
    @g.kernel
    def ragged(q: bf16[M, 128], k: bf16[K, 128], v: bf16[K, 128], count: i32[1], out: f32[M, 128]):
        for m in g.work(g.blocks(M)):
            top, total = g.var(g.full((m, 1), -1e30)), g.var(g.full((m, 1), 0.0))
            acc = g.accumulator(m, 128)
            for n in g.steps(g.expect(count[0], K), g.auto):
                scores = g.dot(q[m, :], k[n, :].T)
                new = g.maximum(top, scores.max(axis=1, keepdims=True))
                weights, shrink = g.exp2(scores - new), g.exp2(top - new)
                total.set(total * shrink + weights.sum(axis=1, keepdims=True))
                acc.set(g.dot(weights.to(bf16), v[n, :], acc * shrink))
                top.set(new)
            out[m, :] = acc / total

    q, k, out = (
        np.zeros((4, 128), bfloat16),
        np.full((16384, 128), np.nan, bfloat16),
        unwritten((4, 128)),
    )
    k[:3001] = np.arange(3001)[:, None] % 8
    arguments = q, k, k, np.int32([3001]), out
    assert "split_k" in ragged.compile(*arguments).explanation.splitlines()[0]
    device(ragged, *arguments)
    np.testing.assert_allclose(out, np.mean(np.arange(3001) % 8), rtol=1e-5)


@g.kernel
def head(x: bf16[M, K], w: bf16[N, K], sums: f32[M], squares: f32[M]):
    for m in g.work(g.blocks(M)):
        top, total, square = g.var(g.full(m, -np.inf)), g.accumulator(m), g.accumulator(m)
        for n in g.steps(N, g.auto):
            acc = g.accumulator(m, n)
            for k in g.steps(K, g.auto):
                acc += g.dot(x[m, k], w[n, k].T)
            new = g.maximum(top, acc.max(axis=n))
            total.set(total * g.exp(top - new) + g.exp(acc - new).sum(axis=n))
            top.set(new)
            square += (acc * acc).sum(axis=n)
        sums[m], squares[m] = top + g.log(total), square


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [5, 200])
def test_the_cost_model_splits_a_reduction_round_a_loop_of_dots(device, rows):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, (count, 136)).astype(bfloat16) for count in (rows, 2001))
    arguments = x, w, unwritten(rows), unwritten(rows)
    assert "split_k" in head.compile(*arguments).explanation.splitlines()[0]
    device(head, *arguments)
    logits = x.astype(np.float64) @ w.astype(np.float64).T
    np.testing.assert_allclose(arguments[2], np.log(np.exp(logits).sum(1)), rtol=1e-5)
    assert_exact(arguments[3], (logits**2).sum(1))


def test_a_request_that_rules_out_that_split_is_met():
    @g.kernel
    def kernel(x: bf16[M, 128], w: bf16[N, 128], out: f32[M]):
        for m in g.work(g.blocks(M)):
            top = g.var(g.full(m, -np.inf))
            for n in g.steps(N, g.auto):
                top.set(g.maximum(top, g.dot(x[m, :], w[n, :].T).max(axis=n)))
            out[m] = top

    tensors, overlap = (
        (bf16[300, 128], bf16[4096, 128], f32[300]),
        g.Schedule(overlap_epilogue=True),
    )
    assert "split_k = 1" not in kernel.mlir(*tensors)
    assert "overlap_epilogue = true" in kernel.compile(*tensors, schedule=overlap).explanation


def test_the_estimate_of_such_a_reduction_falls_with_its_split():
    def estimate(parts):
        tensors = bf16[16, 4096], bf16[32768, 4096], f32[16], f32[16]
        text = head.compile(*tensors, schedule=g.Schedule(split_k=parts)).explanation
        return float(re.search(r"the estimate is (\S+) us", text)[1])

    assert 3 < estimate(1) / estimate(4) < 5


def test_the_cost_model_splits_a_short_last_wave():
    """With these tiles, 136 items leave four for a second wave, and 128 items fill only one."""

    @g.kernel
    def kernel(a: bf16[1024, K], b: bf16[N, K], out: bf16[1024, N]):
        for m, n in g.work(g.blocks(1024, 128), g.blocks(N, 128)):
            acc = g.accumulator(m, n)
            for k in g.steps(K, g.auto):
                acc += g.dot(a[m, k], b[n, k].T)
            out[m, n] = acc

    def is_split(n):
        return "split_tail = true" in kernel.mlir(bf16[1024, 8192], bf16[n, 8192], bf16[1024, n])

    assert is_split(17 * 128) and not is_split(16 * 128)
