"""Reading plans, checking calls against them, and running them on the emulator."""

import itertools
import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from runtime_support import (
    SCALE_PTX,
    WORKSPACE,
    Exported,
    X,
    Y,
    aligned,
    kernel,
    launch,
    plan,
    scale_launch,
    scale_plan,
    tensor,
)

from gemmc import _native
from gemmc._errors import ArgumentError, CompileError, EmulationError
from gemmc.runtime import bind
from gemmc.runtime._emulate import emulate


def run(plan, *values, num_sms=None, **settings):
    with emulate(**settings):
        kernel(plan).launch(bind(*values), num_sms)


def refusal(plan, *values):
    """Why the call is refused, or None."""
    try:
        run(plan, *values)
    except ArgumentError as error:
        return str(error)
    return None


@pytest.mark.parametrize(("size", "sms"), [(0, 132), (1, 132), (1000, 132), (1000, 3)])
def test_runs_and_skips_none(size, sms):
    x, y = np.arange(size, dtype=np.float32), aligned(size)
    run(scale_plan(), None, x, 0.5, None, y, sms=sms)
    np.testing.assert_array_equal(y, x / 2)


def test_launches_share_a_workspace_in_order():
    launches = [scale_launch(X, WORKSPACE), scale_launch(WORKSPACE, Y)]
    y = aligned(4)
    two_steps = scale_plan() | {
        "workspaces": [{"bytes": 16, "zeroed": False}],
        "launches": launches,
    }
    run(two_steps, np.ones(4, np.float32), 3, y)
    assert list(y) == [9] * 4


@pytest.mark.parametrize(("zeroed", "expected"), [(True, 0), (False, np.nan)])
def test_only_a_zeroed_workspace_starts_at_zero(zeroed, expected):
    fields = {
        "workspaces": [{"bytes": 16, "zeroed": zeroed}],
        "launches": [scale_launch(WORKSPACE, Y)],
    }
    y = np.ones(4, np.float32)
    run(scale_plan() | fields, aligned(4), 1, y)
    np.testing.assert_array_equal(y, [expected] * 4)


def test_a_refusal_comes_before_the_first_launch():
    launches = [scale_launch(X, Y), scale_launch(X, Y, ["*", ["size", "x", 0], 2**29])]
    y = aligned(4)
    message = refusal(scale_plan() | {"launches": launches}, np.ones(4, np.float32), 1, y)
    assert re.match(
        r"a 32-bit parameter of `scale` would be 2147483648.*`x` has shape \(4,\)", message
    )
    assert not y.any()


def test_the_emulator_knows_each_tensors_bounds():
    with pytest.raises(EmulationError):
        run(scale_plan() | {"launches": [scale_launch(X, Y, 5)]}, aligned(4), 1, aligned(4))
    with pytest.raises(EmulationError):
        run(scale_plan() | {"launches": [scale_launch(Y, X)]}, aligned(4), 1, aligned(4))


def test_emulate_is_local_to_its_block_and_thread():
    scale, call = kernel(scale_plan()), bind(aligned(4), 1, aligned(4))
    outside = r"`x` is on the CPU.*with gemmc\.emulate\(\)"
    with emulate(), ThreadPoolExecutor(1) as pool:
        scale.launch(call)
        with pytest.raises(ArgumentError, match=outside):
            pool.submit(scale.launch, call).result()
    with pytest.raises(ArgumentError, match=outside):
        scale.launch(call)


