"""The casts, layouts, settings and refusals of `gemmc.deep_gemm`, and `import deep_gemm`."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from dsl_support import BF16, E4M3, Problem, dequantised, on_emulator, powers_of_two
from runtime_support import Exported

import gemmc as g
from gemmc import deep_gemm as dg

X = np.random.default_rng(0).normal(size=(256, 200)).astype(BF16)
X[:128, :128] = 0


@pytest.fixture(params=["numpy", "torch"])
def host(request):
    """Calls a utility with NumPy arrays, or with PyTorch's views of them."""
    if request.param == "numpy":
        return lambda function, *arguments, **keywords: function(*arguments, **keywords)
    torch = pytest.importorskip("torch")

    def there(x):
        if not isinstance(x, np.ndarray):
            return x
        return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))

    def back(x):
        if isinstance(x, tuple):
            return tuple(map(back, x))
        name = str(x.dtype).removeprefix("torch.")
        bits = x.view(getattr(torch, f"int{8 * x.element_size()}"))
        return bits.numpy().view(getattr(ml_dtypes, name, name))

    return lambda function, *arguments, **keywords: back(
        function(*map(there, arguments), **keywords)
    )


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(
    ("cast", "block"),
    [
        (dg.per_token_cast_to_fp8, (1, 128)),
        (dg.per_channel_cast_to_fp8, (128, 1)),
        (dg.per_block_cast_to_fp8, (128, 128)),
    ],
)
def test_casts(host, cast, block, use_ue8m0):
    values, scales = host(cast, X, use_ue8m0)
    largest = abs(X.astype(np.float32))
    for axis, size in enumerate(block):
        largest = np.maximum.reduceat(largest, range(0, X.shape[axis], size), axis)
    expected = np.maximum(largest, np.float32(1e-4)) / np.float32(448)
    np.testing.assert_array_equal(
        scales, np.exp2(np.ceil(np.log2(expected))) if use_ue8m0 else expected
    )
    assert values.dtype == E4M3 and values.flags.c_contiguous
    restored = dequantised(values, scales, block)
    np.testing.assert_allclose(restored, X.astype(np.float64), rtol=2**-4, atol=2e-5)


def test_a_cast_along_chosen_dimensions(host):
    x = np.float32([[[1, -2]], [[4, 0]], [[0, 448]]])
    values, scales = host(dg.per_custom_dims_cast_to_fp8, x, (0,), False)
    np.testing.assert_array_equal(scales, np.float32([2, 4, 448]) / 448)
    assert values.astype(float).tolist() == [[[224, -448]], [[448, 0]], [[0, 448]]]


def test_powers_of_two(host):
    x = np.float32([[0, -3, 4, np.inf]])
    rounded = host(dg.ceil_to_ue8m0, x)
    assert rounded.tolist() == [[2.0**-126, 4, 4, 2.0**127]]
    packed = host(dg.pack_ue8m0_to_int, rounded)
    assert packed.view(np.uint32).tolist() == [[0xFE818101]]
    assert (host(dg.unpack_ue8m0_from_int, packed) == rounded).all()
    with pytest.raises(g.ArgumentError, match="powers of two"):
        host(dg.pack_ue8m0_to_int, x)


def test_scale_layouts(host):
    scales = powers_of_two(np.random.default_rng(0), (2, 5, 6))
    aligned = host(dg.get_mn_major_tma_aligned_tensor, scales)
    assert aligned.strides == (192, 4, 32) and (aligned == scales).all()
    assert dg.get_mn_major_tma_aligned_tensor(aligned) is aligned

    transform, recipe = dg.transform_sf_into_required_layout, (1, 128, 128)
    assert host(transform, scales, 5, 700, recipe, 2, True).strides == aligned.strides
    assert transform(scales, 600, 700, recipe, 2, is_sfa=False) is scales
    with pytest.raises(g.ArgumentError, match=r"`sf` must have shape \[2, 1, 6\]"):
        transform(scales, 5, 700, (128, 128), 2)


def test_packed_layouts(host):
    scales = np.exp2(np.arange(10, dtype=np.float32) - 126).reshape(2, 5)
    packed = host(dg.get_mn_major_tma_aligned_packed_ue8m0_tensor, scales)
    assert packed.strides == (4, 16) and packed.tolist() == [[0x04030201, 5], [0x09080706, 10]]
    ks, function = [128, 0, 512], dg.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    packed = host(function, scales.T, np.int32(ks), ks, 128, 128)
    assert packed.tolist() == [[1, 6], [0x05040302, 0x0A090807]]


