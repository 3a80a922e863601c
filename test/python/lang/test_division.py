"""A tile's elements share the reciprocal of their divisor, and must still round correctly."""

import numpy as np
from dsl_support import M, unwritten

import gemmc as g
from gemmc import f32


@g.kernel
def divide(x: f32[M, 32], divisors: f32[M], out: f32[M, 32]):
    for m in g.work(g.blocks(M, 128)):
        out[m, :] = x[m, :] / divisors[m][:, None]


def test_quotients_have_the_bits_of_a_division(device):
    rng = np.random.default_rng(0)
    special = [
        0.0,
        -0.0,
        np.inf,
        -np.inf,
        np.nan,
        1e-45,
        2.0**-126,
        3e38,
        np.nextafter(2, 0, dtype="f"),
    ]
    # The exponents lie on both sides of every limit of the short way.
    tops = [
        -149,
        -140,
        -126,
        -125,
        -124,
        -110,
        -101,
        -100,
        -99,
        -24,
        -1,
        0,
        1,
        24,
        100,
        124,
        125,
        126,
    ]
    pairs = np.array([(a, b) for a in tops for b in tops] * 2)
    x = np.ldexp(rng.uniform(1, 2, (len(pairs), 32)), pairs[:, :1]) * rng.choice([-1, 1], 32)
    divisors = np.ldexp(rng.uniform(1, 2, len(pairs)), pairs[:, 1])
    x[:, :2] = 0.0, -0.0
    divisors[::7] *= -1
    x = np.float32([*x, *(np.resize([1.5, value], 32) for value in special for _ in range(10))])
    divisors = np.float32([*divisors, *[*special, 3] * len(special)])
    out = unwritten(x.shape)
    device(divide, x, divisors, out)
    with np.errstate(all="ignore"):
        expected = x / divisors[:, None]
    is_number = ~np.isnan(expected)
    assert np.array_equal(np.isnan(out), ~is_number)
    assert np.array_equal(out[is_number].view(np.int32), expected[is_number].view(np.int32))


def test_a_rows_elements_share_one_reciprocal():
    ptx = divide.compile(f32[128, 32], f32[128], f32[128, 32]).ptx
    assert 0 < 4 * ptx.count("rcp.rn.f32") <= ptx.count("div.rn.f32")
