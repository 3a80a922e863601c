"""Names and paths stay text in every tool, sizes past the limits are refused, and nothing but
gemmc's own programs and ptxas is needed."""

import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from dsl_support import E4M3, assert_exact, on_emulator, unwritten

import gemmc as g
from gemmc.compiler import _tools

SOURCE = """
import gemmc as g
N = g.Size("N", dynamic=True)
def copy(größe: g.f32[N], y: g.f32[N], *, BN=128):
    for n in g.work(g.blocks(N, BN)):
        y[n] = größe[n]
"""
TEXTS = ['a"b\\', "x\n.entry y() { trap; } //", "*/ -o $(id) %s{0}", "内核", "sin", "9", "\udcff"]


def make(name="copy", path="copy.py"):
    names = {}
    exec(compile(SOURCE, path, "exec"), names)
    names["copy"].__name__ = name
    return g.kernel(names["copy"])


@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_a_kernels_name_and_path_stay_text(device, tmp_path, text):
    kernel, x, y = make(text, f"/{text}.py"), np.arange(200, dtype=np.float32), unwritten(200)
    compiled = kernel.compile(x, y)
    assert compiled.cubin and compiled.plan["arguments"][0]["name"] == "größe"
    assert (
        sum(
            line.lstrip().startswith((".entry", ".visible .entry"))
            for line in compiled.ptx.splitlines()
        )
        == 1
    )
    with g.timeline(tmp_path / "trace.json"):
        device(kernel, x, y)
    assert_exact(y, x)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_the_paths_of_tools_and_folders_stay_text(tmp_path, monkeypatch):
    folder = tmp_path / "-o a,b; $(touch x) \"'\n"
    folder.mkdir()
    (folder / "ptxas").symlink_to(_tools.find_ptxas().path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    for variable, value in [("TMPDIR", ""), ("GEMMC_CACHE_DIR", "c"), ("GEMMC_PTXAS", "ptxas")]:
        monkeypatch.setenv(variable, str(folder / value))
    assert make().compile(g.f32[8], g.f32[8]).cubin.startswith(b"\x7fELF")
    assert list(tmp_path.iterdir()) == [folder]
    assert sorted(path.name for path in folder.iterdir()) == ["c", "ptxas"]


def test_a_first_call_needs_no_compiler_on_the_path(tmp_path):
    program = f"{SOURCE}\nassert g.kernel(copy).compile(g.f32[8], g.f32[8]).cubin"
    settings = {"PATH": "", "CC": "", "CXX": "", "CUDA_HOME": "", "GEMMC_CACHE_DIR": str(tmp_path)}
    settings["GEMMC_PTXAS"] = _tools.find_ptxas().path
    (tmp_path / "program.py").write_text(program, encoding="utf-8")
    subprocess.run([sys.executable, tmp_path / "program.py"], check=True, env=os.environ | settings)


def test_sizes_past_the_limits_are_refused_at_once():
    a, b = np.broadcast_to(np.ones(128, E4M3), (2**31, 128)), np.ones((8, 128), E4M3)
    a_scale, b_scale = np.broadcast_to(np.float32(1), (2**31, 1)), np.ones((1, 1), np.float32)
    with pytest.raises(g.ArgumentError, match=r"`a` .* must be below 2\^31"):
        on_emulator(g.ops.scaled_mm, a, a_scale, b, b_scale, out=unwritten((1, 8)))
    for size in (2**20, 2**30, 2**70):
        with pytest.raises(g.CompileError, match=r"copy\.py:\d+"):
            make().compile(g.f32[8], g.f32[8], BN=size)
