"""What engines count on in the drop-in: invariant rows, single launches and no late compiling."""

import json

import numpy as np
import pytest
from dsl_support import BF16, E4M3, Problem, assert_exact, embedded, on_emulator, unwritten
from runtime_support import run_python
from test_deep_gemm import experts, forbid_compiling, paired

import gemmc as g
from gemmc import deep_gemm as dg
from gemmc.integrations.deep_gemm._settings import settings
from gemmc.ops import _indexer

contiguous = paired(dg.m_grouped_fp8_gemm_nt_contiguous)


def inexact(m, n, k):
    """Operands whose sums round, so that their order shows."""
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(rows, k)).astype(E4M3) for rows in (m, n))
    a_scale, b_scale = (rng.uniform(0.5, 2, (rows, k // 128)).astype("f") for rows in (m, 1))
    return a, a_scale, b, b_scale


def dense(a, a_scale, b, b_scale, d):
    dg.fp8_gemm_nt((a, a_scale), (b, b_scale), d)


def masked(a, a_scale, b, b_scale, d, counts):
    operands = (a[None], a_scale[None]), (b[None], b_scale[None])
    dg.m_grouped_fp8_gemm_nt_masked(*operands, d[None], counts, len(a))


@pytest.mark.parametrize("product", [dense, masked])
def test_rows_do_not_depend_on_m(device, product):
    a, a_scale, *weights = inexact(70, 64, 4096)

    def first_row(m):
        d, counts = unwritten((m, 64)), [np.int32([m])] if product is masked else []
        device(product, a[:m], a_scale[:m], *weights, d, *counts)
        return d[0]

    assert dg.get_deterministic_algorithms()
    row = first_row(1)
    assert_exact(first_row(70), row)
    dg.use_deterministic_algorithms(False)
    try:
        # K is then split, which rounds differently.
        assert (first_row(1) != row).any()
    finally:
        dg.use_deterministic_algorithms(True)


def test_the_environment_may_opt_out(monkeypatch):
    monkeypatch.setenv("GEMMC_DEEP_GEMM_DETERMINISTIC", "0")
    code = "from gemmc import deep_gemm; print(deep_gemm.get_deterministic_algorithms())"
    assert run_python(code).communicate()[0] == "False\n"


@pytest.mark.parametrize("layout", ["ids", "ends"])
def test_contiguous_groups_take_one_launch(layout, monkeypatch):
    operands, d = experts(256, 2, 64, 128, True)[0], unwritten((256, 64), BF16)
    groups = (
        np.repeat(np.int32([0, -1, 1]), [5, 123, 128]) if layout == "ids" else np.int32([5, 256])
    )
    kernels, load = [], g.runtime.load
    monkeypatch.setattr(g.runtime, "load", lambda bundle: kernels.append(bundle) or load(bundle))
    # A target of its own, so that nothing that an earlier test loaded is used.
    with g.Target(max_shared_memory=200_000):
        on_emulator(contiguous, *operands, d, groups, use_psum_layout=layout == "ends")
    assert [len(json.loads(kernel.plan)["launches"]) for kernel in kernels] == [1]
    assert not np.isnan(d.astype("f")).any()


@pytest.mark.parametrize(("queries", "heads"), [(1, 4), (8, 128)])
def test_paged_logits_take_their_shares_from_the_metadata(device, queries, heads, monkeypatch):
    """With 8 tokens of 128 heads, each sequence's keys are read for two groups of tokens."""
    rng = np.random.default_rng(0)
    lens = np.int32([[640], [0], [70], [3]]).repeat(queries, 1)
    q, k = (rng.integers(-2, 3, s).astype(E4M3) for s in ((4, queries, heads, 32), (640, 32)))
    weights = rng.integers(-2, 3, (4 * queries, heads)).astype("f")
    parts = k.view("u1").reshape(10, -1), np.ones((10, 64), "f").view("u1")
    cache, table = np.hstack(parts).reshape(10, 64, 1, 36), np.int32([range(10)] * 4)
    dots = np.maximum(q.astype("f").reshape(-1, heads, 32) @ k.astype("f").T, 0)
    is_kept = np.arange(640) < lens.reshape(-1, 1)
    expected = np.where(is_kept, np.einsum("th,ths->ts", weights, dots), -np.inf)

    metadata = device(dg.get_paged_mqa_logits_metadata, lens, 64, 3)
    # The first sequence is nearly half of the work, so the second share starts inside it.
    assert metadata[1, 0] == 0 and 0 < metadata[1, 1] < 10 and metadata[2, 0] > 0
    monkeypatch.setattr(_indexer, "_prepare_balance", lambda *_: pytest.fail("it shared again"))
    # Metadata of other lengths only costs speed.
    for each in (metadata, np.int32([[0, 0], [3, 9], [-1, 4], [0, 0]])):
        operands = q, cache, weights, lens, table, each
        assert_exact(device(dg.fp8_paged_mqa_logits, *operands, 640, True), expected)


@pytest.mark.parametrize(
    ("groups", "counts"),
    [
        ([-1, 2, -1, 0, 1, -1, 3, -1], [3, 1, 20, 120, 7, 110, 9, 31]),
        # Aligned groups follow padding that hides another group, and padding that does not.
        ([0, -1, 1, -1, 2, -1, 3], [9, 50, 5, 64, 70, 58, 45]),
    ],
)
def test_groups_need_not_keep_to_the_alignment(device, groups, counts):
    ids = np.repeat(np.int32(groups), counts)
    (operands, products), d = experts(len(ids), 4, 64, 128, True), unwritten((len(ids), 64), BF16)
    operands[0][ids < 0] = np.nan
    device(contiguous, *operands, d, ids)
    assert_exact(d, np.where(ids[:, None] < 0, 0, products[ids, np.arange(len(ids))]))


def test_rows_amid_another_groups_are_never_given_its_weights(device):
    ids = np.repeat(np.int32([0, 1, 0]), [3, 2, 123])
    (operands, products), d = experts(128, 2, 64, 128, True), unwritten((128, 64), BF16)
    device(contiguous, *operands, d, ids)
    assert_exact(d, np.where(ids[:, None] == 0, products[0], np.nan))


def test_ends_may_have_any_alignment(device):
    (operands, products), d = experts(100, 4, 64, 128, True), unwritten((100, 64), BF16)
    dg.set_mk_alignment_for_contiguous_layout(3)
    try:
        device(contiguous, *operands, d, np.int32([4, 6, 70, 74]), use_psum_layout=True)
    finally:
        dg.set_mk_alignment_for_contiguous_layout(128)
    ids = np.repeat([0, -1, 2, -1, 3, -1], [4, 2, 64, 2, 2, 26])
    expected = np.where(ids[:, None] < 0, 0, products[ids, np.arange(100)])
    expected[75:] = np.nan
    assert_exact(d, expected)


@pytest.mark.parametrize("kind", ["dense", "contiguous"])
def test_nothing_compiles_after_a_sweep_with_row_major_scales(device, kind, monkeypatch):
    """vLLM warms up so, outside compile mode, and serves with columns that are padded or not."""

    def run(m, lay_out):
        a, a_scale, b, b_scale = problem = Problem.draw(m, 8, 256)
        d = unwritten((m, 8), BF16)
        if kind == "dense":
            device(dense, a, lay_out(a_scale), b, b_scale, d)
        else:
            device(contiguous, a, lay_out(a_scale), b[None], b_scale[None], d, np.zeros(m, "i"))
        assert_exact(d, problem.product())

    for m in (1, 2, 4, 8):
        run(m, np.ascontiguousarray)
    forbid_compiling(monkeypatch)
    for m in (1, 3, 66, 129, 1025):
        run(m, np.asfortranarray)
        run(m, lambda scales: embedded(scales, after=-len(scales) % 4, order="F"))


def test_nothing_compiles_after_a_sweep_of_expected_m(device, monkeypatch):
    # With one SM, the best height follows the rows even in so small a problem.
    monkeypatch.setattr(settings, "num_sms", 1)
    problem = Problem.draw(200, 8, 256)
    operands = [operand[None] for operand in problem]

    def run(expected_m):
        d = unwritten((1, 200, 8), BF16)
        device(paired(dg.m_grouped_fp8_gemm_nt_masked), *operands, d, np.int32([200]), expected_m)
        assert_exact(d[0], problem.product())

    for expected_m in (1, 2, 3, 4):
        run(expected_m)
    forbid_compiling(monkeypatch)
    for expected_m in (20, 70, 200):
        run(expected_m)
