"""Each step on a chain of dots keeps attention right, and the overlap reaches the machine code."""

import json
import re
import subprocess
from collections import Counter

import numpy as np
import pytest
from attention import attention
from attention_fp8 import attention_fp8
from dsl_support import BF16, K, M, N, assert_exact, matrices, small_integers, unwritten
from mla_decode import mla_decode
from mla_sparse import mla_sparse
from support import attend, check_overall

import gemmc as g
from gemmc import Schedule, bf16, e4m3, f32, i32
from gemmc.compiler import _tools

STEPS = ("reassociate", "skip_masks", "balance", "split_rings", "rotate", "ping_pong")
TILES = {"BM": 128, "BN": 128}


def attention_of(device, tokens, **options):
    rng = np.random.default_rng(tokens)
    q, k, v = (rng.standard_normal((1, 2, tokens, 64)).astype(BF16) for _ in "qkv")
    out = unwritten(q.shape, BF16)
    device(attention, q, k, v, out, **TILES, **options, num_sms=2)
    mask = np.tri(tokens, dtype=bool) | (not options.get("CAUSAL", True))
    check_overall(out, attend(q, k, v, mask), 5e-3)
    return out


@pytest.mark.parametrize("causal", [True, False])
def test_attention_at_any_length(device, causal):
    for tokens in (1, 128, 129, 400):
        attention_of(device, tokens, CAUSAL=causal)


@pytest.mark.filterwarnings("ignore:.*which is slow")
def test_only_reassociation_changes_a_bit(device):
    plain = Schedule(**dict.fromkeys(STEPS[1:], False))
    np.testing.assert_array_equal(
        attention_of(device, 300, schedule=plain), attention_of(device, 300)
    )


@pytest.mark.filterwarnings("ignore:.*which is slow")
def test_a_spill_gets_the_producers_registers():
    schedule = Schedule(**dict.fromkeys(STEPS[1:], False))
    compiled = attention.compile(*[bf16[1, 2, 300, 64]] * 4, **TILES, schedule=schedule)
    assert "through shared memory: otherwise" not in compiled.explanation


@pytest.mark.parametrize("causal", [True, False])
def test_open_sizes_leave_room_for_the_overlap(causal):
    explanation = attention.compile(*[bf16[4, 16, 4096, 128]] * 4, CAUSAL=causal).explanation
    assert "ping_pong = true" in explanation and "ragged last block" not in explanation


