"""Times the emulator on the dense kernel at 512 x 512 x 1024 and at ten times that work.

Run with `.venv/bin/python test/Emulator/benchmark.py`. Times are the CPU time of one thread, for
loading the PTX and running it, and the median of seven seeds.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
from emulator_support import compile_dense, launch_plan, scaled_problem

SHAPES = [(512, 512, 1024), (5120, 512, 1024), (512, 5120, 1024), (512, 512, 10240)]


def measure(bundle, tensors, expected, seed):
    tensors["out"][...] = 0
    start = time.thread_time()
    launch_plan(bundle.plan, bundle.ptx, tensors, sms=132, seed=seed)
    seconds = time.thread_time() - start
    np.testing.assert_array_equal(tensors["out"], expected)
    return seconds


if __name__ == "__main__":
    problems = [(compile_dense(n, k), *scaled_problem(m, n, k)) for m, n, k in SHAPES]
    # The shapes take turns, so that other load on the machine falls on all of them alike.
    rounds = [[measure(*problem, seed) for problem in problems] for seed in range(7)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for (m, n, k), seconds in zip(SHAPES, times, strict=True):
        print(f"{m:5} x {n:4} x {k:5}: {seconds:.2f} s, {seconds / times[0]:.1f} times the first")
