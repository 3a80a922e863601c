"""An atomic runs exactly once for each real element, whatever the schedule."""

import numpy as np
import pytest
from dsl_support import BF16, M, N, assert_exact, matrices, small_integers

import gemmc as g
from gemmc import bf16, f32, i32

SCHEDULES = {
    "cluster": g.Schedule(cluster=(2, 1), overlap_epilogue=True),
    "split": g.Schedule(split_k=2),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_items_add_their_products_into_one_tile(device, schedule):
    @g.kernel(schedule=SCHEDULES[schedule])
    def kernel(a: bf16[M, 256], b: bf16[32, 256], out: f32[M, 32], items: i32[1]):
        for m, half in g.work(g.blocks(M, 64), 2):
            acc = g.accumulator(m, 32)
            for k in g.steps(128, 64):
                acc += g.dot(a[m, k + half * 128], b[:, k + half * 128].T)
            g.atomic_add(out, m, acc)
            g.atomic_add(items, 0, 1)

    (a, b), (x, y) = matrices((150, 256), (32, 256))
    out, items = np.ones((150, 32), np.float32), np.zeros(1, np.int32)
    device(kernel, a, b, out, items)
    assert_exact(out, x @ y.T + 1)
    assert items[0] == 6


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int64])
def test_scatters_with_repeated_indices_and_padding(device, dtype):
    @g.kernel
    def kernel(x: g.any_dtype[M], bins: i32[M], out: g.any_dtype[3, N], first: g.any_dtype[64]):
        for m in g.work(g.blocks(M, 64)):
            for row, update in enumerate([g.atomic_add, g.atomic_max, g.atomic_min]):
                update(out, (row, bins[m]), x[m] + 1)
            g.atomic_max(first, slice(None), x[m] * 2 + 50)

    rng = np.random.default_rng(0)
    x, bins = rng.integers(-40, 9, 70).astype(dtype), rng.integers(-1, 7, 70, dtype=np.int32)
    out, first = np.array([[1] * 6, [-20] * 6, [-20] * 6], dtype), np.full(64, -99, dtype)
    expected, inside = out.copy(), (bins >= 0) & (bins < 6)
    for row, update in enumerate([np.add, np.maximum, np.minimum]):
        update.at(expected[row], bins[inside], x[inside] + 1)
    device(kernel, x, bins, out, first)
    assert_exact(out, expected)
    assert_exact(first, np.maximum(x[:64], np.r_[x[64:], x[6:64]]) * 2 + 50)


def test_the_least_and_greatest_float_keep_nan_and_the_sign_of_zero(device):
    @g.kernel
    def kernel(x: f32[M, 4], low: f32[4], high: f32[4]):
        for row in g.work(M):
            g.atomic_min(low, ..., x[row, :])
            g.atomic_max(high, ..., x[row, :])

    x = np.float32([[np.nan, -np.nan, 0.0, -np.inf], [-1, 1, -0.0, -2], [1, -1, 0.0, -3]])
    device(kernel, x, low := np.full(4, np.inf, "f"), high := np.full(4, -np.inf, "f"))
    assert str([low.tolist(), high.tolist()]) == "[[nan, nan, -0.0, -inf], [nan, nan, 0.0, -2.0]]"


@pytest.mark.parametrize("columns", [1024, 5])
def test_sums_of_16_bits(device, columns):
    @g.kernel
    def kernel(x: bf16[M, N], out: bf16[N]):
        for row in g.work(M):
            g.atomic_add(out, ..., x[row, :])

    x = small_integers(np.random.default_rng(0), (5, columns), BF16)
    device(kernel, x, out := np.zeros(columns, BF16))
    assert_exact(out, x.astype(float).sum(0))


OTHERS = {
    "a load of it": lambda x, y, m: y.__setitem__(m, x[m]),
    "a store to it": lambda x, y, m: x.__setitem__(m, 0),
    "an atomic of another kind": lambda x, y, m: g.atomic_max(x, m, 0),
}


@pytest.mark.parametrize("other", OTHERS)
def test_other_accesses_to_the_same_elements_are_refused(other):
    @g.kernel
    def kernel(x: i32[M], y: i32[M]):
        for m in g.work(g.blocks(M, 64)):
            OTHERS[other](x, y, m)
            g.atomic_add(x, 0, 1)

    with pytest.raises(g.CompileError, match=f"this atomic on `x` could race with {other}"):
        kernel.compile(i32[100], i32[100])
