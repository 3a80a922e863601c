"""Kernels that leave their sizes to the compiler."""

import json
import re

import numpy as np
import pytest
from dense_kernel import dense
from dsl_support import BF16, Problem, assert_exact, on_emulator, skip_compiling

import gemmc as g
from gemmc import bf16, cdiv, compiler, e4m3, f32, i32
from gemmc._errors import Refusal
from gemmc.calibrate._families import FAMILIES

M, N, K = g.Size("M", dynamic=True), g.Size("N"), g.Size("K")
OPEN = {"BM": g.auto, "BN": g.auto, "BK": g.auto}
MS = [*range(1, 300, 7), *range(300, 9000, 211), 10**6]


def stand_ins(m, n, k):
    depth = cdiv(k, 128)
    return e4m3[m, k], f32[m, depth], e4m3[n, k], f32[cdiv(n, 128), depth], None, bf16[m, n]


def selection(n, k, schedule=None, **keywords):
    return dense._selection(dense._describe(stand_ins(64, n, k), schedule, OPEN | keywords))


def chosen(m, n, k, schedule=None, **keywords):
    return selection(n, k, schedule, **keywords).choose({"a.0": m})


def copy_kernel(size, check=lambda block: None):
    @g.kernel
    def copy(x: f32[M, N], out: f32[M, N]):
        for m, n in g.work(g.blocks(M, size), g.blocks(N)):
            check(m)
            out[m, n] = x[m, n]

    return copy


@pytest.mark.parametrize("shape", [(1, 264, 1152), (19, 72, 384), (133, 264, 512), (700, 200, 256)])
def test_every_batch_is_exact(device, shape):
    problem, out = Problem.draw(*shape), np.zeros(shape[:2], np.float32)
    device(dense, *problem, None, out, **OPEN)
    assert_exact(out, problem.product())


def test_every_kernel_of_a_short_list_is_exact(device):
    problem, out = Problem.draw(139, 328, 640), np.zeros((139, 328), np.float32)
    choices = selection(2112, 7168).short_list.choices
    assert len({choice.sizes for choice in choices}) > 5
    for choice in choices:
        out[:] = 0
        sizes = dict(zip(OPEN, map(g.auto, choice.sizes), strict=True))
        asked = g.Schedule(cluster=choice.schedule.cluster, split_k=choice.schedule.split_k)
        device(dense, *problem, None, out, schedule=asked, **sizes)
        assert_exact(out, problem.product())


@pytest.mark.parametrize(("n", "k"), [(7168, 2048), (1000, 1168), (8, 16)])
def test_a_short_list_is_short(n, k):
    assert len({chosen(m, n, k) for m in MS}) <= 16


def test_narrowed_sizes_are_kept_to():
    narrowed = {"BM": g.auto, "BN": g.auto(multiple_of=96), "BK": g.auto}
    assert {chosen(m, 7168, 2048, **narrowed).sizes[1] % 96 for m in MS} == {0}
    rows = {chosen(m, 7168, 2048, BM=g.auto(16, 64)).constants for m in MS}
    assert rows == {(("BM", 16),), (("BM", 64),)}
    assert dense.choose(*stand_ins(1, 7168, 2048), BM=g.auto(16, 128), BN=64) == {"BM": 16}


def test_requests_in_the_schedule_are_kept_to():
    asked = g.Schedule(split_k=1, swap=False, warpgroups=2)
    for m in (1, 200):
        assert not chosen(m, 512, 7168, asked).schedule._given().keys() & asked._given().keys()
        assert chosen(m, 512, 7168, asked).sizes[0] % 64 == 0


@pytest.mark.parametrize("sms", [1, 2, 3, 7])
def test_a_cluster_keeps_within_the_sms(sms):
    for choice in selection(512, 7168, num_sms=sms).short_list.choices:
        assert np.prod(choice.schedule.cluster) * choice.schedule.split_k <= sms


