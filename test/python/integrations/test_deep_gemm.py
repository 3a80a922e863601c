"""The products and logits of `gemmc.deep_gemm`, on problems whose answers are exact."""

import numpy as np
import pytest
from dsl_support import (
    BF16,
    E4M3,
    Problem,
    assert_exact,
    dequantised,
    on_emulator,
    powers_of_two,
    small_integers,
    unwritten,
)
from test_examples import run_page

import gemmc as g
from gemmc import deep_gemm as dg

# A transposed BF16 operand, for one, must not take a slow path.
pytestmark = pytest.mark.filterwarnings("error")


def paired(function):
    """Takes both operands' values and scales apart, as `device` uploads only bare arrays."""
    return lambda a, sa, b, sb, *rest, **options: function((a, sa), (b, sb), *rest, **options)


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(g.compiler, "compile_for", lambda *_: pytest.fail("serving compiled"))


def draw(*shapes, dtype=BF16):
    rng = np.random.default_rng(0)
    return [small_integers(rng, shape, dtype) for shape in shapes]


def wide(x):
    return x.astype(np.float64)


def experts(rows, groups, n, k, is_fp8):
    """The operands of a grouped product, and each group's product with every row."""
    if not is_fp8:
        a, b = draw((rows, k), (groups, n, k))
        return (a, b), wide(a) @ wide(b).swapaxes(1, 2)
    first, *_ = problems = [Problem.draw(rows, n, k, seed=seed) for seed in range(groups)]
    b, scales = np.stack([p.b for p in problems]), np.stack([p.b_scale for p in problems])
    products = [Problem(first.a, first.a_scale, p.b, p.b_scale).product() for p in problems]
    return (first.a, first.a_scale, b, scales), np.stack(products)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_fp8_layouts(device, layout):
    problem, d = Problem.draw(5, 64, 256), unwritten((5, 64), BF16)
    a, a_scale, b, b_scale = problem
    left = (a.T, a_scale.T) if layout[0] == "t" else (a, a_scale)
    right = (b.T, b_scale.T) if layout[1] == "n" else (b, b_scale)
    assert device(paired(getattr(dg, f"fp8_gemm_{layout}")), *left, *right, d) is None
    assert_exact(d, problem.product())


@pytest.mark.parametrize("recipe", [{"recipe": (1, 1, 128)}, {"recipe_a": (1, 128)}])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_weight_gradient_adds_to_c(device, recipe, in_place):
    x, y = Problem.draw(64, 1, 256), Problem.draw(64, 1, 256, seed=1)
    (c,) = draw((64, 64), dtype=np.float32)
    before, d = c.copy(), c[:] if in_place else unwritten((64, 64))
    if "recipe_a" in recipe:
        recipe = {**recipe, "recipe_b": (1, 128)}
    device(paired(dg.fp8_fp4_gemm_nt), x.a, x.a_scale, y.a, y.a_scale, d, c, **recipe)
    left, right = (dequantised(p.a, p.a_scale, (1, 128)) for p in (x, y))
    assert_exact(d, before + left @ right.T)
    assert in_place or (c == before).all()


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_bf16_layouts(device, layout):
    a, b, d = draw((72, 80), (64, 80), (72, 64))
    expected = wide(d) + wide(a) @ wide(b).T
    left, right = a.T.copy() if layout[0] == "t" else a, b.T.copy() if layout[1] == "n" else b
    device(getattr(dg, f"bf16_gemm_{layout}"), left, right, d, c=d)
    assert_exact(d, expected)


def test_the_middle_of_each_head_is_skipped(device):
    problem, d = Problem.draw(5, 384, 128), unwritten((5, 2 * 224), BF16)
    device(paired(dg.fp8_gemm_nt_skip_head_mid), *problem, d, (128, 32, 64))
    heads = problem.product().reshape(5, 2, 192)
    assert_exact(d, np.insert(heads, [128] * 32, np.nan, axis=2).reshape(d.shape))


