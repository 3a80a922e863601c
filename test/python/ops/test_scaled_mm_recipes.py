"""`scaled_mm` with other scales, other operands, epilogues and batches."""

import math
import re
import warnings

import numpy as np
import pytest
from dsl_support import (
    BF16,
    E4M3,
    E5M2,
    E8M0,
    Problem,
    assert_exact,
    assert_only_writes,
    dequantised,
    embedded,
    on_emulator,
    powers_of_two,
    skip_compiling,
    slow_loads,
    small_integers,
    unwritten,
)
from recipe_support import aligned_columns, assert_same_pair, pair_from, reference_quantize

import gemmc as g
from gemmc.ops import _dense, precompile, quantize, scaled_mm
from gemmc.ops._dense.matmul import matmul

pytestmark = pytest.mark.filterwarnings("error:scaled_mm passes over")


def draw(m, n, k, block=(128, 128), offset=(0, 0), dtype=E4M3, scale_dtype=np.float32, seed=0):
    """The operands, and their product."""
    rng = np.random.default_rng([seed, m, n, k])
    rows, depth = block[0] or n, block[1] or k
    a, b = small_integers(rng, (m, k), dtype), small_integers(rng, (n, k), dtype)
    a_scale = aligned_columns(powers_of_two(rng, (m, g.cdiv(k, depth)), scale_dtype))
    blocks = g.cdiv(n + offset[0], rows), g.cdiv(k + offset[1], depth)
    b_scale = powers_of_two(rng, blocks, scale_dtype)
    x, w = dequantised(a, a_scale, (1, depth)), dequantised(b, b_scale, (rows, depth), offset)
    return [a, a_scale, b, b_scale], x @ w.T


# With few SMs, a small problem gets the tiles of a large one.
@pytest.mark.parametrize(("m", "num_sms"), [(5, None), (260, 2)])
@pytest.mark.parametrize(
    ("block", "scale_dtype"),
    [
        ((1, 128), np.float32),
        ((64, 64), BF16),
        ((32, 32), np.float32),
        ((1, 32), E8M0),
        ((1, None), np.float32),
    ],
    ids=str,
)
def test_blocks(device, m, num_sms, block, scale_dtype):
    operands, expected = draw(m, 264, 1136 if m < 64 else 496, block, scale_dtype=scale_dtype)
    assert_exact(device(scaled_mm, *operands, block=block, num_sms=num_sms), expected)


@pytest.mark.parametrize("block", [(None, None), (1, None)], ids=str)
def test_one_scale_for_a_tensor(device, block):
    operands, expected = draw(70, 136, 256, block)
    expected *= 0.5 / operands[1]
    operands[1] = np.full((1, 1), 0.5, np.float32)
    assert_exact(device(scaled_mm, *operands, block=block), expected)


