"""`add_norm_quantize` and `gated_mlp`."""

import numpy as np
import pytest
from dsl_support import BF16, E4M3, assert_exact, dequantised, on_emulator, operand, unwritten

import gemmc as g
from gemmc.ops import _layers, add_norm_quantize, gated_mlp, quantize
from gemmc.ops._layers import layers

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(BF16)


def check_norm(results, total, weight, eps):
    values, scales, summed = results
    assert_exact(summed, total)
    rounded = summed.astype(np.float64)
    wanted = rounded / np.sqrt((rounded**2).mean(1, keepdims=True) + eps) * weight.astype(float)
    # E4M3 has three bits of fraction, and its largest value must be reached in every block.
    np.testing.assert_allclose(dequantised(values, scales, (1, 128)), wanted, rtol=2**-4, atol=1e-4)
    tops = np.maximum.reduceat(abs(wanted), np.arange(0, wanted.shape[1], 128), axis=1)
    np.testing.assert_allclose(scales * 448, tops, rtol=1e-5)


@pytest.mark.parametrize("width", [200, 2880, 16384])
def test_norm(device, width):
    x, residual, weight = normal(3, width), normal(3, width), normal(width)
    results = device(add_norm_quantize, x, residual, weight, eps=0.25)
    check_norm(results, x.astype(float) + residual.astype(float), weight, 0.25)


@pytest.mark.parametrize("dtype", [g.bf16, g.f32])
def test_the_widest_row_fits_in_registers(dtype):
    rows, quantised = dtype[4, 16384], (g.e4m3[4, 16384], g.f32[128, 4].T)
    assert layers.add_norm_quantize.compile(rows, rows, dtype[16384], *quantised, rows, 0.0).cubin


def test_norm_in_place_and_with_no_residual():
    x, residual, weight = normal(3, 200), normal(3, 200), normal(200)
    check_norm(on_emulator(add_norm_quantize, x, None, weight), x, weight, 1e-6)
    total = x.astype(float) + residual.astype(float)
    out = unwritten((3, 200), E4M3), unwritten((3, 2)), residual
    check_norm(on_emulator(add_norm_quantize, x, residual, weight, out=out), total, weight, 1e-6)


@pytest.mark.parametrize(
    ("tokens", "h", "f", "fused"),
    [(3, 256, 128, False), (70, 144, 208, False), (71, 144, 208, True)],
)
def test_gated_mlp(device, monkeypatch, tokens, h, f, fused):
    monkeypatch.setattr(_layers, "_LEAST_FUSED", 0 if fused else 2**30)
    *x, a = operand(RNG, (tokens, h), (1, 128))
    *w13, first = operand(RNG, (2 * f, h), (128, 128))
    *w2, second = operand(RNG, (h, f), (128, 128))
    result = device(gated_mlp, *x, *w13, *w2, out_dtype=np.float32)
    gate, up = np.split(a @ first.T, 2, axis=1)
    hidden = (gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up).astype(np.float32)
    wanted = dequantised(*on_emulator(quantize, hidden), (1, 128)) @ second.T
    # A hidden value that lies on a tie may round either way.
    assert np.linalg.norm(result - wanted) < 5e-3 * np.linalg.norm(wanted)


def test_no_tokens():
    values, scales, _ = on_emulator(add_norm_quantize, normal(0, 128), None, normal(128))
    w13, w2 = (operand(RNG, shape, (128, 128))[:2] for shape in [(256, 128), (128, 128)])
    assert on_emulator(gated_mlp, values, scales, *w13, *w2).shape == (0, 128)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((normal(8), None, normal(8)), {}, r"`x` must be a tensor of shape \[T, H\]"),
        ((normal(1, 8), normal(2, 8), normal(8)), {}, "`residual` must have shape"),
        ((normal(1, 8), None, normal(8)), {"eps": -1}, "`eps` must be a finite number"),
        ((normal(1, 8), None, normal(8)), {"out": normal(1, 8)}, "`out` must be a tuple"),
        ((normal(1, 16385), None, normal(16385)), {}, "up to 16384 columns"),
    ],
)
def test_refusals(arguments, keywords, message):
    with pytest.raises(g.ArgumentError, match=message):
        on_emulator(add_norm_quantize, *arguments, **keywords)
