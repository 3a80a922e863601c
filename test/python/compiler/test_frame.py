"""What holds of the compiler as a whole: dumps compile, and loops in turn share their stages."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from dsl_support import BF16, K, M, N, assert_exact, matrices, on_emulator

import gemmc as g
from gemmc import bf16
from gemmc.bench import _readme
from gemmc.compiler import _tools

DENSE = Path(__file__).resolve().parents[3] / "examples/dense.mlir"


def compile_file(path, folder, *options):
    command = [_tools.find_tool("gemm-opt"), path, "--emit=bundle", "--no-cubin", "-o", folder]
    subprocess.run([*command, *options], check=True)
    return [(folder / name).read_text() for name in ("kernel.ptx", "plan.json")]


def test_a_dump_after_any_pass_compiles_to_the_same_code(tmp_path):
    options = [
        "--mlir-print-ir-after-all",
        "--mlir-print-ir-after-change",
        "--mlir-print-debuginfo",
    ]
    options += ["--mlir-print-ir-module-scope", f"--mlir-print-ir-tree-dir={tmp_path / 'dumps'}"]
    expected = compile_file(DENSE, tmp_path, "--max-shared-memory=180000", *options)
    dumps = sorted((tmp_path / "dumps").rglob("*.mlir"))
    assert len(dumps) > 15
    assert [dump.name for dump in dumps if compile_file(dump, tmp_path) != expected] == []


@g.kernel
def in_turn(a: bf16[M, K], b: bf16[N, K], out: bf16[M, N], *, loops):
    for m, n in g.work(g.blocks(M, 128), g.blocks(N, 128)):
        acc, part = g.accumulator(m, n), a.shape[1] // loops
        for first in range(0, a.shape[1], part):
            for k in g.steps(first + part, 64, start=first):
                acc += g.dot(a[m, k], b[n, k].T)
        out[m, n] = acc


@pytest.mark.parametrize("loops", [4, 6])
def test_loops_in_turn_have_the_stages_of_one(loops):
    (a, b), (x, w) = matrices((130, 1536), (128, 1536))
    out = np.zeros((130, 128), BF16)

    def stages(loops):
        return re.findall(r"stages = \d+", in_turn.compile(a, b, out, loops=loops).explanation)

    assert len(stages(1)) == 1
    assert stages(loops) == stages(1)
    on_emulator(in_turn, a, b, out, loops=loops)
    assert_exact(out, x @ w.T)


@pytest.mark.parametrize(("m", "n", "k"), [(16, 4096, 7168), (4096, 24576, 1536)])
def test_the_readmes_kernel_runs_ptxas_once(m, n, k, tmp_path):
    if not (ptxas := _tools.find_ptxas()):
        pytest.skip("needs ptxas")
    counter, log = tmp_path / "ptxas", tmp_path / "runs"
    counter.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec "{ptxas.path}" "$@"\n')
    counter.chmod(0o755)
    operands = g.e4m3[m, k], g.f32[k // 128, m].T, g.e4m3[n, k], g.f32[n // 128, k // 128]
    source = _readme.linear.mlir(*operands, g.f32[n], g.bf16[m, n])
    command = [_tools.find_tool("gemm-opt"), "-", "--emit=ptx", f"--ptxas={counter}"]
    subprocess.run(command, input=source, text=True, capture_output=True, check=True)
    assert log.read_text().count("sm_90a") == 1
