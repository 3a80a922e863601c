"""No random pipe program that the verifiers accept may serialize, race, deadlock or be wrong.

GEMMC_RANDOM_PROGRAMS sets how many to try.
"""

import os
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest
from verifier_programs import DEPTH, ROWS, TURNS, Program

from gemmc import compiler, runtime
from gemmc._errors import CompileError
from gemmc.compiler import _tools
from gemmc.runtime._emulate import emulate

PROGRAMS = int(os.environ.get("GEMMC_RANDOM_PROGRAMS", "40"))
# Zero, one and several trips of each loop, and both sides of each branch.
TRIPS = [(0, 0), (1, 2), (2, 1), (3, 0), (2, 3)]
VERDICTS = "MMA|slot|deadlock|field|cannot prove"


def is_accepted(seed, folder):
    program = Program(seed)
    try:
        bundle = compiler.compile_source(program.text(), cubin=False)
    except CompileError as error:
        assert re.search(f"error: .*({VERDICTS})", str(error).splitlines()[0]), error
        return False

    ptx = folder / "kernel.ptx"
    ptx.write_text(bundle.ptx)
    command = [_tools.find_ptxas().path, "-arch=sm_90a", "-v", ptx, "-o", folder / "kernel.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "C75" not in log, log

    rng = np.random.default_rng(seed)
    a, b = (
        rng.integers(-1, 2, (rows, TURNS * DEPTH)).astype(np.float32)
        for rows in (ROWS * program.ctas, program.columns)
    )
    kernel = runtime.load(bundle)
    for p, q in TRIPS:
        out = np.full((len(a), len(b)), np.nan, np.float32)
        call = runtime.bind(a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), out, p, q)
        with emulate(seed=seed):
            kernel.launch(call, None)
        np.testing.assert_array_equal(out, program.expected(a, b, p, q))
    return True


@pytest.mark.skipif(_tools.find_ptxas() is None, reason="needs ptxas")
@pytest.mark.parametrize("seed", [287, 1501])
def test_a_result_that_is_still_needed_keeps_its_registers(seed, tmp_path):
    assert is_accepted(seed, tmp_path)


@pytest.mark.skipif(_tools.find_ptxas() is None, reason="needs ptxas")
def test_accepted_programs_are_safe(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path / "cache"))
    accepted = 0
    for seed in range(PROGRAMS):
        try:
            accepted += is_accepted(seed, tmp_path)
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n{Program(seed).text()}") from error
    print(f"{accepted} of {PROGRAMS} accepted")
    assert PROGRAMS / 2 <= accepted < PROGRAMS
