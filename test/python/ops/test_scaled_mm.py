"""`scaled_mm` on the inputs that break FP8 GEMMs. Results are compared exactly."""

import re

import numpy as np
import pytest
from dense_kernel import dense
from dsl_support import (
    BF16,
    E4M3,
    E5M2,
    E8M0,
    Problem,
    assert_exact,
    assert_only_writes,
    embedded,
    on_emulator,
    skip_compiling,
    slow_loads,
    unwritten,
)

import gemmc as g
from gemmc import compiler
from gemmc.ops import _dense, precompile, scaled_mm
from gemmc.ops._dense.matmul import matmul

pytestmark = pytest.mark.filterwarnings("error:scaled_mm passes over")


@slow_loads
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 576, 1152),
        (17, 576, 1152),
        (133, 576, 1152),
        (133, 2112, 128),
        (5, 1, 1),
        (70, 100, 208),
        (70, 131, 77),
        (515, 264, 400),
    ],
)
def test_ragged_sizes(device, m, n, k):
    problem = Problem.draw(m, n, k)
    result = device(scaled_mm, *problem)
    assert result.dtype == BF16
    assert_exact(result, problem.product())


@pytest.mark.parametrize(("m", "n", "k"), [(0, 128, 128), (5, 0, 128), (5, 64, 0), (70, 64, 0)])
def test_empty_sizes(device, m, n, k):
    bias = np.arange(n, dtype=np.float32)
    out = unwritten((m, n))
    device(scaled_mm, *Problem.draw(m, n, k), bias=bias, out=out)
    assert_exact(out, np.broadcast_to(bias, (m, n)))


@pytest.mark.parametrize(("m", "k"), [(192, 128), (320, 256), (1, 256)])
def test_an_odd_count_of_tiles_under_a_cluster(device, m, k):
    problem, out = Problem.draw(m, 768, k), unwritten((m, 768), BF16)
    device(dense, *problem, None, out, schedule=g.Schedule(cluster=(2, 1)))
    assert_exact(out, problem.product())


@pytest.mark.parametrize("m", [3, 132])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("padding", [0, 4, 5])
def test_scale_layouts(device, m, order, padding):
    problem = Problem.draw(m, 256, 384)
    problem.a_scale = embedded(problem.a_scale, after=padding, order=order)
    if padding == 5:
        problem.b_scale = embedded(problem.b_scale, after=1, order=order, garbage=3e38)
    assert_exact(device(scaled_mm, *problem), problem.product())


@pytest.mark.parametrize(("m", "scale_dtype"), [(3, BF16), (133, BF16), (3, E8M0), (144, E8M0)])
def test_scale_dtypes(device, m, scale_dtype):
    problem = Problem.draw(m, 256, 384, scale_dtype=scale_dtype)
    assert_exact(device(scaled_mm, *problem), problem.product())


@slow_loads
@pytest.mark.parametrize(
    ("m", "view"),
    [
        (133, {"before": 16, "after": 32}),
        (133, {"before": 4, "after": 4}),
        (133, {"before": 1, "after": 2}),
        (9, {"before": 1, "after": 2}),
        (70, {"step": 2}),
        (70, {"order": "F", "after": 10}),
    ],
    ids=str,
)
def test_views_among_garbage(device, m, view):
    problem = Problem.draw(m, 136, 208)
    problem.a, problem.b = embedded(problem.a, **view), embedded(problem.b, **view)
    out = embedded(unwritten((m, 136), BF16), **view, garbage=7)
    with assert_only_writes(out):
        device(scaled_mm, *problem, out=out)
    assert_exact(out, problem.product())


def test_one_bad_row_spoils_no_other(device):
    problem = Problem.draw(133, 256, 384)
    expected = problem.product()
    problem.a[7], problem.a_scale[9], problem.a_scale[132] = np.nan, np.inf, 3e38
    result = device(scaled_mm, *problem)
    assert np.isnan(result[7].astype(np.float32)).all()
    assert_exact(np.delete(result, [7, 9, 132], 0), np.delete(expected, [7, 9, 132], 0))


