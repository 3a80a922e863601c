"""Measured times of many choices, and how well the cost model accounts for them.

A sweep's file has a line for each compiled kernel, with these fields between tabs:

    family   shape       variant   sizes       schedule                     microseconds at each M
    fp8      4096x7168   0         16x64x128   swap=true split_k=2 ...      1:10.9 16:11.2

Each run starts with a comment that names its card, and may end in its target, as `target=h200`.
Only the times of one run are compared.
"""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import ArgumentError
from .._types import Device
from ..compiler._model import ask_model
from ..jit._kernel import _Request
from ..jit._source import Choice
from ..lang._schedule import Schedule
from ._families import FAMILIES

Case = tuple[str, tuple[int, ...]]
"""A family's name, and one of its shapes."""


class Measured(NamedTuple):
    case: Case
    variant: int
    choice: Choice
    times: Mapping[int, float]
    """Microseconds, by M."""
    run: Hashable = None
    target: str | None = None

    def line(self) -> str:
        (family, shape), given = self.case, self.choice.schedule._given()
        for field in given.keys() & {"transfers", "eviction"}:
            given[field] = dict(given[field])
        fields = (
            family,
            "x".join(map(str, shape)),
            str(self.variant),
            "x".join(map(str, self.choice.sizes)),
            " ".join(f"{name}={json.dumps(v, separators=(',', ':'))}" for name, v in given.items()),
            " ".join(f"{m}:{time:.4g}" for m, time in self.times.items()),
        )
        return "\t".join(fields) + "\n"

    @classmethod
    def parse(cls, line: str) -> Measured:
        family, shape, variant, sizes, schedule, times = line.split("\t")
        if family not in FAMILIES:
            raise ValueError(f"there is no family `{family}`")
        pairs = (field.split("=") for field in schedule.split())
        choice = Choice(
            sizes=tuple(int(size) for size in sizes.split("x") if size),
            schedule=Schedule(**{name: json.loads(value) for name, value in pairs}),
        )
        measured = {int(m): float(time) for m, time in (pair.split(":") for pair in times.split())}
        return cls((family, tuple(map(int, shape.split("x")))), int(variant), choice, measured)


def read(paths: Iterable[Path]) -> Iterator[Measured]:
    for path in paths:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        run, target = (path, 0), None
        for number, line in enumerate(lines, 1):
            try:
                if line.startswith("#"):
                    run, target = (path, number), line.partition(" target=")[2].strip() or None
                elif line.strip():
                    yield Measured.parse(line)._replace(run=run, target=target)
            except (ValueError, TypeError) as cause:
                raise ArgumentError(f"{path}:{number} is no line of a sweep: {cause}") from None


def request_for(case: Case, m: int, device: Device) -> _Request:
    call = FAMILIES[case[0]].make(m, *case[1])
    return call.kernel._describe(call.described(), None, call.constants, device)


class Contest(NamedTuple):
    """The choices that were timed for one call."""

    case: Case
    m: int
    entrants: Sequence[Measured]
    estimates: Sequence[float | None]
    """In microseconds; None for a choice that the model would not offer."""

    @property
    def times(self) -> list[float]:
        return [entrant.times[self.m] for entrant in self.entrants]

    @property
    def picked(self) -> int:
        return min(range(len(self.entrants)), key=lambda i: self.estimates[i] or math.inf)

    @property
    def regret(self) -> float:
        """How many times as long as the fastest the model's pick takes."""
        return self.times[self.picked] / min(self.times)


def judge(
    sweep: Iterable[Measured], device: Device, *, fit: bool = False
) -> tuple[list[Contest], dict[str, float]]:
    """The model's estimates and coefficients, which with `fit` are first fitted to the sweep."""
    groups: dict[tuple[Case, int, Hashable], list[Measured]] = {}
    for measured in sweep:
        for m in measured.times:
            groups.setdefault((measured.case, m, measured.run), []).append(measured)
    if not groups:
        raise ArgumentError("the sweeps hold no times")
    places: dict[object, int] = {}
    texts: list[str] = []
    contests: list[dict[str, Any]] = []
    for (case, m, _), entrants in groups.items():
        request = request_for(case, m, device)
        if request.source not in places:
            places[request.source] = len(texts)
            texts += [probe.text for probe in request.source.probes]
        tensors = request.source.signature.names
        trials = [
            {
                "variant": entrant.variant,
                "sizes": entrant.choice.sizes,
                "schedule": entrant.choice.schedule._mlir(tensors, ()),
                "microseconds": entrant.times[m],
            }
            for entrant in entrants
        ]
        contests.append(
            {
                "kernel": places[request.source],
                "point": request.point,
                "trials": trials,
                "target": entrants[0].target,
            }
        )
    answer = ask_model(texts, request.device, [], {"fit": fit, "contests": contests})
    pairs = zip(groups.items(), answer["estimates"], strict=True)
    judged = [Contest(case, m, entrants, times) for ((case, m, _), entrants), times in pairs]
    return judged, answer["coefficients"]


def report(contests: Sequence[Contest]) -> str:
    """A Markdown table of the regret and the error for each family."""
    lines = [
        "| Family | Calls | Times | Mean regret | Worst | Median error |",
        "|---|" + "--:|" * 5,
    ]
    families = {contest.case[0]: None for contest in contests}
    for family in (*families, "all"):
        own = [contest for contest in contests if family in ("all", contest.case[0])]
        regrets = [contest.regret for contest in own]
        errors = [
            abs(estimate / time - 1)
            for contest in own
            for estimate, time in zip(contest.estimates, contest.times, strict=True)
            if estimate
        ]
        mean, error = (
            statistics.geometric_mean(regrets) - 1,
            statistics.median(errors or [math.nan]),
        )
        figures = f"{mean:.1%} | {max(regrets) - 1:.1%} | {error:.1%}"
        lines.append(f"| {family} | {len(own)} | {len(errors)} | {figures} |")
    return "\n".join(lines)
