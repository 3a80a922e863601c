"""What ptxas would object to is cured or refused first, and a spill's error can be acted on."""

import subprocess

import pytest
from dsl_support import M

import gemmc as g
from gemmc import bf16, f32
from gemmc.compiler import _tools

pytestmark = pytest.mark.skipif(_tools.find_ptxas() is None, reason="needs ptxas")


def without_ptxas(mlir):
    command = [_tools.find_tool("gemm-opt"), "-", "--emit=ptx", "--no-cubin", "--explain"]
    return subprocess.run(command, input=mlir, capture_output=True, text=True)


def test_sums_are_copied_where_ptxas_would_add_a_wait():
    @g.kernel
    def kernel(a: bf16[M, 64], b: bf16[32, 64], out: f32[M, 32]):
        for m in g.work(g.blocks(M, 64)):
            x0, x1, y0, y1 = a[m, :32], a[m, 32:], b[:, :32], b[:, 32:]
            total, other = g.accumulator(m, 32), g.accumulator(m, 32)
            early = g.dot_start(x0, y0.T)
            for _ in g.steps(2):
                total += g.dot(x1, y0.T, other)
                other.set(g.dot(x0, y0.T, g.dot(x0, y1.T)))
            t = g.dot_await(early)
            d, e = g.dot_start(x1, y1.T), g.dot_start(x1, y0.T)
            out[m, :] = total + g.dot_await(d) + g.dot_await(e) + other + t

    compiled = kernel.compile(bf16[300, 64], bf16[32, 64], f32[300, 32])
    assert compiled.cubin
    assert "sums are copied into and out of accumulators" in without_ptxas(compiled.mlir).stderr


def test_a_kernel_that_ptxas_might_serialize_is_refused_without_it():
    @g.kernel
    def kernel(a: bf16[M, 64], b: bf16[136, 64], out: f32[M, 136]):
        for m in g.work(g.blocks(M, 128)):
            x, y = a[m, :], b[:, :]
            mmas = [g.dot_start(x[:, i : i + 16], y[:, i : i + 16].T) for i in (0, 16, 32)]
            first, second, third = [g.dot_await(mma) for mma in mmas]
            out[m, :] = first * second - third

    errors = without_ptxas(kernel.mlir(bf16[300, 64], bf16[136, 64], f32[300, 136])).stderr
    assert "test_registers.py" in errors.splitlines()[0]
    assert "so ptxas may spill or run the MMAs one at a time (C7512)" in errors
    assert errors.count("68 registers: the result of this MMA") == 3


def test_a_spill_names_the_live_tiles_and_its_advice_works():
    @g.kernel
    def kernel(x: f32[M, 4096], out: f32[M, 4096]):
        for m in g.work(g.blocks(M, 4)):
            first, second = g.var(x[m, :]), g.var(x[m + 1, :])
            for _ in g.steps(M):
                first *= second
                second += first
            out[m, :] = first - second

    arguments = f32[64, 4096], f32[64, 4096]
    with pytest.raises(g.CompileError, match="spills") as caught:
        kernel.compile(*arguments, schedule=g.Schedule(warpgroups=1, ctas_per_sm=1))
    assert str(caught.value).count("128 registers: a ") == 2
    assert "set `warpgroups` to 2" in str(caught.value)
    assert kernel.compile(*arguments, schedule=g.Schedule(warpgroups=2, ctas_per_sm=1)).cubin