@pytest.mark.parametrize(
    ("m", "dtypes", "bias_dtype", "out_dtype"),
    [
        (5, (E5M2, E4M3), BF16, np.float32),
        (133, (E4M3, E5M2), np.float32, np.float16),
        (520, (E4M3, E4M3), np.float16, BF16),
    ],
)
def test_bias_dtypes_and_constant_weights(device, m, dtypes, bias_dtype, out_dtype):
    problem = Problem.draw(m, 200, 256, dtypes=dtypes)
    bias = np.arange(-100, 100).astype(bias_dtype)
    result = device(scaled_mm, *problem, bias=bias, out_dtype=out_dtype, constant_weights=True)
    assert result.dtype == out_dtype
    assert_exact(result, problem.product() + bias.astype(np.float64))


def inexact(m, n, k):
    problem, rng = Problem.draw(m, n, k), np.random.default_rng(1)
    problem.a[...], problem.b[...] = rng.standard_normal((m, k)), rng.standard_normal((n, k))
    problem.a_scale[...] = rng.uniform(0.5, 2, problem.a_scale.shape)
    problem.b_scale[...] = rng.uniform(0.5, 2, problem.b_scale.shape)
    return problem


def test_repeats_have_the_same_bits_in_any_order_of_warps():
    problem = inexact(133, 256, 384)
    results = set()
    for seed in range(4):
        with g.emulate(sms=1 + seed, seed=seed):
            results.add(scaled_mm(*problem).tobytes())
    assert len(results) == 1


def test_batch_invariance(device):
    a, a_scale, b, b_scale = inexact(520, 128, 512)
    options = {"batch_invariant": True, "out_dtype": np.float32}
    whole = device(scaled_mm, a, a_scale, b, b_scale, **options)
    for rows in (slice(519, 520), slice(100, 200)):
        assert_exact(device(scaled_mm, a[rows], a_scale[rows], b, b_scale, **options), whole[rows])


@pytest.mark.parametrize("num_sms", [1, 3])
def test_a_limit_on_sms(device, num_sms):
    problem = Problem.draw(515, 264, 400)
    assert_exact(device(scaled_mm, *problem, num_sms=num_sms), problem.product())


@pytest.fixture
def compiles(monkeypatch):
    """Each source that is compiled from here on, with its device."""
    seen, real = [], compiler.compile_for

    def compile_for(source, device):
        seen.append((source, device))
        return real(source, device)

    monkeypatch.setattr(compiler, "compile_for", compile_for)
    for owner, cache in ((_dense.OP, "_plans"), (matmul(False), "_variants")):
        monkeypatch.setattr(owner, cache, {})
    return seen


def test_a_layout_that_tma_cannot_take_gets_a_warning(compiles):
    problem = Problem.draw(9, 136, 208)
    problem.b = embedded(problem.b, after=1)
    with pytest.warns(UserWarning, match="`b` is loaded the slow way"):
        on_emulator(scaled_mm, *problem)


@pytest.mark.parametrize("m", [3, 600])
def test_under_a_cap_of_28_kb(device, compiles, m):
    problem = Problem.draw(m, 136, 256)
    with g.Target(max_shared_memory=28 * 1024):
        assert_exact(device(scaled_mm, *problem), problem.product())
    assert {target.shared_memory for _, target in compiles} == {28 * 1024}


def test_a_cap_that_nothing_fits_is_an_error():
    with g.Target(max_shared_memory=256), pytest.raises(g.CompileError, match="shared memory"):
        on_emulator(scaled_mm, *Problem.draw(3, 64, 128))


