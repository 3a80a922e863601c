"""`grouped_scaled_mm`: exact in every layout, whatever the groups and whatever lies beside them."""

import contextlib
from dataclasses import dataclass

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
    small_integers,
)

import gemmc as g
from gemmc.ops import grouped_scaled_mm, quantize
from gemmc.ops._grouped import tiles_by_ids
from gemmc.ops._op import Launcher

pytestmark = pytest.mark.filterwarnings("error:.*(passes over|slow way)")
LAYOUTS = ["offsets", "group_ids", "counts"]
UNTOUCHED = -12288.0


@dataclass
class Groups:
    """An exact problem. Rows whose `owner` is no group hold garbage."""

    operands: tuple
    layout: dict
    owner: np.ndarray

    @classmethod
    def of(cls, layout, sizes, n, k, *, seed=0):
        sizes = np.array(sizes)
        if layout == "offsets":
            offsets = np.cumsum([3, *sizes]).astype(np.int32)
            owner = np.r_[[-1] * 3, np.arange(len(sizes)).repeat(sizes), [-1] * 6]
            return cls.draw(owner, {"offsets": offsets}, len(sizes), n, k, seed)
        if layout == "group_ids":
            runs = [[group] * size + [-1] * (-size % 128) for group, size in enumerate(sizes)]
            owner = np.array([*(group for run in runs for group in run), -1], np.int32)
            return cls.draw(owner, {"group_ids": owner}, len(sizes), n, k, seed)
        used = np.arange(sizes.max() // 4 * 4 + 4) < sizes[:, None]
        owner = np.where(used, np.arange(len(sizes))[:, None], -1)
        return cls.draw(owner, {"counts": sizes.astype(np.int32)}, len(sizes), n, k, seed)

    @classmethod
    def draw(cls, owner, layout, groups, n, k, seed=0):
        rng, depth = np.random.default_rng(seed), g.cdiv(k, 128)
        a = small_integers(rng, (*owner.shape, k), E4M3)
        a_scale = powers_of_two(rng, (*owner.shape[:-1], depth, owner.shape[-1])).swapaxes(-1, -2)
        b = small_integers(rng, (groups, n, k), E4M3)
        b_scale = powers_of_two(rng, (groups, g.cdiv(n, 128), depth))
        padding, idle = (owner < 0) | (owner >= groups), ~np.isin(np.arange(groups), owner)
        a[padding] = b[idle] = b_scale[idle] = np.nan
        a_scale[padding] = rng.choice([np.nan, np.inf, 3e38], (padding.sum(), depth))
        return cls((a, a_scale, b, b_scale), layout, owner)

    def expected(self, bias=None):
        a, a_scale, b, b_scale = self.operands
        result = np.full((*self.owner.shape, b.shape[1]), UNTOUCHED)
        for group in np.intersect1d(self.owner, np.arange(len(b))):
            rows = self.owner == group
            weights = dequantised(b[group], b_scale[group], (128, 128))
            result[rows] = dequantised(a[rows], a_scale[rows], (1, 128)) @ weights.T
            result[rows] += 0 if bias is None else bias[group].astype(np.float64)
        return result

    def check(self, device, dtype=BF16, **options):
        expected = self.expected(options.get("bias"))
        out = np.full(expected.shape, UNTOUCHED).astype(dtype)
        device(grouped_scaled_mm, *self.operands, **self.layout, out=out, **options)
        assert_exact(out, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("expected_rows", [4, 300])
@pytest.mark.parametrize(
    "sizes", [(0, 1, 128, 0, 133, 192), (0,) * 6, (0, 0, 0, 0, 0, 1)], ids=["mixed", "none", "one"]
)
def test_groups_of_awkward_sizes(device, layout, expected_rows, sizes):
    # Three tiles along N leave the second CTA of a cluster without one.
    Groups.of(layout, sizes, 576, 256).check(device, expected_rows=expected_rows)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_384_groups(device, layout):
    rng = np.random.default_rng(1)
    sizes = rng.integers(1, 20, 384) * (rng.random(384) < 0.1)
    Groups.of(layout, sizes, 64, 128).check(device, expected_rows=2)


@pytest.mark.parametrize("expected_rows", [12, 20, 36, 64, 192, 256])
def test_every_height_of_tile(device, expected_rows):
    rng = np.random.default_rng(expected_rows)
    for seed in range(2):
        sizes = rng.integers(0, 2 * expected_rows, 3)
        Groups.of("offsets", sizes, 328, 208, seed=seed).check(device, expected_rows=expected_rows)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_few_wide_groups_need_no_table(device, layout):
    Groups.of(layout, (20, 0, 70), 2048, 128).check(device, expected_rows=20)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("others", [1, 9], ids=["unlisted", "listed"])
def test_groups_of_more_than_one_band(device, layout, others):
    sizes = (300, 17 * 128 + 5, *[128] * others)
    Groups.of(layout, sizes, 64, 128).check(device, expected_rows=300)


def test_a_band_holds_neighbouring_tiles_of_one_group(device):
    ids = np.repeat(np.int32([0, 1, -1, 2, 3, 4]), [384, 20 * 128, 128, 7, 121, 256])
    tiles = device(lambda ids: tiles_by_ids(Launcher(None), ids, ids, 5, 128, 5), ids)
    bands = [(0, 3), (3, 13), (16, 7), (23, 1), (24, 1), (25, 2)]
    expected = [band for band in bands for _ in range(band[1])]
    assert tiles[0, 0] == 27 and tiles[1:28, 3:].tolist() == list(map(list, expected))


def test_a_long_sum_over_large_groups(device):
    Groups.of("counts", (130, 3), 256, 2176).check(device, expected_rows=1024)


@pytest.mark.parametrize("seed", range(4))
def test_ids_in_any_order(device, seed):
    rng = np.random.default_rng(seed)
    runs = rng.choice([-7, -1, 0, 1, 2, 3, 4, 5, 6, 2**32], 24)
    owner = runs.repeat(rng.choice([1, 2, 9, 50], 24))
    Groups.draw(owner, {"group_ids": owner}, 6, 64, 128, seed).check(device, expected_rows=4)


def test_bounds_are_kept_inside_the_tensor(device):
    owner = np.repeat([0, 1], [5, 15])
    Groups.draw(owner, {"offsets": np.array([-9, 5, 2**32, 2**33])}, 3, 64, 128).check(device)
    owner = np.array([[-1] * 8, [1] * 8, [2] * 3 + [-1] * 5])
    Groups.draw(owner, {"counts": np.array([-1, 2**32 + 1, 3])}, 3, 64, 128).check(device)


def test_offsets_that_do_not_ascend_stay_inside_the_tensors(device):
    problem = Groups.of("offsets", [40] * 40, 64, 128)
    offsets = np.resize([0, 1609], 41).astype(np.int32)
    out = embedded(np.zeros((1609, 64), BF16), after=8)
    # The groups share rows, which the emulator reports.
    races = pytest.raises(g.EmulationError, match=r"^race: .* of `out`")
    with assert_only_writes(out), races if device is on_emulator else contextlib.nullcontext():
        device(grouped_scaled_mm, *problem.operands, offsets, out=out, expected_rows=300)


@pytest.mark.parametrize("layout", ["offsets", "counts"])
def test_bias_and_other_dtypes(device, layout):
    problem = Groups.of(layout, (70, 0, 9), 200, 256)
    a, a_scale, b, b_scale = problem.operands
    a_scale[problem.owner < 0] = np.nan
    problem.operands = a.astype(E5M2), a_scale.astype(BF16, order="C"), b, b_scale.astype(E8M0)
    bias = small_integers(np.random.default_rng(0), (3, 200), np.float16)
    problem.check(device, np.float32, bias=bias)


RECIPES = [
    {"block": (32, 32)},
    {"block": (64, 64), "scale_offset": (8, 32)},
    {"scale_offset": (96, 64)},
    {"block": (1, 128)},
    {"block": (1, None)},
    {"block": (None, None)},
]


@pytest.mark.parametrize("expected_rows", [20, 200])
@pytest.mark.parametrize("number", range(len(RECIPES)))
def test_other_blocks_and_shards_that_cut_them(device, number, expected_rows):
    recipe, rng = RECIPES[number], np.random.default_rng(number)
    problem = Groups.of(LAYOUTS[number % 3], (70, 0, 133), 320, 192)
    a, _, b, _ = problem.operands
    (rows, depth), offset = recipe.get("block", (128, 128)), recipe.get("scale_offset", (0, 0))
    row, column = (np.arange(320) + offset[0]) // (rows or 999), np.arange(192) + offset[1]
    a_scale = powers_of_two(rng, (*a.shape[:-1], g.cdiv(192, depth or 999)))
    b_scale = powers_of_two(rng, (3, row[-1] + 1, column[-1] // (depth or 999) + 1))
    x = a.astype(np.float64) * a_scale[..., np.arange(192) // (depth or 999)]
    w = b.astype(np.float64) * b_scale[:, row][:, :, column // (depth or 999)]
    expected = np.full((*a.shape[:-1], 320), UNTOUCHED)
    for group in (0, 2):
        expected[problem.owner == group] = x[problem.owner == group] @ w[group].T
    out = np.full(expected.shape, UNTOUCHED, np.float32)
    options = {**problem.layout, **recipe, "expected_rows": expected_rows}
    device(grouped_scaled_mm, a, a_scale, b, b_scale, out=out, **options)
    assert_exact(out, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_activation_is_added_to_out_once(device, layout):
    # Three tiles along N leave the second CTA of a cluster repeating one.
    problem = Groups.of(layout, (70, 0, 133), 384, 128)
    expected = np.maximum(problem.expected(), 0) + 5
    out = np.full(expected.shape, 5, np.float32)
    options = {"activation": "relu", "accumulate": True, "expected_rows": 200}
    device(grouped_scaled_mm, *problem.operands, **problem.layout, out=out, **options)
    assert_exact(out, expected)


@pytest.mark.parametrize("expected_rows", [4, 40, 200])
@pytest.mark.parametrize("layout", ["offsets", "counts"])
def test_an_fp8_result_is_what_quantize_makes(device, layout, expected_rows):
    problem = Groups.of(layout, (70, 0, 133), 320, 128)
    options = {**problem.layout, "out_dtype": E4M3, "expected_rows": expected_rows}
    values, scales = device(grouped_scaled_mm, *problem.operands, **options)
    used = problem.owner >= 0
    expected = device(quantize, problem.expected()[used].astype(np.float32))
    assert_exact(values[used], expected[0].astype(np.float64))
    assert_exact(scales[used], expected[1].astype(np.float64))


def test_the_result_is_allocated(device):
    problem = Groups.of("offsets", (5, 9), 64, 128)
    out = device(grouped_scaled_mm, *problem.operands, **problem.layout, out_dtype=np.float16)
    assert out.dtype == np.float16
    assert_exact(out[3:17], problem.expected()[3:17])


@pytest.mark.parametrize(
    ("rows", "groups", "n", "k"), [(0, 2, 64, 128), (4, 0, 64, 128), (4, 2, 0, 128), (4, 2, 64, 0)]
)
def test_a_size_of_zero(device, rows, groups, n, k):
    owner = np.zeros(rows, np.int32)
    Groups.draw(owner, {"group_ids": owner}, groups, n, k).check(device)


def test_limits_on_sms_and_shared_memory(device):
    problem = Groups.of("offsets", (150, 140), 320, 128)
    with g.Target(max_shared_memory=48 * 1024):
        problem.check(device, num_sms=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": None}, "exactly one of"),
        ({"counts": np.zeros(2, np.int32)}, "exactly one of"),
        ({"offsets": np.zeros(2, np.int32)}, "`offsets` must have shape"),
        ({"offsets": [0, 1, 2]}, "`offsets` must be a tensor"),
        ({"offsets": np.zeros(3, np.float32)}, "`offsets` must have dtype i32 or i64"),
        ({"offsets": None, "group_ids": np.zeros(3, np.int32)}, "`group_ids` must have shape"),
        ({"offsets": None, "counts": np.zeros(2, np.int32)}, r"`a` must have shape \[G, R, K\]"),
        ({"bias": np.zeros(64, np.float32)}, "`bias` must have shape"),
        ({"out": np.zeros((23, 64), BF16), "out_dtype": np.float32}, "`out` has dtype bf16"),
        ({"out_dtype": np.int32}, "`out_dtype` must be"),
        ({"expected_rows": -1}, "`expected_rows`"),
        ({"expected_rows": [4]}, "`expected_rows`"),
        ({"block": (32, 32)}, r"`a_scale` must have shape \[23, 4\] for `block`"),
        ({"block": [128, 128], "scale_offset": [96, 0]}, "`b_scale` must have shape"),
        ({"scale_offset": (0, 8)}, "must be a multiple of 32"),
        ({"activation": "tanh"}, "`activation` must be one of"),
        ({"accumulate": True}, "`accumulate` needs an `out`"),
        ({"out": np.zeros((23, 64), E4M3)}, "`out` must be a tuple"),
        ({"num_sms": 0}, "`num_sms`"),
    ],
)
def test_a_bad_call_is_refused_by_name(change, message):
    problem = Groups.of("offsets", (5, 9), 64, 128)
    with pytest.raises(g.ArgumentError, match=message):
        on_emulator(grouped_scaled_mm, *problem.operands, **problem.layout | change)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [20, 64, 192, 700])
def test_many_tiles(layout, rows):
    from dsl_support import on_gpu

    sizes = np.random.default_rng(rows).integers(0, 2 * rows, 12)
    Groups.of(layout, sizes, 3072, 256).check(on_gpu, expected_rows=rows)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_graph_replays_with_new_groups(layout):
    import torch

    def upload(array):
        bits = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8)).cuda()
        return bits.view(getattr(torch, array.dtype.name))

    problems = [
        Groups.of(layout, sizes, 576, 256, seed=seed)
        for seed, sizes in enumerate([(300, 0, 5, 128), (0, 128, 300, 5), (5, 300, 128, 0)])
    ]
    inputs = [[*map(upload, (*each.operands, each.layout[layout]))] for each in problems]
    *operands, groups = static = [tensor.clone() for tensor in inputs[0]]
    out = grouped_scaled_mm(*operands, **{layout: groups}, out_dtype=torch.float32)
    grouped_scaled_mm(*operands, **{layout: groups}, out=out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        grouped_scaled_mm(*operands, **{layout: groups}, out=out)
    for problem, tensors in zip(problems, inputs, strict=True):
        for old, new in zip(static, tensors, strict=True):
            old.copy_(new)
        out.fill_(UNTOUCHED)
        graph.replay()
        assert_exact(out.cpu().numpy(), problem.expected())


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_operands_of_16_bits_need_no_scales(device, dtype):
    rng, offsets = np.random.default_rng(0), np.int32([0, 5, 45])
    a, b = (small_integers(rng, shape, dtype) for shape in ((45, 80), (2, 72, 80)))
    out = device(g.ops.grouped_scaled_mm, a, None, b, None, offsets, out_dtype=np.float32)
    products = a.astype(float) @ b.astype(float).swapaxes(1, 2)
    assert_exact(out, np.vstack([products[0, :5], products[1, 5:]]))
    with pytest.raises(g.ArgumentError, match="`a_scale` must be a tensor, but is None"):
        device(g.ops.grouped_scaled_mm, a.astype(E4M3), None, b.astype(E4M3), None, offsets)
