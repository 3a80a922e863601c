"""Tiles whose sizes have few factors of 2, which the compiler pads."""

import random
import re

import numpy as np
import pytest
from dsl_support import assert_exact

import gemmc as g
from gemmc import f32, i32

M, N = g.Size("M", dynamic=True), g.Size("N")


@g.kernel
def softmax(x: f32[M, N], out: f32[M, N]):
    for m in g.work(g.blocks(M)):
        rows = x[m, :]
        powers = g.exp(rows - rows.max(axis=1, keepdims=True))
        out[m, :] = powers / powers.sum(axis=1, keepdims=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("width", [197, 1000, 1001, 3000])
def test_a_softmax_of_any_width(device, width):
    x = np.random.default_rng(width).standard_normal((5, width), np.float32) - 20
    out, powers = np.empty_like(x), np.exp(np.float64(x))
    device(softmax, x, out)
    np.testing.assert_allclose(out, powers / powers.sum(1, keepdims=True), rtol=1e-5)
    assert f"tiles of {width} are padded" in softmax.compile(x, out).explanation


def test_padding_adds_little_to_the_estimate():
    def estimate(width):
        explanation = softmax.compile(*[f32[16, width]] * 2).explanation
        return float(re.search(r"the estimate is ([\d.]+)", explanation)[1])

    assert estimate(1000) < 1.2 * estimate(1024)


# Each takes the library, the rows, a vector along them and their columns' numbers. Most would let
# the padding's zeros, or what lies beyond a slice, into a later step.
STEPS = [
    lambda lib, x, w, at: x + 3,
    lambda lib, x, w, at: x * w - 1,
    lambda lib, x, w, at: x - x.max(axis=1, keepdims=True) - 1,
    lambda lib, x, w, at: x - x.min(axis=1, keepdims=True) + 1,
    lambda lib, x, w, at: x + x.sum(axis=1, keepdims=True) % 7,
    lambda lib, x, w, at: x.cumsum(axis=1) % 11 + 1,
    lambda lib, x, w, at: lib.where(at % 3 == 0, x, w - 2),
    lambda lib, x, w, at: x + at // 16 - x.shape[1] % 5,
    lambda lib, x, w, at: (x.T + w[:, None]).T,
    lambda lib, x, w, at: x + 1 + x[:, 2:3],
    lambda lib, x, w, at: x // (w * w + 1),
]


@pytest.mark.filterwarnings("ignore:.*threads can share")
@pytest.mark.parametrize("seed", range(16))
def test_random_steps_on_a_slice_are_exact(device, seed):
    rng = random.Random(seed)
    width, start, rest = rng.randrange(33, 120, 2), rng.choice([0, 5]), rng.choice([0, 0, 0, 9])
    steps, height = rng.choices(STEPS, k=4), rng.choice([g.auto, 2, 8])
    part = slice(start, start + width)

    def apply(lib, x, w, at):
        for step in steps:
            x = step(lib, x, w, at)
        return x

    @g.kernel
    def rows(x: i32[M, 140], w: i32[140], out: i32[M, N], sums: i32[M]):
        for m in g.work(g.blocks(M, height)):
            y = apply(g, x[m, part], w[part], g.iota(width))
            out[m, part], sums[m] = y, y.sum(axis=1)

    x, w = np.split(np.random.default_rng(seed).integers(-9, 9, (12, 140), np.int32), [11])
    out, sums = np.full((11, start + width + rest), -77, np.int32), np.empty(11, np.int32)
    expected = out.copy()
    expected[:, part] = apply(np, x[:, part], w[0, part], np.arange(width))
    device(rows, x, w[0], out, sums)
    assert_exact(out, expected)
    assert_exact(sums, expected[:, part].sum(1))


def test_a_tile_that_fits_only_as_it_is_stays_so():
    @g.kernel(schedule=g.Schedule(warpgroups=1, ctas_per_sm=1, transfers={"x": "tma"}, stages=3))
    def double(x: f32[M, 132], out: f32[M, 132]):
        for m in g.work(g.blocks(M, 128)):
            out[m, :] = x[m, :] * 2

    with g.Target(max_shared_memory=212 * 1024):
        assert "no tile is padded" in double.compile(*[f32[512, 132]] * 2).explanation
