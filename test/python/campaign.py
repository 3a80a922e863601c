"""Runs many random kernels, and counts how each ended. docs/testing.md describes the generators.

Each seed that goes wrong is printed, and fails the run.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from multiprocessing import Pool
from pathlib import Path

# The module, and the names in it of what gives a seed's source and of what judges a seed.
GENERATORS = {
    "dsl": ("lang/test_random_programs", "source_of", "check"),
    "operand": ("lang/test_random_operands", "source_of", "check"),
    "tile": ("compiler/test_random_kernels", "source_of", "check"),
    "chain": ("compiler/test_random_chains", "source_of", "check_chain"),
    "mma": ("compiler/test_verifiers_random", "dsl_source_of", "check_dsl"),
    "pipe": ("compiler/test_verifiers_random", "pipe_source_of", "check_pipe"),
}
SECONDS_BETWEEN_REPORTS = 60


def functions(name):
    module, *names = GENERATORS[name]
    path = Path(__file__).parent / module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    return [getattr(importlib.import_module(path.name), each) for each in names]


def outcome(name, seed):
    try:
        return functions(name)[1](seed)
    except Exception as error:
        print(f"seed {seed}: {' '.join(repr(error).split()):.500}", flush=True)
        return "WRONG"


def report(options, counts, seconds):
    last = options.first + counts.total() - 1
    lines = [f"{options.generator}, seeds {options.first} to {last}, in {seconds:.0f} s:"]
    lines += [f"{count:8}  {name}" for name, count in counts.most_common()]
    print("\n".join(lines), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generator", choices=GENERATORS)
    parser.add_argument("first", type=int, help="a seed; given alone, its kernel is printed")
    parser.add_argument("last", type=int, nargs="?")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run side by side")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    options = parser.parse_args()
    # Each process has a core, so NumPy's own threads would only compete for it.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    source_of, _ = functions(options.generator)
    if options.last is None:
        return print(source_of(options.first))
    counts, began, reports = Counter(), time.monotonic(), 0
    # No kernel is seen twice, so none is worth keeping.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["GEMMC_CACHE_DIR"] = cache
        with Pool(options.jobs, maxtasksperchild=500) as pool:
            seeds = range(options.first, options.last + 1)
            for name in pool.imap(partial(outcome, options.generator), seeds):
                counts[name] += 1
                if (seconds := time.monotonic() - began) > options.seconds:
                    break
                if seconds // SECONDS_BETWEEN_REPORTS > reports:
                    reports += 1
                    report(options, counts, seconds)
    report(options, counts, time.monotonic() - began)
    return "WRONG" in counts


if __name__ == "__main__":
    sys.exit(main())
