"""Slips that would run and give wrong numbers get a warning, and what looks like them gets none."""

import math
import warnings

import numpy as np
import pytest
from dsl_support import K, M, N

import gemmc as g
from gemmc import f32

B = g.Size("B")


def warnings_of(body, action="always"):
    @g.kernel
    def kernel(x: f32[B, M, K], w: f32[N, K], codes: g.u8[N, K // 2], narrow: f32[16]):
        for b, m, n in g.work(B, g.blocks(M, 16), g.blocks(N, 16)):
            for k in g.steps(K, 16):
                body(x=x, w=w, codes=codes, narrow=narrow, b=b, m=m, n=n, k=k)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        for rows in (40, 0):
            kernel.mlir(f32[2, rows, 32], f32[48, 32], g.u8[48, 16], f32[16])
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda w, n, k, **_: w[k, n], "`k` runs over K, but indexes dimension 0 of `w`"),
        (lambda w, m, k, **_: w[m, k], "declared [N, K], and `n` runs over N"),
        (lambda x, m, k, **_: x[m, g.span(0, 8), k], "declared [B, M, K], and `b` runs over B"),
        (lambda x, b, m, **_: x[b, m, b], "`b` runs over B, but indexes dimension 2"),
        (lambda codes, n, k, **_: g.packed(codes, g.i4)[k, n], "dimension 0 of `codes`"),
    ],
)
def test_a_loop_over_another_size_warns_once(body, message):
    (warning,) = warnings_of(body, "default")
    assert message in warning and warning.startswith(__file__)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, w, b, m, n, k, **_: (x[b, m, k], w[n, k]),
        lambda narrow, n, **_: narrow[n],
        lambda w, n, k, **_: w[k + 0, n + 0],
        lambda w, n, **_: w[np.int32(1) + n, :],
        lambda w, b, **_: w[b, :],
    ],
    ids=["right", "padded with zeros", "meant", "shifted", "start of a table"],
)
def test_other_indices_get_no_warning(body):
    assert not warnings_of(body)


def rescaled(keep):
    def body(w, n, k, **_):
        top = g.var(g.full(n, -math.inf))
        old = keep(top)
        top.set(g.maximum(top, w[n, k].max(axis=k)))
        return g.exp(old - top)

    return body


def test_a_variable_under_another_name_is_not_its_old_value():
    (warning,) = warnings_of(rescaled(lambda top: top), "default")
    assert "keep the old value with `old = +variable`" in warning
    assert not warnings_of(rescaled(lambda top: +top))


def test_a_variable_minus_itself_still_tests_for_infinities():
    def body(w, n, k, **_):
        total = g.accumulator(n, k)
        total += w[n, k]
        return total - total == 0

    assert not warnings_of(body)


def test_a_plus_keeps_a_variables_value(device):
    @g.kernel
    def kernel(out: f32[4]):
        for _ in g.work(1):
            value = g.var(g.full(4, 1.0))
            old = +value
            value += 5.0
            out[:] = value - old

    device(kernel, out := np.zeros(4, np.float32))
    assert (out == 5).all()
