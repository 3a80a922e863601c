"""Compiles candidates in parallel, drops those that are refused or wrong, and races the rest."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ... import _native, compiler, runtime
from ..._errors import ArgumentError, CompileError, EmulationError
from ...lang._schedule import Schedule
from .._chain import Chain
from .._selection import Point
from .._source import Choice, Source
from ._rig import Rig
from ._space import Candidate

_FINALISTS = 4


@dataclass(frozen=True)
class Trial:
    """What became of one candidate."""

    __module__ = "gemmc.tune"

    constants: dict[str, Any]
    """The constants that it was given."""
    schedule: Schedule
    """The schedule that it was given."""
    microseconds: float | None
    """None if it failed, and on the emulator."""
    failure: str | None
    """Why it was refused, or how its result was wrong."""
    sizes: tuple[int, ...] = ()
    """The kernel's open sizes, in the order that it asks for them."""

    @property
    def _candidate(self) -> Candidate:
        return Candidate(self.constants, self.schedule, Choice(sizes=self.sizes))

    def __str__(self) -> str:
        time = "" if self.microseconds is None else f"{self.microseconds:.2f} µs"
        return f"{time:>11}  {self._candidate}" + (f"  {self.failure}" if self.failure else "")


class Builder:
    """Compiles on every core, and each variant once."""

    def __init__(self, device: runtime.Device) -> None:
        self._device = device
        self._pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        self._jobs: dict[Hashable, Future[compiler.Bundle]] = {}

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def submit(self, source: Source, choice: Choice) -> Future[compiler.Bundle]:
        def build() -> compiler.Bundle:
            return compiler.compile_for(source.trace(choice), self._device)

        key = source, choice
        if key not in self._jobs:
            self._jobs[key] = self._pool.submit(build)
        return self._jobs[key]

    def submit_chain(self, chain: Chain, point: Point) -> Future[compiler.Bundle]:
        return self._pool.submit(lambda: chain.build(point)[1])


class Progress:
    """A line on standard error, which a terminal sees change."""

    def __init__(self, title: str, enabled: bool) -> None:
        self._title, self._enabled = title, enabled and sys.stderr is not None

    def show(self, text: str, *, lasting: bool = False) -> None:
        if self._enabled and (lasting or sys.stderr.isatty()):
            clear = "\r\x1b[K" if sys.stderr.isatty() else ""
            sys.stderr.write(f"{clear}{self._title}: {text}" + "\n" * lasting)
            sys.stderr.flush()


def cause_of(error: Exception) -> str:
    text = str(error)
    return (text.partition("error: ")[2] or text or type(error).__name__).partition("\n")[0]


class Search:
    def __init__(self, rig: Rig, progress: Progress) -> None:
        self._rig, self._progress = rig, progress
        self._kernels: dict[Candidate, runtime.Kernel] = {}
        self._by_code: dict[tuple[str, str], Candidate] = {}
        self._same_as: dict[Candidate, Candidate] = {}
        self._finalists: list[Candidate] = []
        self.failures: dict[Candidate, str] = {}
        self.times: dict[Candidate, float] = {}
        self.wrong: list[Candidate] = []

    def __contains__(self, candidate: Candidate) -> bool:
        return any(candidate in seen for seen in (self._kernels, self.failures, self._same_as))

    def heat(self, jobs: Mapping[Candidate, Future[compiler.Bundle]]) -> None:
        """Checks each candidate in order, and times briefly those that are right."""
        for done, (candidate, job) in enumerate(jobs.items()):
            self._progress.show(f"compiling and checking {done + 1} of {len(jobs)}")
            try:
                self._admit(candidate, job.result())
            except (CompileError, ArgumentError, AssertionError) as error:
                self.failures[candidate] = f"refused: {cause_of(error)}"
        fresh = {c: kernel for c, kernel in self._kernels.items() if c not in self.times}
        self._progress.show(f"timing {len(fresh)}")
        self.times |= self._rig.race(fresh)
        failed = [candidate for candidate in jobs if candidate in self.failures]
        wrong = sum(candidate in self.wrong for candidate in failed)
        self._progress.show(
            f"{len(jobs)} candidates, {len(failed) - wrong} refused, {wrong} wrong"
            + (f"; best {min(self.times.values()):.2f} µs" if self.times else ""),
            lasting=True,
        )

    def _admit(self, candidate: Candidate, bundle: compiler.Bundle) -> None:
        twin = self._by_code.get((bundle.plan, bundle.ptx))
        if twin is not None:
            self._same_as[candidate] = twin
            return
        # Not `runtime.load`, which would keep every loser for ever.
        kernel = _native.create_kernel(bundle.plan, bundle.ptx, bundle.cubin)
        arguments = json.loads(bundle.plan)["arguments"]
        try:
            fault = self._rig.check(kernel, {x["name"]: x.get("access", "") for x in arguments})
        except EmulationError as error:
            fault = cause_of(error)
        if fault:
            self.failures[candidate] = f"wrong: {fault}"
            self.wrong.append(candidate)
        else:
            self._kernels[candidate] = kernel
            self._by_code[bundle.plan, bundle.ptx] = candidate

    def ranking(self) -> list[Candidate]:
        """The distinct kernels that are right, from the fastest."""
        return sorted(
            self._kernels, key=lambda c: (c not in self._finalists, self.times.get(c, 0.0))
        )

    def final(self, also: Iterable[Candidate] = ()) -> None:
        """Races the heats' best, and `also`, at full length."""
        if self.times:
            entrants = [*self.ranking()[:_FINALISTS], *(self._same_as.get(c, c) for c in also)]
            kernels = {c: self._kernels[c] for c in entrants if c in self._kernels}
            self.times |= self._rig.race(kernels, best=min(self.times.values()))
            self._finalists = list(kernels)

    def time_of(self, candidate: Candidate) -> float | None:
        return self.times.get(self._same_as.get(candidate, candidate))

    def trials(self) -> list[Trial]:
        """From the winner to the failures. Candidates that give the same code share a time."""
        ordered = []
        for candidate in self.ranking():
            ordered += [candidate, *(c for c, twin in self._same_as.items() if twin == candidate)]
        return list(map(self.trial_of, (*ordered, *self.failures)))

    def trial_of(self, candidate: Candidate) -> Trial:
        outcome = self.time_of(candidate), self.failures.get(candidate)
        return Trial(*candidate.merged(), *outcome, candidate.choice.sizes)