@pytest.mark.parametrize("width", [64, 256])
@pytest.mark.parametrize("causal", [True, False])
def test_open_sizes_keep_their_steps_at_other_widths(width, causal):
    compiled = attention.compile(*[bf16[4, 2048 // width, 4096, width]] * 4, CAUSAL=causal)
    assert "otherwise ptxas" not in compiled.explanation


@pytest.mark.filterwarnings("error")
def test_the_overlap_survives_ptxas(tmp_path):
    compiled = attention.compile(*[bf16[2, 16, 4096, 128]] * 4, **TILES)
    assert [step for step in STEPS if f"{step} = true" not in compiled.explanation] == []
    if compiled.cubin is None:
        pytest.skip("needs ptxas")
    command = [_tools.find_tool("gemm-opt"), "-", "--report"]
    report = subprocess.run(command, input=compiled.mlir, text=True, capture_output=True)
    if "nvdisasm" in report.stderr:
        pytest.skip("needs nvdisasm")
    # Both dots start, and every FMA before an exponential runs while the second is in flight.
    (loop,) = re.findall(r"depth 2: .* 16 MMAs, 2 waits, (\d+) FFMAs \((\d+) over", report.stdout)
    assert loop[0] == loop[1] and int(loop[0]) >= 64


@pytest.mark.filterwarnings("error")
def test_keys_that_are_also_values_are_loaded_once():
    tensors = bf16[4, 64, 576], bf16[9, 64, 576], i32[4, 2], i32[4], bf16[4, 64, 512]
    explanation = mla_decode.compile(*tensors, BH=64).explanation
    assert "transpose_in_place = true" in explanation and "split_consumers = true" in explanation
    assert explanation.count("`cache` loads by") == 1


@pytest.mark.filterwarnings("error")
def test_gathered_keys_are_widened_by_a_converter():
    cache = e4m3[9999, 512], f32[9999, 4], bf16[9999, 64]
    compiled = mla_sparse.compile(bf16[64, 128, 576], *cache, i32[64, 2048], bf16[64, 128, 512])
    assert "converter_warps = 4" in compiled.explanation
    assert "split_consumers = true" in compiled.explanation


@pytest.mark.filterwarnings("error")
def test_row_major_values_of_8_bits_take_no_shuffle():
    x, by_token, by_block = e4m3[4, 16, 4096, 128], f32[4, 16, 4096, 1], f32[4, 16, 32, 1]
    compiled = attention_fp8.compile(x, by_token, x, by_block, x, by_block, bf16[4, 16, 4096, 128])
    assert "converter_warps = 2" in compiled.explanation and "rotate = true" in compiled.explanation
    # The one that is left gives each warp its number.
    assert compiled.ptx.count("shfl.sync.idx") == 1


@g.kernel
def ragged(a: bf16[M, K], b: bf16[N, K], stop: i32, out: f32[M, N]):
    for m, n in g.work(g.blocks(M, 64), g.blocks(N, 64)):
        acc = g.accumulator(m, n)
        for k in g.steps(stop, 64):
            acc += g.dot(a[m, k], b[n, k].T)
        out[m, n] = acc


@pytest.mark.filterwarnings("error")
def test_only_a_ragged_last_block_is_masked(device):
    (a, b), (x, w) = matrices((70, 256), (64, 256))
    for stop in (-70, 0, 5, 64, 150, 256):
        left, right, out = a.copy(), b.copy(), unwritten((70, 64))
        kept = max(stop, 0)
        left[:, kept:] = right[:, kept:] = np.nan
        device(ragged, left, right, stop, out)
        assert_exact(out, x[:, :kept] @ w[:, :kept].T)
    assert "only a ragged last block of `a`" in ragged.compile(a, b, 5, out).explanation


@g.kernel
def triangle(a: bf16[64, 64], rows: i32, columns: i32, visits: f32[40, 7, 1, 1]):
    for row, column in g.work(rows, columns):
        acc = g.accumulator(64, 64)
        for _ in g.steps(column + 1):
            acc += g.dot(a[:, :], a[:, :].T)
        visits[row, column, :, :] = visits[row, column, :, :] + acc[:1, :1]


def test_balanced_work_reaches_every_item_once(device):
    a = np.eye(64).astype(BF16)
    for rows, columns, sms in ((1, 1, 1), (3, 7, 4), (25, 2, 3), (40, 3, 7)):
        visits, expected = np.zeros((2, 40, 7, 1, 1), np.float32)
        expected[:rows, :columns, 0, 0] = np.arange(columns) + 1
        device(triangle, a, rows, columns, visits, num_sms=sms)
        np.testing.assert_array_equal(visits, expected)
    assert "balance = true" in triangle.compile(a, 1, 1, visits).explanation


SEQUENCES = g.Size("SEQUENCES", dynamic=True)


@g.kernel
def sequences(a: bf16[64, 64], lengths: i32[SEQUENCES], visits: f32[SEQUENCES, 2, 1, 1]):
    for b, head in g.work(SEQUENCES, 2):
        acc = g.accumulator(64, 64)
        for _ in g.steps(lengths[b]):
            acc += g.dot(a[:, :], a[:, :].T)
        visits[b, head, :, :] = visits[b, head, :, :] + acc[:1, :1] + 1


def test_sorted_work_reaches_every_item_once(device):
    a, rng = np.eye(64).astype(BF16), np.random.default_rng(0)
    # One round, which is not sorted; several; and more sequences than a CTA sorts.
    for count, sms in ((2, 4), (37, 5), (530, 3)):
        lengths = rng.choice(np.int32([-3, 0, 0, 0, 1, 2]), count)
        visits = np.zeros((count, 2, 1, 1), np.float32)
        device(sequences, a, lengths, visits, num_sms=sms)
        np.testing.assert_array_equal(visits[:, :, 0, 0].T, [lengths.clip(0) + 1] * 2)
    assert "sorts axis 0 by `lengths`" in sequences.compile(a, lengths, visits).explanation


def test_each_cta_gets_long_and_short_sequences(tmp_path):
    a, lengths = np.eye(64).astype(BF16), np.int32([9, 1, 8, 2, 7, 3, 6, 4])

    def count_mmas(**fields):
        visits = np.zeros((8, 2, 1, 1), np.float32)
        schedule = Schedule(unroll=1, **fields)
        with g.emulate(), g.timeline(tmp_path / "trace.json"):
            sequences(a, lengths, visits, schedule=schedule, num_sms=4)
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        return Counter(event["tid"] for event in events if event["name"] == "start MMAs")

    assert set(count_mmas().values()) == {20}
    assert max(count_mmas(band=1).values()) == 30


@g.kernel
def weighed_heads(q: bf16[M, 64, 32], k: bf16[N, 32], weights: f32[M, 64], out: f32[M, N]):
    for t in g.work(g.blocks(M, 2)):
        queries, w = q[t, :, :].reshape(-1, 32), weights[t, :]
        for j in g.steps(N, 128):
            scores = g.relu(g.dot(k[j, :], queries.T)).reshape(j, t, 64)
            out[t, j] = (scores * w[None]).sum(axis=2).T


def test_a_weighted_sum_of_a_dot_is_a_chain_of_fmas(device):
    rng = np.random.default_rng(0)
    q, k, weights = (small_integers(rng, shape, BF16) for shape in ((192, 32), (300, 32), (3, 64)))
    arguments = q.reshape(3, 64, 32), k, weights.astype(np.float32), unwritten((3, 300))
    device(weighed_heads, *arguments)
    scores = np.maximum(q.astype(float) @ k.astype(float).T, 0).reshape(3, 64, 300)
    assert_exact(arguments[-1], np.einsum("thj,th->tj", scores, weights.astype(float)))

    def count(instruction, **fields):
        compiled = weighed_heads.compile(*arguments, schedule=Schedule(unroll=1, **fields))
        return compiled.ptx.count(instruction)

    # A thread has 64 scores, in four sums that each start with a plain product.
    assert (count("fma.rn.f32"), count("fma.rn.f32", reassociate=False)) == (60, 0)


def test_a_slice_of_a_tile_from_before_the_loop_is_read_where_it_lies(device):
    @g.kernel
    def halves(a: bf16[64, K], b: bf16[128, 64], out: f32[64, 64]):
        for _ in g.work(1):
            doubled, acc = (b[:, :] * 2).to(bf16), g.accumulator(64, 64)
            for k in g.steps(K, 64):
                for first in 0, 64:
                    acc += g.dot(a[:, k], doubled[first : first + 64].T)
            out[:, :] = acc

    (a, b), (x, y) = matrices((64, 256), (128, 64))
    out = unwritten((64, 64))
    device(halves, a, b, out)
    assert_exact(out, x.reshape(64, 4, 64).sum(1) @ (2 * (y[:64] + y[64:])).T)
    assert "converted in registers" not in halves.compile(a, b, out).explanation


@pytest.mark.parametrize(("dtype", "maxima"), [(e4m3, 0), (bf16, 32)], ids=str)
def test_a_relu_is_an_addition_where_no_score_can_be_infinite(device, dtype, maxima):
    @g.kernel
    def weighed(q: dtype[64, 32], k: dtype[N, 32], weights: f32[64], out: f32[N]):
        for _ in g.work(1):
            for j in g.steps(N, 64):
                out[j] = (g.relu(g.dot(k[j, :], q[:, :].T)) * weights[:][None, :]).sum(axis=1)

    (q, k), (x, y) = matrices((64, 32), (200, 32), dtype=g.runtime.numpy_dtype(dtype.name))
    k[7, 0] = y[7, 0] = np.nan
    arguments = q, k, np.arange(-20, 44, dtype=np.float32), unwritten(200)
    device(weighed, *arguments)
    np.testing.assert_array_equal(arguments[-1], np.maximum(y @ x.T, 0) @ arguments[2])
    ptx = weighed.compile(*arguments, schedule=Schedule(unroll=1)).ptx
    assert (ptx.count("max.NaN.f32"), ptx.count("abs.f32")) == (maxima, 32 - maxima)


def test_a_loop_of_narrow_mmas_keeps_a_short_ring_and_several_stores_on_their_way():
    @g.kernel(schedule=Schedule(warpgroups=1))
    def few_rows(x: bf16[16, 64], w: bf16[N, 64], out: f32[16, N]):
        for _ in g.work(1):
            for n in g.steps(N, 128):
                out[:, n] = g.dot(x[:, :], w[n, :].T)

    explanation = few_rows.compile(bf16[16, 64], bf16[4096, 64], f32[16, 4096]).explanation
    assert re.search(r"stages = 6, .*: more would not help", explanation)
    assert "within staging = 8192" in explanation


def test_a_product_does_not_keep_its_factors_through_another_dot():
    @g.kernel
    def crossed(a: bf16[128, 64], b: bf16[4, N, 64], out: f32[128]):
        for _ in g.work(1):
            top, q = g.var(g.full(128, 0.0)), a[:, :]
            for n in g.steps(N, 128):
                first = g.dot(q, b[0, n, :].T) * g.dot(q, b[1, n, :].T)
                second = g.dot(q, b[2, n, :].T) * g.dot(q, b[3, n, :].T)
                top.set(g.maximum(top, (first - second).max(axis=1)))
            out[:] = top

    # Four sums of 64 registers would not fit at once. Only the second product is fused.
    compiled = crossed.compile(bf16[128, 64], bf16[4, 1920, 64], f32[128])
    assert compiled.ptx.count("fma.rn.f32") >= 64


def test_a_scaled_dot_is_still_added_in_l2():
    @g.kernel
    def update(a: bf16[128, 64], b: bf16[N, 64], scale: f32, out: f32[128, N]):
        for _ in g.work(1):
            for n in g.steps(N, 128):
                out[:, n] = out[:, n] + g.dot(a[:, :], b[n, :].T) * scale

    assert "cp.reduce" in update.compile(bf16[128, 64], bf16[512, 64], 1.0, f32[128, 512]).ptx


def test_the_first_dot_of_a_peeled_iteration_is_the_leads_alone(device):
    """The other warpgroup repeats cheap steps on a row, and must be handed their operands first."""

    @g.kernel
    def kernel(q: g.i8[M, K], k: g.i8[N, K], v: bf16[N, 128], out: f32[M, 128]):
        for m in g.work(g.blocks(M, 64)):
            top, total, acc = g.var(g.full(m, -np.inf)), g.accumulator(m), g.accumulator(m, 128)
            for n in g.steps(N, 64):
                product = g.accumulator(m, n, dtype=i32)
                for depth in g.steps(K, 128):
                    product += g.dot(q[m, depth], k[n, depth].T)
                scores = product.to(f32) * 0.125
                new = g.maximum(top, scores.max(axis=n))
                weights, shrink = g.exp(scores - new), g.exp(top - new)
                total.set(total * shrink + weights.sum(axis=n))
                acc.set(acc * shrink + g.dot(weights.to(bf16), v[n, :]))
                top.set(new)
            out[m, :] = acc / total

    rng = np.random.default_rng(0)
    q, k = (rng.integers(-1, 2, (rows, 384), np.int8) for rows in (50, 256))
    v, out = rng.standard_normal((256, 128)).astype(BF16), unwritten((50, 128))
    device(kernel, q, k, v, out, schedule=Schedule(warpgroups=2, split_consumers=True))
    weights = np.exp(q.astype(np.float64) @ k.T / 8)
    check_overall(out, weights @ v.astype(np.float64) / weights.sum(1, keepdims=True), 5e-3)