@pytest.mark.parametrize("layout", ["ids", "ends", "ends, unpadded"])
@pytest.mark.parametrize("is_fp8", [True, False])
def test_contiguous_groups(device, is_fp8, layout):
    (operands, products), d = experts(512, 3, 64, 128, is_fp8), unwritten((512, 64), BF16)
    ids = np.repeat(np.int32([0, -1, 2, -1]), [130, 126, 7, 249])
    expected = np.where(ids[:, None] < 0, 0, products[ids, np.arange(512)])
    function = dg.m_grouped_bf16_gemm_nt_contiguous
    function = paired(dg.m_grouped_fp8_gemm_nt_contiguous) if is_fp8 else function
    if layout == "ids":
        device(function, *operands, d, ids)
    else:
        options = {"use_psum_layout": True, "ensure_zero_padding": layout == "ends"}
        device(function, *operands, d, np.int32([130, 256, 263]), **options)
        expected[slice(384, None) if layout == "ends" else ids < 0] = np.nan
    assert_exact(d, expected)


@pytest.mark.parametrize("is_fp8", [True, False])
def test_contiguous_groups_with_transposed_weights(device, is_fp8):
    (operands, products), d = experts(512, 3, 64, 128, is_fp8), unwritten((512, 64), BF16)
    half, function = len(operands) // 2, dg.m_grouped_bf16_gemm_nn_contiguous
    function = paired(dg.m_grouped_fp8_gemm_nn_contiguous) if is_fp8 else function
    weights = [w.swapaxes(1, 2) if is_fp8 else w.swapaxes(1, 2).copy() for w in operands[half:]]
    device(function, *operands[:half], *weights, d, np.full(512, 1, np.int32))
    assert_exact(d, products[1])


@pytest.mark.parametrize("is_fp8", [True, False])
def test_masked_groups(device, is_fp8):
    (operands, expected), d = experts(40, 3, 64, 128, is_fp8), unwritten((3, 40, 64), BF16)
    half, counts = len(operands) // 2, np.int32([40, 0, 5])
    function = dg.bf16_m_grouped_gemm_nt_masked
    function = paired(dg.fp8_m_grouped_gemm_nt_masked) if is_fp8 else function
    device(function, *(np.stack([x] * 3) for x in operands[:half]), *operands[half:], d, counts, 8)
    expected[np.arange(40) >= counts[:, None]] = np.nan
    assert_exact(d, expected)


@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize("is_fp8", [True, False])
def test_groups_along_k(device, is_fp8, adds):
    ks, spans = [256, 0, 128], [slice(0, 256), slice(0, 0), slice(256, 384)]
    (d,) = draw((3, 64, 64), dtype=np.float32)
    before, c = d * adds, d if adds else None
    if is_fp8:
        problems = Problem.draw(64, 1, 384), Problem.draw(64, 1, 384, seed=1)
        x, y = (dequantised(p.a, p.a_scale, (1, 128)) for p in problems)
        operands = []
        for p in problems:
            operands += [np.concatenate([p.a[:, span].ravel() for span in spans]), p.a_scale]
        device(paired(dg.k_grouped_fp8_gemm_nt_contiguous), *operands, d, ks, np.int32(ks), c)
    else:
        a, b = draw((384, 64), (384, 64))
        x, y = wide(a).T, wide(b).T
        device(dg.k_grouped_bf16_gemm_tn_contiguous, a, b, d, ks, np.int32(ks), c)
    assert_exact(d, before + [x[:, span] @ y[:, span].T for span in spans])


@pytest.mark.parametrize(
    ("expr", "shapes"),
    [
        ("bhr,hdr->bhd", [(5, 2, 128), (2, 64, 128), (5, 2, 64)]),
        ("bhd,hdr->bhr", [(5, 2, 64), (2, 64, 128), (5, 2, 128)]),
        ("bmk,bnk->mn", [(3, 40, 80), (3, 24, 80), (40, 24)]),
    ],
)
def test_einsum(device, expr, shapes):
    a, b, d = draw(*shapes)
    c = d if expr.endswith("mn") else None
    expected = np.einsum(expr, wide(a), wide(b)) + (0 if c is None else wide(c))
    # With two SMs, the three products fall into unequal shares.
    dg.set_num_sms(2)
    try:
        device(lambda *tensors: dg.einsum(expr, *tensors), a, b, d, c)
    finally:
        dg.set_num_sms(0)
    assert_exact(d, expected)


