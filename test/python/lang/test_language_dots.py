"""Dots: block scales of every shape, operands that are computed, and MMAs overlapped by hand."""

import numpy as np
import pytest
from dsl_support import (
    K,
    M,
    N,
    assert_exact,
    matrices,
    operand,
    slow_loads,
    unwritten,
)

import gemmc as g
from gemmc import bf16, e4m3, f32, i32

A0, A1, B0, B1, R = (g.Size(name) for name in ("A0", "A1", "B0", "B1", "R"))
WHOLE = 2**30


@g.kernel
def blocked(
    a: e4m3[M, K],
    a_scale: f32[A0, A1],
    b: e4m3[N, K],
    b_scale: f32[B0, B1],
    out: f32[M, N],
    *,
    A,
    B,
    BK=128,
    BN=128,
    OFFSET=(0, 0),
):
    x = g.scaled(a, a_scale, A, offset=(0, OFFSET[1])) if A else a
    w = g.scaled(b, b_scale, B, offset=OFFSET)
    for m, n in g.work(g.blocks(M, 64), g.blocks(N, BN)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, BK):
            acc += x[m, k] @ w[n, k].T
        out[m, n] = acc


@pytest.mark.parametrize(
    "constants",
    [
        {"A": (1, 128), "B": (128, 128), "BK": 256},
        {"A": (1, 128), "B": (128, 128), "BK": 32},
        {"A": (1, 128), "B": (128, 128), "BK": 96},
        {"A": (1, 128), "B": (128, 128), "BN": 112},
        {"A": (1, 128), "B": (1, 128)},
        {"A": (1, 32), "B": (32, 32)},
        {"A": (1, 128), "B": (64, 64)},
        {"A": (1, 96), "B": (16, 64), "BK": 192},
        {"A": (1, None), "B": (None, None)},
        {"A": None, "B": (128, 128)},
    ],
    ids=str,
)
def test_scale_blocks(device, constants):
    rng = np.random.default_rng(0)
    a, a_scale, x = operand(rng, (70, 336), constants["A"] or (1, 1))
    b, b_scale, w = operand(rng, (200, 336), constants["B"])
    out = unwritten((70, 200))
    device(blocked, a, a_scale, b, b_scale, out, **constants)
    assert_exact(out, (x if constants["A"] else a.astype(np.float64)) @ w.T)


@pytest.mark.parametrize(("start", "width"), [(64, 64), (96, 96), (320, 320)])
def test_a_shard_that_cuts_blocks(device, start, width):
    rng = np.random.default_rng(0)
    a, a_scale, x = operand(rng, (70, 640), (1, 128))
    b, b_scale, w = operand(rng, (640, 640), (128, 128))
    cut, first = slice(start, start + width), start // 128
    out = unwritten((70, width))
    shard = (a[:, cut], a_scale[:, first:], b[cut, cut], b_scale[first:, first:], out)
    device(blocked, *shard, A=(1, 128), B=(128, 128), OFFSET=(start % 128, start % 128))
    assert_exact(out, x[:, cut] @ w[cut, cut].T)


@slow_loads
def test_gathered_rows_a_chosen_expert_and_a_run_time_offset(device):
    @g.kernel
    def expert(
        a: e4m3[A0, K],
        a_scale: f32[A0, A1],
        rows: i32[M],
        b: e4m3[R, N, K],
        b_scale: f32[R, B0, B1],
        choice: i32[1],
        halves: i32,
        out: f32[M, N],
        plain: f32[N, K],
    ):
        x = g.scaled(a, a_scale, (1, 128))
        w = g.scaled(b, b_scale, (128, 128), offset=(0, halves * 64))
        for m in g.work(g.blocks(M, 64)):
            n = g.span(0, N)
            acc = g.accumulator(m, n)
            for k in g.steps(K, 128):
                acc += g.dot(x[rows[m], k], w[choice[0], n, k].T)
                with g.when(m.index == 0):
                    plain[n, k] = w[choice[0], n, k].to(f32)
            out[m, n] = acc

    rng = np.random.default_rng(0)
    a, a_scale, x = operand(rng, (20, 256), (1, 128))
    b, b_scale, w = operand(rng, (64, 256), (128, 128), (0, 64))
    b, b_scale = np.stack([np.zeros_like(b), b]), np.stack([b_scale * 0, b_scale])
    rows, choice = rng.integers(0, 20, 70, np.int32), np.ones(1, np.int32)
    out, plain = unwritten((70, 64)), unwritten((64, 256))
    device(expert, a, a_scale, rows, b, b_scale, choice, 1, out, plain)
    assert_exact(out, x[rows] @ w.T)
    assert_exact(plain, w)
    with pytest.raises(g.ArgumentError, match="`b_scale` must have one scale for each 128 of `b`"):
        device(expert, a, a_scale, rows, b, b_scale, choice, 3, out, plain)


