"""No library kernel touches memory outside its tensors.

compute-sanitizer does not see what TMA reads, so the emulator makes the same calls.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from dense_kernel import dense
from dsl_support import Problem, on_emulator, unwritten
from runtime_support import kernel

import gemmc as g
from gemmc.runtime import bind

CALLS = Path(__file__).resolve().parents[1] / "library_calls.py"
MEMCHECK_SECONDS = 110
# A tensor that claims more rows than were allocated.
OVERRUN = """if True:
    import torch, gemmc

    class Overstated:
        def __init__(self, tensor):
            self.tensor = tensor
            self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | {"shape": (8, 64)}

    x = torch.ones(7, 64, device="cuda")
    gemmc.ops.quantize(torch.as_tensor(Overstated(x), device="cuda"))
    torch.cuda.synchronize()
"""


def memcheck(*arguments):
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if tool is None:
        pytest.skip("needs compute-sanitizer")
    # Padding keeps an overrun from landing in the next tensor.
    options = ["--error-exitcode=9", "--padding=65536", "--target-processes=application-only"]
    # Unlike a limit in `run`, this also ends the program that the tool started.
    limit = ["timeout", "--signal=KILL", str(MEMCHECK_SECONDS)]
    return subprocess.run(
        [*limit, tool, "--tool=memcheck", *options, sys.executable, *arguments],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_every_kernel_keeps_to_its_tensors_and_its_sms_on_the_emulator():
    command = [sys.executable, CALLS, "--emulate", "--every", "--num-sms=61"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "launched all" in run.stdout, run.stderr


@pytest.mark.gpu
def test_every_kernel_runs_on_a_gpu():
    """This also compiles, beside the other tests, all that memcheck and the soak will need."""
    run = subprocess.run([sys.executable, CALLS, "--every"], capture_output=True, text=True)
    assert run.returncode == 0 and "launched all" in run.stdout, run.stderr


# It waits for the GPU at every launch and allocation, each time behind every other process.
@pytest.mark.alone
@pytest.mark.gpu
def test_every_kernel_passes_memcheck():
    run = memcheck(CALLS, "--every")
    print(run.stdout)
    assert run.returncode == 0
    assert "launched all" in run.stdout and "ERROR SUMMARY: 0 errors" in run.stdout


@pytest.mark.alone
@pytest.mark.gpu
def test_memcheck_sees_one_row_too_many():
    run = memcheck("-c", OVERRUN)
    print(run.stdout[:1500])
    assert run.returncode != 0
    assert "Invalid __global__ read" in run.stdout and "quantize" in run.stdout


def test_the_emulator_sees_a_tensor_map_with_one_row_too_many():
    arguments = *Problem.draw(133, 128, 128), None, unwritten((133, 128))
    compiled = dense.compile(*arguments)
    for parameter in compiled.plan["launches"][0]["parameters"]:
        if parameter["kind"] == "tensor_map" and parameter["address"] == ["address", "a"]:
            parameter["sizes"][1] = 134
    faulty, given = kernel(compiled.plan, compiled.ptx), [x for x in arguments if x is not None]
    with pytest.raises(g.EmulationError, match="out of bounds"):
        on_emulator(faulty.launch, bind(*given))
