"""Holds the verifiers to ptxas and the emulator, on random programs that start their own MMAs.

Each program is compiled with `--no-cubin`, so that only the verifiers judge it. If they accept it,
ptxas must have no objection, and the result must be right. campaign.py makes longer runs.
"""

import re
import subprocess
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from mma_kernels import MmaKernel
from verifier_programs import Program

import gemmc as g
from gemmc import compiler, runtime
from gemmc.compiler import _tools

pytestmark = pytest.mark.skipif(_tools.find_ptxas() is None, reason="needs ptxas")

# Zero, one and several iterations of each loop, and both sides of each branch.
TRIPS = [(0, 0), (1, 2), (2, 1), (3, 0), (2, 3)]
VERDICTS = "MMA|slot|deadlock|field|cannot prove|registers|shared memory"


def run(*command, text=None):
    return subprocess.run(command, input=text, capture_output=True, text=True)


def refusal_in(result, program):
    """The first error, with its numbers left out. It must be a verdict, at the author's line."""
    first = next(line for line in result.stderr.splitlines() if "error: " in line)
    place, _, message = first.partition("error: ")
    assert result.returncode == 1 and re.search(VERDICTS, message), result.stderr
    assert int(place.split(":")[1]) > program.heading, result.stderr
    return re.sub(r"\b\d+\b", "N", re.sub(r"`\w+`", "X", message))[:90]


def check_results(program, folder, seed):
    ptx, plan = ((folder / name).read_text() for name in ("kernel.ptx", "plan.json"))
    kernel, rng = runtime.load(compiler.Bundle(ptx, plan, "", None)), np.random.default_rng(seed)
    a, b = (rng.integers(-1, 2, shape).astype(np.float32) for shape in program.shapes())
    for p, q in TRIPS:
        out = np.full((len(a), len(b)), np.nan, np.float32)
        call = runtime.bind(a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), out, p, q)
        with g.emulate(sms=2, seed=seed):
            kernel.launch(call, None)
        expected = program.expected(a, b, p, q)
        # Sums that double in each iteration of nested loops outgrow the integers that f32 holds.
        if abs(expected).max() < 2**20:
            np.testing.assert_array_equal(out, expected)


def judge(program, seed):
    """Says what became of one program. Raises if that is a fault of the compiler."""
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as name:
        warnings.simplefilter("ignore")
        folder, tool = Path(name), _tools.find_tool("gemm-opt")
        result = run(tool, "-", "--emit=bundle", "-o", folder, "--no-cubin", text=program.mlir())
        if result.returncode:
            return f"refused: {refusal_in(result, program)}"
        files = folder / "kernel.ptx", "-o", folder / "kernel.cubin"
        report = run(_tools.find_ptxas().path, "-v", "-arch=sm_90a", *files)
        assert report.returncode == 0 and "C75" not in report.stderr, report.stderr
        assert not re.search(r"[1-9]\d* bytes spill", report.stderr), report.stderr
        check_results(program, folder, seed)
    return "right"


def dsl_source_of(seed):
    return MmaKernel(seed).text()


def pipe_source_of(seed):
    return Program(seed).text()


def check_dsl(seed):
    return judge(MmaKernel(seed), seed)


def check_pipe(seed):
    return judge(Program(seed), seed)


@pytest.mark.parametrize("seed", [287, 1501])
def test_a_result_that_is_still_needed_keeps_its_registers(seed):
    assert check_pipe(seed) == "right"


@pytest.mark.parametrize(("check", "count"), [(check_pipe, 30), (check_dsl, 12)])
def test_accepted_programs_are_safe(check, count):
    outcomes = Counter(map(check, range(count)))
    assert count / 3 <= outcomes["right"] < count, outcomes