@pytest.mark.parametrize("k", [128, 384])
def test_precompile_covers_every_batch(monkeypatch, compiles, k):
    skip_compiling(monkeypatch, compiles)
    _, _, b, b_scale = Problem.draw(1, 256, k)
    on_emulator(precompile, 256, k)
    built = len(compiles)
    for m in [*range(1, 140), 255, 511, 513, 514, 777, 1000, 4096, 4099]:
        for order in "CF":
            a_scale = np.empty((m, k // 128), np.float32, order)
            on_emulator(scaled_mm, np.empty((m, k), E4M3), a_scale, b, b_scale)
    assert len(compiles) == built > 0


def test_precompiled_kernels_run(device, compiles):
    device(precompile, 64, 128, bias_dtype=g.f32)
    built = len(compiles)
    problem, bias = Problem.draw(77, 64, 128), np.ones(64, np.float32)
    assert_exact(device(scaled_mm, *problem, bias=bias), problem.product() + 1)
    assert len(compiles) == built


def test_pytorch_tensors_on_the_emulator():
    torch = pytest.importorskip("torch")
    problem = Problem.draw(133, 256, 384)
    tensors = [torch.from_numpy(x.astype(np.float32)) for x in problem]
    tensors[0], tensors[2] = (tensors[i].to(torch.float8_e4m3fn) for i in (0, 2))
    result = on_emulator(scaled_mm, *tensors, out_dtype=torch.bfloat16)
    assert torch.equal(result, torch.from_numpy(problem.product()).bfloat16())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": np.zeros((4, 256), np.float32)}, "`a` must have dtype e4m3 or e5m2 or bf16 or f16"),
        ({"a": [[1.0]]}, "`a` must be a tensor, but is a <class 'list'>"),
        ({"a": np.zeros((), E4M3)}, "`a` must have shape [M, K], not []"),
        ({"a": np.zeros((1, 4, 256), E4M3)}, "`a` must have shape [M, K], not [1, 4, 256]"),
        ({"b": None}, "`b` must be a tensor, but is None"),
        (
            {"b": np.zeros((256, 64), E4M3)},
            "`b` must have shape [N, K] = [256, 256], not [256, 64]",
        ),
        (
            {"a_scale": np.zeros((2, 4), np.float32)},
            "`a_scale` must have shape [4, 2] for `block` (128, 128), not [2, 4]",
        ),
        ({"b_scale": np.zeros((64, 2), np.float32)}, "`b_scale` must have shape"),
        ({"b_scale": 1.0}, "`b_scale` must be a tensor, but is a float"),
        ({"bias": np.zeros(63, BF16)}, "`bias` must have shape [N] = [64], not [63]"),
        ({"out": np.zeros((0, 64), BF16)}, "`out` must have shape [M, N] = [4, 64], not [0, 64]"),
        ({"out": np.zeros((4, 64))}, "`out` must have dtype bf16 or f16 or f32 or e4m3 or e5m2"),
        ({"out": np.zeros((4, 64), BF16), "out_dtype": np.float32}, "but `out_dtype` is f32"),
        (
            {"out_dtype": np.int32},
            "`out_dtype` must be bf16 or f16 or f32 or e4m3 or e5m2, not i32",
        ),
        ({"out_dtype": []}, "`out_dtype` must be"),
        ({"num_sms": 0}, "`num_sms` must be"),
        ({"num_sms": [2]}, "`num_sms` must be"),
        ({"batch_invariant": "no"}, "`batch_invariant` must be True or False"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = vars(Problem.draw(4, 64, 256)) | change
    with pytest.raises(g.ArgumentError, match=re.escape(message)):
        on_emulator(scaled_mm, **arguments)


def test_cpu_data_needs_the_emulator_even_once_the_call_is_warm():
    problem = Problem.draw(133, 256, 384)
    for _ in range(2):
        with pytest.raises(g.ArgumentError, match="emulate"):
            scaled_mm(*problem)
        on_emulator(scaled_mm, *problem)