@pytest.mark.parametrize(("m", "start", "width"), [(3, 64, 64), (260, 96, 96), (260, 320, 320)])
@pytest.mark.parametrize("axis", ["n", "k"])
def test_a_shard_that_cuts_blocks(device, m, start, width, axis):
    whole = Problem.draw(m, 640, 640)
    weights = dequantised(whole.b, whole.b_scale, (128, 128))
    part, blocks = slice(start, start + width), slice(start // 128, g.cdiv(start + width, 128))
    if axis == "n":
        operands = whole.a, whole.a_scale, whole.b[part], whole.b_scale[blocks]
        weights, offset = weights[part], (start % 128, 0)
    else:
        a_scale = whole.a_scale[:, : g.cdiv(width, 128)]
        operands = whole.a[:, part], a_scale, whole.b[:, part], whole.b_scale[:, blocks]
        weights, offset = weights[:, part], (0, start % 128)
    result = device(scaled_mm, *operands, scale_offset=offset, num_sms=2)
    assert_exact(result, dequantised(*operands[:2], (1, 128)) @ weights.T)


@pytest.mark.parametrize(("m", "dtype"), [(5, np.float16), (260, BF16)])
def test_operands_of_16_bits(device, m, dtype):
    (a, a_scale, b, b_scale), expected = draw(m, 264, 200, dtype=dtype)
    assert_exact(device(scaled_mm, a, a_scale, b, b_scale, num_sms=2), expected)
    plain = a.astype(np.float64) @ b.astype(np.float64).T
    assert_exact(device(scaled_mm, a, None, b, None, num_sms=2), plain)


@slow_loads
@pytest.mark.parametrize("seed", range(8))
def test_random_recipes(device, seed):
    # Unaligned operands need more registers, so the first tiles may not fit.
    warnings.filterwarnings("ignore", "scaled_mm passes over")
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    block = pick(1, 32, 64, 128), pick(32, 64, 128)
    offset = pick(0, int(rng.integers(block[0]))), int(rng.integers(block[1] // 32)) * 32
    m, n, k = pick(1, 30, 64, 133, 300), int(rng.integers(1, 300)), pick(77, 128, 400)
    dtypes = pick(E4M3, E5M2, BF16), pick(np.float32, BF16, E8M0)
    operands, expected = draw(m, n, k, block, offset, *dtypes, seed)
    operands[1] = pick(np.ascontiguousarray, aligned_columns)(operands[1])
    bias, out = small_integers(rng, n, BF16), small_integers(rng, (m, n), pick(np.float32, BF16))
    activation, accumulate = pick(None, "relu"), pick(False, True)
    expected = np.maximum(expected + bias, 0 if activation else -np.inf) + out * accumulate
    options = {"activation": activation, "accumulate": accumulate, "num_sms": pick(None, 2)}
    device(scaled_mm, *operands, block=block, scale_offset=offset, bias=bias, out=out, **options)
    assert_exact(out, expected)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("gelu", lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5))),
        ("gelu_tanh", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
        ("silu", lambda x: x / (1 + np.exp(-x))),
    ],
)
def test_activations(device, activation, formula):
    operands, expected = draw(9, 136, 128)
    operands[3] /= 32
    result = device(scaled_mm, *operands, activation=activation, out_dtype=np.float32)
    np.testing.assert_allclose(result, formula(expected / 32), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(("m", "dtype"), [(3, np.float32), (520, BF16)])
def test_accumulating_into_a_view(device, m, dtype):
    operands, expected = draw(m, 264, 1152 if m < 64 else 256)
    out = embedded(np.full((m, 264), 3, dtype), before=8, after=8, garbage=7)
    with assert_only_writes(out):
        device(scaled_mm, *operands, out=out, accumulate=True)
    assert_exact(out, expected + 3)


@pytest.mark.parametrize(
    ("m", "k", "dtype", "num_sms"),
    [(3, 1152, E4M3, None), (70, 256, E5M2, None), (260, 256, E4M3, 2)],
)
def test_an_fp8_result_is_the_quantised_one(device, m, k, dtype, num_sms):
    operands, expected = draw(m, 328, k)
    bias = np.arange(328, dtype=np.float32)
    options = {"bias": bias, "activation": "relu", "out_dtype": dtype, "num_sms": num_sms}
    result = pair_from(device, scaled_mm, *operands, **options)
    assert_same_pair(result, reference_quantize(np.maximum(expected + bias, 0), dtype=dtype))


@pytest.mark.parametrize(("m", "num_sms"), [(5, None), (320, 2)])
def test_a_batch(device, m, num_sms):
    problems = [draw(m, 200, 272, seed=seed) for seed in range(3)]
    operands = [np.stack(tensors) for tensors in zip(*(p[0] for p in problems), strict=True)]
    expected = np.stack([p[1] for p in problems])
    operands[0][1] = np.nan
    result = device(scaled_mm, *operands, num_sms=num_sms)
    assert_exact(result[::2], expected[::2])
    assert np.isnan(result[1].astype(np.float32)).all()


def test_a_batch_of_heads_inside_rows(device):
    rng = np.random.default_rng(0)
    a = small_integers(rng, (70, 3, 64), BF16).swapaxes(0, 1)
    b = small_integers(rng, (3, 40, 64), BF16)
    out = unwritten((70, 3, 40), BF16).swapaxes(0, 1)
    device(scaled_mm, a, None, b, None, out=out)
    assert_exact(out, a.astype(np.float64) @ b.astype(np.float64).swapaxes(1, 2))


def test_mxfp8_from_quantize(device):
    rng = np.random.default_rng(0)
    x, w = small_integers(rng, (70, 256), BF16), small_integers(rng, (136, 256), BF16)

    def linear(x, w):
        a, b = (quantize(t, block=[1, 32], scale_dtype=g.e8m0) for t in (x, w))
        return scaled_mm(*a, *b, block=[1, 32])

    assert_exact(device(linear, x, w), x.astype(np.float64) @ w.astype(np.float64).T)


@pytest.mark.parametrize("dtype", [E4M3, BF16])
def test_batch_invariance(device, dtype):
    (a, a_scale, b, b_scale), _ = draw(260, 256, 1024, (32, 32), dtype=dtype)
    rng = np.random.default_rng(1)
    for tensor in (a, a_scale, b, b_scale):
        tensor[...] = rng.standard_normal(tensor.shape)

    def run(rows, num_sms):
        scales = (a_scale[rows], b_scale) if dtype is E4M3 else (None, None)
        options = {"block": (32, 32), "batch_invariant": True, "out_dtype": np.float32}
        return device(scaled_mm, a[rows], scales[0], b, scales[1], num_sms=num_sms, **options)

    assert_exact(run(slice(259, 260), None), run(slice(None), 2)[259:])


@pytest.mark.parametrize(("m", "n", "k"), [(0, 64, 64), (5, 0, 64), (5, 64, 0)])
def test_empty_sizes(device, m, n, k):
    operands, expected = draw(m, n, k, (32, 32))
    assert_exact(device(scaled_mm, *operands, block=(32, 32)), expected)


@pytest.mark.parametrize(
    "options",
    [{"block": (32, 32)}, {"out_dtype": E4M3, "activation": "silu"}, {"dtype": BF16}],
    ids=str,
)
def test_precompile_covers_every_batch(monkeypatch, options):
    sources = []
    skip_compiling(monkeypatch, sources)
    monkeypatch.setattr(_dense.OP, "_plans", {})
    monkeypatch.setattr(matmul(False), "_variants", {})
    options = dict(options)
    dtype = options.pop("dtype", E4M3)
    scale_dtype = np.float32 if dtype is E4M3 else None
    on_emulator(precompile, 256, 384, dtype=dtype, scale_dtype=scale_dtype, **options)
    built = len(sources)
    (_, a_scale, b, b_scale), _ = draw(1, 256, 384, options.get("block", (128, 128)), dtype=dtype)
    for m in [1, 2, 17, 33, 64, 65, 128, 129, 1000, 4099, 20000]:
        scales = np.empty((m, a_scale.shape[1]), np.float32, "F"), b_scale
        left, right = scales if scale_dtype else (None, None)
        on_emulator(scaled_mm, np.empty((m, 384), dtype), left, b, right, **options)
    assert len(sources) == built > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block": 128}, "`block` must be a pair"),
        ({"block": (128, 16)}, "`block` must be a pair"),
        ({"block": (128, None)}, "a `block` with None must be (1, None) or (None, None)"),
        ({"block": (32, 32)}, "`a_scale` must have shape [4, 8] for `block` (32, 32), not [4, 2]"),
        ({"block": (1, 128)}, "`b_scale` must have shape [64, 2] for `block` (1, 128), not [1, 2]"),
        ({"scale_offset": (96, 0)}, "[2, 2] for `block` (128, 128) and `scale_offset` (96, 0)"),
        ({"scale_offset": 64}, "`scale_offset` must be a pair of integers"),
        ({"scale_offset": (128, 0)}, "`scale_offset[0]` must be an integer from 0 to 127"),
        ({"scale_offset": (0, 16)}, "`scale_offset[1]` must be a multiple of 32"),
        ({"activation": "tanh"}, "`activation` must be one of None, 'relu'"),
        ({"activation": []}, "`activation` must be one of"),
        ({"accumulate": True}, "`accumulate` needs an `out` to add to"),
        ({"accumulate": 2, "out": unwritten((4, 64))}, "`accumulate` must be True or False"),
        ({"a": np.zeros((4, 256), BF16)}, "`a` is bf16 and `b` is e4m3"),
        ({"a_scale": None}, "`a_scale` must be a tensor, but is None"),
        ({"b_scale": None, "activation": "relu"}, "`b_scale` must be a tensor, but is None"),
        ({"out": unwritten((4, 64), E4M3)}, "`out` must be a tuple of values and scales"),
        ({"out": (unwritten((4, 64)), unwritten((4, 1)))}, "if, and only if, FP8"),
        ({"out": (unwritten((4, 64), E4M3), unwritten((4, 2)))}, "`out_scale` must have shape"),
        (
            {"out": (unwritten((4, 64), E4M3), unwritten((4, 1))), "accumulate": True},
            "`accumulate` cannot add to an FP8 `out`",
        ),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(g.ArgumentError, match=re.escape(message)):
        on_emulator(scaled_mm, **vars(Problem.draw(4, 64, 256)) | change)
