"""No library kernel touches memory outside its tensors, by the emulator or compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CALLS = Path(__file__).with_name("library_calls.py")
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
    return subprocess.run(
        [tool, "--tool=memcheck", *options, sys.executable, *arguments],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_every_kernel_keeps_to_its_tensors_and_its_sms_on_the_emulator():
    command = [sys.executable, CALLS, "--emulate", "--num-sms=5"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "launched all" in run.stdout, run.stderr


@pytest.mark.gpu
def test_every_kernel_passes_memcheck():
    run = memcheck(CALLS, "--every")
    print(run.stdout)
    assert run.returncode == 0
    assert "launched all" in run.stdout and "ERROR SUMMARY: 0 errors" in run.stdout


@pytest.mark.gpu
def test_memcheck_sees_one_row_too_many():
    run = memcheck("-c", OVERRUN)
    print(run.stdout[:1500])
    assert run.returncode != 0
    assert "Invalid __global__ read" in run.stdout and "quantize" in run.stdout