def test_fp8_einsum(device):
    heads, d = [Problem.draw(5, 64, 256, seed=h) for h in range(2)], unwritten((5, 2, 64), BF16)
    parts = zip(zip(*heads, strict=True), (1, 1, 0, 0), strict=True)
    function = paired(lambda *arguments: dg.fp8_einsum("bhr,hdr->bhd", *arguments))
    device(function, *(np.stack(part, axis) for part, axis in parts), d)
    assert_exact(d, np.stack([head.product() for head in heads], 1))


def indexer_problem():
    """Four tokens and 128 keys, and all their logits."""
    q, k = draw((4, 4, 32), (128, 32), dtype=E4M3)
    rng = np.random.default_rng(1)
    scales, weights = powers_of_two(rng, 128), powers_of_two(rng, (4, 4))
    scores = np.maximum(wide(q) @ wide(k).T, 0)
    return q, k, scales, weights, np.einsum("thj,th,j->tj", scores, weights, scales)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_logits(device, dtype):
    *inputs, expected = indexer_problem()
    starts, ends = np.int32([0, 3, 70, 9]), np.int32([50, 53, 99, 9])

    def logits(q, k, scales, *rest, **options):
        if dtype is np.float32:
            return dg.fp8_mqa_logits(q, (k, scales), *rest, **options)
        return dg.fp8_fp4_mqa_logits((q, None), (k, scales), *rest, logits_dtype=dtype, **options)

    is_kept = (starts[:, None] <= np.arange(128)) & (np.arange(128) < ends[:, None])
    result = device(logits, *inputs, starts, ends)
    assert result.dtype == dtype
    assert_exact(result, np.where(is_kept, expected, -np.inf))
    packed = device(logits, *inputs, starts, ends, clean_logits=False, max_seqlen_k=50)
    assert (packed.shape, packed.dtype) == ((4, 50), dtype)
    assert_exact(packed[np.arange(50) < (ends - starts)[:, None]], expected[is_kept])


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_paged_logits(device, dtype):
    q, k, scales, weights, expected = indexer_problem()
    pages = np.hstack([x.view(np.uint8).reshape(2, -1) for x in (k, scales)])
    cache, table = pages[::-1].copy().reshape(2, 64, 1, 36), np.int32([[1, 0], [1, 0]])
    lens = np.int32([[99, 100], [0, 5]])

    def logits(q, *inputs):
        metadata = dg.get_paged_mqa_logits_metadata(inputs[2], 64, dg.get_num_sms())
        assert tuple(metadata.shape) == (dg.get_num_sms() + 1, 2)
        if dtype is np.float32:
            return dg.fp8_paged_mqa_logits(q, *inputs, metadata, 128, clean_logits=True)
        return dg.fp8_fp4_paged_mqa_logits((q, None), *inputs, metadata, 128, logits_dtype=dtype)

    result = device(logits, q.reshape(2, 2, 4, 32), cache, weights, lens, table)
    is_kept = np.arange(128) < lens.reshape(4, 1)
    assert (result.shape, result.dtype) == ((4, 128), dtype)
    assert_exact(result[is_kept], expected[is_kept])
    assert dtype is BF16 or (result[~is_kept] == -np.inf).all()


