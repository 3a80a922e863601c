"""Times the choices that the cost model ranks high, and some near them, for it to be fitted to."""

from __future__ import annotations

import dataclasses
import math
import multiprocessing
import os
import random
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .. import compiler, runtime
from .._errors import CompileError
from .._types import Argument, Device
from ..jit._source import Choice, Constants
from ..jit.autotune import _timing
from ..jit.autotune._rig import _reach
from ._calls import Call
from ._families import FAMILIES
from ._sweeps import Case, Measured, request_for

if TYPE_CHECKING:
    from torch import Tensor
    from torch.cuda import CUDAGraph

# For each call, beside the short list's choice: the model's best, choices drawn from further down,
# and variations of the best.
_BEST, _DRAWN, _VARIED, _RANKED = 2, 4, 2, 60
_VARIATIONS: Mapping[str, Sequence[Any]] = {
    "unroll": (None, 1, 2),
    "band": (1, 4, 8, 16),
    "overlap_epilogue": (None, False),
    "prefetch": (None, 1, 2, 4, 8),
    "eviction": (None, {"b": "first"}, {"out": "first"}),
}
_POOL_BYTES = 1 << 30
_ROUNDS = 3
# In microseconds.
_LONG_CALL = 100

_Built = list[tuple[int, Choice, compiler.Bundle]]


def _varied(choice: Choice, names: Sequence[str], rng: random.Random) -> Choice:
    """`choice` with another value in one of the lesser fields of its schedule."""
    fields = [field for field in _VARIATIONS if field != "eviction" or "b" in names]
    while True:
        field = rng.choice(fields)
        schedule = dataclasses.replace(choice.schedule, **{field: rng.choice(_VARIATIONS[field])})
        if schedule != choice.schedule:
            return dataclasses.replace(choice, schedule=schedule)


def _build(job: tuple[Case, int, Device, int]) -> tuple[Case, int, _Built]:
    """Runs in a worker, which has no use for the GPU."""
    case, m, device, seed = job
    warnings.simplefilter("ignore")
    request, rng = request_for(case, m, device), random.Random(f"{case} {m} {seed}")
    selection = FAMILIES[case[0]].make(m, *case[1]).kernel._selection(request)
    ranked = selection.rank(request.point, _RANKED)
    # The further down a choice is, the less likely it is to be drawn.
    drawn = sorted(ranked[_BEST:], key=lambda c: c.microseconds * rng.uniform(1, 1.5))
    choices = [selection.choose(request.point), *ranked[:_BEST], *drawn[:_DRAWN]]
    names, variants = request.source.signature.names, [p.constants for p in request.source.probes]
    choices += [_varied(ranked[0], names, rng) for _ in range(_VARIED)]
    built = []
    for choice in dict.fromkeys(choices):
        try:
            bundle = compiler.compile_for(request.source.trace(choice), device)
        except CompileError:
            continue
        built.append((variants.index(choice.constants), choice, bundle))
    return case, m, built


