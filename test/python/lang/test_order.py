"""Within an item the later store wins; between items a race is refused or reported."""

import numpy as np
import pytest
from dsl_support import BF16, M, N, small_integers

import gemmc as g
from gemmc import bf16, f32, i32

SCHEDULES = [
    g.Schedule(),
    g.Schedule(transfers={"out": "direct"}),
    g.Schedule(transfers={"out": "staged"}),
    g.Schedule(transfers={"out": "tma"}, cluster=(2,), split_k=2),
]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=["default", "direct", "staged", "tma"])
def test_the_later_store_wins(device, schedule):
    @g.kernel(schedule=schedule)
    def kernel(a: bf16[M, 128], b: bf16[64, 128], out: f32[M, 96]):
        for m in g.work(g.blocks(M, 64)):
            out[m, 32:] = 9.0
            acc = g.accumulator(m, 64)
            for k in g.steps(128, 64):
                acc += g.dot(a[m, k], b[:, k].T)
            for i in g.steps(3):
                out[m, g.span(8 * i, 64)] = acc + i
            out[m, 4:36] = -acc[:, :32]

    rng = np.random.default_rng(0)
    a, b = small_integers(rng, (150, 128), BF16), small_integers(rng, (64, 128), BF16)
    acc, expected = a.astype(float) @ b.astype(float).T, np.full((150, 96), 9.0)
    for i in range(3):
        expected[:, 8 * i : 8 * i + 64] = acc + i
    expected[:, 4:36] = -acc[:, :32]
    out = np.zeros((150, 96), np.float32)
    device(kernel, a, b, out)
    np.testing.assert_array_equal(out, expected)


def test_a_column_and_a_scatter_overwrite_a_tile(device):
    @g.kernel
    def kernel(x: bf16[M, 64], columns: i32[M], out: f32[M, 64]):
        for m in g.work(g.blocks(M, 64)):
            out[m, :] = g.dot(x[m, :], x[g.span(0, 64), :].T)
            out[m, 0] = -1.0
            out[m.indices, columns[m]] = -2.0

    columns, out = np.arange(70, dtype=np.int32) % 5, np.zeros((70, 64), np.float32)
    device(kernel, np.ones((70, 64), BF16), columns, out)
    expected = np.full((70, 64), 64.0)
    expected[:, 0] = -1
    expected[np.arange(70), columns] = -2
    np.testing.assert_array_equal(out, expected)


def two_stops(x, y, m, n, rows):
    x[m, n] = x[m, n] + 1


def gathered(x, y, m, n, rows):
    x[rows[m], n] += 1


def under_when(x, y, m, n, rows):
    old = x[m, n]
    with g.when(rows[0] >= 0):
        x[m, n] = old + 1


def repeated(x, y, m, n, rows):
    old = x[m, n]
    for _ in g.steps(3):
        x[m, n] = old + 1


def swapped(x, y, m, n, rows):
    x[m, n], y[m, n] = y[m, n], x[m, n]


@pytest.mark.parametrize("body", [two_stops, gathered, under_when, repeated, swapped])
@pytest.mark.parametrize("stops", [(9, 11), None])
def test_updates_in_place(device, body, stops):
    @g.kernel
    def kernel(x: f32[M, N], y: f32[M, N], rows: i32[M], height: i32, width: i32):
        ends = (height, width) if stops else (M, N)
        for m, n in g.work(g.blocks(ends[0], 8), g.blocks(ends[1], 64)):
            body(x, y, m, n, rows)

    x = np.arange(20 * 72, dtype=np.float32).reshape(20, 72)
    y, height, width = x + 1, *(stops or x.shape)
    rows, expected = np.arange(20, dtype=np.int32), x.copy()
    rows[:height] = rows[:height][::-1].copy()
    expected[:height, :width] += 1
    device(kernel, x, y, rows, height, width)
    np.testing.assert_array_equal(x, expected)
    assert (y[:height, :width] == x[:height, :width] - (body is swapped)).all()


def test_an_old_tile_outlives_its_update_and_a_product(device):
    @g.kernel
    def kernel(a: bf16[M, 128], x: f32[M, 64], out: f32[M, 64]):
        for m in g.work(g.blocks(M, 64)):
            old = x[m, :]
            x[m, :] = old * 2
            acc = g.accumulator(m, 64)
            for k in g.steps(128, 64):
                acc += g.dot(a[m, k], a[g.span(0, 64), k].T)
            out[m, :] = acc + old

    x, out = np.ones((700, 64), np.float32), np.zeros((700, 64), np.float32)
    device(kernel, np.ones((700, 128), BF16), x, out)
    assert (x == 2).all()
    assert (out == 129).all()