def test_key_scales_may_be_a_column(device):
    q, k, scales, weights, expected = indexer_problem()
    ranges = np.zeros(4, np.int32), np.full(4, 128, np.int32)

    def logits(q, k, scales, *rest):
        return dg.fp8_mqa_logits(q, (k, scales), *rest)

    assert_exact(device(logits, q, k, scales.reshape(128, 1), weights, *ranges), expected)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize(
    ("lens", "by_token"), [([100, 0, 5, 64], [100, 0, 5, 64]), ([65, 0], [64, 65, 0, 0])]
)
def test_a_sequences_length_is_that_of_its_last_token(device, lens, by_token, dtype):
    q, k, scales, weights, expected = indexer_problem()
    pages = np.hstack([x.view(np.uint8).reshape(2, -1) for x in (k, scales)])
    cache, table = pages.reshape(2, 64, 1, 36), np.int32([[0, 1]] * len(lens))

    def logits(q, *inputs):
        metadata = dg.get_paged_mqa_logits_metadata(inputs[2], 64, dg.get_num_sms())
        is_clean = dtype is np.float32
        return dg.fp8_fp4_paged_mqa_logits((q, None), *inputs, metadata, 128, is_clean, dtype)

    queries = q.reshape(len(lens), -1, 4, 32)
    result = device(logits, queries, cache, weights, np.int32(lens), table)
    is_kept = np.arange(128) < np.reshape(by_token, (4, 1))
    assert_exact(result[is_kept], expected[is_kept])
    assert dtype is BF16 or (result[~is_kept] == -np.inf).all()
    with pytest.raises(g.ArgumentError, match=r"`context_lens` must have shape \[\d\], not \[3\]"):
        device(logits, queries, cache, weights, np.int32([1, 2, 3]), table)


@pytest.mark.parametrize("is_fp8", [True, False])
def test_the_groups_may_be_called_m_indices(device, is_fp8):
    (operands, products), d = experts(512, 3, 64, 128, is_fp8), unwritten((512, 64), BF16)
    function, ids = dg.m_grouped_bf16_gemm_nt_contiguous, np.full(512, 2, np.int32)
    function = paired(dg.m_grouped_fp8_gemm_nt_contiguous) if is_fp8 else function
    device(function, *operands, d, m_indices=ids)
    assert_exact(d, products[2])
    with pytest.raises(g.ArgumentError, match="another name for `grouped_layout`"):
        device(function, *operands, d, m_indices=ids, grouped_layout=ids)


def test_the_groups_along_k_may_be_called_ks(device):
    (a, b), d = draw((384, 64), (384, 64)), unwritten((1, 64, 64))
    device(dg.k_grouped_bf16_gemm_tn_contiguous, a, b, d, ks=[384], ks_tensor=np.int32([384]))
    assert_exact(d[0], wide(a).T @ wide(b))


def served_products():
    """For each FP8 product: a call on `(a, a_scale, b, b_scale, d)`, and its shapes at M rows."""

    def grouped(a, sa, b, sb, d, ids):
        dg.m_grouped_fp8_gemm_nt_contiguous((a, sa), (b, sb), d, ids)

    def masked(a, sa, b, sb, d, counts):
        dg.m_grouped_fp8_gemm_nt_masked((a, sa), (b, sb), d, counts, 100)

    def adding(recipe):
        return lambda a, sa, b, sb, d: dg.fp8_gemm_nt((a, sa), (b, sb), d, d, recipe)

    def dense(m):
        return (*Problem.draw(m, 64, 384), np.ones((m, 64), BF16))

    def gradient(m):
        x, y = Problem.draw(m, 1, 384), Problem.draw(64, 1, 384)
        return x.a, x.a_scale, y.a, y.a_scale, np.ones((m, 64), np.float32)

    def contiguous(m):
        return (*experts(m, 2, 64, 384, True)[0], np.ones((m, 64), BF16), np.ones(m, np.int32))

    def by_counts(m):
        a, sa, b, sb, d, _ = contiguous(m)
        return *(np.stack([x] * 2) for x in (a, sa)), b, sb, np.stack([d] * 2), np.int32([m, 3])

    def heads(m):
        a, sa, b, sb, d, _ = contiguous(m)
        return *(np.stack([x] * 2, 1) for x in (a, sa)), b, sb, np.stack([d] * 2, 1)

    def skipping(*operands):
        paired(dg.fp8_gemm_nt_skip_head_mid)(*operands, (32, 0, 32))

    return {
        "dense": (paired(dg.fp8_gemm_nt), dense),
        "adding": (adding(None), dense),
        "gradient": (adding((1, 1, 128)), gradient),
        "contiguous": (grouped, contiguous),
        "masked": (masked, by_counts),
        "einsum": (paired(lambda *rest: dg.fp8_einsum("bhr,hdr->bhd", *rest)), heads),
        "skip_head_mid": (skipping, dense),
    }