def test_former_spellings_of_the_layouts():
    scales, transform = np.ones((2, 6), np.float32), dg.transform_sf_into_required_layout
    assert transform(scales, 200, 700, (1, 128, 128)) is scales
    assert transform(scales, 2, 700, recipe_ab=(1, 128), is_sfa=False).strides == (4, 16)
    pack = dg.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    assert pack(scales, np.int32([256]), [256], 128).shape == (1, 6)


UTILITIES = {
    "per_token": lambda x: dg.per_token_cast_to_fp8(x, False),
    "packed": lambda x: dg.per_token_cast_to_fp8(x, True, gran_k=64, use_packed_ue8m0=True),
    "per_channel": lambda x: dg.per_channel_cast_to_fp8(x, True),
    "per_block": lambda x: dg.per_block_cast_to_fp8(x, False),
    "per_custom_dims": lambda x: dg.per_custom_dims_cast_to_fp8(x, (0,), False),
    "unpack": lambda x: (dg.unpack_ue8m0_from_int(dg.pack_ue8m0_to_int(dg.ceil_to_ue8m0(x))),),
    "aligned": lambda x: (dg.get_mn_major_tma_aligned_tensor(x),),
    "aligned_packed": lambda x: (dg.get_mn_major_tma_aligned_packed_ue8m0_tensor(x),),
    "transform": lambda x: (
        dg.transform_sf_into_required_layout(x, x.shape[0], 200 * 128, (1, 128, 128), is_sfa=True),
    ),
}


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", UTILITIES)
def test_pytorch_can_trace_the_utilities(name, place):
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    utility = UTILITIES[name]
    compiled = torch.compile(utility, fullgraph=True, backend="aot_eager")
    # The second size makes the rows symbolic.
    for rows in (5, 130):
        x = torch.randn(rows, 200, device=place)
        for eager, traced, meta in zip(utility(x), compiled(x), utility(x.to("meta")), strict=True):
            assert len({(y.shape, y.stride(), y.dtype) for y in (eager, traced, meta)}) == 1
            assert torch.equal(eager.double(), traced.double())


@pytest.mark.gpu
def test_inductor_keeps_the_padding_of_columns():
    import torch

    x = torch.randn(2, 7, 3, device="cuda")
    aligned = torch.compile(dg.get_mn_major_tma_aligned_tensor, fullgraph=True)(x)
    assert aligned.stride() == (24, 1, 8) and torch.equal(aligned, x)


@pytest.mark.gpu
def test_no_utility_waits_for_the_gpu():
    import torch

    x, scales = torch.ones(64, 256, device="cuda"), torch.ones(64, 4, device="cuda")
    groups = torch.zeros(2, dtype=torch.int32, device="cuda")
    scales[0, 1] = 3
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        packed = dg.pack_ue8m0_to_int(scales)
        dg.unpack_ue8m0_from_int(packed)
        dg.per_token_cast_to_fp8(x, True, 64, use_packed_ue8m0=True)
        dg.per_block_cast_to_fp8(x, True), dg.per_channel_cast_to_fp8(x, False, 32)
        dg.per_custom_dims_cast_to_fp8(x, (0,), True)
        dg.get_mn_major_tma_aligned_tensor(scales)
        dg.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
        dg.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(scales, groups, [4096, 4096])
        dg.get_paged_mqa_logits_metadata(groups, 64, 132)
    graph.replay()
    assert packed.view(torch.uint8)[:2].tolist() == [[127, 255, 127, 127], [127] * 4]


def test_a_traced_packing_still_checks_its_scales():
    torch = pytest.importorskip("torch")
    pack = torch.compile(dg.pack_ue8m0_to_int, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="powers of two"):
        pack(torch.full((4,), 3.0))


def test_a_product_says_why_it_cannot_use_an_array():
    torch = pytest.importorskip("torch")
    x = torch.ones(64, 64, dtype=torch.bfloat16)
    for arguments, name in ((x, x.to("meta"), x), "b"), ((x, x, x, x.to("meta")), "c"):
        with pytest.raises(g.ArgumentError, match=f"`{name}` must be a tensor.*cannot be used"):
            on_emulator(dg.bf16_gemm_nt, *arguments)
    with pytest.raises(g.ArgumentError, match="`d` must come from PyTorch or NumPy"):
        on_emulator(dg.bf16_gemm_nt, x, x, Exported(x))


