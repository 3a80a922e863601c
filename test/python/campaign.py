"""Runs many random kernels on the emulator, and counts how each ended.

`dsl` draws Python kernels (lang/test_random_programs.py), and `tile` draws MLIR with schedules
(compiler/test_random_kernels.py). Each seed that goes wrong is printed, and fails the run.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

GENERATORS = {"dsl": "lang/test_random_programs", "tile": "compiler/test_random_kernels"}


def generator(name):
    """The test module: `Program(seed).draw()` is a kernel, and `check(seed)` names its outcome."""
    path = Path(__file__).parent / GENERATORS[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    return importlib.import_module(path.name)


def outcome(name, seed):
    try:
        return generator(name).check(seed)
    except Exception as error:
        print(f"seed {seed}: {error!r:.600}", flush=True)
        return "WRONG"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generator", choices=GENERATORS)
    parser.add_argument("first", type=int, help="a seed; given alone, its kernel is printed")
    parser.add_argument("last", type=int, nargs="?")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run side by side")
    options = parser.parse_args()
    if options.last is None:
        print(generator(options.generator).Program(options.first).draw())
        return
    seeds, began = range(options.first, options.last + 1), time.monotonic()
    # Each process has a core, so NumPy's own threads would only compete for it.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # No kernel is seen twice, so none is worth keeping.
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(options.jobs) as pool:
        os.environ["GEMMC_CACHE_DIR"] = cache
        counts = Counter(pool.map(partial(outcome, options.generator), seeds, chunksize=8))
    for name, count in counts.most_common():
        print(f"{count:6}  {name}")
    print(f"{len(seeds)} programs in {time.monotonic() - began:.0f} s")
    sys.exit("WRONG" in counts)


if __name__ == "__main__":
    main()
