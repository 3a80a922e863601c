"""`shift_edges`, `late_scales` and `fast_accum` change a kernel's speed, and not its results."""

import re

import numpy as np
import pytest
from dense_kernel import dense
from dsl_support import (
    BF16,
    E4M3,
    Problem,
    assert_exact,
    operand,
    powers_of_two,
    small_integers,
    unwritten,
)

import gemmc as g
from gemmc import bf16, e4m3, f32

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")
SHIFTED = g.Schedule(shift_edges=True)


@pytest.mark.parametrize(("bn", "split"), [(48, 1), (80, 2), (192, 1), (256, 1)])
def test_tiles_that_overlap_at_both_edges_agree(device, bn, split):
    problem, out = Problem.draw(133, 264, 512), np.zeros((133, 264), np.float32)
    arguments = *problem, np.arange(264, dtype=np.float32), out
    options = {"BM": 64, "BN": bn, "schedule": g.Schedule(split_k=split, shift_edges=True)}
    assert dense.compile(*arguments, **options).explanation.count("moves back") == 2
    device(dense, *arguments, **options)
    assert_exact(out, problem.product() + arguments[-2])


def ordered(out, m, x):
    out[m, :] = x[m, :]
    out[m, :] = x[m, :] + 1


BODIES = {
    "a copy": (True, lambda out, m, x: out.__setitem__((m, ...), x[m, :])),
    "coordinates": (True, lambda out, m, x: out.__setitem__((m, ...), x[m, :] + m.indices)),
    "a shifted load": (True, lambda out, m, x: out.__setitem__((m, ...), x[m + 3, :])),
    "a row's sum": (
        True,
        lambda out, m, x: out.__setitem__((m, ...), x[m, :].sum(1, keepdims=True)),
    ),
    "a place": (False, lambda out, m, x: out.__setitem__((m, ...), g.iota(64)[:, None] + x[m, :])),
    "a start": (False, lambda out, m, x: out.__setitem__((m, ...), x[m, :] + m.start)),
    "a number": (False, lambda out, m, x: out.__setitem__((m, ...), x[m, :] + m.index)),
    "a tile's sum": (False, lambda out, m, x: out.__setitem__((m, ...), x[m, :] - x[m, :].sum(0))),
    "fixed rows": (False, lambda out, m, x: out.__setitem__((m, ...), x[g.span(0, 64), :])),
    "an update": (False, lambda out, m, x: out.__setitem__((m, ...), out[m, :] * 2 + x[m, :])),
    "two stores": (False, ordered),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", BODIES)
def test_a_tile_moves_only_where_its_place_does_not_matter(device, name):
    moves, body = BODIES[name]

    @g.kernel
    def kernel(x: f32[M, 32], out: f32[M, 32]):
        for m in g.work(g.blocks(M, 64)):
            body(out, m, x)

    x = np.arange(75 * 32, dtype=np.float32).reshape(75, 32)
    plain, shifted = np.ones((2, 75, 32), np.float32)
    assert ("moves back" in kernel.compile(x, plain, schedule=SHIFTED).explanation) == moves
    device(kernel, x, plain)
    device(kernel, x, shifted, schedule=SHIFTED)
    assert np.array_equal(plain, shifted)


@g.kernel
def by_channel(
    a: (e4m3 | bf16)[M, K],
    a_scale: f32[M, 1],
    b: (e4m3 | bf16)[N, K],
    b_scale: f32[N, 1],
    stop: g.i32,
    out: f32[M, N],
    *,
    FAST=False,
    BK=128,
):
    x, w = g.scaled(a, a_scale, (1, None)), g.scaled(b, b_scale, (1, None))
    for m, n in g.work(g.blocks(M, 64), g.blocks(N, 64)):
        acc = g.var(g.full((m, n), 3.0))
        for k in g.steps(stop * 256, BK):
            acc += g.dot(x[m, k], w[n, k].T, fast_accum=FAST)
        out[m, n] = acc


def channel_problem(dtype):
    rng = np.random.default_rng(0)
    a, a_scale, x = operand(rng, (70, 512), (1, 512))
    b, b_scale, w = operand(rng, (72, 512), (1, 512))
    return [a.astype(dtype or a.dtype), a_scale, b.astype(dtype or b.dtype), b_scale], x @ w.T


LATE = {"schedule": g.Schedule(late_scales=True)}


@pytest.mark.parametrize("dtype", [None, BF16])
@pytest.mark.parametrize("options", [LATE, LATE | {"BK": 256}, {"FAST": True}], ids=str)
def test_scales_are_applied_after_the_loop(device, options, dtype):
    (inputs, product), out = channel_problem(dtype), np.zeros((70, 72), np.float32)
    explanation = by_channel.compile(*inputs, 2, out, **options).explanation
    assert "applied after the loop" in explanation
    # Only FP8 without `fast_accum` still has partial sums to promote.
    assert ("piece" in explanation) == (dtype is None and "FAST" not in options)
    device(by_channel, *inputs, 2, out, **options)
    assert_exact(out, product + 3)
    inputs[1][:] = np.nan
    device(by_channel, *inputs, 0, out, **options)
    assert (out == 3).all()


def test_neither_is_the_default():
    inputs, _ = channel_problem(None)
    assert "after the loop" not in by_channel.compile(*inputs, 2, f32[70, 72]).explanation
    tensors = e4m3[64, 512], f32[64, 1], e4m3[64, 512], f32[64, 1], None, bf16[64, 64]
    from gemmc.ops._dense.matmul import matmul

    assert "piece" in matmul(False).compile(*tensors, BLOCK=(1, None)).explanation


def test_fast_accum_in_scaled_mm(device):
    inputs, product = channel_problem(None)
    options = {"fast_accum": True, "out_dtype": f32}
    assert_exact(device(g.ops.scaled_mm, *inputs, block=(1, None), **options), product)
    with pytest.raises(g.ArgumentError, match="`fast_accum` needs scales that do not change"):
        device(g.ops.scaled_mm, *Problem.draw(8, 64, 256), **options)


def test_fast_accum_refuses_scales_that_change():
    @g.kernel
    def blocked(a: e4m3[64, 256], a_scale: f32[64, 2], out: f32[64, 64]):
        x = g.scaled(a, a_scale, (1, 128))
        for m in g.work(g.blocks(64, 64)):
            acc = g.accumulator(m, 64)
            for k in g.steps(256, 128):
                acc += g.dot(x[m, k], a[:, k].T, fast_accum=True)
            out[m, :] = acc

    with pytest.raises(
        g.CompileError, match=r"needs scales that do not change along K.*\n.*g\.dot"
    ):
        blocked.compile(e4m3[64, 256], f32[64, 2], f32[64, 64])


@g.kernel
def one_scale_for_all_rows(
    a: e4m3[64, K], b: e4m3[128, K], scale: f32[1, K // 128], out: f32[64, 128]
):
    w = g.scaled(b, scale, (None, 128))
    for _ in g.work(1):
        acc = g.accumulator(64, 128)
        for k in g.steps(K, 128):
            acc += g.dot(a[:, k], w[:, k].T)
        out[:, :] = acc


@pytest.mark.parametrize("transfer", ["tma", "cp_async", "staged"])
def test_a_scale_for_a_whole_dimension_is_read_once(device, transfer):
    rng = np.random.default_rng(0)
    a, b = (small_integers(rng, (rows, 512), E4M3) for rows in (64, 128))
    arguments = a, b, powers_of_two(rng, (1, 4)), unwritten((64, 128))
    schedule = g.Schedule(unroll=1, transfers={"scale": transfer})
    device(one_scale_for_all_rows, *arguments, schedule=schedule)
    assert_exact(arguments[-1], a.astype(float) @ (b * arguments[2].repeat(128, 1)).T)
    ptx = one_scale_for_all_rows.compile(*arguments, schedule=schedule).ptx
    # The loop's first iteration may be peeled.
    assert len(re.findall(r"ld\.(volatile\.)?shared", ptx)) in (1, 2)
