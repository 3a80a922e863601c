"""`grouped_scaled_mm` and `moe` with a `Weight` in each format, and with other activations."""

import numpy as np
import pytest
from dsl_support import BF16, E4M3, assert_exact, on_emulator, operand
from test_moe import requantised
from weight_support import draw_weight, exact_rows, with_weights

import gemmc as g
from gemmc.ops import grouped_scaled_mm, moe

pytestmark = pytest.mark.filterwarnings("error:.*slow way")


@pytest.mark.parametrize(
    ("kind", "is_fp8"),
    [("mxfp4", True), ("nvfp4", False), ("int4 zeros", False), ("fp8 channel", True)],
)
def test_groups(device, kind, is_fp8):
    weight, dense = draw_weight(kind, 3, 136, 384)
    *a, x = operand(np.random.default_rng(0), (40, 384), (1, 128))
    a = a if is_fp8 else (x.astype(BF16), None)
    offsets = np.int32([0, 7, 7, 40])
    result = with_weights(device, grouped_scaled_mm, *a, b=weight, offsets=offsets, out_dtype=g.f32)
    assert_exact(result, np.vstack([x[:7] @ dense[0].T, x[7:] @ dense[2].T]))


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def swiglu(y):
    gate, up = np.split(y, 2, axis=1)
    return gate * sigmoid(gate) * up


def geglu(y):
    gate, up = np.split(y, 2, axis=1)
    return gate * sigmoid(np.sqrt(8 / np.pi) * (gate + 0.044715 * gate**3)) * up


def gpt_oss(y):
    gate, up = np.minimum(y[:, ::2], 7), np.clip(y[:, 1::2], -7, 7)
    return gate * sigmoid(1.702 * gate) * (up + 1)


def softsign_gate(gate, up):
    return gate / (1 + abs(gate)) * up


GPT_OSS = {"interleaved": True, "alpha": 1.702, "beta": 1, "limit": 7}
CASES = {
    "gpt-oss": ("mxfp4", 5, GPT_OSS, gpt_oss),
    "gpt-oss, one token": ("mxfp4", 1, GPT_OSS, gpt_oss),
    "mxfp4 by fp8": ("mxfp4", 5, {"activations": "fp8"}, swiglu),
    "mxfp4, quantised token": ("mxfp4", 1, {"x_scale": ...}, swiglu),
    "int4, many tokens": ("int4", 70, {}, swiglu),
    "nvfp4, gelu": ("nvfp4", 1, {"activation": "gelu_tanh"}, geglu),
    "no gate": ("fp8 tensor", 5, {"activation": "relu2", "gated": False}, lambda y: y.clip(0) ** 2),
    "a function": (
        "bf16",
        5,
        {"activation": softsign_gate},
        lambda y: softsign_gate(*np.split(y, 2, 1)),
    ),
}


def layer(kind, tokens, gated=True, h=288, f=160):
    rng = np.random.default_rng(0)
    (w13, first), (w2, second) = (
        draw_weight(kind, 3, f * (1 + gated), h),
        draw_weight(kind, 3, h, f),
    )
    arguments = {
        "x": (exact_rows(tokens, h, np.float32) / 16).astype(BF16),
        "topk_ids": rng.integers(-(tokens > 1), 3, (tokens, 2)),
        "topk_weights": rng.random((tokens, 2), np.float32),
        "w13_bias": rng.standard_normal(first.shape[:2]).astype(BF16),
        "w2_bias": rng.standard_normal((3, h)).astype(BF16),
    }
    return arguments | {"w13": w13, "w2": w2}, first, second


@pytest.mark.parametrize("case", CASES)
def test_layers(device, case):
    kind, tokens, options, activate = CASES[case]
    arguments, first, second = layer(kind, tokens, options.get("gated", True))
    x = arguments["x"].astype(float)
    is_fp8 = kind.startswith("fp8") or bool({"activations", "x_scale"} & options.keys())
    options = options | {"power_of_two": is_fp8}
    if "x_scale" in options:
        arguments["x"], options["x_scale"] = (x * 4).astype(E4M3), np.full((tokens, 3), 0.25, BF16)
    expected = np.zeros_like(x)
    for (token, choice), expert in np.ndenumerate(arguments["topk_ids"]):
        if expert >= 0:
            hidden = activate(
                x[[token]] @ first[expert].T + arguments["w13_bias"][expert].astype(float)
            )
            hidden = requantised(hidden, True) if is_fp8 else hidden.astype(BF16).astype(float)
            y = hidden[0] @ second[expert].T + arguments["w2_bias"][expert].astype(float)
            expected[token] += arguments["topk_weights"][token, choice] * y
    result = with_weights(device, moe, **arguments, **options)
    assert result.dtype == BF16
    # Each pair's result is rounded to BF16, and so is their sum.
    errors = abs(result.astype(float) - expected).max(axis=1)
    assert (errors <= 2**-6 * abs(expected).max(axis=1)).all()


@pytest.mark.parametrize("outlier", [None, "w13", "w2"])
def test_tall_tiles_make_mxfp4_fp8_unless_that_would_lose_a_block(device, outlier):
    """Each weight is a diagonal of ones, so a token comes back as it was, times their scales."""
    size, tokens = 128, 100
    codes = 2 * np.eye(size, dtype=np.uint8)[None]
    values = codes[..., ::2] | codes[..., 1::2] << 4
    weights = {
        name: {"format": "mxfp4", "values": values, "scales": np.full((1, size, 4), 127, np.uint8)}
        for name in ("w13", "w2")
    }
    x = np.zeros((tokens, size), BF16)
    x[np.arange(tokens), np.arange(tokens)] = 3
    expected = x.astype(float)
    if outlier:
        weights[outlier]["scales"][0, 70, 2] -= 30
        expected[70] /= 2**30
    routes = np.zeros((tokens, 1), np.int32), np.ones((tokens, 1), np.float32)
    options = {"activations": "fp8", "power_of_two": True, "activation": "relu", "gated": False}
    assert_exact(with_weights(device, moe, x, *routes, **weights, **options), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w2": np.zeros((3, 288, 160), E4M3)}, "with one for each"),
        (
            {"w2": draw_weight("mxfp4", 3, 288, 128)[0]},
            r"`w13` must have shape .* = \[3, 256, 288\]",
        ),
        ({"gated": False}, r"`w13` must have shape \[E, F, H\]"),
        ({"x": np.zeros((2, 288), E4M3)}, "comes with an `x_scale`"),
        ({"activation": "swish"}, "must be a function or one of 'silu'"),
        ({"activation": "gelu", "alpha": 2}, "`alpha` is for"),
        ({"activation": softsign_gate, "limit": 7}, "write them into it"),
        ({"scale_offset": 32}, "not for a Weight"),
        ({"batch_invariant": True}, "both FP8 or both 16-bit"),
        ({"power_of_two": True}, "are for `activations='fp8'`"),
    ],
)
def test_a_wrong_layer_is_refused_by_name(change, message):
    with pytest.raises(g.ArgumentError, match=message):
        with_weights(on_emulator, moe, **layer("mxfp4", 2)[0] | change)