class _Operands:
    """Random tensors, cut from a few large ones so that a new shape costs nothing."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._used: dict[tuple[str, bool], int] = {}
        self._pools: dict[tuple[str, bool], Tensor] = {}

    def _pool(self, dtype: str, is_written: bool) -> Tensor:
        import torch

        if (dtype, is_written) not in self._pools:
            element = runtime.torch_dtype(dtype)
            values = torch.randn(1 << 26, device=self._device)
            # The clock depends on the data, so it is spread as a quantised model's is.
            if dtype == "e4m3":
                values = (values * 160).clamp(-448, 448)
            elif dtype == "u8":
                values = (values * 4096).abs() % 256
            elif dtype != "bf16":
                values = values.abs() * (500 if dtype == "i32" else 1e-3)
            whole = values.to(element).view(torch.uint8)
            self._pools[dtype, is_written] = whole.repeat(_POOL_BYTES // len(whole)).view(element)
        return self._pools[dtype, is_written]

    def _cut(self, tensor: Argument, is_written: bool) -> Tensor:
        key = tensor.dtype, is_written
        pool = self._pool(*key)
        length = math.ceil(_reach(tensor)[1] / pool.element_size() / 1024) * 1024
        start = self._used.get(key, 0)
        start = start if start + length <= len(pool) else 0
        self._used[key] = start + length
        return pool.as_strided(tensor.shape, tensor.strides, start)

    def make(self, call: Call, written: Sequence[int], choice: Choice, seed: int) -> list[Any]:
        """One set of arguments, in memory that the sets before it did not use."""
        import torch

        chosen, values = dict(choice.constants), []
        contents = call.contents(chosen, random.Random(seed)) if call.contents else {}
        for place, (name, x) in enumerate(
            zip(call.kernel._signature.names, call.described(), strict=True)
        ):
            if isinstance(x, Argument) and name in contents:
                indices = torch.zeros(x.shape, dtype=torch.int32)
                indices.view(-1)[: len(contents[name])] = torch.tensor(contents[name])
                values.append(indices.to(self._device))
            else:
                values.append(self._cut(x, place in written) if isinstance(x, Argument) else x)
        return values


def _race(
    case: Case, m: int, kernels: Mapping[Choice, runtime.Kernel], operands: _Operands
) -> dict[Choice, float]:
    call = FAMILIES[case[0]].make(m, *case[1])
    size = sum(_reach(x)[1] for x in call.described() if isinstance(x, Argument))
    expected = min(choice.microseconds for choice in kernels)
    rotation = _timing.plan_rotation(size, rows=4096 if expected > _LONG_CALL else m, products=0)
    # A short call that picks its operands by index touches little of them, so each picks others.
    count = rotation.calls if call.contents and expected <= _LONG_CALL else rotation.sets
    written = runtime.written_by(next(iter(kernels.values())), call.kernel._signature.names)
    sets: dict[Constants, list[list[Any]]] = {}

    def capture(choice: Choice, kernel: runtime.Kernel) -> CUDAGraph:
        if choice.constants not in sets:
            sets[choice.constants] = [operands.make(call, written, choice, i) for i in range(count)]
        calls = [runtime.bind(*values) for values in sets[choice.constants]]
        kernel.launch(calls[0], None)
        graph = _timing.capture(lambda i: kernel.launch(calls[i % count], None), rotation.calls)
        graph.replay()
        return graph

    graphs = {choice: capture(choice, kernel) for choice, kernel in kernels.items()}
    # Long replays reach the power limit, and would slow whoever runs next.
    rest = min(expected * rotation.calls * 1e-6, 0.005) * (expected > _LONG_CALL / 4)
    # A kernel that evicts its own loads first would find in L2 what the one before it left there.
    return _timing.race_graphs(graphs, rotation.calls, rest, evict=True, rounds=_ROUNDS)


def sweep(cases: Sequence[Case], device: Device, seconds: float, seed: int) -> Iterator[Measured]:
    """Goes through `cases` about in order, until they end or `seconds` have passed."""
    deadline, operands = time.monotonic() + seconds, _Operands("cpu" if device.emulated else "cuda")
    jobs = [(case, m, device, seed) for case in cases for m in FAMILIES[case[0]].ms]
    built: dict[Case, dict[int, _Built]] = {case: {} for case in cases}
    # One core is left to launch the graphs on time.
    workers = max(len(os.sched_getaffinity(0)) - 1, 1)
    with multiprocessing.get_context("spawn").Pool(workers, os.nice, (10,)) as pool:
        results = pool.imap_unordered(_build, jobs)
        for _ in jobs:
            try:
                case, m, built[case][m] = results.next(deadline - time.monotonic())
            except multiprocessing.TimeoutError:
                return
            if time.monotonic() > deadline:
                return
            if len(built[case]) == len(ms := FAMILIES[case[0]].ms):
                yield from _measure(case, list(map(built.pop(case).__getitem__, ms)), operands)


def _measure(case: Case, built: Sequence[_Built], operands: _Operands) -> Iterator[Measured]:
    """A short list's kernels also serve other sizes, so each is timed at its neighbours' M too."""
    variants = {choice: variant for own in built for variant, choice, _ in own}
    times: dict[Choice, dict[int, float]] = {choice: {} for choice in variants}
    ms = FAMILIES[case[0]].ms
    for place, m in enumerate(ms):
        # With a table, M may change what the kernel is compiled for.
        reach = 1 if FAMILIES[case[0]].make(m, *case[1]).contents else 2
        near = [own for x, own in zip(ms, built, strict=True) if 1 / reach <= x / m <= reach]
        near += built[:2] if place < 2 and ms[:2] == (1, 16) else []
        entrants = {choice: runtime.load(bundle) for own in near for _, choice, bundle in own}
        for choice, microseconds in _race(case, m, entrants, operands).items() if entrants else ():
            times[choice][m] = microseconds
    for choice, measured in times.items():
        yield Measured(case, variants[choice], choice, measured)
