"""The calls of DeepGEMM 2.8, and the way from the drop-in to a real DeepGEMM."""

import numpy as np
import pytest
from dsl_support import (
    BF16,
    Problem,
    assert_exact,
    on_emulator,
    slow_loads,
    small_integers,
    unwritten,
)
from indexer_support import Contiguous, Paged
from runtime_support import run_python

import gemmc as g
from gemmc import deep_gemm as dg


def from_start(problem, width):
    """The logits, with each row moved to begin at its first key."""
    logits, expected = problem.logits(), np.full((len(problem.q), width), -np.inf)
    for row, whole, start, end in zip(expected, logits, problem.starts, problem.ends, strict=True):
        kept = whole[max(start, 0) : max(end, 0)][:width]
        row[: len(kept)] = kept
    return expected


@pytest.mark.parametrize("width", [1, 70, 400])
def test_rows_of_logits_may_begin_at_their_first_key(device, width):
    problem = Contiguous.draw(21, 300)
    assert problem.starts.max() > 64
    expected = from_start(problem, width)
    assert_exact(device(g.ops.indexer_logits, *problem, max_keys=width), expected)

    def logits(q, k, scales, *rest):
        return dg.fp8_fp4_mqa_logits((q, None), (k, scales), *rest, width, BF16, None)

    result, is_kept = device(logits, *problem), np.isfinite(expected)
    assert (result.shape, result.dtype) == (expected.shape, BF16)
    assert_exact(result[is_kept], expected[is_kept])


@pytest.mark.parametrize(("rest", "width"), [((True,), 300), ((1, 0), 300), ((False, 9), 9)])
def test_a_flag_as_the_sixth_argument_is_clean_logits(rest, width):
    q, k, scales, *others = Contiguous.draw(3, 300)
    logits = on_emulator(dg.fp8_fp4_mqa_logits, (q, None), (k, scales), *others, *rest)
    assert logits.shape == (3, width) and (not rest[0] or np.isneginf(logits).any())


def test_the_paged_logits_dtype_may_follow_the_length():
    problem = Paged.draw([100, 7], 1, 32, 128)
    q, *inputs = problem
    expected = problem.logits()
    length = expected.shape[1]
    logits = on_emulator(dg.fp8_fp4_paged_mqa_logits, (q, None), *inputs, None, length, BF16)
    assert logits.dtype == BF16
    assert_exact(logits[np.isfinite(expected)], expected[np.isfinite(expected)])


@slow_loads
@pytest.mark.parametrize(
    ("m", "n", "k", "splits"),
    [(13, 24, 512, None), (137, 24, 512, 3), (5, 24, 512, 16), (70, 41, 203, 2), (0, 24, 512, 2)],
)
def test_the_prenorm_product(device, m, n, k, splits):
    rng, parts = np.random.default_rng(0), () if splits is None else (splits,)
    a = small_integers(rng, (m, k), BF16)
    # All 11 bits of TF32, and then some that it must round away.
    kept = rng.integers(1025, 2048, (n, k)) * rng.choice([-1, 1], (n, k))
    b = (kept + rng.uniform(-0.49, 0.49, (n, k))).astype(np.float32)
    d, squares = unwritten((*parts, m, n), np.float32), unwritten((*parts, m), np.float32)
    device(dg.tf32_hc_prenorm_gemm, a, b, d, squares, splits)
    assert_exact(d.sum(0) if parts else d, a.astype(float) @ kept.T)
    assert_exact(squares.sum(0) if parts else squares, (a.astype(float) ** 2).sum(1))


def test_the_prenorm_product_of_extreme_weights(device):
    b = np.zeros((24, 512), np.float32)
    b[:4, 0] = extremes = 2.0**126, 2.0**-120, -np.inf, np.nan
    d, squares = unwritten((13, 24), np.float32), unwritten((13,), np.float32)
    device(dg.tf32_hc_prenorm_gemm, np.ones((13, 512), BF16), b, d, squares)
    np.testing.assert_array_equal(d[0, :5], [*extremes, 0])


def test_newer_keywords_are_taken_where_they_ask_for_nothing():
    a, a_scale, b, b_scale = problem = Problem.draw(5, 64, 256)
    arguments = (a, a_scale), (b, b_scale), (d := unwritten((5, 64)))
    on_emulator(dg.fp8_gemm_nt, *arguments, alpha=None, epilogue=None)
    assert_exact(d, problem.product())
    with pytest.raises(NotImplementedError, match="does not offer `alpha`"):
        on_emulator(dg.fp8_gemm_nt, *arguments, alpha=2.0)
    by_head = (a[:, None], a_scale[:, None]), (b[None], b_scale[None]), (d := unwritten((5, 1, 64)))
    on_emulator(dg.fp8_einsum, "bhr,hdr->bhd", *by_head, use_128x4_sfd_layout=False)
    assert_exact(d[:, 0], problem.product())


REAL = """
def set_num_sms(count): print("sms", count)
def fp8_fp4_gemm_nt(*arguments, **keywords): print("product", keywords)
def cublaslt_gemm_nt(a, b, d): print("cublas", a)
def mega_mhc(x): return x + 1
"""
ENGINE = """
    import sys, gemmc
    {imports}
    a = np.ones((8, 128), runtime.numpy_dtype("e4m3"))
    scales, d = np.ones((8, 1), "f"), np.ones((8, 8), "f")
    with gemmc.emulate():
        deep_gemm.set_num_sms(7)
        deep_gemm.fp8_gemm_nt((a, scales), (a, scales[:1]), d)
    print(d[0, 0], [name for name in sys.modules if name.endswith("deep_gemm.core")])
    deep_gemm.fp8_gemm_nt((a, scales), (a, scales[:1]), d, alpha=2)
    deep_gemm.cublaslt_gemm_nt(1, 2, 3)
    print(deep_gemm.mega_mhc(4), hasattr(deep_gemm, "mega_nothing"))
"""


@pytest.mark.parametrize(
    ("package", "imports"),
    [
        ("deep_gemm", "from gemmc import deep_gemm"),
        ("deep_gemm", "import deep_gemm"),
        ("vllm/third_party/deep_gemm", "import vllm, deep_gemm"),
    ],
)
def test_what_is_lacking_goes_to_a_real_deep_gemm(tmp_path, package, imports):
    (folder := tmp_path / package).mkdir(parents=True)
    (folder / "__init__.py").write_text("from .core import *")
    (folder / "core.py").write_text(REAL)
    path = [str(tmp_path)] if "gemmc" in imports else [f"{dg.__path__[0]}/_path", str(tmp_path)]
    code = ENGINE.format(imports=f"sys.path[:0] = {path}; {imports}")
    output, errors = run_python(code).communicate()
    expected = ["128.0 []", "sms 7", "product {'alpha': 2}", "cublas 1", "5 False"]
    assert output.splitlines() == expected, errors


def test_a_real_deep_gemm_that_is_broken_costs_a_warning(tmp_path):
    (tmp_path / "deep_gemm.py").write_text("raise OSError('no nvcc')")
    code = f"""
        sys.path.insert(0, {str(tmp_path)!r})
        from gemmc import deep_gemm
        print(hasattr(deep_gemm, "mega_mhc"))
        deep_gemm.cublaslt_gemm_nt()
    """
    output, errors = run_python(code).communicate()
    assert output == "False\n" and "does not offer `cublaslt_gemm_nt`" in errors
    assert "fails to load: no nvcc" in errors
