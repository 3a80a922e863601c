"""Matrices whose rows are chosen by index tiles, carried through a ring by each transfer."""

import numpy as np
import pytest
from dsl_support import operand

import gemmc as g
from gemmc import e4m3, f32, i32

M, N, K, R, P, S, A1, B0 = (g.Size(name) for name in ("M", "N", "K", "R", "P", "S", "A1", "B0"))
TRANSFERS = [None, "cp_async", "staged", "direct"]


def through(transfer, *names):
    return g.Schedule(transfers=dict.fromkeys(names, transfer) if transfer else None)


@g.kernel
def gathered(
    a: e4m3[R, K], a_scale: f32[R, A1], rows: i32[M], b: e4m3[N, K], sb: f32[B0, A1], out: f32[M, N]
):
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, sb, (128, 128))
    for m, n in g.work(g.blocks(M, 64), g.blocks(N, 64)):
        acc = g.accumulator(m, n)
        for k in g.steps(K, 128):
            acc += g.dot(x[rows[m], k], w[n, k].T)
        out[m, n] = acc


@pytest.mark.parametrize("transfer", TRANSFERS)
def test_gathered_rows_and_indices_outside_the_tensor(device, transfer):
    rng = np.random.default_rng(0)
    a, a_scale, x = operand(rng, (50, 640), (1, 128))
    b, b_scale, w = operand(rng, (64, 640), (128, 128))
    rows = rng.integers(-3, 53, 128, np.int32)
    rows[:2] = -(2**31), 2**31 - 1
    out = np.full((128, 64), np.nan, np.float32)
    device(gathered, a, a_scale, rows, b, b_scale, out, schedule=through(transfer, "a", "a_scale"))
    inside = (rows >= 0) & (rows < 50)
    np.testing.assert_array_equal(out, (x[rows * inside] * inside[:, None]) @ w.T)


def test_a_gather_goes_by_cp_async_and_says_why():
    tensors = e4m3[50, 640], f32[50, 5], i32[128], e4m3[64, 640], f32[1, 5], f32[128, 64]
    explanation = gathered.compile(*tensors).explanation
    (line,) = [line for line in explanation.splitlines() if "`a` loads by cp_async" in line]
    assert line.endswith("tma cannot take it, as it is indexed by a tile")


@g.kernel
def shifted(a: e4m3[R, K], rows: i32[M], b: e4m3[N, K], out: f32[M, N], *, BM, BK):
    for m in g.work(g.blocks(M, BM)):
        n = g.span(0, N)
        acc = g.accumulator(m, n)
        for k in g.steps(K, BK):
            acc += g.dot(a[rows[m] + m.index * 2, k], b[n, k].T)
        out[m, n] = acc


@pytest.mark.parametrize(
    ("height", "depth"), [(8, 64), (24, 96), (40, 256), (128, 128), (192, 32), (256, 64), (320, 32)]
)
def test_indices_that_a_loop_keeps_in_registers(device, height, depth):
    rng = np.random.default_rng(height)
    fp8 = operand(rng, (1, 128), (1, 128))[0].dtype
    a, b = (rng.integers(-2, 3, (size, 768)).astype(np.float32) for size in (90, 64))
    rows = rng.integers(0, 80, 2 * height + 3, np.int32)
    out = np.full((len(rows), 64), np.nan, np.float32)
    arguments = a.astype(fp8), rows, b.astype(fp8), out
    options = {"BM": height, "BK": depth, "schedule": through("cp_async", "a")}
    device(shifted, *arguments, **options, num_sms=2)
    np.testing.assert_array_equal(out, a[rows + np.arange(len(rows)) // height * 2] @ b.T)
    # One shuffle gives each warp its number. 320 indices are too many to hold.
    assert (shifted.compile(*arguments, **options).ptx.count("shfl.sync") > 1) == (height <= 256)


def test_an_index_from_a_long_chain_of_shared_scalars_compiles():
    @g.kernel
    def hashed(x: f32[128, 256], rows: i32[128], seed: i32, out: f32[64, 32]):
        for item in g.work(1):
            total = g.var(g.full((64, 32), 0.0))
            for k in g.steps(256, 32):
                start = seed + item
                for _ in range(60):
                    start = start ^ (start >> 3)
                total += x[rows[g.span(start & 63, 64)], k]
            out[:, :] = total

    tensors = f32[128, 256], i32[128], 1, f32[64, 32]
    assert "cp.async" in hashed.compile(*tensors, schedule=through("cp_async", "x")).ptx


@g.kernel
def paged(pages: e4m3[P, S, K], table: i32[R], q: e4m3[N, K], out: f32[M, N]):
    for m in g.work(g.blocks(M, 64)):
        n, k, position = g.span(0, N), g.span(0, K), m.indices
        page = table[position // pages.shape[1]]
        out[m, n] = g.dot(pages[page, position % pages.shape[1], k], q[n, k].T)


@pytest.mark.parametrize("transfer", TRANSFERS)
def test_pages_through_a_block_table(device, transfer):
    rng = np.random.default_rng(1)
    keys, q = (rng.integers(-2, 3, s).astype(np.float32) for s in ((40, 4, 64), (16, 64)))
    table = rng.permutation(40)[:32].astype(np.int32)
    out = np.full((128, 16), np.nan, np.float32)
    fp8 = operand(rng, (1, 128), (1, 128))[0].dtype
    device(paged, keys.astype(fp8), table, q.astype(fp8), out, schedule=through(transfer, "pages"))
    np.testing.assert_array_equal(out, keys[table].reshape(128, 64) @ q.T)
