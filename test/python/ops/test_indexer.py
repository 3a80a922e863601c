"""`indexer_logits` and `paged_indexer_logits`, element by element on both devices."""

import numpy as np
import pytest
from dsl_support import (
    BF16,
    E4M3,
    assert_exact,
    assert_only_writes,
    embedded,
    on_emulator,
    slow_loads,
    unwritten,
)
from indexer_support import Contiguous, Paged
from test_examples import run_page

import gemmc as g
from gemmc.ops import indexer_logits, paged_indexer_logits, paged_indexer_shares
from gemmc.ops._indexer import indexer

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
CAP = 28 * 1024


@pytest.mark.parametrize(
    ("heads", "depth"), [(1, 32), (5, 32), (32, 64), (33, 128), (64, 128), (127, 32), (128, 128)]
)
def test_heads_and_depths(device, heads, depth):
    problem = Contiguous.draw(19, 203, heads, depth)
    assert_exact(device(indexer_logits, *problem), problem.logits())


@pytest.mark.parametrize(
    ("tokens", "keys"), [(0, 70), (3, 0), (1, 1), (16, 64), (133, 65), (1100, 9), (2, 17000)]
)
def test_ragged_sizes(device, tokens, keys):
    problem = Contiguous.draw(tokens, keys)
    assert_exact(device(indexer_logits, *problem), problem.logits())


def test_packed_causal_prompts(device):
    problem = Contiguous.draw(300, 300)
    problem.starts = np.repeat(np.int32([0, 7, 200]), [7, 193, 100])
    problem.ends = np.arange(1, 301, dtype=np.int32)
    assert_exact(device(indexer_logits, *problem), problem.logits())


def test_ranges_are_cut_to_the_keys(device):
    problem = Contiguous.draw(8, 100)
    problem.starts = np.int32([-5, INT_MIN, 90, 100, INT_MAX, 70, INT_MIN, INT_MAX])
    problem.ends = np.int32([9, INT_MAX, 500, 200, INT_MAX, 3, -1, INT_MIN])
    assert_exact(device(indexer_logits, *problem), problem.logits())


def test_every_range_empty(device):
    problem = Contiguous.draw(40, 100)
    problem.ends = problem.starts.copy()
    assert (device(indexer_logits, *problem) == -np.inf).all()


@pytest.mark.parametrize("fill", [True, False])
def test_only_the_view_is_written_and_only_the_ranges_without_fill(device, fill):
    problem = Contiguous.draw(21, 150)
    out = embedded(np.full((21, 150), 7, np.float32), before=1, after=2)
    with assert_only_writes(out):
        device(indexer_logits, *problem, fill=fill, out=out)
    assert_exact(out, problem.logits(-np.inf if fill else 7))


@pytest.mark.parametrize(("dtype", "keys"), [(np.float32, 152), (BF16, 151)])
def test_mask_is_added_inside_the_ranges(device, dtype, keys):
    problem = Contiguous.draw(21, keys)
    mask = np.random.default_rng(0).choice([0, 0.5, -3, -np.inf], (21, keys)).astype(dtype)
    expected = problem.logits() + mask.astype(np.float64)
    mask[problem.logits() == -np.inf] = np.nan
    assert_exact(device(indexer_logits, *problem, mask=mask), expected)


def test_garbage_reaches_no_other_token_or_key(device):
    problem = Contiguous.draw(20, 200)
    problem.starts[:], problem.ends[:] = np.tile([[3, 101], [90, 197]], 10)
    problem.ends[::3] = 0
    expected = problem.logits()
    for unused in (slice(0, 3), slice(90, 101), slice(197, 200)):
        problem.k[unused], problem.k_scale[unused] = np.nan, np.inf
    problem.q[::3], problem.weights[::3] = np.nan, 3e38
    assert_exact(device(indexer_logits, *problem), expected)


