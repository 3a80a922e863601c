"""What each operation of the language computes, against NumPy."""

import math

import numpy as np
import pytest
from dsl_support import BF16, E4M3, E5M2, E8M0, M, N, assert_exact, unwritten

import gemmc as g
from gemmc import f32, i32

R, C, P = g.Size("R"), g.Size("C"), g.Size("P")
RNG = np.random.default_rng


@g.kernel
def elementwise(x: g.any_dtype[M, N], y: g.any_dtype[M, N], out: g.any_dtype[R, M, N], *, F):
    for m, n in g.work(g.blocks(M, 8), g.blocks(N, 32)):
        left, right = x[m, n], y[m, n]
        for i, function in enumerate(F):
            out[i, m, n] = function(left, right)


def apply_all(device, cases, x, y, dtype):
    """Runs many functions in one kernel, and pairs each result with NumPy's."""
    out = unwritten((len(cases), *x.shape), dtype)
    device(elementwise, x, y, out, F=tuple(case[0] for case in cases.values()))
    return {name: (out[i], case[-1](x, y)) for i, (name, case) in enumerate(cases.items())}


OPERATORS = {
    "+": (lambda x, y: x + y,),
    "-": (lambda x, y: 3 - x - y,),
    "*": (lambda x, y: x * y,),
    "neg": (lambda x, y: -x,),
    "abs": (lambda x, y: abs(x) + g.abs(y), lambda x, y: abs(x) + abs(y)),
    "**": (lambda x, y: y**3,),
    "<": (lambda x, y: x < y,),
    "<=": (lambda x, y: x <= y,),
    ">": (lambda x, y: 1 > x,),  # noqa: SIM300
    ">=": (lambda x, y: x >= y,),
    "==": (lambda x, y: x == y,),
    "!=": (lambda x, y: x != y,),
    "logic": (lambda x, y: (~(x < 0) & (y < 0)) | ((x > 2) ^ (y > 2)),),
    "where": (lambda x, y: g.where(x < y, x, 7), lambda x, y: np.where(x < y, x, 7)),
    "maximum": (g.maximum, np.maximum),
    "minimum": (g.minimum, np.minimum),
    "clamp": (lambda x, y: g.clamp(x, -1, 2), lambda x, y: np.clip(x, -1, 2)),
    "relu": (lambda x, y: g.relu(x), lambda x, y: np.maximum(x, 0)),
}
FLOATS = {
    "/": (lambda x, y: x / y + 1 / y,),
    "floor": (lambda x, y: g.floor(x), lambda x, y: np.floor(x)),
    "ceil": (lambda x, y: g.ceil(x), lambda x, y: np.ceil(x)),
    "round": (lambda x, y: g.round(x), lambda x, y: np.round(x)),
    "sqrt": (lambda x, y: g.sqrt(abs(x)), lambda x, y: np.sqrt(abs(x))),
    "copysign": (g.copysign, np.copysign),
    "fma": (lambda x, y: g.fma(x, y, 0.5), lambda x, y: x * y + 0.5),
    "to i32": (lambda x, y: y.to(i32), lambda x, y: np.trunc(y)),
}
INTEGERS = {
    "//": (lambda x, y: x // y + x // 4,),
    "%": (lambda x, y: x % y + x % 4,),
    "cdiv": (g.cdiv, lambda x, y: -(-x // y)),
    "bits": (lambda x, y: (x & y) + (x | 5) + (~x ^ y),),
    "shifts": (lambda x, y: (x << 3) + (x >> 1) + (1 << abs(y)),),
    "i8": (lambda x, y: (x * 50).to(g.i8), lambda x, y: (x * 50).astype(np.int8)),
    "i64": (lambda x, y: (x.to(g.i64) * 2**40) >> 39, lambda x, y: x * 2),
}


def pair(dtype, unit=1):
    rng = RNG(0)
    x, y = rng.integers(-9, 10, (2, 11, 40))
    return (x * unit).astype(dtype), (np.where(y == 0, 1, y) * unit).astype(dtype)


def test_exact_operations_on_floats(device):
    x, y = pair(np.float32, 0.5)
    x[0, :3] = np.nan, np.inf, -np.inf
    for name, (result, expected) in apply_all(device, OPERATORS | FLOATS, x, y, np.float32).items():
        np.testing.assert_array_equal(result, expected, name)


def test_operations_on_integers(device):
    cases = OPERATORS | INTEGERS
    for name, (result, expected) in apply_all(device, cases, *pair(np.int32), np.int32).items():
        np.testing.assert_array_equal(result, expected, name)


def test_approximate_functions(device):
    erf = np.vectorize(math.erf)
    functions = {
        "exp": (g.exp, np.exp),
        "exp2": (g.exp2, np.exp2),
        "log": (lambda x: g.log(abs(x)), lambda x: np.log(abs(x))),
        "log2": (lambda x: g.log2(abs(x)), lambda x: np.log2(abs(x))),
        "rsqrt": (lambda x: g.rsqrt(abs(x)), lambda x: abs(x) ** -0.5),
        "tanh": (g.tanh, np.tanh),
        "erf": (g.erf, erf),
        "sigmoid": (g.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        "silu": (g.silu, lambda x: x / (1 + np.exp(-x))),
        "gelu": (g.gelu, lambda x: x / 2 * (1 + erf(x / math.sqrt(2)))),
        "gelu tanh": (
            lambda x: g.gelu(x, "tanh"),
            lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        ),
    }
    cases = {
        name: (lambda x, y, f=ours: f(x), lambda x, y, f=numpy: f(x.astype(np.float64)))
        for name, (ours, numpy) in functions.items()
    }
    x = RNG(0).uniform(-6, 6, (11, 40)).astype(np.float32)
    x[0, :2] = -80, 80
    for name, (result, expected) in apply_all(device, cases, x, x, np.float32).items():
        np.testing.assert_allclose(result, expected, rtol=2e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (E4M3, BF16),
        (E5M2, np.float16),
        (BF16, E4M3),
        (np.float16, E5M2),
        (E8M0, np.float32),
        (np.int8, np.int64),
        (np.int64, np.float32),
        (np.int32, np.int8),
    ],
)
def test_a_store_converts(device, source, target):
    x = RNG(0).uniform(1, 100, (11, 40)).astype(np.float32).astype(source)
    out = unwritten((1, 11, 40), target)
    device(elementwise, x, x, out, F=(lambda x, y: x,))
    assert_exact(out[0], x.astype(np.float32))


def test_fp8_saturates(device):
    x, out = np.array([[1e9, -500, 448, 1]], np.float32), unwritten((1, 1, 4), E4M3)
    device(elementwise, x, x, out, F=(lambda x, y: x,))
    assert_exact(out[0], [[448, -448, 448, 1]])


@g.kernel
def whole(x: f32[R, C], out: f32[P, N], *, F):
    for _ in g.work(1):
        out[:, :] = F(x[:, :])


SHAPES = {
    "transpose": (lambda x: (x + 1).T,),
    "slices": (lambda x: x[2:10, -16:] + x[3, :16] + x[:8, 5, None],),
    "reshape": (lambda x: x.reshape(16, 2, -1).transpose(1, 0, 2).reshape((32, 32)),),
    "concat": (
        lambda x: g.concat([g.concat([x, -x], 1)] * 2),
        lambda x: np.concatenate([np.concatenate([x, -x], 1)] * 2),
    ),
    "iota and full": (
        lambda x: x + g.iota(64) + g.iota(16)[:, None] * g.full((1, 64), 3.0),
        lambda x: x + np.arange(64) + np.arange(16)[:, None] * 3,
    ),
    "reductions": (
        lambda x: x.sum(0) + x.max(1, keepdims=True) + x.min() + (x > 0).sum(-1)[..., None],
    ),
    "grouped maxima": (lambda x: x.reshape(16, 4, 16).max(2),),
    "masked sum": (lambda x: x.sum(1, keepdims=True, where=x > 0),),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(device, name):
    x = RNG(0).integers(-99, 99, (16, 64)).astype(np.float32)
    expected = SHAPES[name][-1](x)
    out = unwritten(expected.shape)
    device(whole, x, out, F=SHAPES[name][0])
    assert_exact(out, expected)


def test_vectors_line_up_with_their_blocks(device):
    @g.kernel
    def outer(rows: f32[M], columns: f32[N], alpha: f32, out: f32[M, N], count: i32 = 2):
        for m, n in g.work(g.blocks(M, 16), g.blocks(N, 16)):
            out[m, n] = (g.full((m, n), alpha) + rows[m]) * columns[n] + m.indices * count

    rows, columns = np.arange(21, dtype=np.float32), np.arange(35, dtype=np.float32)
    out = unwritten((21, 35))
    device(outer, rows, columns, 0.5, out=out)
    assert_exact(out, np.outer(rows + 0.5, columns) + 2 * rows[:, None])


def test_reductions_leave_out_padding(device):
    @g.kernel
    def summary(x: f32[M, N], rows: f32[4, M], groups: f32[M, g.cdiv(N, 8)], total: f32[P]):
        for m in g.work(g.blocks(M, 8)):
            low, spread = g.var(g.full(m, math.inf)), g.accumulator(m, 32)
            high = g.var(g.full(m, -math.inf))
            plain = g.accumulator(m)
            for n in g.steps(N, 32):
                tile = x[m, n]
                low.set(g.minimum(low, (-tile).min(n)))
                high.set(g.maximum(high, tile.T.max(0)))
                plain += tile.sum(n)
                spread += tile + 1
                groups[m, n // 8] = tile.reshape(8, 4, 8).max(2)
            rows[0, m], rows[1, m], rows[2, m], rows[3, m] = low, high, plain, spread.sum(1)
            total[m.index] = (plain + 1).sum()

    x = -RNG(0).integers(1, 99, (11, 45)).astype(np.float32)
    rows, groups, total = unwritten((4, 11)), unwritten((11, 6)), unwritten(2)
    device(summary, x, rows, groups, total)
    assert_exact(rows, [(-x).min(1), x.max(1), x.sum(1), (x + 1).sum(1)])
    assert_exact(groups, np.maximum.reduceat(x, range(0, 45, 8), 1))
    assert_exact(total, np.add.reduceat(x.sum(1) + 1, [0, 8]))


def test_gather_and_scatter(device):
    @g.kernel
    def move(x: f32[R, N], sources: i32[M], targets: i32[M], out: f32[P, N]):
        for m, n in g.work(g.blocks(M, 8), g.blocks(N, 32)):
            out[targets[m], n] = x[sources[m], n] + 1

    x = RNG(0).integers(0, 99, (6, 40)).astype(np.float32)
    sources = np.array([5, 0, 0, -1, 6, 2, 3, 1, 4, 4], np.int32)
    targets = np.array([9, 3, 1, 2, 4, -1, 12, 5, 7, 11], np.int32)
    out, expected = unwritten((12, 40)), unwritten((12, 40))
    device(move, x, sources, targets, out)
    for source, target in zip(sources, targets, strict=True):
        if 0 <= target < 12:
            expected[target] = (x[source] if 0 <= source < 6 else 0) + 1
    assert_exact(out, expected)


def test_bounds_read_from_memory(device):
    @g.kernel
    def segments(x: f32[M, N], offsets: i32[R + 1], sums: f32[R, N], copy: f32[M, N]):
        for group, n in g.work(R, g.blocks(N, 32)):
            total = g.accumulator(n)
            for m in g.steps(offsets[group + 1], 8, start=offsets[group]):
                total += x[m, n].sum(m)
                copy[m, n] = x[m, n] + group
            sums[group, n] = total

    x = RNG(0).integers(0, 99, (30, 40)).astype(np.float32)
    offsets = np.array([1, 4, 4, 21, 29], np.int32)
    sums, copy, expected = unwritten((4, 40)), unwritten((30, 40)), unwritten((30, 40))
    device(segments, x, offsets, sums, copy)
    parts = [slice(*offsets[i : i + 2]) for i in range(4)]
    for group, part in enumerate(parts):
        expected[part] = x[part] + group
    assert_exact(sums, [x[part].sum(0) for part in parts])
    assert_exact(copy, expected)


@pytest.mark.parametrize("cut", ["rows", "columns", "both"])
def test_a_store_stops_where_its_blocks_do(device, cut):
    @g.kernel
    def corner(a: g.bf16[64, 64], ends: i32[2], out: g.bf16[64, 64]):
        for _ in g.work(1):
            m = g.span(0, 64, stop=None if cut == "columns" else ends[0])
            n = g.span(0, 64, stop=None if cut == "rows" else ends[1])
            out[m, n] = a[m, :] @ a[n, :].T

    a = RNG(0).integers(-2, 3, (64, 64)).astype(BF16)
    for rows, columns in ((37, 21), (48, 64), (0, 0), (99, 99)):
        out, expected = unwritten((64, 64), BF16), unwritten((64, 64))
        device(corner, a, np.array([rows, columns], np.int32), out)
        kept = slice(64 if cut == "columns" else rows), slice(64 if cut == "rows" else columns)
        expected[kept] = (a.astype(np.float32) @ a.astype(np.float32).T)[kept]
        assert_exact(out, expected)
    explanation = corner.compile(g.bf16[64, 64], i32[2], g.bf16[64, 64]).explanation
    assert ("`out` stores by tma" in explanation) == (cut != "both")


def test_variables_in_nested_loops_and_conditionals(device):
    @g.kernel
    def count(limits: i32[M], out: i32[M, 4], marks: i32[M]):
        for item in g.work(M):
            evens, pairs, fixed, row = g.var(0), g.var(0), g.var(item), g.var(g.iota(2))
            for i in g.steps(limits[item], start=1):
                with g.when(i % 2 == 0):
                    evens += i
                    row *= 2
                for _ in g.steps(i):
                    pairs += fixed
            out[item, 0], out[item, 1], out[item, 2:] = evens, pairs, row
            with g.when(evens > 2):
                marks[item] = limits[-1]

    limits = np.array([0, 1, 3, 6, -5, 9], np.int32)
    out, marks = unwritten((6, 4), np.int32), np.zeros(6, np.int32)
    device(count, limits, out, marks)
    for item, limit in enumerate(limits):
        evens = range(2, limit, 2)
        assert list(out[item]) == [sum(evens), item * sum(range(limit)), 0, 2 ** len(evens)]
    assert list(marks) == [0, 0, 0, 9, 0, 9]


def test_spans_optional_tensors_and_requirements(device):
    @g.kernel
    def window(x: f32[M], start: i32, out: f32[N], extra: f32[N] | None = None):
        g.require(start >= 0, "must not be negative", "start")
        for _ in g.work(1):
            tile = x[g.span(start, N)]
            out[:] = tile if extra is None else tile + extra[:]

    x, out = np.arange(10, dtype=np.float32), unwritten(8)
    device(window, x, 5, out)
    assert_exact(out, [5, 6, 7, 8, 9, 0, 0, 0])
    device(window, x, 1, out, extra=x[:8].copy())
    assert_exact(out, x[1:9] + x[:8])
    with pytest.raises(g.ArgumentError, match="`start` must not be negative"):
        device(window, x, -1, out)


def test_names_are_only_text(device):
    def function(größe: f32[N], 出力: f32[N]):
        for n in g.work(g.blocks(N, 8)):
            出力[n] = größe[n]

    function.__name__ = 'a "name" \\ with\n} anything'
    x, out = np.arange(10, dtype=np.float32), unwritten(10)
    device(g.kernel(function), x, out, schedule=g.Schedule(eviction={"größe": "first"}))
    assert_exact(out, x)


def test_a_dynamic_size_of_zero_launches_nothing(device):
    x, out = np.zeros((0, 40), np.float32), np.zeros((1, 0, 40), np.float32)
    assert device(elementwise, x, x, out, F=(lambda x, y: x,)) is None