@pytest.mark.parametrize(
    "setting", [{"sms": 0}, {"sms": 1.5}, {"seed": -1}, {"num_sms": 0}, {"num_sms": "8"}]
)
def test_bad_settings(setting):
    with pytest.raises(ArgumentError, match=f"`{next(iter(setting))}` must be"):
        run(scale_plan(), aligned(4), 1, aligned(4), **setting)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("x", "alpha", "y", "message"),
    [
        (np.zeros(4), 1, aligned(4), "`x` must have dtype f32, not float64"),
        (np.zeros(4, ">f4"), 1, aligned(4), "`x` must have dtype f32, not >f4"),
        (
            aligned(2, 2),
            1,
            aligned(4),
            "`x` must have rank 1; `x` has shape (2, 2) and strides (2, 1)",
        ),
        (
            aligned(8)[::2],
            1,
            aligned(4),
            "`x` must be contiguous; `x` has shape (4,) and strides (2,)",
        ),
        (
            aligned(4),
            1,
            aligned(6)[1:],
            "`y` must be as long as `x`; `y` has shape (5,) and strides (1,), at an address that "
            "is 4 modulo 16; `x` has shape (4,) and strides (1,)",
        ),
        (1.0, 1, aligned(4), "`x` must be a tensor, not a number"),
        (aligned(4), aligned(1), aligned(4), "`alpha` must be a number, not a tensor"),
        (aligned(4), None, aligned(4), "`scale` takes 3 arguments (x, alpha, y), not 2"),
        (aligned(4), 1, read_only(aligned(4)), "`y` is read-only"),
        (aligned(4), 1, Exported(read_only(aligned(4))), "`y` is read-only"),
        (aligned(5).view(np.uint8)[1:17].view(np.float32), 1, aligned(4), "`x` must be aligned"),
        (
            as_strided(aligned(1), (4,), (2**62,)),
            1,
            aligned(4),
            "`x` reaches outside the address space",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused_by_name(x, alpha, y, message):
    assert refusal(scale_plan(), x, alpha, y).startswith(message)


def test_integer_scalars():
    check = {"check": ["==", ["scalar", "n"], -7], "message": "n is wrong"}
    with_n = plan(tensor("a"), {"name": "n", "kind": "scalar", "dtype": "i32"}, guards=[check])
    assert refusal(with_n, aligned(1, 1), -7) is None
    assert refusal(with_n, aligned(1, 1), 7) == "n is wrong; `n` is 7"
    for wrong in (2**31, -7.0):
        assert refusal(with_n, aligned(1, 1), wrong).startswith("`n` must be a 32-bit integer")


def test_overlap_between_arguments_is_exact():
    rng = random.Random(0)
    storage = aligned(12, 24, dtype=np.int8)

    def view(dtype):
        whole = storage.view(dtype)
        cuts = [slice(*sorted(rng.sample(range(n + 1), 2)), rng.randint(1, 3)) for n in whole.shape]
        part = whole[tuple(cuts)][:: rng.choice([1, -1])]
        return part.T if rng.random() < 0.3 else part

    pair = kernel(plan(tensor("a", "f16"), tensor("out", "f32", access="write")))
    interleaved = 0
    for _ in range(3000):
        a, out = view(np.float16), view(np.float32)
        with emulate():
            if np.shares_memory(a, out):
                with pytest.raises(
                    ArgumentError, match="`out` is written, so it must not overlap `a`"
                ):
                    pair.launch(bind(a, out))
            else:
                pair.launch(bind(a, out))
                interleaved += np.may_share_memory(a, out)
    assert interleaved > 300


def test_column_halves_of_a_huge_matrix_are_apart():
    left, right = (as_strided(aligned(1), (524416, 4096), (16384, 4)) for _ in range(2))
    pair = plan(tensor("a"), tensor("out", access="write"))
    assert refusal(pair, left[:, :2048], left[:, 2048:]) is None
    assert "must not overlap" in refusal(pair, right[:, :2049], right[:, 2048:])


@pytest.mark.parametrize("strides", [(0, 4), (8, 4), (4, 4)])
def test_only_a_written_tensor_must_not_overlap_itself(strides):
    view = as_strided(aligned(16), (3, 3), strides)
    assert refusal(plan(tensor("a"), tensor("b")), view, view) is None
    assert "must not overlap itself" in refusal(plan(tensor("a", access="readwrite")), view)


def check(expression):
    guard = {"check": expression, "message": "fails"}
    return refusal(plan(tensor("a"), guards=[guard]), aligned(2, 3))


OPERATORS = {
    "+": lambda x, y: x + y,
    "-": lambda x, y: x - y,
    "*": lambda x, y: x * y,
    "/": lambda x, y: math.trunc(Fraction(x, y)),
    "%": lambda x, y: x - y * math.trunc(Fraction(x, y)),
    "cdiv": lambda x, y: math.ceil(Fraction(x, y)),
    "floordiv": lambda x, y: x // y,
    "min": min,
    "max": max,
    "==": lambda x, y: x == y,
    "!=": lambda x, y: x != y,
    "<": lambda x, y: x < y,
    "<=": lambda x, y: x <= y,
    "and": lambda x, y: bool(x and y),
    "or": lambda x, y: bool(x or y),
}


@pytest.mark.parametrize("op", OPERATORS)
def test_operators(op):
    for x, y in itertools.product([0, 2, -2, 7, -7, 2**63 - 1, -(2**63)], repeat=2):
        value = (
            None if y == 0 and op in ("/", "%", "cdiv", "floordiv") else int(OPERATORS[op](x, y))
        )
        if value is None or not -(2**63) <= value < 2**63:
            assert "overflows or divides by zero" in check([op, x, y])
        else:
            assert check(["==", [op, x, y], value]) is None
            assert check(["!=", [op, x, y], value]) == "fails"


def test_unneeded_operands_are_not_evaluated():
    undefined = ["/", -(2**63), -1]
    assert "overflows" in check(undefined)
    assert check(["select", 0, undefined, ["select", 2, 1, undefined]]) is None
    assert check(["or", 1, undefined]) is None
    assert check(["and", 0, undefined]) == "fails"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 2}, "plan.version is 2, but this runtime reads version 1"),
        ({"arguments": [tensor("x", "f64")]}, 'plan.arguments[0].dtype cannot be "f64"'),
        ({"arguments": [tensor("x"), tensor("x")]}, 'repeats "x"'),
        (
            {"launches": [launch(grid=["size", "x", 1])]},
            "plan.launches[0].grid[2] must be from 0 to 0",
        ),
        ({"launches": [launch(grid=["size", "z", 0])]}, 'unknown argument "z"'),
        ({"launches": [launch(grid=["scalar", "x"])]}, "must name an i32 scalar"),
        ({"launches": [launch(grid=["+", 1])]}, 'must give "+" 2 operands'),
        ({"launches": [launch(grid=2**63)]}, "must be a 64-bit integer"),
        ({"launches": [launch(grid=WORKSPACE)]}, "workspace outside a parameter"),
        ({"launches": [scale_launch(X, WORKSPACE)]}, "parameters[2].value[1] must be from"),
        ({"workspaces": [{"bytes": ["resident_clusters"]}]}, "outside a launch"),
    ],
)
def test_malformed_plans(fields, message):
    with pytest.raises(CompileError, match=re.escape(message)):
        kernel(scale_plan() | fields)


def test_damaged_plans_are_errors():
    text = json.dumps(scale_plan())
    nested = text.replace('["resident_clusters"]', '["+", 1, ' * 100_000 + "1" + "]" * 100_000)
    wrong_types = [
        text[: m.start()] + "{}" + text[m.end() :] for m in re.finditer(r'"[^"]*"|\b\d+', text)
    ]
    for damaged in [nested, *wrong_types, *(text[:end] for end in range(len(text)))]:
        with pytest.raises(CompileError, match="bad launch plan"):
            _native.create_kernel(damaged, SCALE_PTX, None)
