"""Exported kernels, run from their files, from C and from the C++ example."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from dsl_support import BF16, Problem, assert_exact, embedded, on_emulator, unwritten
from runtime_support import run
from test_examples import run_page

import gemmc as g
from gemmc import compiler, export, f32, runtime
from gemmc.compiler import _cache, _tools
from gemmc.export import _cli

ROOT = Path(__file__).resolve().parents[3]
SAMPLE = ROOT / "test/data/export-v1"
N = g.Size("N", dynamic=True)

# It prints the result of a kernel called `scale`.
PROGRAM = r"""
#include "scale.h"
#include <stdio.h>

int main(void) {
  _Alignas(16) float x[] = {1, 2, 3, 4}, y[4];
  int64_t size = 4, stride = 1;
  gemmc_argument arguments[scale_ARGUMENTS] = {
      [scale_ARGUMENT_x] = {GEMMC_TENSOR, GEMMC_HOST, "f32", x, &size, &stride, 1, 0, 0, 0},
      [1] = {.kind = GEMMC_REAL, .real = 2.5},
      [scale_ARGUMENT_y] = {GEMMC_TENSOR, GEMMC_HOST, "f32", y, &size, &stride, 1, 0, 0, 0}};
  gemmc_launch_options options = {.size = sizeof options, .emulator_sms = 1};
  scale_kernels kernels;
  if (scale_create(&kernels, GEMMC_HOST) || scale_launch(&kernels, arguments, &options))
    return puts(gemmc_last_error()), 1;
  scale_destroy(&kernels);
  printf("%g %g %g %g", y[0], y[1], y[2], y[3]);
  fwrite(scale_code[0].cubin, 1, scale_code[0].cubin_bytes, stderr);
}
"""


@g.kernel
def scale(x: f32[N], factor: f32, y: f32[N]):
    for n in g.work(g.blocks(N, 128)):
        y[n] = x[n] * factor


def run_from_c(folder, prefix, scratch):
    (scratch / "main.c").write_text(PROGRAM)
    flags = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{folder}"]
    runtime = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgemmc"]
    run(os.environ.get("CC", "cc"), scratch / "main.c", "-o", scratch / "main", *flags, *runtime)
    result = run(scratch / "main")
    assert result.stdout == b"2.5 5 7.5 10"
    assert result.stderr == (folder / "scale.0.cubin").read_bytes()


def load(folder, name, rows):
    """What a program that reads the files, and not the header, would do."""
    index = json.loads((folder / f"{name}.json").read_text())
    assert (index["format"], index["version"]) == ("gemmc-export", 1)
    choice = next(c for c in index["choices"] if c["max_rows"] is None or rows <= c["max_rows"])
    files = {kind: folder / file for kind, file in index["kernels"][choice["kernel"]].items()}
    code = files["ptx"].read_text(), files["plan"].read_text(), "", files["cubin"].read_bytes()
    kernel = runtime.load(compiler.Bundle(*code))
    return lambda *arguments: kernel.launch(runtime.bind(*arguments))


def test_a_version_1_export_runs_from_its_files(device):
    x, y = np.arange(300, dtype=np.float32), unwritten(300)
    device(load(SAMPLE, "scale", 300), x, 2.5, y)
    assert_exact(y, x * 2.5)


def test_a_version_1_header_runs_from_c(prefix, tmp_path):
    run_from_c(SAMPLE, prefix, tmp_path)


def test_a_version_1_cache_entry_is_read(monkeypatch):
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(ROOT / "test/data/cache"))
    assert _cache.read(_cache.key("sample")) == {"plan.json": b"{}\n", "kernel.cubin": b"\0\xff"}


def test_a_kernel_runs_from_c(prefix, tmp_path):
    assert export.kernel(scale.compile(f32[8], 1.0, f32[8]), tmp_path) == tmp_path / "scale.h"
    run_from_c(tmp_path, prefix, tmp_path)


def test_names_and_paths_stay_text(prefix, tmp_path, capsys):
    folder = tmp_path / "a b;$(c)"
    source = scale.mlir(f32[8], 1.0, f32[8]).replace('@"scale"', r'@"../*/ scale\22??/\0A"')
    (tmp_path / "k.mlir").write_text(source.replace('"factor"', r'"*/ \22\0A#error"'))
    assert _cli.main([str(tmp_path / "k.mlir"), "-o", str(folder)]) == 0
    assert capsys.readouterr().out == f"{folder}/scale.h\n"
    assert {path.name for path in tmp_path.iterdir()} == {"k.mlir", folder.name}
    run_from_c(folder, prefix, tmp_path)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("scale", "scale"),
        (r"../*/ a_ é$name\22??/\0A", "a__name"),
        ("9", "kernel_9"),
        ("GemmC", "kernel_GemmC"),
        ("gemmc_kernel", "kernel_gemmc_kernel"),
        ("gemmcore", "gemmcore"),
        ("features", "kernel_features"),
        ("x" * 199 + "_y", "x" * 199),
    ],
    ids=range(8),
)
def test_gemm_opt_writes_the_same_export(tmp_path, spelling, name):
    source = scale.mlir(f32[8], 1.0, f32[8]).replace('@"scale"', f'@"{spelling}"')
    (tmp_path / "k.mlir").write_text(source.replace('"factor"', r'"*/ \22\0A#error"'))
    assert _cli.main([str(tmp_path / "k.mlir"), "-o", str(tmp_path / "python")]) == 0
    options = ["--emit=export", f"--ptxas={_tools.find_ptxas().path}", "-o", tmp_path / "tool"]
    run(_tools.find_tool("gemm-opt"), tmp_path / "k.mlir", *options)
    ours, theirs = (
        {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}
        for folder in ("tool", "python")
    )
    assert ours == theirs and f"{name}.h" in ours


@pytest.mark.parametrize("name", ["../x", "a b", "1x", "", "é", "x\n", "x" * 201, 3])
def test_a_name_that_is_no_identifier_is_refused(tmp_path, name):
    with pytest.raises(g.ArgumentError, match="`name`"):
        export.scaled_mm(64, 128, tmp_path, name=name)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gemmc", "gemmc_kernel", "GEMMC_x", "stdint", "features"])
def test_a_name_that_collides_with_the_runtimes_is_refused(tmp_path, name):
    with pytest.raises(g.ArgumentError, match="collides with the runtime's"):
        export.scaled_mm(64, 128, tmp_path, name=name)


@pytest.mark.parametrize("option", [False, True])
def test_gemm_opt_leaves_ptx_to_the_driver_if_asked(tmp_path, monkeypatch, option):
    (tmp_path / "k.mlir").write_text(scale.mlir(f32[8], 1.0, f32[8]))
    command = [_tools.find_tool("gemm-opt"), tmp_path / "k.mlir", *["--ptxas=driver"] * option]
    if not option:
        monkeypatch.setenv("GEMMC_PTXAS", "driver")
    assert b".entry" in run(*command, "--emit=ptx").stdout
    run(*command, "--emit=bundle", "-o", tmp_path / "bundle")
    assert set(os.listdir(tmp_path / "bundle")) == {"kernel.ptx", "plan.json", "explain.txt"}
    for flag in ("--emit=cubin", "--emit=export", "--report"):
        result = subprocess.run([*command, flag, "-o", tmp_path / "x"], capture_output=True)
        assert result.returncode == 1 and b"=driver rules out" in result.stderr


def test_gemm_opt_never_skips_a_ptxas_that_was_named(tmp_path, monkeypatch):
    (tmp_path / "k.mlir").write_text(scale.mlir(f32[8], 1.0, f32[8]))
    monkeypatch.setenv("GEMMC_PTXAS", str(tmp_path / "missing"))
    command = [_tools.find_tool("gemm-opt"), tmp_path / "k.mlir", "--emit=ptx"]
    assert b"which is not a program" in subprocess.run(command, capture_output=True).stderr


def test_failures_name_their_cause(tmp_path, capsys, monkeypatch):
    (tmp_path / "bad.mlir").write_text("func.func @f(")
    assert _cli.main([str(tmp_path / "bad.mlir"), "-o", str(tmp_path)]) == 1
    assert "bad.mlir:1:" in capsys.readouterr().err
    with pytest.raises(g.ArgumentError, match="cannot export to"):
        export.kernel(scale.compile(f32[8], 1.0, f32[8]), tmp_path / "bad.mlir")
    with pytest.raises(g.ArgumentError, match="must come from a kernel's `compile`"):
        export.kernel(scale, tmp_path)
    monkeypatch.setenv("GEMMC_PTXAS", "driver")
    with pytest.raises(g.CompileError, match="needs ptxas"):
        export.kernel(scale.compile(f32[8], 1.0, f32[8]), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["bad.mlir"]


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    """The export that examples/cpp/CMakeLists.txt asks for."""
    folder = tmp_path_factory.mktemp("kernels")
    first_line = (ROOT / "examples/cpp/CMakeLists.txt").read_text().splitlines()[0]
    assert _cli.main([*first_line.split()[4:-1], str(folder)]) == 0
    return folder


@pytest.mark.parametrize("m", [1, 17, 133, 1025])
def test_a_weight_shapes_set_serves_every_m(device, linear, m):
    problem, out = Problem.draw(m, 256, 512), unwritten((m, 256))
    a_scale = embedded(problem.a_scale, after=-m % 4, order="F")
    device(load(linear, "linear", m), problem.a, a_scale, problem.b, problem.b_scale, out)
    assert_exact(out, problem.product())


@pytest.mark.parametrize("m", [1, 2, 3, 17, 133, 1025])
def test_a_set_refuses_the_same_layouts_at_every_m(linear, m):
    a, scales, b, b_scale = Problem.draw(m, 256, 512)
    unpadded, shifted = embedded(scales, order="F"), embedded(scales, before=1, order="F")
    for a_scale in (unpadded, shifted, np.ascontiguousarray(scales)):
        with pytest.raises(g.ArgumentError, match="`a_scale` must"):
            on_emulator(load(linear, "linear", m), a, a_scale, b, b_scale, unwritten((m, 256)))


@pytest.mark.parametrize(
    ("k", "options"), [(384, {"row_major_scales": True}), (128, {"scale_dtype": g.e8m0})]
)
def test_a_sets_kernels_have_the_same_guards(tmp_path, k, options):
    export.scaled_mm(64, k, tmp_path, **options)
    plans = [json.loads(path.read_text()) for path in tmp_path.glob("*.plan.json")]
    rules = {frozenset((r.get("argument"), r["message"]) for r in p["guards"]) for p in plans}
    assert len(plans) > 1 and len(rules) == 1


ROWS, DEPTH = g.Size("M", dynamic=True), g.Size("K")


@g.kernel
def repeated(count: g.i32, a: g.bf16[ROWS, DEPTH], b: g.bf16[256, DEPTH], out: f32[ROWS, 256]):
    """Its first `count` rows. The tiles depend on an integer, and not on the first argument."""
    for m, n in g.work(g.blocks(count), g.blocks(256)):
        acc = g.accumulator(m, n)
        for k in g.steps(DEPTH, g.auto):
            acc += g.dot(a[m, k], b[n, k].T)
        out[m, n] = acc


# For each count, it prints which kernel the header launches.
CHOOSING = r"""
#include <gemmc/gemmc.h>
#include <stdio.h>
#include <stdlib.h>
#define gemmc_launch(kernel, ...) (printf("%d ", (int)(size_t)(kernel)), GEMMC_OK)
#include "repeated.h"

