"""Padding is left out wherever it goes, and a block is cut as a slice is, whatever its bounds."""

import itertools

import numpy as np
import pytest
from dsl_support import BF16, E4M3, M, slow_loads

import gemmc as g
from gemmc import bf16, e4m3, f32, i32

LEAST, GREATEST = -(2**31), 2**31 - 1
X = np.arange(1, 21, dtype=np.float32)
CASES = []


def gives(*expected):
    """Registers a body, and what it gives for a `count` of 0, 1 and 2.

    Its block `m` has 16 elements, of which 5 are real: 1 to 5, whose sum is 15.
    """
    return lambda body: CASES.append(pytest.param(body, expected, id=body.__name__))


@gives(0, 16, 31)
def reduced_before_it_is_set(x, m, count):
    v, total = g.var(g.full(16, 1.0)), g.accumulator(1)
    for _ in g.steps(count):
        total += v.sum()
        v.set(x[m])
    return total


@gives(80, 80, 80)
def merged_and_split_again(x, m, count):
    flat = (x[m][:, None] + g.full((1, 4), 1.0)).reshape(64)
    return (flat * 1.0).reshape(8, 2, 4).sum(axis=2).sum()


@gives(0, 4, 6)
def merged_and_updated_under_when(x, m, count):
    v, first = g.var(g.full(64, 0.0)), g.var(g.full(1, 0.0))
    with g.when(count > 0):
        flat = (x[g.span(0, 16, stop=count + 4)][:, None] + g.full((1, 4), 1.0)).reshape(64)
        v.set(flat)
        for _ in g.steps(count):
            v += flat
        first.set(v.max(where=g.iota(64) == 0))
    return first


@gives(0, 15, 31)
def loses_its_padding_in_a_loop(x, m, count):
    v, total = g.var(g.full(16, 1.0)), g.accumulator(1)
    v.set(x[m])
    for _ in g.steps(count):
        total += v.sum()
        v.set(1.0)
    return total


@gives(16, 32, 15)
def handed_on_in_a_loop(x, m, count):
    first, second = g.var(g.full(16, 2.0)), g.var(g.full(16, 1.0))
    for _ in g.steps(count):
        second.set(first)
        first.set(x[m])
    return second.sum()


@gives(0, 32, 62)
def set_in_an_outer_loop(x, m, count):
    v, total = g.var(g.full(16, 1.0)), g.accumulator(1)
    for _ in g.steps(count):
        for _ in g.steps(2):
            total += v.sum()
        v.set(x[m])
    return total


@gives(16, 20, 35)
def after_a_loop_that_may_not_run(x, m, count):
    v = g.var(g.full(16, 1.0))
    for _ in g.steps(count):
        v += x[m]
    return v.sum()


@gives(16, 15, 15)
def set_under_when(x, m, count):
    v = g.var(g.full(16, 1.0))
    with g.when(count > 0):
        v.set(x[m])
    return v.sum()


@gives(16, 16, 15)
def set_under_when_in_a_loop(x, m, count):
    v = g.var(g.full(16, 1.0))
    for i in g.steps(count):
        with g.when(i == 1):
            v.set(x[m])
    return v.sum()


@gives(16, 1, 3)
def span_made_under_when(x, m, count):
    v = g.var(g.full(16, 1.0))
    with g.when(count > 0):
        v.set(x[g.span(0, 16, stop=count)])
    return v.sum()


@gives(16, 17, 19)
def update_under_when_keeps_the_rest(x, m, count):
    v = g.var(g.full(16, 1.0))
    with g.when(count > 0):
        v += x[g.span(0, 16, stop=count)]
    return v.sum()


@gives(0, 1, 2)
def span_of_one(x, m, count):
    return sum((x[g.span(i, 1, stop=count)] * 0 + 1).sum() for i in range(3))


@gives(5, 5, 5)
def rows_one_by_one(x, m, count):
    rows = x[m][:, None] + g.full((1, 4), 0.0)
    return rows[4].max() + rows[5].sum() + rows[6:7].sum() + x[m][7].sum()


@gives(0, 4, 4)
def one_element_broadcast(x, m, count):
    return (x[g.span(0, 1, stop=count)] * g.full(4, 1.0)).sum()


@gives(0, 1, 1)
def one_row_reduced_twice(x, m, count):
    row = x[g.span(0, 1, stop=count)][:, None] * g.full((1, 4), 1.0)
    return row.max(axis=1).sum()


@gives(0, 4, 4)
def one_element_of_each_iteration(x, m, count):
    total = g.accumulator(1)
    for k in g.steps(g.minimum(count, 1) * 6, 4):
        total += x[k][3:4]
    return total


@gives(0, 1, 2)
def reshaped_in_a_loop_without_padding(x, m, count):
    v, total = g.var(g.full((4, 4), 1.0)), g.accumulator(1)
    for _ in g.steps(count):
        total += v.reshape(16).max()
    return total


def kernel_of(body):
    @g.kernel
    def kernel(x: f32[20], stop: i32, count: i32, out: f32[1]):
        for m in g.work(g.blocks(stop, 16)):
            with g.when(m.start == 0):
                out[:] = body(x, m, count)

    return kernel


@pytest.mark.parametrize(("body", "expected"), CASES)
def test_padding_is_left_out(device, body, expected):
    kernel, out = kernel_of(body), np.zeros((3, 1), np.float32)
    for count in range(3):
        device(kernel, X, 5, count, out[count])
    assert out.ravel().tolist() == list(expected)


def lost_later(x, m, count):
    v = g.var(g.full((16, 2), 1.0))
    for _ in g.steps(count):
        v.reshape(32).sum()
        v.set(x[m][:, None])


