"""`quantize`, compared bit for bit with NumPy."""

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
    embedded,
    on_emulator,
    unwritten,
)
from recipe_support import assert_same_pair, pair_from, reference_quantize

import gemmc as g
from gemmc.ops import quantize

pytestmark = pytest.mark.filterwarnings("error:quantize passes over")


def draw(shape, dtype=BF16, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return (rng.standard_normal(shape) * np.exp2(rng.integers(-6, 6, shape))).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "block", "transposed"),
    [
        ((133, 384), (1, 128), False),
        ((133, 200), (128, 128), False),
        ((3, 70, 96), (32, 32), False),
        ((5, 4200), (1, None), False),
        ((136, 336), (1, 128), True),
        ((2, 136, 144), (128, 128), True),
        ((256, 256), (1, 128), True),
        ((130, 256), (128, 128), False),
    ],
    ids=str,
)
def test_blocks(device, shape, block, transposed):
    x = draw(shape)
    if transposed:
        x = np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2)
    assert_same_pair(pair_from(device, quantize, x, block=block), reference_quantize(x, block))


@pytest.mark.parametrize("seed", range(4))
def test_random_recipes(device, seed):
    rng = np.random.default_rng(seed)
    block = [(1, 32), (1, 64), (1, 128), (64, 64), (32, 128), (1, None)][rng.integers(6)]
    x = draw(tuple(rng.integers(1, 200, 2)), [BF16, np.float16, np.float32][seed % 3], seed)
    x = x.T if seed % 2 else x
    options = {"dtype": [E4M3, E5M2][rng.integers(2)], "power_of_two": bool(rng.integers(2))}
    result = pair_from(device, quantize, x, block=list(block), **options)
    assert result[0].dtype == options["dtype"]
    assert_same_pair(result, reference_quantize(x, block, **options))


def test_powers_of_two_at_every_exponent(device):
    powers = np.exp2(np.arange(-135.0, 120)).astype(np.float32) * np.float32(448)
    tops = np.stack([powers, np.nextafter(powers, np.inf), np.nextafter(powers, 0), powers * 0], 1)
    x = (tops[:, :, None] * np.linspace(-1, 0.5, 32, dtype=np.float32)).reshape(-1, 128)
    result = pair_from(device, quantize, x, block=(1, 32), scale_dtype=E8M0)
    assert result[1].dtype == E8M0
    assert_same_pair(result, reference_quantize(x, (1, 32), power_of_two=True))


@pytest.mark.parametrize("options", [{}, {"block": (1, 32), "scale_dtype": E8M0}], ids=str)
def test_a_block_that_is_not_finite_shows_it_and_spoils_no_other(device, options):
    x = draw((133, 128), np.float32) if options else draw((133, 384))
    expected = reference_quantize(x, options.get("block", (1, 128)), power_of_two=bool(options))
    x[3, 5], x[4, 6] = np.nan, np.inf
    result = pair_from(device, quantize, x, **options)
    assert not np.isfinite(result[1][3:5, 0].astype(np.float32)).any()
    assert_same_pair(*([np.delete(t, [3, 4], 0) for t in pair] for pair in (result, expected)))


def test_views_among_garbage(device):
    x = embedded(draw((70, 150)), before=1, after=2)
    values = embedded(unwritten((70, 150), E4M3), before=3, garbage=7)
    scales = embedded(unwritten((70, 2)), step=2, garbage=7)
    with assert_only_writes(values), assert_only_writes(scales):
        pair_from(device, quantize, x, out=(values, scales), num_sms=3)
    assert_same_pair((values, scales), reference_quantize(x))


@pytest.mark.parametrize("shape", [(0, 256), (4, 0), (0, 4, 128)])
def test_empty_inputs(device, shape):
    values, scales = pair_from(device, quantize, np.zeros(shape, BF16))
    assert (values.shape, scales.shape) == (shape, (*shape[:-1], shape[-1] // 128))


def test_the_results_are_laid_out_for_tma():
    values, scales = on_emulator(quantize, draw((133, 384)))
    assert (values.strides, scales.strides) == ((384, 1), (4, 136 * 4))
    assert on_emulator(quantize, draw((133, 200)), block=(128, 128))[0].strides == (208, 1)


def test_pytorch_tensors_on_the_emulator():
    torch = pytest.importorskip("torch")
    x = draw((133, 128), np.float32)
    result = on_emulator(quantize, torch.from_numpy(x), block=(1, 32), scale_dtype=g.e8m0)
    expected = reference_quantize(x, (1, 32), power_of_two=True)
    for tensor, wanted in zip(result, expected, strict=True):
        assert_exact(tensor.float().numpy(), wanted.astype(np.float32))


VALUES, SCALES = np.zeros((4, 256), E4M3), np.zeros((4, 2), np.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[1.0]]}, "`x` must be a tensor, but is a <class 'list'>"),
        ({"x": np.zeros(8, BF16)}, "`x` must have shape [M, K] or [G, M, K], not [8]"),
        ({"x": np.zeros((1, 1, 1, 8), BF16)}, "`x` must have shape [M, K] or [G, M, K]"),
        ({"x": VALUES}, "`x` must have dtype bf16 or f16 or f32, not e4m3"),
        ({"block": 128}, "`block` must be a pair"),
        ({"block": (1, 100)}, "`block` must be a pair: one of 1, 32, 64, 128, then one of"),
        ({"block": (128, None)}, "a `block` of whole rows must be (1, None)"),
        ({"dtype": BF16}, "`dtype` must be e4m3 or e5m2, not bf16"),
        ({"scale_dtype": []}, "`scale_dtype` must be"),
        ({"power_of_two": "yes"}, "`power_of_two` must be True or False"),
        ({"out": VALUES}, "`out` must be a tuple of the values and the scales"),
        ({"out": (SCALES, SCALES)}, "the values in `out` must have dtype e4m3 or e5m2, not f32"),
        ({"out": (VALUES, SCALES), "dtype": E5M2}, "have dtype e4m3, but `dtype` is e5m2"),
        ({"out": (VALUES, SCALES.T)}, "`scales` must have shape"),
        ({"num_sms": 0}, "`num_sms` must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(g.ArgumentError, match=re.escape(message)):
        on_emulator(quantize, **{"x": np.zeros((4, 256), BF16)} | change)
