"""No schedule changes a result: each field in turn, and then seeded draws of everything.

GEMMC_TEST_DRAWS raises the number of draws.
"""

import dataclasses
import os
import random
import re

import ml_dtypes
import numpy as np
import pytest
from dense_kernel import dense
from dsl_support import (
    BF16,
    E4M3,
    E8M0,
    Problem,
    assert_exact,
    assert_only_writes,
    embedded,
    slow_loads,
    unwritten,
)

import gemmc as g
from gemmc import Schedule

DRAWS = int(os.environ.get("GEMMC_TEST_DRAWS", "12"))
SCHEDULES = [
    Schedule(warpgroups=1, piece=32),
    Schedule(warpgroups=2, in_flight=2, piece=64),
    Schedule(cluster=(1, 2), band=2),
    Schedule(cluster=(2, 2), transfers={"a": "multicast", "b": "tma"}),
    Schedule(cluster=(2, 2), transfers={"a": "dsm", "b": "dsm"}),
    Schedule(cluster=(1, 4), transfers={"a": "dsm", "b": "cp_async"}, stages=1),
    Schedule(cluster=(2, 1), transfers={"b": "dsm"}, split_k=2),
    Schedule(split_k=2),
    Schedule(split_k=3, swap=True),
    Schedule(split_k=2, split_tail=True),
    Schedule(stages=1, in_flight=1, staging=0),
    Schedule(stages=2, unroll=2, staging=2048),
    Schedule(overlap_epilogue=True),
    Schedule(overlap_epilogue=False, dependent_launch=False, swap=False),
    Schedule(ctas_per_sm=2),
    Schedule(dependent_launch=True, prefetch=2, launch_after_wait=True),
    Schedule(transfers={"a": "cp_async", "a_scale": "direct", "out": "direct"}),
    Schedule(transfers={"b": "staged", "a_scale": "staged", "out": "staged", "bias": "direct"}),
    Schedule(eviction={"a": "last", "b": "first", "out": "normal"}),
    Schedule(warpgroups=2, ping_pong=True, shift_edges=True, late_scales=False),
    # test_chains.py has kernels on which these have an effect.
    Schedule(
        reassociate=False,
        skip_masks=False,
        balance=False,
        split_rings=False,
        rotate=False,
        transpose_in_place=False,
        converter_warps=0,
        split_consumers=False,
    ),
]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_each_field(device, schedule):
    problem, out = Problem.draw(300, 328, 640), unwritten((300, 328), BF16)
    options = {"BM": 64 if schedule.ctas_per_sm else 128, "BN": 128, "CONSTANT_WEIGHTS": True}
    device(dense, *problem, None, out, **options, schedule=schedule, num_sms=4)
    assert_exact(out, problem.product())


@pytest.mark.parametrize("split_k", [2, 3, 4, 6])
def test_the_rounding_of_a_split_sum_is_the_same_for_every_row(device, split_k):
    rng = np.random.default_rng(split_k)
    a, b = rng.normal(size=(1, 768)).astype(E4M3), rng.normal(size=(32, 768)).astype(E4M3)
    a_scale, b_scale = rng.random((2, 1, 6), np.float32)
    out = unwritten((64, 32))
    operands = a.repeat(64, 0), a_scale.repeat(64, 0), b, b_scale
    device(dense, *operands, None, out, BM=64, BN=32, schedule=Schedule(split_k=split_k))
    assert (out == out[0]).all()


@pytest.mark.parametrize("band", [1, 2, 3, 8])
def test_bands_reach_every_item_once(device, band):
    @g.kernel
    def count(rows: g.i32, visits: g.i32[21, 3, 1]):
        for row, column in g.work(rows, 3):
            visits[row, column, :] = visits[row, column, :] + 1

    for rows in range(1, 22):
        visits = np.zeros((21, 3, 1), np.int32)
        device(count, rows, visits, schedule=Schedule(band=band), num_sms=1)
        assert (visits[:rows] == 1).all() and not visits[rows:].any()


def test_those_schedules_use_every_field():
    used = {name for schedule in SCHEDULES for name in schedule._given()}
    assert used == {field.name for field in dataclasses.fields(Schedule)}


def test_a_schedule_and_target_reach_the_plan():
    tensors = (g.e4m3[512, 512], g.f32[4, 512].T, g.e4m3[512, 512], g.f32[4, 4], None)
    schedule = Schedule(cluster=(1, 2), dependent_launch=False)
    with g.Target("h20"), g.Target(max_shared_memory=100_000):
        compiled = dense.compile(*tensors, g.bf16[512, 512], BN=128, schedule=schedule)
    (launch,) = compiled.plan["launches"]
    assert (launch["cluster"], launch["dependent_launch"]) == (2, False)
    assert 64 * 1024 < launch["shared_memory"] <= 100_000
    assert "wgmma" in compiled.ptx and "tile.scaled_dot" in compiled.mlir
    assert "stages" in compiled.explanation
    with pytest.raises(g.CompileError, match="shared memory"):
        dense.compile(*tensors, g.bf16[512, 512], schedule=Schedule(stages=32))
    # Seven slots would fit if a load left the ring, and went the slow way.
    with pytest.raises(g.CompileError, match="shared memory"):
        dense.compile(*tensors, g.bf16[512, 512], BN=128, schedule=Schedule(stages=7))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Schedule(stages=0), "`stages` must be an integer from 1 to 32, not 0"),
        (lambda: Schedule(unroll=True), "`unroll` must be an integer"),
        (lambda: Schedule(swap=1), "`swap` must be True, False or None"),
        (lambda: Schedule(cluster=2), "`cluster` must have a count for each axis"),
        (lambda: Schedule(cluster=(2, 2), split_k=4), "make 16 CTAs"),
        (lambda: Schedule(transfers={"a": "dma"}), "`transfers` of 'a' must be one of tma,"),
        (lambda: Schedule(eviction="first"), "`eviction` must map argument names"),
        (lambda: g.Target("a100"), "a target is one of h100,"),
        (lambda: g.Target(max_shared_memory=0), "`max_shared_memory` must be an integer"),
    ],
)
def test_bad_fields_are_named(make, message):
    with pytest.raises(g.ArgumentError, match=re.escape(message)):
        make()


