"""Times the host's side of a dense call: the first one, which compiles, and a warm one.

Run as a module, this file is the fresh process in which that is measured.
"""

from __future__ import annotations

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ._results import HostResult
from ._work import LABELS, TOLERANCE, BenchError, Shape

if TYPE_CHECKING:
    from ._data import DenseSet

DEFAULT_SHAPE = (16, 4096, 7168)
CACHE_VARIABLES = {"gemmc": "GEMMC_CACHE_DIR", "deepgemm": "DG_JIT_CACHE_DIR"}

# Few enough calls that the driver's queue never fills, which would time the GPU instead.
_BATCH = 200
_BATCHES = 15
_TIMEOUT_S = 300


def measure_host(name: str, shape: Shape) -> HostResult:
    command = [sys.executable, "-m", __name__, name, *map(str, shape)]
    with tempfile.TemporaryDirectory() as cache:
        # The driver has a cache of its own, for kernels loaded as PTX.
        cold = {CACHE_VARIABLES[name]: cache, "CUDA_CACHE_DISABLE": "1"}
        try:
            child = subprocess.run(
                command, env=os.environ | cold, capture_output=True, text=True, timeout=_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise BenchError(f"timing {LABELS[name]}'s calls took over {_TIMEOUT_S} s") from None
        if child.returncode:
            raise BenchError(f"timing {LABELS[name]}'s calls failed:\n{child.stderr.strip()}")
        if not any(Path(cache).iterdir()):
            raise BenchError(
                f"{LABELS[name]} wrote nothing to {CACHE_VARIABLES[name]}, "
                "so its first call was not a cold one"
            )
    return cast(HostResult, json.loads(child.stdout.splitlines()[-1]))


def _import_call(name: str, operands: DenseSet) -> Callable[[], object]:
    a, a_scale, b, b_scale, out = operands
    if name == "gemmc":
        scaled_mm = importlib.import_module("gemmc.ops").scaled_mm
        return lambda: scaled_mm(a, a_scale, b, b_scale, out=out)
    fp8_gemm_nt = importlib.import_module("deep_gemm").fp8_gemm_nt
    return lambda: fp8_gemm_nt((a, a_scale), (b, b_scale), out)


def _measure_here(name: str, m: int, n: int, k: int) -> HostResult:
    import torch

    from ._data import Pool, dense_operands, dense_reference, relative_error

    (operands,) = dense_operands(Pool(), m, n, k, 1)
    operands.out.fill_(float("nan"))
    torch.cuda.synchronize()
    start = time.perf_counter()
    call = _import_call(name, operands)
    imported = time.perf_counter()
    call()
    torch.cuda.synchronize()
    called = time.perf_counter()
    error = relative_error(operands.out, dense_reference(operands))
    if not error <= TOLERANCE:
        sys.exit(f"wrong result: relative error {error:.2e}")

    batches = []
    for _ in range(_BATCHES):
        batch_start = time.perf_counter()
        for _ in range(_BATCH):
            call()
        batches.append(time.perf_counter() - batch_start)
        torch.cuda.synchronize()
    return {
        "contender": name,
        "shape": [m, n, k],
        "import_s": imported - start,
        "first_call_s": called - imported,
        "warm_call_us": statistics.median(batches) * 1e6 / _BATCH,
    }


if __name__ == "__main__":
    print(json.dumps(_measure_here(sys.argv[1], *map(int, sys.argv[2:]))))
