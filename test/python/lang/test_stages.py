"""Kernels of several `work` loops, and the scratch tensors between them."""

import json

import numpy as np
import pytest
from dsl_support import K, M, N, assert_exact, matrices, on_emulator, small_integers, unwritten

import gemmc as g
from gemmc import bf16, compiler, e4m3, export, f32, i32, runtime
from gemmc._errors import Refusal

RNG = np.random.default_rng(0)


@g.kernel
def less_column_sums(x: f32[M, N], out: f32[M, N], *, ROWS=16):
    parts, sums = g.scratch(f32[g.cdiv(M, ROWS), N]), g.scratch(f32[N], "sums")
    for m in g.work(g.blocks(M, ROWS)):
        parts[m // ROWS, :] = x[m, :].sum(axis=0, keepdims=True)
    for _ in g.work(1, schedule=g.Schedule(warpgroups=2)):
        total = g.accumulator(N)
        for part in g.steps(parts.shape[0]):
            total += parts[part, :]
        sums[:] = total
    doubled = g.scratch(f32[N, M].T, "doubled")
    for m in g.work(g.blocks(M, 8)):
        doubled[m, :] = 2 * (x[m, :] - sums[:])
    for m in g.work(g.blocks(M, 8)):
        out[m, :] = doubled[m, :] / 2


@g.kernel
def two_layers(x: bf16[M, K], first: bf16[N, K], second: bf16[K, N], out: f32[M, K]):
    hidden = g.scratch(bf16[M, N])
    for m, n in g.work(g.blocks(M, 64), g.blocks(N, 64)):
        hidden[m, n] = g.relu(g.dot(x[m, :], first[n, :].T))
    for m in g.work(g.blocks(M, 64)):
        out[m, :] = g.dot(hidden[m, :], second[:, :].T)


@pytest.mark.parametrize("rows", [0, 1, 50])
def test_stages_run_in_order(device, rows):
    x, out = small_integers(RNG, (rows, 10), np.float32), unwritten((rows, 10))
    device(less_column_sums, x, out)
    assert_exact(out, x - x.sum(0))


def test_one_plan_has_every_stage_and_reuses_memory():
    compiled = less_column_sums.compile(f32[50, 10], f32[50, 10])
    launches = compiled.plan["launches"]
    assert compiled.plan["version"] == 1
    assert [argument["name"] for argument in compiled.plan["arguments"]] == ["x", "out"]
    assert [launch["threads"] for launch in launches] == [128, 256, 128, 128]
    assert all(launch["dependent_launch"] for launch in launches)
    assert all(launch["entry"].encode() in compiled.cubin for launch in launches)
    assert len(compiled.plan["workspaces"]) == 2
    assert "workspace 0 holds `scratch 1`, then `doubled`" in compiled.explanation


def test_an_output_may_be_an_input_that_is_done_with():
    x = small_integers(RNG, (50, 10), np.float32)
    expected = x - x.sum(0)
    on_emulator(less_column_sums, x, x)
    assert_exact(x, expected)

    @g.kernel
    def reads_again(x: f32[8], out: f32[8], other: f32[8]):
        for _ in g.work(1):
            out[:] = 1.0
        for _ in g.work(1):
            other[:] = x[:]

    with pytest.raises(g.ArgumentError, match="`out` is written, so it must not overlap `x`"):
        on_emulator(reads_again, x[0, :8], x[0, :8], x[1, :8])


def test_a_later_stage_loads_its_weights_early(device):
    (x, first, second), (a, b, c) = matrices((70, 32), (128, 32), (32, 128))
    device(two_layers, x, first, second, out := unwritten((70, 32)))
    assert_exact(out, np.maximum(a @ b.T, 0) @ c.T)
    compiled = two_layers.compile(x, first, second, out)
    assert "stage 2 of 2, which may load `second` before" in compiled.explanation
    assert not any(argument["constant"] for argument in compiled.plan["arguments"])
    unchained = g.Schedule(launch_after_wait=False)
    assert "tile.constant" not in two_layers.compile(x, first, second, out, schedule=unchained).mlir


def test_the_emulator_checks_an_early_load():
    """With the first stage gone, nothing says that the kernel before has ended."""
    (x, first, second), _ = matrices((70, 32), (128, 32), (32, 128))
    arguments = x, first, second, unwritten((70, 32))
    compiled = two_layers.compile(*arguments)
    plan = compiled.plan | {"launches": compiled.plan["launches"][1:]}
    faulty = runtime.load(compiler.Bundle(compiled.ptx, json.dumps(plan), "", None))
    with pytest.raises(g.EmulationError, match=r"early access: byte \d+ of `second`"):
        on_emulator(faulty.launch, runtime.bind(*arguments))


def test_a_stage_with_no_items_still_guards_the_next():
    @g.kernel
    def kernel(a: bf16[64, 32], marks: f32[4], count: i32, out: f32[64, 64]):
        for i in g.work(count):
            marks[i] = 1.0
        for _ in g.work(1):
            out[:, :] = g.dot(a[:, :], a[:, :].T)

    (a,), (x,) = matrices((64, 32))
    on_emulator(kernel, a, unwritten(4), 0, out := unwritten((64, 64)))
    assert_exact(out, x @ x.T)


def test_a_count_from_one_stage_sizes_the_next(device):
    @g.kernel
    def kernel(labels: i32[M], out: i32[M]):
        count = g.scratch(i32[1])
        for _ in g.work(1):
            count[0] = 0
        for m in g.work(g.blocks(M, 32)):
            g.atomic_add(count, 0, labels[m].sum())
        for i in g.work(count[0]):
            out[i] = i

    labels, out = np.arange(100, dtype=np.int32) % 2, np.full(100, -1, np.int32)
    device(kernel, labels, out)
    assert_exact(out, [*range(50), *[-1] * 50])


def test_stages_agree_on_what_the_compiler_chooses(device):
    @g.kernel
    def kernel(x: f32[M, 64], out: f32[M], copy: f32[M, 64], *, PART=g.auto(16, 32), BM=g.auto):
        parts = g.scratch(f32[M, 64 // PART])
        for m, k in g.work(g.blocks(M, BM), g.blocks(64, PART)):
            parts[m, k // PART] = x[m, k].sum(axis=1, keepdims=True)
        for m in g.work(g.blocks(M, BM)):
            out[m] = parts[m, :].sum(axis=1) + 1000 * m.size
        for m, n in g.work(g.blocks(M), g.blocks(64)):
            copy[m, n] = x[m, n] + BM

    x, out, copy = small_integers(RNG, (37, 64), np.float32), unwritten(37), unwritten((37, 64))
    device(kernel, x, out, copy)
    chosen = (copy - x)[0, 0]
    assert_exact(copy, x + chosen)
    assert_exact(out, x.sum(1) + 1000 * chosen)
    assert kernel.choose(x, out, copy)["PART"] in (16, 32)


def test_the_explanation_says_when_a_stage_falls_back(monkeypatch):
    @g.kernel
    def twice(x: f32[M, N], out: f32[M, N]):
        between = g.scratch(f32[M, N])
        for source, target in ((x, between), (between, out)):
            for m, n in g.work(g.blocks(M), g.blocks(N)):
                target[m, n] = source[m, n] + 1

    def refuse_the_first_choice(source, *others):
        if "twice.2" in source and refused.setdefault("source", source) == source:
            raise g.CompileError("too large", _refusal=Refusal("registers", 300, 232, ""))
        return real(source, *others)

    real, refused = compiler.compile_for, {}
    monkeypatch.setattr(compiler, "compile_for", refuse_the_first_choice)
    explanation = twice.compile(*[f32[4096, 4096]] * 2).explanation
    assert "in stage 2, the cost model's first choice does not fit" in explanation


def test_a_size_that_any_stage_refuses_is_passed_over():
    @g.kernel
    def kernel(x: f32[M, 256], out: f32[M, 256], *, BM=g.auto):
        middle = g.scratch(f32[M, 256])
        for m in g.work(g.blocks(M, BM)):
            middle[m, :] = x[m, :]
        for row, n in g.work(M, g.blocks(256, g.auto(32, 128, 256))):
            assert n.size != 128
            out[row, n] = middle[row, n] + n.size
        for _ in g.work(1):
            assert BM >= 16
            out[0, 0] = float(BM)

    out = unwritten((3, 256))
    on_emulator(kernel, np.zeros((3, 256), np.float32), out)
    assert out[0, 0] >= 16 and out[1, 1] in (32, 256)


def test_an_export_and_precompiling_cover_every_size(tmp_path, monkeypatch):
    @g.kernel
    def kernel(x: bf16[M, 64], w: bf16[64, 64], out: f32[M, 64], *, BM=g.auto(8, 128)):
        between = g.scratch(f32[M, 64])
        for m in g.work(g.blocks(M, BM)):
            between[m, :] = g.dot(x[m, :], w[:, :].T)
        for m in g.work(g.blocks(M, 64)):
            out[m, :] = between[m, :] * 2

    def tensors(rows):
        return bf16[rows, 64], bf16[64, 64], f32[rows, 64]

    export.kernel(kernel.compile(*tensors(4)), tmp_path)
    index = json.loads((tmp_path / "kernel.json").read_text())
    assert len(index["kernels"]) > 1
    (x, w), (a, b) = matrices((130, 64), (64, 64))
    for files in index["kernels"]:
        ptx, plan = ((tmp_path / files[kind]).read_text() for kind in ("ptx", "plan"))
        call = runtime.bind(x, w, out := unwritten((130, 64)))
        on_emulator(runtime.load(compiler.Bundle(ptx, plan, "", None)).launch, call)
        assert_exact(out, 2 * a @ b.T)

    kernel.precompile(*tensors(M))
    monkeypatch.setattr(compiler, "compile_for", None)
    assert all(kernel.compile(*tensors(rows)).cubin for rows in (2, 3000, 10**7))


def test_scratch_scales_lie_in_columns():
    @g.kernel
    def kernel(w: e4m3[64, 256], w_scale: f32[1, 2], out: f32[M, 64]):
        values, scales = g.scratch(e4m3[M, 256]), g.scratch(f32[M, 2])
        for m in g.work(g.blocks(M, 8)):
            values[m, :], scales[m, :] = 1.0, 1.0
        x, y = g.scaled(values, scales, (1, 128)), g.scaled(w, w_scale, (128, 128))
        for m in g.work(g.blocks(M, 64)):
            out[m, :] = g.dot(x[m, :], y[:, :].T)

    assert "memref<?x2xf32, strided<[1, ?]>>" in kernel.mlir(e4m3[64, 256], f32[1, 2], f32[9, 64])


def test_each_stage_has_a_timeline(tmp_path):
    x, out = small_integers(RNG, (50, 10), np.float32), unwritten((50, 10))
    with g.timeline(tmp_path / "trace.json"):
        on_emulator(less_column_sums, x, out)
    assert_exact(out, x - x.sum(0))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == [f"launch {n}: less_column_sums.{n}" for n in range(1, 5)]


def test_a_tuned_kernel_may_have_stages(device, tmp_path):
    tuned = g.autotune({"ROWS": [16, 32]}, file=tmp_path / "t.json", refine=False, progress=False)
    x, out = small_integers(RNG, (50, 10), np.float32), unwritten((50, 10))
    device(tuned(less_column_sums), x, out)
    assert_exact(out, x - x.sum(0))


def test_the_caller_may_provide_the_scratch_memory():
    x, out = small_integers(RNG, (50, 10), np.float32), unwritten((50, 10))
    compiled, call = less_column_sums.compile(x, out), runtime.bind(x, out)
    loaded = runtime.load(compiler.Bundle(compiled.ptx, json.dumps(compiled.plan), "", None))
    memory = np.zeros(loaded.workspace_bytes(call, None) + 1, np.uint8)[1:]
    with pytest.raises(g.ArgumentError, match=f"has 100 bytes, but .* needs {memory.size}"):
        on_emulator(loaded.launch, call, None, None, memory.ctypes.data, 100)
    on_emulator(loaded.launch, call, None, None, memory.ctypes.data, memory.size)
    assert_exact(out, x - x.sum(0))
    assert memory.any()


@g.kernel
def greedy(out: f32[4], size: i32):
    large = g.scratch(f32[size, 1 << 24])
    for _ in g.work(1):
        large[0, :4] = 1.0
    for _ in g.work(1):
        out[:] = large[0, :4]


def test_scratch_that_cannot_be_had_is_an_error():
    with pytest.raises(MemoryError, match=f"cannot allocate a workspace of {1 << 56} bytes"):
        on_emulator(greedy, unwritten(4), 1 << 30)
    with pytest.raises(g.ArgumentError, match="`scratch 1` may be empty"):
        on_emulator(greedy, unwritten(4), -1)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scratch_that_pytorch_cannot_give_is_its_error(where):
    torch = pytest.importorskip("torch")
    kind = {"cpu": RuntimeError, "cuda": torch.OutOfMemoryError}
    # Calls of one layout share an allocator, so this layout is one that NumPy's calls lack.
    out = torch.zeros(8, device=where)[::2]
    with g.emulate():
        with pytest.raises(kind[where], match=r"cannot allocate \d+ bytes of scratch memory"):
            greedy(out, 1 << 30)
        greedy(out, 1)
    assert (out == 1).all()


def read_before_written(x):
    empty = g.scratch(f32[8])
    for _ in g.work(1):
        x[:] = empty[:]


def added_to_before_written(x):
    empty = g.scratch(f32[8])
    for _ in g.work(1):
        g.atomic_add(empty, ..., x[:])


def stale_load(x):
    old = x[0]
    for _ in g.work(1):
        x[:] = 1.0
    for _ in g.work(1):
        x[:] = old


def sized_by_memory(x):
    g.scratch(f32[x[0].to(i32)])


def made_in_a_loop(x):
    for _ in g.work(1):
        g.scratch(f32[8])


def named_twice(x):
    g.scratch(f32[8], "x")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (read_before_written, "nothing has been stored to `scratch 1` yet"),
        (added_to_before_written, "nothing has been stored to `scratch 1` yet"),
        (stale_load, r"loads from `x` before a `work` loop writes it.*\n +old = x\[0\]"),
        (sized_by_memory, "must come from sizes and scalar arguments"),
        (made_in_a_loop, "stands outside the `work` loops"),
        (named_twice, "needs a name of its own"),
    ],
)
def test_refusals(body, message):
    @g.kernel
    def kernel(x: f32[8]):
        body(x)

    with pytest.raises(g.CompileError, match=message):
        kernel.mlir(f32[8])