def test_equal_schedules_are_one_key():
    first = Schedule(cluster=[2, 1], transfers={"a": "tma", "b": "staged"})
    second = Schedule(cluster=(2, 1), transfers={"b": "staged", "a": "tma"})
    assert {first, second, dataclasses.replace(first)} == {first}


def draw_schedule(rng):
    transfers = ["tma", "multicast", "dsm", "cp_async", "staged", "direct"]
    options = {
        "warpgroups": [1, 2, 4],
        "cluster": [(2, 1), (1, 2), (1, 1)],
        "split_k": [1, 2, 3, 4],
        "swap": [False, True],
        "stages": [1, 2, 3, 5],
        "piece": [16, 32, 64, 128],
        "in_flight": [1, 2],
        "unroll": [1, 2, 3],
        "band": [1, 2, 5],
        "overlap_epilogue": [False, True],
        "staging": [0, 1024, 4096],
        "ctas_per_sm": [1, 2],
        "dependent_launch": [False, True],
        "prefetch": [0, 3],
        "transfers": [{name: how} for name in ("a", "a_scale", "b", "out") for how in transfers],
    }
    return Schedule(**{name: rng.choice(options[name]) for name in rng.sample(sorted(options), 2)})


def draw_view(rng, array):
    if rng.random() < 0.5:
        return array
    pads = [0, 1, 4, 16]
    step, order = rng.choice([(1, "C")] * 4 + [(2, "C"), (1, "F")])
    return embedded(array, before=rng.choice(pads), after=rng.choice(pads), step=step, order=order)


@slow_loads
@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_draw_is_exact_or_refused(device, seed):
    """Draws again after a refusal, so that each seed checks a result."""
    rng = random.Random(seed)
    for _ in range(20):
        m, n, k = (
            rng.choice([rng.randint(1, most), 16 * rng.randint(1, most // 16)])
            for most in (200, 320, 528)
        )
        problem = Problem.draw(m, n, k, scale_dtype=rng.choice([np.float32] * 3 + [BF16, E8M0]))
        operands = [draw_view(rng, array) for array in problem]
        bias = rng.choice([None, np.arange(n, dtype=np.float32)])
        out = draw_view(rng, unwritten((m, n), rng.choice([BF16, np.float32])))
        options = {
            "BM": rng.choice([8, 16, 48, 64, 64, 128, 128]),
            "BN": rng.choice([24, 64, 64, 112, 128, 128, 192]),
            "BK": rng.choice([32, 64, 128, 128, 256]),
            "CONSTANT_WEIGHTS": rng.random() < 0.5,
            "schedule": draw_schedule(rng),
            "num_sms": rng.choice([None, 8]),
        }
        print(f"{m=} {n=} {k=} {options} strides={[x.strides for x in (*operands, out)]}")
        try:
            with assert_only_writes(out):
                device(dense, *operands, bias, out, **options)
        except g.CompileError as error:
            assert re.search(r"dense_kernel\.py:\d+:\d+: error: ", str(error)), error
            assert "internal" not in str(error) and " op " not in str(error), error
            continue
        return assert_exact(out, problem.product() + (0 if bias is None else bias))
    pytest.fail("every draw was refused")


@pytest.mark.parametrize("transfer", ["tma", "cp_async", "direct"])
def test_an_epilogue_overlaps_whichever_way_its_bias_comes(device, transfer):
    @g.kernel
    def biased(a: g.bf16[320, 128], b: g.bf16[192, 128], bias: g.f32[192], out: g.f32[320, 192]):
        for m, n in g.work(g.blocks(320, 64), g.blocks(192, 64)):
            acc = g.accumulator(m, n)
            for k in g.steps(128, 64):
                acc += g.dot(a[m, k], b[n, k].T)
            out[m, n] = g.relu(acc + bias[n]) * 2

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, 128)).astype(ml_dtypes.bfloat16) for rows in (320, 192))
    bias, out = np.arange(192, dtype=np.float32), unwritten((320, 192))
    schedule = Schedule(overlap_epilogue=True, transfers={"bias": transfer})
    device(biased, a, b, bias, out, schedule=schedule, num_sms=2)
    assert_exact(out, 2 * np.maximum(a.astype(np.float64) @ b.astype(np.float64).T + bias, 0))


@pytest.mark.parametrize(("prefetch", "count"), [(None, 2), (0, 0)])
def test_direct_loads_are_prefetched_before_the_wait(prefetch, count):
    @g.kernel(schedule=Schedule(prefetch=prefetch))
    def add(x: g.f32[64, 512], y: g.f32[512], out: g.f32[64, 512]):
        for row in g.work(64):
            out[row, :] = x[row, :] + y[:]

    ptx = add.compile(g.f32[64, 512], g.f32[512], g.f32[64, 512]).ptx
    assert ptx.partition("griddepcontrol.wait")[0].count("prefetch.global.L2") == count