@pytest.mark.parametrize("name", served_products())
def test_a_warm_up_covers_column_major_scales(device, name, monkeypatch):
    product, operands = served_products()[name]

    def serve(a, a_scale, b, b_scale, *rest):
        if name == "einsum":
            a_scale = dg.get_mn_major_tma_aligned_tensor(a_scale.swapaxes(0, 1)).swapaxes(0, 1)
        else:
            a_scale = dg.get_mn_major_tma_aligned_tensor(a_scale)
        if name == "gradient":
            b_scale = dg.get_mn_major_tma_aligned_tensor(b_scale)
        product(a, a_scale, b, b_scale, *rest)

    warm, served = operands(133), operands(133)
    dg.set_compile_mode(1)
    try:
        device(product, *warm)
    finally:
        dg.set_compile_mode(0)
    forbid_compiling(monkeypatch)
    device(serve, *served)
    assert_exact(warm[4], wide(served[4]))
    if name in ("contiguous", "masked"):
        # The count of rows, and so the scales' pitch, is not compiled in.
        device(serve, *operands(140))


def test_empty_problems(device):
    a, b, d = draw((0, 64), (2, 64, 64), (0, 64))
    device(dg.m_grouped_bf16_gemm_nt_contiguous, a, b, d, np.int32([0, 0]), use_psum_layout=True)
    result = unwritten((64, 64))
    device(dg.bf16_gemm_tn, a, a, result)
    assert (result == 0).all()


def test_groups_start_at_the_alignment_that_was_set(device):
    (operands, products), d = experts(400, 2, 264, 80, False), unwritten((400, 264), BF16)
    dg.set_mk_alignment_for_contiguous_layout(96)
    try:
        function = dg.m_grouped_bf16_gemm_nt_contiguous
        device(function, *operands, d, np.int32([150, 400]), use_psum_layout=True)
    finally:
        dg.set_mk_alignment_for_contiguous_layout(128)
    assert_exact(d, np.vstack([products[0, :150], np.zeros((42, 264)), products[1, 192:]]))


@pytest.mark.parametrize("cap", [None, 28 * 1024])
def test_the_largest_and_smallest_tiles(device, cap):
    (a, b), d = draw((80, 136), (80, 264)), unwritten((136, 264))
    with g.Target(max_shared_memory=cap):
        device(dg.bf16_gemm_tn, a, b, d)
    assert_exact(d, wide(a).T @ wide(b))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": np.ones((5, 256), E4M3)}, "`a` must be a pair"),
        ({"b": (np.ones((64, 128), E4M3), np.ones((1, 1), np.float32))}, "`b`"),
        ({"d": None}, "`d` must be a tensor"),
        ({"c": np.ones((5, 64), np.float32)}, "`c` must have dtype bf16"),
        ({"c": np.ones((1, 64), BF16)}, r"`c` must have shape \[5, 64\]"),
        ({"recipe": (1, 128)}, "either `recipe`"),
        ({"recipe": (1, 128, 128), "recipe_a": (1, 128)}, "either `recipe`"),
    ],
)
def test_a_refused_product_writes_nothing(change, message):
    (a, a_scale, b, b_scale), d = Problem.draw(5, 64, 256), unwritten((5, 64), BF16)
    arguments = {"a": (a, a_scale), "b": (b, b_scale), "d": d, "c": np.ones_like(d)}
    with pytest.raises(g.ArgumentError, match=message):
        on_emulator(dg.fp8_gemm_nt, **arguments | change)
    assert np.isnan(wide(d)).all()


def test_groups_must_match_their_tensors():
    (a, b), d = draw((128, 64), (2, 64, 64)), unwritten((2, 64, 64))
    with pytest.raises(g.ArgumentError, match=r"`a` must have shape \[256, 64\]"):
        on_emulator(dg.k_grouped_bf16_gemm_tn_contiguous, a, a, d, [128, 128], np.int32([128, 128]))
    with pytest.raises(g.ArgumentError, match=r"`grouped_layout` must have shape \[128\]"):
        on_emulator(dg.m_grouped_bf16_gemm_nt_contiguous, a, b, a, np.int32([64, 128]))


def test_the_manual():
    run_page("deep-gemm.md", "python")