def test_choices_fit_a_cap_on_shared_memory():
    with g.Target(max_shared_memory=40 << 10):
        for m in (1, 4096):
            compiled = dense.compile(*stand_ins(m, 4096, 1024), **OPEN)
            assert compiled.plan["launches"][0]["shared_memory"] <= 40 << 10
            assert "does not fit" not in compiled.explanation


def test_where_nothing_fits_the_error_says_what_was_tried():
    message = r"tried BM from \[8, .*256\].*blocks of 8 for BM.*needs \d+ bytes of shared memory"
    with g.Target(max_shared_memory=999), pytest.raises(g.CompileError, match=message) as error:
        dense.compile(*stand_ins(16, 4096, 1024), **OPEN)
    assert error.value._refusal[::2] == ("shared_memory", 999)


def test_a_choice_that_does_not_fit_gives_way(monkeypatch):
    real, refused = compiler.compile_for, []

    def spilling(source, device):
        if "tensor<128x256xf32>" not in source:
            return real(source, device)
        refused.append(source)
        raise g.CompileError("it spills", _refusal=Refusal("registers", 240, 232, ""))

    monkeypatch.setattr(compiler, "compile_for", spilling)
    compiled = dense.compile(*stand_ins(4096, 7168, 2048), **OPEN)
    assert refused
    assert re.search(r"first choice does not fit.* us against \S+ at a.0 = ", compiled.explanation)


def test_a_size_that_tracing_refuses_is_skipped():
    def check(block):
        assert block.size in (4, 256)

    x, out = np.ones((9, 70), np.float32), np.zeros((9, 70), np.float32)
    on_emulator(copy_kernel(g.auto, check), x, out)
    assert (out == 1).all()


def test_a_kernel_that_refuses_every_size_is_told_why():
    def check(block):
        assert block.size == 256, "only the probe"

    # No size above the least that covers the tensor is of use, so the probe's is never offered.
    @g.kernel
    def copy(x: f32[9, 70], out: f32[9, 70]):
        for m in g.work(g.blocks(9)):
            check(m)
            out[m, :] = x[m, :]

    with pytest.raises(g.CompileError, match="only the probe"):
        copy.compile(f32[9, 70], f32[9, 70])


def test_the_number_of_an_open_block_is_refused():
    with pytest.raises(g.CompileError, match=r"`.index` of a block whose size is open"):
        copy_kernel(g.auto, lambda block: block.index).mlir(f32[9, 70], f32[9, 70])


def test_an_open_constant_must_be_a_size_or_list_its_choices():
    with pytest.raises(g.CompileError, match="`CONSTANT_WEIGHTS` is open, but no loop"):
        dense.mlir(*stand_ins(16, 256, 256), CONSTANT_WEIGHTS=g.auto)
    many = g.auto(*range(8, 264, 8))
    with pytest.raises(g.ArgumentError, match="1024 combinations"):
        dense.mlir(*stand_ins(16, 256, 256), BM=many, BN=many)


@g.kernel
def square_sums(a: bf16[M, K], b: bf16[N, K], out: f32[M]):
    for m in g.work(g.blocks(M)):
        total = g.var(g.full(m, 0.0))
        for n in g.steps(N, g.auto):
            acc = g.accumulator(m, n)
            for k in g.steps(K, g.auto):
                acc += g.dot(a[m, k], b[n, k].T)
            total += (acc * acc).sum(axis=n)
        out[m] = total


def test_batch_invariance(device):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 1024)).astype(BF16) for rows in (200, 136))
    sums, products = [], []
    for m in (1, 40, 200):
        sums.append(np.zeros(m, np.float32))
        device(square_sums, a[:m], b, sums[-1], batch_invariant=True)
        options = {"out_dtype": f32, "batch_invariant": True}
        products.append(device(g.ops.scaled_mm, a[:m], None, b, None, **options))
    for results in (sums, products):
        assert all(np.array_equal(x, results[-1][: len(x)]) for x in results)
    assert {chosen(m, 512, 7168, batch_invariant=True).schedule.split_k for m in MS} == {1}
    assert chosen(1, 512, 7168).schedule.split_k > 1


