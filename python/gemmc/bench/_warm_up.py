"""Runs the cases once in other processes, whose kernels reach this one through the disk caches."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import math
import multiprocessing
import os
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

from ._work import OURS, Case, load_kind

Job = tuple[Case, Sequence[str]]
"""A case, and the contenders that take part in it."""

# The contenders that compile kernels.
_COMPILING = (*OURS, "deepgemm", "triton", "vllm", "humming", "mxfp4", "transposed")
# What one process may come to hold on the GPU.
_PROCESS_BYTES = 5 << 30


def build(case: Case, names: Sequence[str]) -> None:
    """Calls each variant once, on operands that hold anything."""
    import torch

    from ._data import Pool

    # The cores are already shared among cases.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    warnings.simplefilter("ignore")
    compiling = [name for name in names if name in _COMPILING]
    # Whatever fails here fails again when it is timed, and is reported then.
    with contextlib.suppress(Exception):
        work = load_kind(case.kind).workload(case.shape, compiling, Pool(filled=False))
        for contender in work.contenders.values():
            for call in contender.variants.values():
                with contextlib.suppress(Exception):
                    call(0)
        del work
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def in_turns(jobs: Sequence[Job]) -> list[Job]:
    """One case of each kind after another.

    Neighbours in a kind share kernels, which they would compile side by side. And the kinds with
    few cases take longest for each, so they should not be left to the end.
    """
    kinds = [list(own) for _, own in itertools.groupby(jobs, lambda job: job[0].kind)]
    return [job for turn in itertools.zip_longest(*kinds) for job in turn if job]


def warm_up(jobs: Sequence[Job], deadline: float) -> None:
    """Starts no job after `deadline`, a time of `time.perf_counter`."""
    import torch

    room = torch.cuda.mem_get_info()[0] // _PROCESS_BYTES
    # A process takes as long to start as a few kernels take to compile.
    workers = min(len(jobs) // 2, len(os.sched_getaffinity(0)), room)
    if workers < 2:
        return
    start = time.time()
    # The workers share one import of PyTorch, but not this process's CUDA context.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with (
        ProcessPoolExecutor(workers, context) as others,
        # Importing vLLM is slow, and changes settings by which PyTorch's caches are keyed.
        ProcessPoolExecutor(2, context) as engines,
    ):
        builds = [
            (engines if case.kind == "vllm_moe" else others).submit(build, case, names)
            for case, names in in_turns(jobs)
        ]
        wait(builds, deadline - time.perf_counter() if math.isfinite(deadline) else None)
        for built in builds:
            built.cancel()
    # Inductor timed its tilings on a crowded GPU. It must time them again, alone.
    if any(case.kind == "moe" and "deepgemm" in names for case, names in jobs):
        folder = importlib.import_module("torch._inductor.runtime.runtime_utils").cache_dir()
        for choice in Path(folder).rglob("*.best_config"):
            if choice.stat().st_mtime >= start:
                choice.unlink()
