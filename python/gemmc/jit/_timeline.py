"""Records what each role of a kernel waits for and does, as a trace that Perfetto opens."""

from __future__ import annotations

import copy
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import compiler, runtime
from .._errors import ArgumentError
from ..lang._dtypes import i64
from ..lang._function import Traced, trace_function
from ..lang._layouts import Layout
from ..lang._open import OpenSizes
from ..lang._schedule import Schedule, count_in
from ..lang._signature import Form, Parameter, Signature
from ..lang._sizes import Size
from . import _target

if TYPE_CHECKING:
    from numpy.typing import NDArray

# docs/launch-plan.md gives the log's format. A lane opens and closes with two clocks.
_CLOCKS = 2
_TAG_BITS = 16
_CLOCK_MASK = (1 << (64 - _TAG_BITS)) - 1
_MOST_RECORDS = 1 << 27

# No Python argument can have these names.
_LOG = Parameter("timeline log", i64[tuple(Size(f"log {d}", dynamic=True) for d in range(3))])
_LOG_LAYOUT = Layout(i64, (None, None, None), (None, None, 1), i64.itemsize)


class _Launch(NamedTuple):
    plan: Mapping[str, Any]
    log: Any


class _Recording(NamedTuple):
    ctas: int
    records: int
    launches: list[_Launch]


class _Marker(_target.Target):
    """Restricts nothing. Every cache of calls has the targets in its key, so this splits them."""


current: ContextVar[_Recording | None] = ContextVar("gemmc.timeline", default=None)


class _RecordedSchedule(Schedule):
    def _mlir(self, tensors: Collection[str], absent: Collection[str]) -> str:
        others = super()._mlir([name for name in tensors if name != _LOG.name], absent)
        return f"{others[:-1]}, timeline = true>" if others else "#tile.schedule<timeline = true>"


def trace_recorded(
    function: Callable[..., Any],
    signature: Signature,
    forms: Sequence[Form],
    constants: Mapping[str, Any],
    schedule: Schedule,
    open_sizes: OpenSizes,
    chosen: Schedule | Mapping[int, Schedule],
) -> Traced:
    """As `trace_function`, with the log as one more argument, which `function` never sees."""
    extended = copy.copy(signature)
    extended.parameters = [*signature.parameters, _LOG]
    return trace_function(
        lambda *values, **keywords: function(*values[:-1], **keywords),
        extended,
        [*forms, _LOG_LAYOUT],
        constants,
        _RecordedSchedule(**schedule._given()),
        open_sizes,
        chosen,
    )


class RecordedKernel:
    """Stands in for a runtime kernel, and gives each launch a log."""

    def __init__(self, bundle: compiler.Bundle) -> None:
        self.inner = runtime.load(bundle)
        plan = json.loads(bundle.plan)
        # Each launch of a linked plan has its own name and timeline.
        self._plans = [plan] if "timeline" in plan else plan["launches"]

    def load(self, device: int, /) -> None:
        self.inner.load(device)

    def launch(self, call: runtime.Call, num_sms: int | None = None, /) -> None:
        recording = current.get() or _Recording(1, 0, [])
        device = next(tensor.device for tensor in call.arguments if tensor.kind == "tensor")
        logs = [
            _zeros((recording.ctas, len(plan["timeline"]["lanes"]), recording.records), device)
            for plan in self._plans
        ]
        self.inner.launch(call, num_sms, runtime.bind(*logs))
        recording.launches.extend(map(_Launch, self._plans, logs))


def _zeros(shape: tuple[int, ...], device: int) -> Any:
    if device == runtime.HOST:
        import numpy

        return numpy.zeros(shape, numpy.int64)
    try:
        import torch
    except ImportError:
        raise ArgumentError("a timeline on a GPU needs PyTorch, for its log") from None
    return torch.zeros(shape, dtype=torch.int64, device=f"cuda:{device}")


def _on_host(log: Any) -> NDArray[Any]:
    if hasattr(log, "cuda"):
        # The launch may be on any stream.
        sys.modules["torch"].cuda.synchronize(log.device)
        log = log.cpu().numpy()
    return log.view("uint64")  # type: ignore[no-any-return]