def test_nan_in_a_used_key_is_not_hidden(device):
    problem = Contiguous.draw(4, 100)
    problem.starts[:], problem.ends[:], problem.k[17, 3] = 0, 100, np.nan
    assert np.isnan(problem.logits()[:, 17]).all()
    assert_exact(device(indexer_logits, *problem), problem.logits())


@slow_loads
def test_strided_views_among_garbage(device):
    problem = Contiguous.draw(21, 150)
    q = embedded(problem.q.reshape(21, -1), before=3, after=32).reshape(21, 5, 32)
    k, weights = embedded(problem.k, before=1), embedded(problem.weights.astype(BF16), order="F")
    k_scale = embedded(problem.k_scale[:, None], after=2)[:, 0]
    ranges = np.stack([problem.starts, problem.ends], axis=1)
    out = unwritten((150, 21)).T
    device(indexer_logits, q, k, k_scale, weights, *ranges.T, out=out)
    assert_exact(out, problem.logits())


@pytest.mark.parametrize("num_sms", [1, 5])
def test_a_limit_on_sms(device, num_sms):
    problem, paged = Contiguous.draw(50, 300), Paged.draw([700, 0, 65])
    assert_exact(device(indexer_logits, *problem, num_sms=num_sms), problem.logits())
    assert_exact(device(paged_indexer_logits, *paged, num_sms=num_sms), paged.logits())


@pytest.mark.parametrize(("heads", "cap"), [(64, CAP), (128, CAP), (99, CAP), (20, 11 * 1024)])
def test_a_cap_on_shared_memory(device, heads, cap):
    problem, paged = Contiguous.draw(3, 140, heads, 128), Paged.draw([140, 7], 2, heads, 128)
    with g.Target(max_shared_memory=cap):
        assert_exact(device(indexer_logits, *problem), problem.logits())
        assert_exact(device(paged_indexer_logits, *paged), paged.logits())


def schedules_of(op, problem, monkeypatch):
    """The tiling and the schedule of each kernel of logits that a call asks for."""
    asked, prepare = [], g.ops._indexer.prepare

    def record(kernel, call, arguments, constants, num_sms, schedule=None):
        if "TILING" in constants:
            asked.append((constants["TILING"], schedule))
        return prepare(kernel, call, arguments, constants, num_sms, schedule=schedule)

    monkeypatch.setattr(g.ops._indexer, "prepare", record)
    # A target of its own, so that no earlier plan is used.
    with g.Target("h100"):
        on_emulator(op, *problem)
    return asked


@pytest.mark.parametrize(
    ("queries", "fastest", "ctas"),
    [(None, (2, 4, 64, 1), 1), (1, (1, 1, 64, 1), 5), (2, (1, 2, 64, 1), 3), (4, (1, 4, 64, 2), 2)],
)
def test_the_compiler_picks_the_tilings_that_measured_fastest(queries, fastest, ctas, monkeypatch):
    op, problem = indexer_logits, Contiguous.draw(9, 70, 64, 128)
    if queries:
        op, problem = paged_indexer_logits, Paged.draw([70, 3], queries, 64, 128)
    ((tiling, schedule),) = schedules_of(op, problem, monkeypatch)
    assert (tiling, schedule.ctas_per_sm) == (fastest, ctas)


def test_32_heads_get_one_warpgroup_with_the_widest_tile(monkeypatch):
    problem = Contiguous.draw(9, 70, 32, 128)
    ((tiling, schedule),) = schedules_of(indexer_logits, problem, monkeypatch)
    assert (tiling, schedule.ctas_per_sm, schedule.stages) == ((1, 8, 32, 2), 2, 4)


@pytest.mark.parametrize("cap", [CAP, 2**20])
def test_new_sizes_and_alignments_compile_nothing(cap, monkeypatch):
    with g.Target(max_shared_memory=cap):
        on_emulator(paged_indexer_logits, *Paged.draw([256, 3], 1, 64, 128))
        monkeypatch.setattr(g.compiler, "compile_for", lambda *_: pytest.fail("it compiled"))
        for lengths in ([70, 3, 9], [130, 600]):
            problem = Paged.draw(lengths, 1, 64, 128)
            result = on_emulator(paged_indexer_logits, *problem, max_context_len=67)
            assert_exact(result, problem.logits()[:, :67])