def test_weights_stored_with_k_first(device):
    @g.kernel
    def product(a: g.f16[M, K], b: g.f16[K, N], c: f32[M, N], out: f32[M, N]):
        for m, n in g.work(g.blocks(M, 64), g.blocks(N, 64)):
            acc = g.var(c[m, n])
            for k in g.steps(K, 64):
                acc.set(g.dot(a[m, k], b[k, n], acc))
            out[m, n] = acc

    (a, b, c), (x, w, z) = matrices((70, 104), (104, 72), (70, 72), dtype=np.float16)
    out = unwritten((70, 72))
    device(product, a, b, c.astype(np.float32), out)
    assert_exact(out, x @ w + z)


def test_padding_of_computed_operands_is_not_summed(device):
    @g.kernel
    def chain(q: bf16[M, 64], keys: bf16[N, 64], values: bf16[64, N], out: f32[M, 64]):
        for m in g.work(g.blocks(M, 64)):
            acc, queries = g.accumulator(m, 64), q[m, :]
            for n in g.steps(N, 64):
                scores = g.dot(queries, keys[n, :].T) + 1
                acc += g.dot(scores.to(bf16), (values[:, n] + 1).to(bf16).T)
            out[m, :] = acc

    arrays, (q, keys, values) = matrices((70, 64), (104, 64), (64, 104))
    out = unwritten((70, 64))
    device(chain, *arrays, out)
    assert_exact(out, (q @ keys.T + 1) @ (values + 1).T)


def test_a_sum_that_stops_inside_the_tensor(device):
    @g.kernel
    def prefix(a: bf16[64, K], b: bf16[64, K], depth: i32, out: f32[64, 64]):
        for _ in g.work(1):
            acc = g.accumulator(64, 64)
            for k in g.steps(depth, 64):
                acc += a[:, k] @ b[:, k].T
            out[:, :] = acc

    arrays, (x, w) = matrices((64, 192), (64, 192))
    out = unwritten((64, 64))
    for depth in (0, 70, 192):
        device(prefix, *arrays, depth, out)
        assert_exact(out, x[:, :depth] @ w[:, :depth].T)


def test_mmas_overlapped_by_hand(device):
    @g.kernel
    def overlapped(a: bf16[M, K], b: bf16[128, K], out: f32[M, 64]):
        for m in g.work(g.blocks(M, 64)):
            total = g.accumulator(m, 64)
            for k in g.steps(K, 64):
                x, top, bottom = a[m, k], b[:64, k], b[64:, k]
                first = g.dot_start(x, top.T)
                second = g.dot_start(x, bottom.T, g.dot_start(x, top.T))
                total += g.dot_await(first) * 2
                total -= g.dot_await(second)
            out[m, :] = total

    arrays, (x, w) = matrices((70, 192), (128, 192))
    out = unwritten((70, 64))
    device(overlapped, *arrays, out)
    assert_exact(out, x @ (w[:64] - w[64:]).T)


def test_an_mma_carried_round_a_loop(device):
    @g.kernel
    def repeated(a: bf16[64, 64], b: bf16[64, 64], times: i32, out: f32[64, 64]):
        for _ in g.work(1):
            x, w = a[:, :], b[:, :]
            running = g.var(g.dot_start(x, w.T))
            for _ in g.steps(times):
                running.set(g.dot_start(x, w.T, running))
            out[:, :] = g.dot_await(running)

    arrays, (x, w) = matrices((64, 64), (64, 64))
    out = unwritten((64, 64))
    for times in (0, 3):
        device(repeated, *arrays, times, out)
        assert_exact(out, (times + 1) * x @ w.T)


def test_the_verifier_names_the_python_line():
    @g.kernel
    def twice(a: bf16[64, 64], out: f32[64, 64]):
        for _ in g.work(1):
            running = g.dot_start(a[:, :], a[:, :].T)
            out[:, :] = g.dot_await(running) + g.dot_await(running)

    with pytest.raises(g.CompileError) as refusal:
        twice.compile(bf16[64, 64], f32[64, 64])
    first = twice.__wrapped__.__code__.co_firstlineno
    assert f"test_language_dots.py:{first + 4}:" in str(refusal.value)
    assert f"test_language_dots.py:{first + 3}:" in str(refusal.value)
