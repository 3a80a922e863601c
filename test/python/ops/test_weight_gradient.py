"""`weight_gradient`, dense and grouped along K. Results are compared exactly."""

import re

import numpy as np
import pytest
from dsl_support import (
    BF16,
    E4M3,
    E5M2,
    E8M0,
    assert_exact,
    assert_only_writes,
    dequantised,
    embedded,
    on_emulator,
    powers_of_two,
    slow_loads,
    small_integers,
    unwritten,
)
from recipe_support import aligned_columns

import gemmc as g
from gemmc.ops import quantize, weight_gradient
from gemmc.ops._training import training

pytestmark = pytest.mark.filterwarnings("error:weight_gradient passes over")


def draw(m, n, k, dtype=E4M3, scale_dtype=np.float32, layout=aligned_columns):
    rng = np.random.default_rng([m, n, k])
    a, b = small_integers(rng, (m, k), dtype), small_integers(rng, (n, k), E4M3)
    scales = [layout(powers_of_two(rng, (rows, g.cdiv(k, 128)), scale_dtype)) for rows in (m, n)]
    return a, scales[0], b, scales[1]


def product(a, a_scale, b, b_scale, columns=slice(None)):
    x, y = dequantised(a, a_scale, (1, 128)), dequantised(b, b_scale, (1, 128))
    return x[:, columns] @ y[:, columns].T


@pytest.mark.parametrize("num_sms", [None, 3])
def test_adds_into_out_for_any_count_of_tokens(device, num_sms):
    out = embedded(np.arange(300 * 392, dtype=np.float32).reshape(300, 392), after=8, garbage=7)
    for k in (400, 128):
        operands = draw(300, 392, k, E5M2)
        expected = out + product(*operands)
        with assert_only_writes(out):
            device(weight_gradient, *operands, out=out, accumulate=True, num_sms=num_sms)
        assert_exact(out, expected)


def test_tma_does_the_adding():
    operand = g.e4m3[4096, 512], g.f32[4, 4096].T
    compiled = training.weight_gradient.compile(
        *operand, *operand, g.f32[4096, 4096], ACCUMULATE=True
    )
    assert "cp.reduce.async.bulk.tensor" in compiled.ptx and "ld.global" not in compiled.ptx
    assert compiled.plan["arguments"][-1]["access"] == "readwrite"


@slow_loads
@pytest.mark.parametrize("seed", range(3))
def test_random_problems(device, seed):
    rng = np.random.default_rng(seed)
    layout = [np.ascontiguousarray, np.asfortranarray][seed % 2]
    operands = draw(*rng.integers(1, 300, 3), E4M3, [np.float32, BF16, E8M0][seed], layout)
    result = device(weight_gradient, *operands)
    assert result.dtype == np.float32
    assert_exact(result, product(*operands))


def test_no_tokens_give_zeros(device):
    assert_exact(device(weight_gradient, *draw(5, 7, 0)), np.zeros((5, 7)))
    assert device(weight_gradient, *draw(0, 7, 128)).shape == (0, 7)


@pytest.mark.parametrize(("accumulate", "num_sms"), [(False, None), (True, 4)])
@pytest.mark.parametrize("offsets", [[1, 2, 2, 4, 5], [0] * 5, [-3, 2, 1, 9, 2**31 - 1]], ids=str)
def test_groups_along_k(device, offsets, accumulate, num_sms):
    operands = draw(320, 200, 592)
    ends = np.clip(offsets, 0, 5) * 128
    expected = np.stack([product(*operands, slice(*ends[i : i + 2])) for i in range(4)])
    if offsets[0] == 1:
        operands[0][:, :128], operands[3][:, 0] = np.nan, np.inf
    out = np.full(expected.shape, 3, np.float32) if accumulate else unwritten(expected.shape)
    options = {"out": out, "accumulate": accumulate, "num_sms": num_sms}
    device(weight_gradient, *operands, block_offsets=np.array(offsets, np.int32), **options)
    assert_exact(out, expected + 3 * accumulate)


def test_from_activations_and_gradients(device):
    rng = np.random.default_rng(0)
    dy, x = small_integers(rng, (336, 136), BF16), small_integers(rng, (336, 136), BF16)

    def backward(dy, x):
        return weight_gradient(
            *quantize(dy.T, power_of_two=True), *quantize(x.T, power_of_two=True)
        )

    assert_exact(device(backward, dy, x), dy.T.astype(np.float64) @ x.astype(np.float64))


def test_under_a_cap_of_28_kb(device):
    operands = draw(64, 64, 256)
    with g.Target(max_shared_memory=28 * 1024):
        assert_exact(device(weight_gradient, *operands), product(*operands))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": None}, "`a` must be a tensor, but is None"),
        ({"b_scale": np.ones((1, 2), np.float32)}, "`b_scale` must have shape [N, cdiv(K, 128)]"),
        ({"accumulate": True}, "`accumulate` needs an `out` to add to"),
        ({"accumulate": [], "out": unwritten((4, 8))}, "`accumulate` must be True or False"),
        ({"out": unwritten((4, 8), BF16)}, "`out` must have dtype f32, not bf16"),
        ({"block_offsets": [0, 2]}, "`block_offsets` must be a tensor of shape [G + 1]"),
        ({"block_offsets": np.array([0, 2])}, "`block_offsets` must have dtype i32, not i64"),
        ({"block_offsets": np.zeros(0, np.int32)}, "must be a tensor of shape [G + 1]"),
        ({"num_sms": 0}, "`num_sms` must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("a", "a_scale", "b", "b_scale"), draw(4, 8, 256), strict=True))
    with pytest.raises(g.ArgumentError, match=re.escape(message)):
        on_emulator(weight_gradient, **arguments | change)