@pytest.mark.parametrize("first", range(4))
def test_every_transfer_of_every_operand(device, first):
    kinds = np.roll(["tma", "cp_async", "staged", "direct"], first).tolist()
    transfers = dict(zip(("q", "k", "k_scale", "weights"), kinds, strict=True))
    schedule = g.Schedule(warpgroups=2, unroll=1, transfers=transfers)
    problem, out = Contiguous.draw(19, 300, 16, 64), np.zeros((19, 300), np.float32)
    cuts, tiling = np.int32([[0, 1], [0, 2]]), indexer.Tiling(2, 4, 16)
    device(indexer.logits, *problem, None, out, cuts, TILING=tiling, schedule=schedule)
    assert_exact(out, problem.logits(0))


def test_a_mask_under_the_cap(device):
    problem, mask = Contiguous.draw(5, 140, 40, 128), np.ones((5, 140), np.float32)
    with g.Target(max_shared_memory=CAP):
        assert_exact(device(indexer_logits, *problem, mask=mask), problem.logits() + 1)


def test_a_cap_that_nothing_fits_is_refused():
    out = unwritten((3, 70))
    with g.Target(max_shared_memory=4096), pytest.raises(g.CompileError, match="shared memory"):
        on_emulator(indexer_logits, *Contiguous.draw(3, 70, 5, 128), out=out)
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("queries", "heads", "depth"),
    [(1, 64, 128), (2, 64, 128), (3, 1, 64), (4, 33, 32), (5, 128, 32), (7, 9, 128), (8, 64, 64)],
)
def test_paged_queries_heads_and_depths(device, queries, heads, depth):
    problem = Paged.draw([130, 0, 64, 1], queries, heads, depth)
    assert_exact(device(paged_indexer_logits, *problem), problem.logits())


@pytest.mark.parametrize("page", [1, 7, 16, 100, 192, 256])
def test_page_sizes(device, page):
    problem = Paged.draw([530, 0, page, page + 1], page=page)
    assert_exact(device(paged_indexer_logits, *problem), problem.logits())


@pytest.mark.parametrize("lengths", [[], [0], [0] * 70, [9000, *[3] * 80]], ids=len)
def test_empty_and_uneven_contexts(device, lengths):
    problem = Paged.draw(lengths)
    assert_exact(device(paged_indexer_logits, *problem), problem.logits())


def test_a_batch_of_4096(device):
    problem = Paged.draw([70 if b % 273 == 0 else b % 50 == 0 for b in range(4096)])
    out = np.zeros((4096, 192), np.float32)
    device(paged_indexer_logits, *problem, out=out, fill=False)
    assert_exact(out, problem.logits(0))


@pytest.mark.parametrize("page", [16, 64])
def test_a_page_outside_the_cache_gives_zeros(device, page):
    problem = Paged.draw([5 * page], page=page)
    problem.block_table[0, :4] = -1, len(problem.k), INT_MAX, INT_MIN
    result = device(paged_indexer_logits, *problem)
    assert (result[0, : 4 * page] == 0).all()
    assert_exact(result, problem.logits())


@pytest.mark.parametrize("columns", [0, 100, 128, 300])
def test_contexts_are_cut_to_the_table_and_the_result(device, columns):
    problem = Paged.draw([128] * 4)
    problem.block_table = problem.block_table[:, :2]
    problem.context_lens[:, 0] = 129, INT_MAX, -1, INT_MIN
    expected = np.pad(problem.logits(), [(0, 0), (0, 200)], constant_values=-np.inf)
    result = device(paged_indexer_logits, *problem, max_context_len=columns)
    assert_exact(result, expected[:, :columns])


