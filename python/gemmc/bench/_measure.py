"""Checks each contender of a workload, then times those that are right."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from ..jit.autotune._timing import Call, capture, race_graphs
from ._data import Pool, relative_error
from ._results import CaseResult, Outcome, shape_text
from ._work import BenchError, Case, Contender, Workload, describe, load_kind

if TYPE_CHECKING:
    from torch.cuda import CUDAGraph

# With more variants than this, a short heat picks the one that runs in the race.
_MOST_FINALISTS = 2
_HEAT_ROUNDS = 2


class Stopwatch:
    """Adds up the wall-clock seconds spent in each step of a run."""

    def __init__(self, seconds: dict[str, float]) -> None:
        self._seconds = seconds

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - start


class _WrongResult(Exception):
    pass


def time_case(case: Case, names: Sequence[str], pool: Pool, watch: Stopwatch) -> CaseResult:
    kind, shape = load_kind(case.kind), shape_text(case.shape)
    try:
        with watch.step("data"):
            work = kind.workload(case.shape, names, pool)
        outcomes = measure(work, watch)
    except torch.cuda.OutOfMemoryError as error:
        raise BenchError(f"{shape} and its FP64 reference do not fit on the GPU") from error
    except BenchError as error:
        raise BenchError(f"at {shape}, {error}") from error
    return {
        "kind": case.kind,
        "shape": list(case.shape),
        "rows": kind.rows(case.shape),
        "suites": list(case.suites),
        "calls": work.rotation.calls,
        "outcomes": outcomes,
    }


def measure(work: Workload, watch: Stopwatch) -> dict[str, Outcome]:
    calls, rest, evict = work.rotation.calls, work.rotation.rest, work.rotation.evict
    outcomes: dict[str, Outcome] = {}
    errors: dict[tuple[str, str], float] = {}
    finalists: dict[tuple[str, str], CUDAGraph] = {}
    for name, contender in work.contenders.items():
        with watch.step("reference"):
            contender.expected()
            torch.cuda.synchronize()
        graphs = {}
        for variant, call in contender.variants.items():
            key = name, variant
            try:
                graphs[key], errors[key] = _checked_graph(work, contender, call, watch)
            except _WrongResult as wrong:
                outcomes[name] = {"failure": "wrong", "reason": str(wrong)}
            except Exception as error:  # Each library refuses with exceptions of its own.
                _require_working_gpu(name, error)
                outcomes[name] = {"failure": "refused", "reason": describe(error)}
        if len(graphs) > _MOST_FINALISTS:
            with watch.step("time"):
                heat = race_graphs(graphs, calls, 0, evict=evict, rounds=_HEAT_ROUNDS)
            winner = min(heat, key=heat.__getitem__)
            graphs = {winner: graphs[winner]}
        finalists |= graphs

    with watch.step("time"):
        times = race_graphs(finalists, calls, rest, evict=evict)
    # Slowest first, so that each contender is left with its best variant.
    for key in sorted(times, key=times.__getitem__, reverse=True):
        name, variant = key
        outcomes[name] = {
            "us": round(times[key], 3),
            "variant": variant,
            "error": float(f"{errors[key]:.2g}"),
        }
    return {name: outcomes[name] for name in work.contenders}


def _checked_graph(
    work: Workload, contender: Contender, call: Call, watch: Stopwatch
) -> tuple[CUDAGraph, float]:
    """Checks a lone call, then the very graph that is timed, whose calls may overlap."""

    def check(run: Callable[[], object], how: str) -> float:
        work.output.fill_(float("nan") if work.output.is_floating_point() else -1)
        run()
        result = contender.result() if contender.result else work.output
        error = relative_error(result, contender.expected())
        if not error <= contender.tolerance:
            raise _WrongResult(f"relative error {error:.2e} {how}, over {contender.tolerance:.0e}")
        return error

    with watch.step("load and check"):
        check(lambda: call(0), "in a lone call")
    with watch.step("capture and check"):
        graph = capture(call, work.rotation.calls)
        return graph, check(graph.replay, "in a graph")


def _require_working_gpu(name: str, cause: Exception) -> None:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        raise BenchError(f"{name} left the GPU unusable: {describe(cause)}") from cause
