"""The cost model's choices for the dense kernel."""

import numpy as np
import pytest
from dense_kernel import dense
from dsl_support import Problem, assert_exact
from gemmc.ops._dense.edges import columns_inside, inside

import gemmc as g
from gemmc.ops._dense import _selection

H100 = {
    "sms": 132,
    "shared_memory": 232448,
    "constant_weights": False,
    "batch_invariant": False,
}
WEIGHTS = [(7168, 2048), (512, 7168), (28672, 4096), (1000, 1168), (8, 16)]
MS = [*range(1, 300, 7), *range(300, 9000, 211), 10**6]


def first(m, n, k, **options):
    return next(_selection.rank(m, n, k, **H100 | options))


@pytest.mark.parametrize(("n", "k"), WEIGHTS)
def test_a_short_list_covers_every_m(n, k):
    cover = _selection.cover(n, k, **H100)
    assert {first(m, n, k) for m in MS} <= set(cover)
    assert len(cover) <= 12


def test_few_rows_swap_and_narrow_weights_split():
    assert first(1, 7168, 2048).schedule.swap
    assert first(16, 512, 7168).schedule.split_k >= 4
    assert first(4096, 7168, 2048).schedule.split_k == 1


def test_the_tile_width_fills_the_last_wave():
    # 128 x 256 tiles would take three waves here, the last of them a fifth full.
    assert first(4096, 2112, 7168).bn == 192
    assert first(512, 7168, 16384).bn == 224


def test_few_rows_are_left_empty():
    assert first(16, 2112, 7168).bm == 16


def test_the_example_has_the_large_tiles():
    choice = first(4096, 7168, 2048)
    assert (choice.bm, choice.bn, choice.schedule.cluster) == (128, 256, (2, 1))


@pytest.mark.parametrize(("n", "k"), WEIGHTS)
def test_batch_invariance_never_splits(n, k):
    assert {first(m, n, k, batch_invariant=True).schedule.split_k for m in MS} == {1}


@pytest.mark.parametrize("sms", [1, 2, 3, 7])
def test_a_cluster_keeps_within_the_sms(sms):
    for choice in _selection.cover(512, 7168, **H100 | {"sms": sms}):
        rows, columns = choice.schedule.cluster
        assert rows * columns * choice.schedule.split_k <= sms


@pytest.mark.parametrize("cap", [64 << 10, 128 << 10])
def test_choices_fit_a_cap_on_shared_memory(cap):
    tensors = g.e4m3[256, 1024], g.f32[256, 8], g.e4m3[512, 1024], g.f32[4, 8], None
    for choice in _selection.cover(512, 1024, **H100 | {"shared_memory": cap}):
        with g.Target(max_shared_memory=cap):
            compiled = dense.compile(
                *tensors, g.bf16[256, 512], BM=choice.bm, BN=choice.bn, schedule=choice.schedule
            )
        assert compiled.plan["launches"][0]["shared_memory"] <= cap


@pytest.mark.parametrize(
    ("rows", "starts"), [(256, [0, 128]), (257, [0, 128, 136]), (100, [0]), (130, [0, 8])]
)
def test_the_last_tile_is_moved_back_inside(rows, starts):
    @g.kernel
    def record(rows: g.i32, out: g.i32[3]):
        for m in g.work(g.blocks(rows, 128)):
            out[m.index] = inside(m, rows).start

    out = np.full(3, -1, np.int32)
    with g.emulate():
        record(rows, out)
    assert out[out >= 0].tolist() == starts


@pytest.mark.parametrize(
    ("columns", "width", "starts"),
    [(192, 96, [0, 96]), (200, 96, [0, 96, 128]), (264, 256, [0, 128]), (200, 128, [0, 128])],
)
def test_the_last_columns_move_back_as_far_as_their_scales_allow(columns, width, starts):
    @g.kernel
    def record(out: g.i32[3]):
        for n in g.work(g.blocks(columns, width)):
            out[n.index] = columns_inside(n, columns).start

    out = np.full(3, -1, np.int32)
    with g.emulate():
        record(out)
    assert out[out >= 0].tolist() == starts


@pytest.mark.parametrize(("bn", "split"), [(48, 1), (96, 2), (192, 1), (256, 1)])
def test_tiles_that_overlap_at_both_edges_agree(device, bn, split):
    problem, out = Problem.draw(133, 264, 512), np.zeros((133, 264), np.float32)
    bias = np.arange(264, dtype=np.float32)
    device(dense, *problem, bias, out, BM=64, BN=bn, schedule=g.Schedule(split_k=split))
    assert_exact(out, problem.product() + bias)


@pytest.mark.filterwarnings("error:.*passes over")
@pytest.mark.parametrize(("n", "k"), [(576, 147456), (512, 17920), (10624, 10752)])
def test_no_choice_is_passed_over_for_its_registers(n, k):
    # Many parts of a split K, and 128 x 176 tiles unrolled 8 times, are the tightest.
    g.ops.precompile(n, k)
    assert len(_selection.cover(n, k, **H100)) > 1


def test_a_ring_never_takes_the_memory_that_a_store_needs():
    tensors = g.e4m3[128, 256], g.f32[2, 128].T, g.e4m3[256, 256], g.f32[2, 2], None
    compiled = dense.compile(*tensors, g.bf16[128, 256], BM=64, schedule=g.Schedule(warpgroups=2))
    assert "`out` stores by tma" in compiled.explanation


@pytest.mark.parametrize("scales", [g.f32[129, 56], g.f32[56, 129].T], ids=["rows", "unaligned"])
def test_the_largest_tile_fits_when_threads_copy_the_scales(scales):
    choice = first(4096, 4096, 7168)
    tensors = g.e4m3[129, 7168], scales, g.e4m3[4096, 7168], g.f32[32, 56], None, g.bf16[129, 4096]
    compiled = dense.compile(*tensors, BM=choice.bm, BN=choice.bn, schedule=choice.schedule)
    assert (choice.bm, choice.bn) == (128, 256)
    assert "`a_scale` loads by cp_async" in compiled.explanation
    assert "runs out of registers" not in compiled.explanation