def test_an_empty_cache_or_table(device):
    problem = Paged.draw([70, 0])
    problem.k, problem.k_scale = problem.k[:0], problem.k_scale[:0]
    assert_exact(device(paged_indexer_logits, *problem), problem.logits())
    problem.block_table = problem.block_table[:, :0]
    assert (device(paged_indexer_logits, *problem, max_context_len=5) == -np.inf).all()


def test_pages_apart_from_each_other(device):
    problem = Paged.draw([200, 70])
    q, cache, *rest = problem
    layers = np.stack([np.full_like(cache, 0xFF), cache], axis=1)
    assert_exact(device(paged_indexer_logits, q, layers[:, 1], *rest), problem.logits())


@pytest.mark.parametrize("lengths", [[], [700, 0, 65]], ids=len)
def test_shares_made_beforehand(device, lengths):
    problem = Paged.draw(lengths)
    shares = device(paged_indexer_shares, problem.context_lens, heads=5).astype(np.int32)
    assert_exact(device(paged_indexer_logits, *problem, shares=shares), problem.logits())


@pytest.mark.parametrize("count", [0, 1, 4, 30])
def test_any_shares_give_the_right_values(device, count):
    problem = Paged.draw([400, 0, 65, 200])
    values = np.int32([INT_MIN, -1, 0, 1, 2, 3, 4, 5, INT_MAX])
    shares = np.random.default_rng(count).choice(values, (2, count))
    assert_exact(device(paged_indexer_logits, *problem, shares=shares), problem.logits())


@pytest.mark.parametrize("seed", range(10))
def test_random_problems(device, seed):
    rng = np.random.default_rng(seed)
    heads, depth = int(rng.integers(1, 129)), int(rng.choice([32, 64, 128]))
    if seed % 2:
        page = int(rng.choice([64, 128, rng.integers(1, 257)]))
        lengths = rng.integers(0, 300, rng.integers(1, 6))
        problem = Paged.draw(lengths, int(rng.integers(1, 9)), heads, depth, page, seed=seed)
    else:
        problem = Contiguous.draw(*map(int, rng.integers(1, [30, 300])), heads, depth, seed=seed)
    op = paged_indexer_logits if seed % 2 else indexer_logits
    with g.Target(max_shared_memory=int(rng.choice([CAP, 2**20, rng.integers(CAP, 120_000)]))):
        assert_exact(device(op, *problem), problem.logits())


