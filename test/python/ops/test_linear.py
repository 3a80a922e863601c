"""`Weight` and `linear`: every format, exactly, against NumPy."""

import warnings

import numpy as np
import pytest
from dsl_support import BF16, E2M1_VALUES, E4M3, E8M0, assert_exact, nibbles, on_emulator
from weight_support import draw_weight, exact_rows, with_weights

import gemmc as g
from gemmc.ops import linear

pytestmark = pytest.mark.filterwarnings("error:.*slow way")
FP8 = {"activations": "fp8", "power_of_two": True}


def run(device, x, weight, **options):
    return with_weights(device, linear, x, weight=weight, out_dtype=g.f32, **options)


@pytest.mark.parametrize(
    ("kind", "m", "k", "options"),
    [
        ("mxfp4", 3, 1024, FP8),
        ("mxfp4", 70, 2880 // 3, FP8),
        ("mxfp4", 3, 2880 // 3, {}),
        ("mxfp4", 133, 512, {}),
        ("nvfp4", 17, 544, {}),
        ("int4", 1, 512, {}),
        ("int4", 16, 512, FP8),
        ("int4 zeros", 33, 640, {}),
        ("int4 zeros", 5, 256, FP8),
        ("fp8 block", 5, 400, {}),
        ("fp8 channel", 70, 400, FP8),
        ("fp8 tensor", 5, 400, {}),
        ("bf16", 5, 200, {}),
    ],
    ids=str,
)
def test_each_format(device, kind, m, k, options):
    (weight, dense), x = draw_weight(kind, 204, k), exact_rows(m, k)
    bias = np.arange(204, dtype=np.float32)
    assert_exact(run(device, x, weight, bias=bias, **options), x.astype(float) @ dense.T + bias)


@pytest.mark.parametrize("kind", ["mxfp4", "int4"])
def test_fp16_rows_give_fp16(device, kind):
    (weight, dense), x = draw_weight(kind, 64, 256), exact_rows(4, 256, np.float16)
    result = with_weights(device, linear, x, weight=weight, activation="relu")
    assert result.dtype == np.float16
    assert_exact(result, np.maximum(x.astype(float) @ dense.T, 0))


def one_block_in_each_row(form, scales, k):
    """Each row has all 16 codes in every block, and its scale throughout."""
    codes = np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (len(scales), k // 16))
    group = 16 if form == "nvfp4" else 32
    weight = {"format": form, "values": codes, "scales": scales[:, None].repeat(k // group, 1)}
    values = nibbles(codes) - 8.0 if form == "int4" else E2M1_VALUES[nibbles(codes)]
    return weight, values * scales.astype(float)[:, None]


@pytest.mark.parametrize(
    ("form", "dtype", "options"),
    [
        ("mxfp4", BF16, {}),
        ("mxfp4", np.float16, {}),
        ("mxfp4", BF16, FP8),
        ("nvfp4", BF16, {}),
        ("nvfp4", np.float16, {}),
        ("int4", BF16, {}),
        ("int4", BF16, FP8),
    ],
    ids=str,
)
def test_every_code_and_every_scale(device, form, dtype, options):
    every = np.arange(256, dtype=np.uint8)
    # Times 6, E8M0's 253 and 254 leave FP32. A block's sum does sooner in FP8, where 1 is 256.
    scales = {
        "mxfp4": every[(every < (245 if options else 253)) | (every == 255)].view(E8M0),
        "nvfp4": every.view(E4M3),
        "int4": (every.astype(np.uint16) * 100 + 0x0D01).view(BF16),
    }[form]
    weight, dense = one_block_in_each_row(form, scales, 128)
    assert_exact(run(device, np.eye(16, 128, dtype=dtype), weight, **options), dense.T[:16])


@pytest.mark.parametrize("outlier", [None, 0, 100, 255], ids="scale {}".format)
@pytest.mark.parametrize("rows", [100, 600], ids=["in registers", "in memory"])
def test_many_rows_make_the_weight_fp8_unless_that_would_lose_a_block(device, rows, outlier):
    (weight, dense), x = (
        draw_weight("mxfp4", 136, 320),
        np.eye(rows, 320, dtype=BF16)[:, ::-1].copy(),
    )
    # A block of zeros may have any finite scale.
    weight["values"][7, :16], weight["scales"][7, 0], dense[7, :32] = 0x88, 0, 0
    if outlier is not None:
        dense[130, 288:] *= float(np.uint8(outlier).view(E8M0)) / 2.0 ** (
            weight["scales"][130, 9] - 127.0
        )
        weight["scales"][130, 9] = outlier
    assert_exact(run(device, x, weight, **FP8), x.astype(float) @ dense.T)


@pytest.mark.parametrize("rows", [100, 600], ids=["in registers", "in memory"])
def test_every_largest_scale_with_every_scale_near_it(device, rows):
    weight, _ = draw_weight("mxfp4", 136, 320)
    x = np.eye(rows, 320, dtype=BF16)[:, ::-1].copy()
    # A row's scales reach 10 binades below its largest, and in the last few rows 20.
    below = np.arange(1, 11) * np.where(np.arange(136) < 128, 1, 2)[:, None]
    below[:, 0] = 0
    for first in 0, 109:
        scales = (first + np.arange(136)[:, None] - below).clip(0).astype(np.uint8)
        dense = E2M1_VALUES[nibbles(weight["values"])] * np.exp2(scales - 127.0).repeat(32, 1)
        assert_exact(run(device, x, weight | {"scales": scales}, **FP8), x.astype(float) @ dense.T)


def test_a_weight_keeps_views_of_what_checkpoints_hold():
    blocks, scales = np.zeros((2, 64, 4, 16), np.uint8), np.zeros((2, 64, 4), np.uint8)
    stack = g.Weight(blocks, scales, format="mxfp4")
    assert (stack.shape, stack.block) == ((2, 64, 128), (1, 32))
    assert np.shares_memory(stack.values, blocks)
    words = np.zeros((64, 32), np.int32)
    weight = g.Weight(words, np.ones((64, 4), np.float16), format="int4")
    assert (weight.shape, weight.block) == ((64, 256), (1, 64))
    assert np.shares_memory(weight.values, words)


BYTES, FLOATS = np.zeros((64, 64), np.uint8), np.ones((64, 4), np.float32)
EXPONENTS, WORDS = BYTES[:, :4], np.zeros((8, 4), np.int32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "fp4"}, "`format` must be one of 'mxfp4', "),
        ({"scales": None}, "`scales` of a weight in mxfp4 must be a tensor, not None"),
        ({"scales": FLOATS}, "`scales` of a weight in mxfp4 must have dtype e8m0 or u8, not f32"),
        (
            {"scales": BYTES[:, :2]},
            r"`scales` of a \[64, 128\] weight in mxfp4 must have shape \[64, 4\]",
        ),
        ({"values": FLOATS}, "`values` of a weight in mxfp4 must have dtype u8 or i8, not f32"),
        ({"values": BYTES[0]}, "`values` must be a matrix or a stack"),
        ({"block": (1, 16)}, r"has a `block` in \[\(1, 32\)\]"),
        ({"zero_points": WORDS}, "a weight in mxfp4 has no `zero_points`"),
        ({"format": "int4", "scales": FLOATS[:, :3]}, r"\[64, 4\] for a `block` of \(1, 32\) or "),
        ({"format": "int4", "scales": FLOATS, "zero_points": WORDS[1:]}, r"shape \[8, 4\]"),
        (
            {"format": "nvfp4", "scales": BYTES[:, :8].view(E4M3), "global_scale": FLOATS[0, :3]},
            "where P divides 64",
        ),
        ({"format": "fp8", "values": BYTES.view(E4M3), "block": (1, 48)}, "32, 64 or 128"),
    ],
)
def test_a_wrong_weight_is_refused_by_name(arguments, message):
    with pytest.raises(g.ArgumentError, match=message):
        g.Weight(**{"values": BYTES, "scales": EXPONENTS, "format": "mxfp4"} | arguments)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("mxfp4", {"x": np.zeros((3, 64), BF16)}, r"`x` must have shape \[M, K\] = \[3, 128\]"),
        ("mxfp4", {"x": np.zeros((3, 128), np.float32)}, "`x` must have dtype bf16 or f16"),
        ("mxfp4", {"weight": BYTES}, "`weight` must be a gemmc.Weight"),
        ("mxfp4", {"activations": "int8"}, "must be 'bf16' or 'fp8'"),
        ("mxfp4", {"power_of_two": True}, "is for the scales of"),
        ("mxfp4", {"bias": FLOATS[0]}, r"`bias` must have shape \[N\] = \[64\]"),
        ("mxfp4", {"out": np.zeros((3, 64), BF16), "out_dtype": g.f32}, "but `out_dtype` is f32"),
        ("nvfp4", {"activations": "fp8"}, "nvfp4 needs activations of 16 bits"),
        ("bf16", {"x": np.zeros((3, 128), np.float16)}, "bf16 needs activations in it too"),
    ],
)
def test_a_wrong_call_is_refused_by_name(kind, change, message):
    usual = {"x": np.zeros((3, 128), BF16), "weight": g.Weight(**draw_weight(kind, 64, 128)[0])}
    with pytest.raises(g.ArgumentError, match=message):
        on_emulator(linear, **usual | change)


def test_no_rows_and_no_depth():
    weight, _ = draw_weight("mxfp4", 64, 128)
    assert run(on_emulator, np.zeros((0, 128), BF16), weight).shape == (0, 64)
    empty = {"format": "mxfp4", "values": BYTES[:, :0], "scales": BYTES[:, :0]}
    assert not run(on_emulator, np.zeros((3, 0), BF16), empty, **FP8).any()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 128, 1000])
@pytest.mark.parametrize(
    ("kind", "options"), [("mxfp4", FP8), ("mxfp4", {}), ("int4", {})], ids=str
)
def test_gpt_oss_sizes(kind, options, m):
    from dsl_support import on_gpu

    # Rows of 90 scales are not 16 bytes apart. A mark would lose to the module's.
    warnings.filterwarnings("ignore", ".*`scales` is loaded the slow way")
    (weight, dense), x = draw_weight(kind, 5760, 2880), exact_rows(m, 2880)
    assert_exact(run(on_gpu, x, weight, **options), x.astype(float) @ dense.T)