def test_a_constant_may_be_called_batch_invariant():
    @g.kernel
    def fill(out: i32[8], *, batch_invariant=0):
        for i in g.work(g.blocks(8, 8)):
            out[i] = batch_invariant

    out = np.zeros(8, np.int32)
    on_emulator(fill, out, batch_invariant=7)
    assert (out == 7).all()


@g.kernel
def segments(a: bf16[M, K], b: bf16[64, N, K], ends: i32[65], out: bf16[M, N], *, USUAL=None):
    for group, n in g.work(64, g.blocks(N)):
        start, stop = ends[group], ends[group + 1]
        if USUAL:
            start, stop = g.expect(start, 0), g.expect(stop, USUAL)
        for m in g.steps(stop, g.auto, start=start):
            acc = g.accumulator(m, n)
            for k in g.steps(K, g.auto):
                acc += g.dot(a[m, k], b[group, n, k].T)
            out[m, n] = acc


def test_a_hint_or_the_tensor_says_how_long_a_loop_is():
    def height(rows, **hint):
        tensors = bf16[rows, 2048], bf16[64, 2048, 2048], i32[65], bf16[rows, 2048]
        return int(re.search(r"-> tensor<(\d+)x\d+xf32>", segments.mlir(*tensors, **hint))[1])

    assert height(64 * 8) <= 64 < 128 <= height(64 * 2048)
    assert height(64 * 2048, USUAL=8) <= 64 < 128 <= height(64 * 8, USUAL=2048)


def test_a_scalar_argument_picks_the_kernel_at_each_call(monkeypatch):
    @g.kernel
    def head(a: bf16[4096, 512], b: bf16[4096, 512], rows: i32, out: f32[4096, 4096]):
        for m, n in g.work(g.blocks(rows), g.blocks(4096)):
            out[m, n] = g.dot(a[m, :], b[n, :].T)

    sources = []
    skip_compiling(monkeypatch, sources)
    a, out = np.empty((4096, 512), BF16), np.empty((4096, 4096), np.float32)
    for rows in (1, 4096, 1):
        on_emulator(head, a, a, rows, out)
    assert len(sources) == 2


def test_precompile_covers_every_size_and_alignment(monkeypatch):
    sources = []
    skip_compiling(monkeypatch, sources)
    kernel = g.kernel(dense.__wrapped__)
    tensors = e4m3[M, 384], f32[3, M].T, e4m3[256, 384], f32[2, 3], None, bf16[M, 256]
    on_emulator(kernel.precompile, *tensors, **OPEN)
    built, (_, _, b, b_scale) = len(sources), Problem.draw(1, 256, 384)
    for m in MS[:-1]:
        a, a_scale = np.empty((m, 384), b.dtype), np.empty((m, 3), np.float32, "F")
        on_emulator(kernel, a, a_scale, b, b_scale, None, np.empty((m, 256), BF16), **OPEN)
    assert len(sources) == built > 0


def test_the_explanation_has_the_estimate_and_the_runner_up():
    text = dense.compile(*stand_ins(16, 7168, 16384), **OPEN).explanation
    # 117 MB of weights take 37 us at the best rate.
    assert 36 < float(re.search(r"estimate is (\S+) us at a.0 = 16, bound by memory", text)[1]) < 46
    assert "the runner-up is blocks of" in text
    assert "as requested" not in text


def test_the_explanation_names_constants_and_stated_sizes_and_repeats_no_line():
    @g.kernel
    def kernel(a: bf16[M, K], b: g.i8[N, K], out: f32[M, N], *, BM=g.auto(128, 256)):
        for m, n in g.work(g.blocks(M, BM), g.blocks(N, 128)):
            acc = g.accumulator(m, n)
            for k in g.steps(K, g.auto):
                acc += g.dot(a[m, k], b[n, k].to(bf16).T)
            out[m, n] = acc

    tensors = bf16[4096, 4096], g.i8[4096, 4096], f32[4096, 4096]
    lines = kernel.compile(*tensors).explanation.splitlines()
    assert f"BM = {kernel.choose(*tensors)['BM']}" in lines[0] and "`b` (as written)" in lines[0]
    assert sum("ping_pong = true" in line for line in lines) == 1