int main(int count, char **values) {
  repeated_kernels kernels;
  for (size_t i = 0; i < sizeof kernels.kernel / sizeof *kernels.kernel; ++i)
    kernels.kernel[i] = (gemmc_kernel *)i;
  for (int i = 1; i < count; ++i) {
    int64_t sizes[] = {atoi(values[i]), 64};
    gemmc_argument tensor = {.kind = GEMMC_TENSOR, .sizes = sizes, .rank = 2};
    gemmc_argument all[] = {{.kind = GEMMC_INTEGER, .integer = sizes[0]}, tensor, tensor, tensor};
    repeated_launch(&kernels, all, NULL);
  }
}
"""


def test_a_kernel_with_open_sizes_is_exported_for_every_size(prefix, tmp_path):
    def compiled(m):
        return repeated.compile(m, g.bf16[m, 64], g.bf16[256, 64], f32[m, 256])

    export.kernel(compiled(16), tmp_path)
    (tmp_path / "main.c").write_text(CHOOSING)
    flags = f"-I{prefix}/include", "-o", tmp_path / "main"
    run(os.environ.get("CC", "cc"), tmp_path / "main.c", *flags)
    counts = 1, 300, 20000
    chosen = run(tmp_path / "main", *map(str, counts)).stdout.decode().split()
    assert len(set(chosen)) > 1
    for m, index in zip(counts, chosen, strict=True):
        assert (tmp_path / f"repeated.{index}.ptx").read_text() == compiled(m).ptx
    a, b, out = np.ones((133, 64), BF16), np.ones((256, 64), BF16), unwritten((133, 256))
    on_emulator(load(tmp_path, "repeated", 133), 133, a, b, out)
    assert (out == 64).all()


def test_a_set_refuses_another_weight_shape(linear):
    a, a_scale, b, b_scale = Problem.draw(4, 128, 512)
    inputs = a, np.asfortranarray(a_scale), b, b_scale
    with pytest.raises(g.ArgumentError, match="`b` must have 256 elements"):
        on_emulator(load(linear, "linear", 4), *inputs, unwritten((4, 256)))


@pytest.mark.parametrize("where", ["the emulator", pytest.param("GPU 0", marks=pytest.mark.gpu)])
def test_the_cpp_example(prefix, linear, tmp_path, where):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DKERNELS={linear}", "-GNinja"]
    options.append(f"-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit={where != 'GPU 0'}")
    run("cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, *options)
    run("cmake", "--build", tmp_path)
    lines = run(tmp_path / "linear").stdout.decode().splitlines()
    assert lines == [f"M = {m} is right on {where}" for m in (1, 33, 133)]


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("export.md", "python")