@pytest.mark.parametrize("module", [dg, dg.utils, dg.utils.layout, dg.utils.math, g.ops])
def test_all_lists_exactly_the_public_names(module):
    public = {name for name in vars(module) if not name.startswith("_")}
    assert sorted(module.__all__) == sorted(public)


def test_the_limit_on_sms_reaches_the_ops(monkeypatch):
    limits, (a, a_scale, b, b_scale) = [], Problem.draw(5, 64, 256)
    monkeypatch.setattr(g.ops, "scaled_mm", lambda *_, **options: limits.append(options["num_sms"]))
    with g.emulate():
        for asked, reported in (7, 7), (0, 132):
            dg.set_num_sms(asked)
            assert dg.get_num_sms() == reported
            dg.fp8_gemm_nt((a, a_scale), (b, b_scale), np.empty((5, 64), BF16))
        with pytest.raises(g.ArgumentError, match="num_sms"):
            dg.set_num_sms(133)
    assert limits == [7, None]


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("mk_alignment_for_contiguous_layout", 128, 64),
        ("tc_util", 100, 80),
        ("pdl", False, True),
        ("compile_mode", 0, 1),
    ],
)
def test_settings(name, usual, other):
    read, write = getattr(dg, f"get_{name}"), getattr(dg, f"set_{name}")
    assert read() == usual
    write(other)
    with pytest.raises(g.ArgumentError):
        write(-1)
    found = read()
    write(usual)
    assert found == other


FP8 = X.astype(E4M3), np.ones((256, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dg.cublaslt_gemm_nt(X, X, X), "cublaslt_gemm_nt.*cuBLAS"),
        (lambda: dg.k_grouped_fp8_gemm_tn_contiguous(), "Blackwell"),
        (lambda: dg.utils.per_token_cast_to_fp4(X, True), "FP4"),
        (lambda: dg.fp8_fp4_gemm_nt(FP8, (X.view(np.int8), FP8[1]), X), "FP4 in `b`"),
        (lambda: dg.fp8_gemm_nt((FP8[0], FP8[1].view(np.int32)), FP8, X), "UE8M0 scales in `a`"),
        (lambda: dg.fp8_gemm_nt(FP8, FP8, X, recipe=(128, 128, 128)), "recipe"),
        (lambda: dg.m_grouped_fp8_gemm_nt_masked(FP8, FP8, X, X, 1, (1, 1, 128)), "recipe"),
        (
            lambda: dg.fp8_m_grouped_gemm_nt_masked(FP8, FP8, X, X, 1, enable_overlap=True),
            "enable_overlap",
        ),
        (lambda: dg.fp8_fp4_mqa_logits(FP8, FP8, X, X, X), "FP4 queries"),
        (lambda: dg.get_paged_mqa_logits_metadata(X, 64, 132, indices=X), "indices"),
        (lambda: dg.einsum("ij,jk->ik", X, X, X), "ij,jk->ik"),
    ],
)
def test_what_is_not_offered_says_so(call, message):
    with pytest.raises(NotImplementedError, match=f"does not offer .*{message}") as caught:
        on_emulator(call)
    assert isinstance(caught.value, g.Error)


ENGINE = """
import importlib.util, multiprocessing

def resolve():
    assert importlib.util.find_spec("deep_gemm")
    from deep_gemm.utils.layout import get_mk_alignment_for_contiguous_layout as alignment
    import deep_gemm
    deep_gemm.set_mk_alignment_for_contiguous_layout(64)
    print(deep_gemm.__name__, alignment(), flush=True)

if __name__ == "__main__":
    resolve()
    worker = multiprocessing.get_context("spawn").Process(target=resolve)
    worker.start()
    worker.join()
"""


def test_the_name_is_taken_only_when_asked(tmp_path):
    (tmp_path / "engine.py").write_text(ENGINE)
    (real := tmp_path / "site" / "deep_gemm").mkdir(parents=True)
    (real / "__init__.py").write_text("is_real = True")
    path = os.pathsep.join([str(real.parent), *filter(None, [os.environ.get("PYTHONPATH")])])

    def python(path, *arguments):
        environment = {**os.environ, "PYTHONPATH": path}
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    unasked = "import gemmc.deep_gemm, deep_gemm; print(deep_gemm.is_real)"
    assert python(path, "-c", unasked) == "True\n"
    asked = python(path, "-m", "gemmc.deep_gemm").strip()
    assert asked.endswith(path)
    assert python(asked, tmp_path / "engine.py") == "gemmc.deep_gemm 64\n" * 2