def test_stated_sizes_are_kept_and_get_advice():
    few, many = (dense.compile(*stand_ins(m, 4096, 7168)) for m in (16, 4096))
    assert few.ptx == many.ptx
    assert re.search(r"idle: 16 of 132 SMs.*With blocks of (8|16) for dimension 0", few.explanation)
    assert "idle" not in many.explanation


def test_tuning_needs_no_grid_and_is_remembered(tmp_path, monkeypatch):
    from gemmc.jit.autotune import _rig, _search

    def race(rig, kernels, best=None):
        return {c: 1.0 + abs(c.choice.sizes[0] - 16) for c in kernels}

    monkeypatch.setattr(_rig.Rig, "race", race)
    path, problem = tmp_path / "tuned.json", Problem.draw(5, 64, 256)
    out = np.zeros((5, 64), np.float32)

    def tuned():
        return g.autotune(file=path, refine=False, progress=False)(dense)

    trials = on_emulator(tuned().tune, *problem, None, out, **OPEN)
    assert len(trials) > 3 and trials[0].sizes[0] == 16
    assert json.loads(path.read_text())["entries"][0]["chosen"]["sizes"] == list(trials[0].sizes)
    monkeypatch.setattr(_search.Search, "heat", None)
    loaded, real = [], compiler.compile_for
    monkeypatch.setattr(compiler, "compile_for", lambda s, d: loaded.append(s) or real(s, d))
    monkeypatch.setattr(dense, "_variants", {})
    on_emulator(tuned(), *problem, None, out, **OPEN)
    assert_exact(out, problem.product())
    assert len(loaded) == 1 and f"tensor<16x{trials[0].sizes[1]}xf32>" in loaded[0]


def test_no_tile_is_chosen_that_only_threads_could_load():
    @g.kernel
    def matmul(a: g.f16[M, K], b: g.f16[K, N], out: g.f16[M, N]):
        for m, n in g.work(g.blocks(M), g.blocks(N)):
            acc = g.accumulator(m, n)
            for k in g.steps(K, g.auto):
                acc += g.dot(a[m, k], b[k, n])
            out[m, n] = acc

    explanation = matmul.compile(g.f16[70, 200], g.f16[200, 48], g.f16[70, 48]).explanation
    assert re.search("`b` loads by (tma|multicast)", explanation)


def test_a_long_kernel_with_few_items_is_told_so():
    @g.kernel
    def row_sums(x: g.f32[M, N], out: g.f32[M]):
        for m in g.work(g.blocks(M)):
            total = g.var(g.full(m, 0.0))
            for n in g.steps(N, g.auto):
                total += x[m, n].sum(axis=n)
            out[m] = total

    for rows, is_idle in (4, True), (4096, False):
        explanation = row_sums.compile(g.f32[rows, 1 << 22], g.f32[rows]).explanation
        assert ("most of the GPU is idle" in explanation) == is_idle


def test_rows_too_long_for_the_first_probe():
    @g.kernel
    def centre(x: g.f32[M, N], out: g.f32[M, N]):
        for m in g.work(g.blocks(M)):
            out[m, :] = x[m, :] - x[m, :].max(axis=1, keepdims=True)

    x = np.arange(3 * 16384, dtype=np.float32).reshape(3, -1)
    out = np.empty_like(x)
    on_emulator(centre, x, out)
    assert_exact(out, x - x.max(axis=1, keepdims=True))
    with pytest.raises(g.CompileError, match="loop over its long dimension with `steps`"):
        centre.compile(g.f32[3, 200_000], g.f32[3, 200_000])


