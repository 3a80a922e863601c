"""Times GPU work by replaying CUDA graphs in turn.

    rotation = plan_rotation(bytes_per_set, rows=m, products=m * n * k)
    times = race({"a": call_a, "b": call_b}, rotation.calls, rotation.rest, evict=rotation.evict)

A graph keeps the host out of the measurement. Taking turns, in an order that rotates, spreads
drift in the clock and the temperature evenly over the contenders.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor
    from torch.cuda import CUDAGraph, Stream

# Launches the work once on the current stream. The argument counts the calls, and picks the
# operand set.
Call = Callable[[int], object]
Key = TypeVar("Key")

ROUNDS = 7
# Several times the L2 cache, so that operands come from memory as they do in a model.
ROTATED_BYTES = 200 << 20
MAX_CALLS = 256
# A millisecond at the highest clock: it hides the graph's launch from the first event.
_BUSY_CYCLES = 2_000_000


@dataclass(frozen=True)
class Rotation:
    """How to time one problem: call `i` of `calls` uses operand set `i % sets`."""

    sets: int
    calls: int
    rest: float  # Seconds before each replay.
    evict: bool  # The sets are too small to push one another out of L2.


def plan_rotation(set_bytes: int, *, rows: int, products: int) -> Rotation:
    """The fewest calls that time a problem well. `set_bytes` counts every operand of a call."""
    least_calls = 24 if rows < 4096 else 6
    wanted_sets = max(2, -(-ROTATED_BYTES // set_bytes))
    # Whole passes only, or the next replay would begin with the sets that this one left in L2.
    passes = max(1, least_calls // wanted_sets)
    sets = min(MAX_CALLS, max(wanted_sets, -(-least_calls // passes)))
    # Heavy problems reach the power limit, and would slow whoever runs next.
    rest = 0.01 if products > 2.5e10 else 0.002
    return Rotation(sets, sets * passes, rest, evict=sets < wanted_sets)


def race(
    contenders: Mapping[Key, Call], calls: int, rest: float, *, evict: bool = False
) -> dict[Key, float]:
    """Median microseconds a call. Each contender must have run once, so that it is loaded."""
    graphs = {key: capture(call, calls) for key, call in contenders.items()}
    for graph in graphs.values():
        graph.replay()  # The first replay uploads the graph.
    return race_graphs(graphs, calls, rest, evict=evict)


def capture(call: Call, calls: int) -> CUDAGraph:
    """A graph of `call(0)` to `call(calls - 1)`."""
    import torch

    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which empties the allocator's cache and so takes far longer.
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        graph.capture_begin()
        try:
            for index in range(calls):
                call(index)
        finally:
            graph.capture_end()
    return graph


def race_graphs(
    graphs: Mapping[Key, CUDAGraph],
    calls: int,
    rest: float,
    *,
    evict: bool = False,
    rounds: int = ROUNDS,
) -> dict[Key, float]:
    """Median microseconds a call, of graphs that have each been replayed before."""
    import torch

    keys = list(graphs)
    times: dict[Key, list[float]] = {key: [] for key in keys}
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    for turn in range(rounds):
        for place in range(len(keys)):
            key = keys[(turn + place) % len(keys)]
            time.sleep(rest)
            if evict:
                # Reading leaves clean lines, which cost the contender no write-backs.
                _cache_filler(torch.cuda.current_device()).sum()
            torch.cuda._sleep(_BUSY_CYCLES)
            start.record()
            graphs[key].replay()
            stop.record()
            stop.synchronize()
            times[key].append(start.elapsed_time(stop) * 1e3 / calls)
    return {key: statistics.median(samples) for key, samples in times.items()}


@functools.cache
def _capture_stream(device: int) -> Stream:
    import torch

    return torch.cuda.Stream(device)


@functools.cache
def _cache_filler(device: int) -> Tensor:
    import torch

    return torch.ones(ROTATED_BYTES // 4, device=device)