def test_a_scalar_is_updated_and_gives_a_place(device):
    @g.kernel
    def append(x: f32[M, 256], cache: f32[M, 3, 256], lengths: i32[M, 2]):
        for row in g.work(M):
            place = lengths[row, 0]
            lengths[row, 0] = place + lengths[row, 1]
            cache[row, place, :] = x[row, :]

    cache, lengths = np.zeros((3, 3, 256), np.float32), np.int32([[2, 1], [0, 1], [1, 5]])
    device(append, np.ones((3, 256), np.float32), cache, lengths)
    assert lengths[:, 0].tolist() == [3, 1, 6]
    assert (cache == np.eye(3)[[2, 0, 1], :, None]).all()


def load_after_store(x, y, m, n):
    x[m, n] = 1.0
    y[m, n] = x[m, n]


def update_in_a_loop(x, y, m, n):
    for _ in g.steps(2):
        x[m, n] += 1


def shifted(x, y, m, n):
    x[m, n] = x[m + 1, n]


def scalar_that_steers(x, y, m, n):
    with g.when(x[m.start, n.start] > 0):
        x[m.start, n.start] = 0.0


def ignores_an_axis(x, y, m, n):
    x[m, 0] = y[m, n].sum(axis=n)


def updates_across_an_axis(x, y, m, n):
    x[m, :8] += 1


def updates_that_overlap(x, y, m, n):
    x[m, g.span(n.start, 16)] *= 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (load_after_store, "the load comes after it"),
        (update_in_a_loop, "keep the tile in a variable"),
        (shifted, "only with the indices of one of its own stores"),
        (scalar_that_steers, "the old value also steers"),
        (ignores_an_axis, "store their values to the same elements of `x`.* along axis 1"),
        (updates_across_an_axis, "update the same elements of `x`.* along axis 1"),
        (updates_that_overlap, "update the same elements of `x`.* along axis 1"),
    ],
)
def test_a_race_that_can_be_proved_is_refused(body, message):
    @g.kernel
    def kernel(x: f32[64, 64], y: f32[64, 64]):
        for m, n in g.work(g.blocks(64, 8), g.blocks(64, 8)):
            body(x, y, m, n)

    with pytest.raises(g.CompileError, match=message):
        kernel.compile(f32[64, 64], f32[64, 64])


def test_a_race_that_needs_a_second_item_warns_and_is_reported():
    @g.kernel
    def kernel(x: f32[M], total: f32[1]):
        for m in g.work(g.blocks(M, 16)):
            total[:] += x[m].sum()

    total = np.zeros(1, np.float32)
    with g.emulate():
        with pytest.warns(UserWarning, match="a race unless there is only one"):
            kernel(np.ones(9, np.float32), total)
        assert total == 9
        with pytest.raises(g.EmulationError, match="updated in place twice"):
            kernel(np.ones(17, np.float32), total)


@pytest.mark.parametrize("width", [64, 63])
@pytest.mark.parametrize("update", ["add", "max", None])
def test_the_emulator_reports_other_races_with_both_lines(width, update):
    @g.kernel
    def kernel(a: bf16[128, 64], places: i32[2], out: f32[2, 64, N]):
        for i in g.work(2):
            n, place = g.span(0, 64), g.maximum(places[i], 0)
            new = g.dot(a[g.span(64 * i, 64), :], a[:64, :].T) * (i + 1 if update is None else 1)
            if update:
                old = out[place, :, n]
                new = old + new if update == "add" else g.maximum(old, new)
            out[place, :, n] = new

    a, out = np.ones((128, 64), BF16), np.zeros((2, 64, width), np.float32)
    line = f"test_order.py:{kernel.__wrapped__.__code__.co_firstlineno + 8}:"
    with g.emulate():
        kernel(a, np.int32([1, 0]), out)
        with pytest.raises(g.EmulationError, match=rf"race: .*\n.*{line}.*\n.*other store.*{line}"):
            kernel(a, np.int32([1, 1]), out)


def test_items_may_store_the_same_value(device):
    @g.kernel
    def kernel(x: f32[M], out: f32[M], found: i32[1], last: f32[1]):
        for m in g.work(g.blocks(M, 16)):
            wide = g.span(m.start, 32)
            out[wide], found[0] = x[wide], 1
            with g.when(m.start + 16 >= M):
                last[0] = m.start

    x, out = np.arange(40, dtype=np.float32), np.zeros(40, np.float32)
    found, last = np.zeros(1, np.int32), np.zeros(1, np.float32)
    device(kernel, x, out, found, last)
    assert (out == x).all()
    assert (found, last) == (1, 32)