def test_three_open_sizes_in_one_tile():
    @g.kernel
    def double(x: g.f32[M, N, K], out: g.f32[M, N, K]):
        for m, n, k in g.work(g.blocks(M), g.blocks(N), g.blocks(K)):
            out[m, n, k] = 2 * x[m, n, k]

    x = np.arange(3 * 10 * 24, dtype=np.float32).reshape(3, 10, 24)
    out = np.empty_like(x)
    on_emulator(double, x, out)
    assert_exact(out, 2 * x)


def test_a_long_reduction_with_few_items_is_split():
    @g.kernel
    def row_sums(x: g.f32[M, N], out: g.f32[M]):
        for m in g.work(g.blocks(M)):
            total = g.var(g.full(m, 1.0))
            for n in g.steps(N, g.auto):
                total += x[m, n].sum(axis=n)
            out[m] = total

    x = np.float32(np.arange(2 * 150_001).reshape(2, -1) % 7)
    out = np.empty(2, np.float32)
    on_emulator(row_sums, x, out)
    assert_exact(out, x.sum(axis=1) + 1)
    assert "split_k" in row_sums.compile(x, out).explanation.splitlines()[0]
    assert "split_k" not in row_sums.compile(x, out, batch_invariant=True).explanation


def test_a_vector_of_millions_gets_long_blocks():
    @g.kernel
    def total(x: f32[M], out: f32[1]):
        for m in g.work(g.blocks(M)):
            g.atomic_add(out, 0, x[m].sum())

    own = total._selection(total._describe((f32[64], f32[1]), None, {}))
    point = {"x.0": 1 << 26}
    assert own.choose(point).sizes[0] >= own.rank(point, 1)[0].sizes[0] // 2 >= 1024


def explain_family(name, m, *shape):
    call = FAMILIES[name].make(m, *shape)
    with g.Target("h200"):
        return call.kernel.compile(*call.arguments, **call.constants).explanation


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(128, 4096, 7168), (4096, 7168, 2048)])
def test_4_bit_weights_are_unpacked_in_registers(shape):
    assert "converted in registers" in explain_family("mxfp4", *shape)


def test_latent_attention_keeps_all_64_rows():
    from mla_decode import mla_decode

    tables = i32[64, 64], i32[64]
    tensors = bf16[64, 128, 576], bf16[4096, 64, 576], *tables, bf16[64, 128, 512]
    assert "64 for BH" in mla_decode.compile(*tensors).explanation


def test_an_epilogues_ring_leaves_the_main_one_three_stages():
    @g.kernel(schedule=g.Schedule(warpgroups=2))
    def kernel(
        a: e4m3[M, K],
        a_scale: f32[M, 32],
        b: e4m3[N, K],
        b_scale: f32[32, 32],
        table: bf16[M, 128],
        out: bf16[M, N],
    ):
        x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
        for m, n in g.work(g.blocks(M, 128), g.blocks(N, 256)):
            acc = g.accumulator(m, n)
            for k in g.steps(K, 128):
                acc += g.dot(x[m, k], w[n, k].T)
            out[m, n] = acc * table[m, :].sum(axis=1, keepdims=True)

    operands = *stand_ins(4096, 4096, 4096)[:4], bf16[4096, 128], bf16[4096, 4096]
    explanation = kernel.compile(
        *operands, schedule=g.Schedule(transfers={"table": "tma"})
    ).explanation
    assert re.findall(r"stages = (\d+)", explanation) == ["3", "1"]


def test_sizes_that_make_a_tile_too_large_are_passed_over():
    @g.kernel
    def count(out: f32[M], length: i32):
        for m in g.work(g.blocks(M, 256)):
            total = g.var(g.full(m, 0.0))
            for k in g.steps(length, g.auto(16, 8192)):
                total += g.full((m, k), 1.0).sum(axis=k)
            out[m] = total

    out = np.zeros(300, np.float32)
    on_emulator(count, out, 20_000)
    assert_exact(out, np.full(300, 20_000))