@pytest.mark.parametrize("seed", range(6))
def test_shares_are_equal_however_uneven_the_contexts(device, seed):
    rng = np.random.default_rng(seed)
    batch, shares = int(rng.choice([1, 63, 65, 700])), int(rng.choice([1, 132, 600]))
    lengths = (rng.pareto(1, (batch, 1)) * 500).clip(0, 10**6).astype(np.int32)
    cuts = unwritten((2, shares), np.int32)
    device(indexer.balance, None, None, lengths, 10**6, cuts, GROUP=1, SETUP=0)
    firsts = np.cumsum([0, *-(-lengths[:, 0] // indexer.KEYS)])
    places = np.minimum(firsts[cuts[0]] + cuts[1], firsts[-1])
    most = -(-firsts[-1] // shares)
    assert_exact(places, np.minimum(np.arange(shares) * most, firsts[-1]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": [1]}, "`q` must be a tensor"),
        ({"q": np.zeros((3, 32), E4M3)}, "`q` must have 3 dimensions"),
        ({"q": np.zeros((3, 5, 32), BF16)}, "`q` must have dtype e4m3"),
        ({"k": np.zeros((70, 64), E4M3)}, "`k` must have shape"),
        ({"k_scale": None}, "`k_scale` must be a tensor"),
        ({"ends": np.zeros(3, np.int64)}, "`ends` must have dtype i32"),
        ({"mask": np.zeros((3, 69), np.float32)}, "`mask` must have shape"),
        ({"out": np.zeros((3, 70), np.float16)}, "`out` must have dtype f32"),
        ({"fill": "no"}, "`fill` must be True or False"),
        ({"num_sms": 0}, "`num_sms`"),
        (vars(Contiguous.draw(3, 70, heads=129)), "1 to 128 heads, not 129"),
        (vars(Contiguous.draw(3, 70, heads=0)), "1 to 128 heads, not 0"),
        (vars(Contiguous.draw(3, 70, depth=96)), "32, 64 or 128 elements, not 96"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(g.ArgumentError, match=message):
        on_emulator(indexer_logits, **{**vars(Contiguous.draw(3, 70)), **changes})


def paged_arguments(*arguments, **keywords):
    names = "q", "cache", "weights", "context_lens", "block_table"
    return dict(zip(names, Paged.draw([70, 3], *arguments, **keywords), strict=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache": np.zeros((4, 64, 1, 36), np.int8)}, "`cache` must have dtype uint8"),
        ({"cache": np.zeros((4, 64, 1, 32), np.uint8)}, r"`cache` must have shape .* = 36\]"),
        ({"cache": np.zeros((4, 257, 1, 36), np.uint8)}, "1 to 256"),
        ({"cache": np.zeros((4, 64, 1, 40), np.uint8)[..., :36]}, "must be contiguous"),
        ({"cache": np.zeros(37, np.uint8)[1:].reshape(1, 1, 1, 36)}, "multiple of 4 bytes"),
        ({"context_lens": np.zeros(2, np.int32)}, "`context_lens` must have shape"),
        ({"block_table": np.zeros((3, 2), np.int32)}, "`block_table` must have shape"),
        ({"max_context_len": -1}, "`max_context_len`"),
        ({"max_context_len": 8, "out": unwritten((2, 9))}, "`out` has 9 columns"),
        ({"shares": np.zeros(2, np.int32)}, "`shares` must come from"),
        (paged_arguments(9), "1 to 8 tokens a sequence, not 9"),
    ],
)
def test_bad_paged_arguments_are_named(changes, message):
    with pytest.raises(g.ArgumentError, match=message):
        on_emulator(paged_indexer_logits, **{**paged_arguments(), **changes})


def test_pytorch_tensors_on_the_emulator():
    torch = pytest.importorskip("torch")
    problem = Paged.draw([70, 3])
    q, *rest = problem
    tensors = torch.from_numpy(q.view(np.uint8)).view(torch.float8_e4m3fn), *map(torch.tensor, rest)
    assert_exact(on_emulator(paged_indexer_logits, *tensors).numpy(), problem.logits())


def test_the_manual():
    run_page("indexer.md", "python")


@pytest.mark.parametrize(("kind", "shape"), [("mqa", (9, 70)), ("paged", (2, 2, 70))])
def test_the_benchmark_checks_what_it_times(monkeypatch, kind, shape):
    pytest.importorskip("torch")
    from gemmc.bench import _data, _work
    from gemmc.jit.autotune import _timing

    monkeypatch.setattr(_timing, "ROTATED_BYTES", 1)
    work = _work.load_kind(kind).workload(shape, ["gemmc"], _data.Pool("cpu"))
    ours = work.contenders["gemmc"]
    on_emulator(ours.variants["default"], 0)
    assert _data.relative_error(ours.result(), ours.expected()) < 1e-5
    work.output[0, 0] = np.nan
    assert np.isnan(_data.relative_error(ours.result(), ours.expected()))


def test_the_benchmark_checks_the_top_keys(monkeypatch):
    pytest.importorskip("torch")
    from gemmc.bench import _data, _mqa_top_k
    from gemmc.jit.autotune import _timing

    monkeypatch.setattr(_timing, "ROTATED_BYTES", 1)
    monkeypatch.setattr(_mqa_top_k, "TOP", 64)
    ours = _mqa_top_k.workload((9, 70), ["gemmc"], _data.Pool("cpu")).contenders["gemmc"]
    on_emulator(ours.variants["default"], 0)
    assert _data.relative_error(ours.result(), ours.expected()) < 1e-5
    # Reading the result forgets it, so that a call which wrote nothing would fail.
    assert _data.relative_error(ours.result(), ours.expected()) == 1
