"""Blocks of one size are not confused: they line up, or draw a warning or a refusal."""

import inspect
import warnings

import numpy as np
import pytest
from dsl_support import M, N

import gemmc as g
from gemmc import bf16, f32, i32

CROSSED = {
    "product": lambda x, v, m, n: v[m] * v[n],
    "mask": lambda x, v, m, n: m.indices >= n.indices,
    "spelt out": lambda x, v, m, n: m.start + g.iota(m.size) >= g.iota(n.size) + n.start,
    "transpose": lambda x, v, m, n: x[m, n] + x[n, m],
    "two rows": lambda x, v, m, n: v[m][None, :] + v[n][None, :],
    "shifted": lambda x, v, m, n: v[m + 1] * v[n - 1],
    "spans": lambda x, v, m, n: v[g.span(m.start, m.size)] * v[g.span(n.start + 1, n.size)],
    "groups": lambda x, v, m, n: v[m // 2] * v[n // 2],
    "reduced": lambda x, v, m, n: x[m, n].sum(axis=n) / x[m, n].sum(axis=m),
    "where": lambda x, v, m, n: v[m].sum(where=n.indices > 0),
    "gather": lambda x, v, m, n: x[m.indices, n.indices],
    "store": lambda x, v, m, n: x.__setitem__((m, n), x[n, m]),
    "variable": lambda x, v, m, n: g.accumulator(m).set(v[n]),
    "full": lambda x, v, m, n: g.full(m, v[n]),
    "concat": lambda x, v, m, n: g.concat([v[m][None], v[n][None]]),
    "depth": lambda x, v, m, n: g.dot(x[:64, m].to(bf16), x[n, :64].to(bf16)),
    "acc": lambda x, v, m, n: g.dot(x[m, :].to(bf16), x[:, n].to(bf16), x[n, m]),
    "sum": lambda x, v, m, n: g.accumulator(n, m).__iadd__(x[m, :].to(bf16) @ x[:, n].to(bf16)),
}
ALIKE = {
    "shift": lambda x, v, m, n: x[m, n] * x[m, n + 64],
    "slices": lambda x, v, m, n: x[m, :64] * x[m, 64:],
    "slice and block": lambda x, v, m, n: x[m, n] + v[:64],
    "span": lambda x, v, m, n: v[m] + v[g.span(g.minimum(m.start, 9), 64)],
    "groups": lambda x, v, m, n: v[m // 2] * v[m // 2],
    "outer": lambda x, v, m, n: v[m][:, None] * v[n][None, :],
    "triangle": lambda x, v, m, n: g.iota(64)[:, None] < g.iota(64)[None, :] + x[m, n],
    "renamed": lambda x, v, m, n: v[m] + v[n].reshape(m),
}


def trace(body, size):
    @g.kernel
    def kernel(x: f32[N, N], v: f32[N]):
        for m, n in g.work(g.blocks(N, size), g.blocks(N, size)):
            body(x, v, m, n)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel.mlir(f32[128, 128], f32[128])
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("name", CROSSED)
def test_crossed_blocks_warn_once_at_their_line(name):
    (message,) = trace(CROSSED[name], 64)
    line = inspect.getsourcelines(CROSSED[name])[1]
    assert f"test_crossed_blocks.py:{line}:" in message.partition(" warning: a dimension along")[0]


@pytest.mark.parametrize("name", CROSSED)
def test_crossed_blocks_of_open_size_are_refused(name):
    with pytest.raises(g.CompileError, match="whose open sizes need not be equal"):
        trace(CROSSED[name], g.auto)


@pytest.mark.parametrize("name", ALIKE)
def test_blocks_that_move_together_draw_no_warning(name):
    assert trace(ALIKE[name], 64) == []


def test_the_warning_names_the_blocks_and_numpys_rule_stands(device):
    @g.kernel
    def pairs(x: f32[M], y: f32[M], out: f32[M]):
        for rows, columns in g.work(g.blocks(4, 4), g.blocks(4, 4)):
            out[rows] = x[rows] * y[columns]

    x, out = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32)
    with pytest.warns(UserWarning, match="along `rows` meets a dimension along `columns`"):
        device(pairs, x, x + 1, out)
    assert (out == x * (x + 1)).all()


@pytest.mark.parametrize("height", [64, 16])
def test_a_vector_takes_a_free_dimension(device, height):
    @g.kernel
    def pick(x: f32[M, 64], targets: i32[M], out: f32[M], above: f32[M, 64]):
        for m, n in g.work(g.blocks(M, height), g.blocks(64, 64)):
            out[m] = g.where(n.indices[None, :] == targets[m], x[m, n], 0.0).sum(axis=n)
            # A span that moves with `m` lines up as `m` does.
            above[m, n] = (x[m, n] > 0.5) & (n.indices[None] > targets[g.span(m.start, height)])

    rng = np.random.default_rng(0)
    x, targets = rng.random((70, 64), np.float32), rng.integers(0, 64, 70).astype(np.int32)
    out, above = np.zeros(70, np.float32), np.zeros_like(x)
    device(pick, x, targets, out, above)
    assert (out == x[np.arange(70), targets]).all()
    assert (above == (x > 0.5) & (np.arange(64) > targets[:, None])).all()


def test_a_dimension_of_an_open_size_runs_along_its_block():
    with pytest.raises(g.CompileError, match="whose open sizes need not be equal"):
        trace(lambda x, v, m, n: g.full((m.size, n.size), 0.0) + x[n, m], g.auto)


def test_tiles_made_from_counts_learn_their_blocks(device):
    @g.kernel
    def kernel(x: f32[16, 16], v: f32[16], out: f32[2, 16, 16]):
        for m, n in g.work(g.blocks(16, 16), g.blocks(16, 16)):
            acc = g.accumulator(16, 16)
            for _ in g.steps(2):
                acc += x[m, n]
            out[0, m, n] = acc * v[m]
            out[1, m, n] = g.iota(16)[None, :] + n.start == v[m]

    v, out = np.arange(16, dtype=np.float32) % 3, np.zeros((2, 16, 16), np.float32)
    device(kernel, np.ones((16, 16), np.float32), v, out)
    assert (out[0] == 2 * v[:, None]).all()
    assert (out[1] == (np.arange(16) == v[:, None])).all()