def split_later(x, m, count):
    v = g.var(g.full((4, 4), 1.0))
    for _ in g.steps(count):
        v.sum()
        v.set(x[m].reshape(4, 4))


def elements_joined(x, m, count):
    g.concat([x[m][4], x[m][5]]).sum()


def sliced_while_merged(x, m, count):
    (x[m][:, None] + g.full((1, 4), 1.0)).reshape(64)[2:34].reshape(8, 4).sum()


def split_within_a_row(x, m, count):
    (x[m][:, None] + g.full((1, 4), 1.0)).reshape(64).reshape(32, 2).sum(axis=0)


def split_across_rows(x, m, count):
    (x[m][:, None] + g.full((1, 3), 1.0)).reshape(24, 2).sum(axis=1)


@pytest.mark.parametrize(
    "body",
    [
        lost_later,
        split_later,
        elements_joined,
        sliced_while_merged,
        split_within_a_row,
        split_across_rows,
    ],
)
def test_padding_that_cannot_be_followed_is_refused(body):
    with pytest.raises(g.CompileError, match="`reshape` or `concat`"):
        kernel_of(body).mlir(f32[20], 5, 1, f32[1])


def test_a_mask_that_turns_out_needless_leaves_no_code():
    def ptx(make):
        @g.kernel
        def kernel(x: f32[M, 128], out: f32[128]):
            for _ in g.work(1):
                v, total = make(x[0, :]), g.accumulator(128)
                for row in g.steps(M):
                    total += (v * x[row, :]).sum()
                out[:] = total

        code = kernel.compile(f32[9, 128], f32[128]).ptx
        return [line.split()[0] for line in code.splitlines() if line.endswith(";")]

    assert ptx(g.var) == ptx(lambda tile: tile)


@slow_loads
@pytest.mark.parametrize("stop", [0, 128, 160])
def test_scales_beyond_a_stop_are_unused(device, stop):
    @g.kernel
    def kernel(a: e4m3[64, 384], scales: f32[64, 3], stop: i32, out: f32[2, 64, 64]):
        x = g.scaled(a, scales, (1, 128))
        for _ in g.work(1):
            acc = g.accumulator(64, 64)
            for k in g.steps(stop, 384):
                acc += g.dot(x[:, k], x[:, k].T)
            out[0] = acc
            out[1] = g.dot(x[:, g.span(128, 128, stop=stop)], x[:, 128:256].T)

    scales, out = np.ones((64, 3), np.float32), np.zeros((2, 64, 64), np.float32)
    scales[:, g.cdiv(stop, 128) :] = np.nan
    device(kernel, np.ones((64, 384), E4M3), scales, stop, out)
    assert (out[0] == stop).all()
    assert (out[1] == max(stop - 128, 0)).all()


@slow_loads
def test_the_scales_of_another_shard_are_unused(device):
    @g.kernel
    def kernel(a: e4m3[64, 128], scales: f32[64, 3], out: f32[64, 64]):
        x = g.scaled(a, scales, (1, 128), offset=(0, 128))
        for k in g.work(g.blocks(128, 256)):
            out[:, :] = g.dot(x[:, k], a[:, k].T)

    scales = np.tile(np.float32([np.nan, 2, np.nan]), (64, 1))
    out = np.zeros((64, 64), np.float32)
    device(kernel, np.ones((64, 128), E4M3), scales, out)
    assert (out == 256).all()


def test_a_dot_ends_where_either_operand_does(device):
    @g.kernel
    def kernel(a: bf16[64, 64], b: bf16[64, 64], stop: i32, out: f32[64, 64]):
        for _ in g.work(1):
            out[:, :] = g.dot(a[:, g.span(0, 64, stop=stop)], b[:, :])

    a, b, out = np.ones((64, 64), BF16), np.ones((64, 64), BF16), np.zeros((64, 64), np.float32)
    b[9:] = np.nan
    device(kernel, a, b, 9, out)
    assert (out == 9).all()


def test_a_span_is_cut_as_a_slice_whatever_its_bounds(device):
    @g.kernel
    def kernel(x: f32[20], start: i32, stop: i32, counts: f32[2], out: f32[20]):
        for _ in g.work(1):
            block = g.span(start, 16, stop=stop)
            counts[:] = g.concat([g.full(block, 1.0).sum(), g.full(block, 1.0)[8:].sum()])
            out[block + 2] = x[block + 2]

    ends = [LEAST, LEAST + 3, -2, 3, 9, GREATEST - 20, GREATEST]
    for start, stop in itertools.product(ends[:-1], ends):
        counts, out = np.zeros(2, np.float32), np.zeros(20, np.float32)
        device(kernel, X, start, stop, counts, out)
        real = range(start, min(start + 16, stop))
        assert counts.tolist() == [len(real), len(real[8:])], (start, stop)
        assert out.nonzero()[0].tolist() == [i + 2 for i in real if 0 <= i + 2 < 20], (start, stop)


@pytest.mark.parametrize("size", [2**28, 10**9])
def test_a_loop_counts_as_range_does_whatever_its_bounds(device, size):
    @g.kernel
    def kernel(start: i32, stop: i32, steps: i32[1], items: i32[20]):
        for block in g.work(g.blocks(stop, size, start=start)):
            items[block.index] = 1
            count = g.var(0)
            for _ in g.steps(stop, size, start=start):
                count += 1
            for _ in g.steps(g.minimum(stop, LEAST + 1), start=g.maximum(stop, 5)):
                count += 100
            steps[0] = count

    for start, stop in itertools.product([LEAST, -5, 0, 5, GREATEST], repeat=2):
        steps, items = np.zeros(1, np.int32), np.zeros(20, np.int32)
        device(kernel, start, stop, steps, items)
        assert steps[0] == items.sum() == len(range(start, stop, size)), (start, stop)