def _spans(records: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each event's index, with the clock at its start and end. One cut short is left out."""
    starts: dict[int, int] = {}
    for record in filter(None, records):
        clock, tag = divmod(record, 1 << _TAG_BITS)
        event, is_end = tag // 2 - 1, tag % 2
        if not is_end:
            starts[event] = clock
        elif event in starts:
            yield event, starts.pop(event), clock


def _events(
    plan: Mapping[str, Any], log: Sequence[Sequence[Sequence[int]]], process: int, origin: int
) -> Iterator[dict[str, Any]]:
    """One launch as a process, with a thread for each lane of each CTA. `origin` is in ns."""
    names, kinds = plan["timeline"]["lanes"], plan["timeline"]["events"]
    ran = [lane for cta in log for lane in cta if lane[-1]]
    # The global timer ticks coarsely, so it only places each CTA, and sets the clock's mean rate.
    nanoseconds = sum(lane[-2] - lane[0] for lane in ran)
    cycle = 1e-3 * (nanoseconds or 1) / (sum(lane[-1] - lane[1] for lane in ran) or 1)

    def describe(kind: str, thread: int, **arguments: Any) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": process, "tid": thread, "args": arguments}

    yield describe("process_name", 0, name=f"launch {process}: {plan['name']}")
    for cta, lanes in enumerate(log):
        # The lanes of a CTA share an SM, and so a clock.
        first, start = min(((lane[1], lane[0]) for lane in lanes if lane[-1]), default=(0, 0))
        for index, lane in enumerate(lanes):
            if not lane[-1]:
                continue
            thread = 1 + cta * len(names) + index
            yield describe("thread_name", thread, name=f"CTA {cta} {names[index]}")
            yield describe("thread_sort_index", thread, sort_index=thread)
            spans = [({"name": names[index]}, lane[1], lane[-1])]
            spans += [(kinds[kind], t0, t1) for kind, t0, t1 in _spans(lane[_CLOCKS:-_CLOCKS])]
            for kind, begin, end in spans:
                cycles = (end - begin) & _CLOCK_MASK
                yield {
                    "ph": "X",
                    "name": kind["name"],
                    "pid": process,
                    "tid": thread,
                    "ts": (start - origin) * 1e-3 + ((begin - first) & _CLOCK_MASK) * cycle,
                    "dur": cycles * cycle,
                    "args": {"cycles": cycles} | {k: v for k, v in kind.items() if k != "name"},
                }


def _trace(launches: Sequence[_Launch]) -> dict[str, Any]:
    logs = [_on_host(launch.log) for launch in launches]
    starts = [int(time) for log in logs for time in log[..., 0][log[..., -1] != 0]]
    if any(log[..., -_CLOCKS - 1].any() for log in logs):
        compiler._warn("the timeline is full, and lacks the end of some lanes; raise `records`")
    origin, events = min(starts, default=0), []
    for process, (launch, log) in enumerate(zip(launches, logs, strict=True), 1):
        events += list(_events(launch.plan, log.tolist(), process, origin))
    return {"displayTimeUnit": "ns", "traceEvents": events}


@contextmanager
def timeline(path: str | os.PathLike[str], *, ctas: int = 8, records: int = 4096) -> Iterator[None]:
    """Records the kernels and ops called inside, and then writes a trace for ui.perfetto.dev.

    On leaving, it waits for the GPU. In the trace, each launch is a process, and each consumer
    warpgroup and producer of a CTA is a thread. An event has its source line and its length in
    cycles. On the emulator the order of events is real, but the times mean nothing.

    A recorded kernel is compiled apart, so outside a timeline nothing changes. It is slower: each
    record is a store and takes registers, and it waits for the previous kernel before it begins.
    The setting belongs to the current thread or task.

    Args:
        path: Where the trace goes, in Chrome's JSON format.
        ctas: How many CTAs of each launch are recorded, from the first.
        records: Room for starts and ends in each thread of the trace. Running out costs a warning.
    """
    ctas, records = count_in("ctas", ctas, 1, 1 << 16), count_in("records", records, 2, 1 << 24)
    if ctas * records > _MOST_RECORDS:
        raise ArgumentError(f"`ctas` times `records` must be at most {_MOST_RECORDS}")
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(path) or not os.access(folder, os.W_OK):
        raise ArgumentError(f"cannot write a timeline to {os.fspath(path)}")
    recording = _Recording(ctas, records + 2 * _CLOCKS, [])
    token = current.set(recording)
    try:
        with _Marker():
            yield
    finally:
        current.reset(token)
    text = json.dumps(_trace(recording.launches))
    with open(path, "w", encoding="ascii") as file:
        file.write(text)
