"""Running sums, histograms, scalars from tiles, loops on a condition, and unequal concats."""

import numpy as np
import pytest
from dsl_support import (
    BF16,
    E4M3,
    M,
    N,
    assert_exact,
    matrices,
    slow_loads,
    small_integers,
    unwritten,
)

import gemmc as g
from gemmc import bf16, f32, i32


@pytest.mark.parametrize("shape", [(1, 1024), (16, 96), (8, 5)], ids=str)
def test_cumsum_along_each_axis(device, shape):
    @g.kernel
    def kernel(x: i32[M, N], across: i32[M, N], down: f32[M, N]):
        for m in g.work(g.blocks(M, shape[0])):
            tile = x[m, g.span(0, shape[1], stop=N)]
            across[m, :] = tile.cumsum(axis=1)[:, :N]
            down[m, :] = (tile + 0.5).cumsum(axis=m)[:, :N]

    x = small_integers(np.random.default_rng(0), (max(shape[0] - 1, 1), shape[1]), np.int32)
    across, down = unwritten(x.shape, np.int32), unwritten(x.shape)
    device(kernel, x, across, down)
    assert_exact(across, x.cumsum(1))
    assert_exact(down, (x + 0.5).cumsum(0))


def test_bitcast(device):
    @g.kernel
    def kernel(x: f32[4], bits: i32[4], small: g.i8[4]):
        for _ in g.work(1):
            bits[:], small[:] = x[:].bitcast(i32), x[:].to(g.e4m3).bitcast(g.i8)

    x, bits, small = np.float32([1, -0.0, 0.5, -3]), np.zeros(4, np.int32), np.zeros(4, np.int8)
    device(kernel, x, bits, small)
    assert_exact(bits, x.view(np.int32))
    assert_exact(small, x.astype(E4M3).view(np.int8))


def test_cumsum_of_an_accumulator(device):
    @g.kernel
    def kernel(a: bf16[128, 32], b: bf16[24, 32], out: f32[128, 24]):
        for _ in g.work(1):
            out[:, :] = g.dot(a[:, :], b[:, :].T).cumsum(0).cumsum(1)

    (a, b), (x, y) = matrices((128, 32), (24, 32))
    device(kernel, a, b, out := unwritten((128, 24)))
    assert_exact(out, (x @ y.T).cumsum(0).cumsum(1))


@pytest.mark.parametrize("cluster", [1, 2])
def test_a_histogram_counts_each_real_element_once(device, cluster):
    @g.kernel(schedule=g.Schedule(cluster=(cluster,)))
    def kernel(x: i32[M], counts: i32[N], odd: i32[N]):
        for m in g.work(g.blocks(M, 64)):
            g.atomic_add(counts, slice(None), g.histogram(x[m], N))
            g.atomic_add(odd, slice(None), g.histogram(x[m], N, where=m.indices % 2 == 1))

    x = np.random.default_rng(0).integers(-3, 14, 150, dtype=np.int32)
    counts, odd = np.zeros((2, 10), np.int32)
    device(kernel, x, counts, odd)
    assert_exact(counts, (x[:, None] == np.arange(10)).sum(0))
    assert_exact(odd, (x[1::2, None] == np.arange(10)).sum(0))


def test_a_tile_becomes_a_bound_an_index_and_a_condition(device):
    @g.kernel
    def kernel(x: i32[M, 384], table: f32[8], out: f32[M]):
        for row in g.work(M):
            top, total = x[row, :].max(), g.var(0.0)
            for _ in g.steps(top):
                total += table[top.item()]
            with g.when(x[row, :].min() < 0):
                total += x[row, :].sum()
            out[row] = total

    x, table = np.zeros((3, 384), np.int32), np.arange(8, dtype=np.float32) + 10
    x[0, 299], x[1, 7], x[1, 200] = 5, 2, -9
    device(kernel, x, table, out := unwritten(3))
    assert_exact(out, [75, 24 - 7, 0])


def test_a_loop_on_a_condition(device):
    @g.kernel
    def collatz(x: i32[M], out: i32[M], rounds: i32[g.cdiv(M, 32)]):
        for m in g.work(g.blocks(M, 32)):
            value, count, total = g.var(x[m]), g.var(g.full(m, 0)), g.var(0)
            while g.holds(value.max() > 1):
                count += value > 1
                value.set(step(value))
                total += 1
            out[m], rounds[m.index] = count, total

    def step(x):
        return g.where(x == 1, 1, g.where(x % 2 == 1, 3 * x + 1, x // 2))

    def length(n):
        return 0 if n == 1 else 1 + length(3 * n + 1 if n % 2 else n // 2)

    x = np.int32([1] * 32 + [*range(1, 20)])
    device(collatz, x, out := unwritten(51, np.int32), rounds := unwritten(2, np.int32))
    assert_exact(out, [length(n) for n in x])
    assert_exact(rounds, [0, 20])


@slow_loads
@pytest.mark.parametrize("by_tile", [False, True])
def test_dots_in_a_loop_on_a_condition(device, by_tile):
    """A producer can follow a chain of loaded scalars, but not a scalar from a tile."""

    @g.kernel
    def kernel(a: bf16[64, 128], b: bf16[16, 128], links: i32[4], out: f32[64, 16]):
        for _ in g.work(1):
            acc, page = g.accumulator(64, 16), g.var(2)
            while g.holds(page >= 0):
                k = g.span(page * 32, 32)
                acc += g.dot(a[:, k], b[:, k].T)
                page.set(links[g.span(page, 1)] if by_tile else links[page])
            out[:, :] = acc

    (a, b), (x, y) = matrices((64, 128), (16, 128))
    device(kernel, a, b, links := np.int32([3, 0, 0, -1]), out := unwritten((64, 16)))
    x[:, 32:64] = 0
    assert_exact(out, x @ y.T)
    assert ("cp.async.bulk.tensor.2d.shared" in kernel.compile(a, b, links, out).ptx) != by_tile


@pytest.mark.parametrize("sizes", [(512, 64), (3, 32, 1)], ids=str)
def test_concat_of_unequal_tiles(device, sizes):
    @g.kernel
    def kernel(x: bf16[8, N], out: f32[8, N]):
        for _ in g.work(1):
            ends = np.cumsum(sizes)
            parts = [
                x[:, end - size : end].cumsum(0) for size, end in zip(sizes, ends, strict=True)
            ]
            out[:, :] = g.concat(parts[::-1], axis=1)

    x = small_integers(np.random.default_rng(0), (8, sum(sizes)), BF16)
    device(kernel, x, out := unwritten(x.shape))
    parts = np.split(x.astype(float).cumsum(0), np.cumsum(sizes)[:-1], axis=1)
    assert_exact(out, np.concatenate(parts[::-1], axis=1))


def test_sine_and_cosine_of_large_angles(device):
    @g.kernel
    def kernel(x: f32[M], sine: f32[M], cosine: f32[M]):
        for m in g.work(g.blocks(M, 128)):
            sine[m], cosine[m] = g.sin(x[m]), g.cos(x[m])

    x = (np.geomspace(1e-3, 4e6, 255) * (-1) ** np.arange(255)).astype(np.float32)
    device(kernel, x, sine := unwritten(255), cosine := unwritten(255))
    np.testing.assert_allclose(sine, np.sin(x.astype(float)), rtol=0, atol=2e-6)
    np.testing.assert_allclose(cosine, np.cos(x.astype(float)), rtol=0, atol=2e-6)
