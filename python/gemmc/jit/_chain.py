"""Chooses the open sizes of a kernel that has several `work` loops, and compiles and links them.

The cost model knows one stage at a time. So the stages take turns, those with dots first. Each
decides the open sizes and listed constants that its own text depends on and that no earlier turn
has decided. The kernel is then traced once more with every decision, so the stages always agree.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, cast

from .. import compiler
from .._errors import CompileError
from .._types import Device
from ..compiler._link import link
from ..lang._function import Traced, trace_function
from ..lang._open import Accepted, OpenSizes, SizeKey
from ..lang._schedule import Schedule
from . import _timeline
from ._driver import compile_checked
from ._selection import Point, Selection
from ._source import Choice, Constants, Probe, Source


class Decisions(NamedTuple):
    constants: Constants = ()
    sizes: tuple[tuple[SizeKey, int], ...] = ()
    schedules: tuple[tuple[int, Schedule], ...] = ()
    """What the compiler chose for each stage that had a choice."""
    notes: str = ""
    """The explanation's lines on first choices that did not fit."""


class Table(NamedTuple):
    """As a ShortList, but each entry is a point at which to build it."""

    points: list[Point]
    limits: dict[str, list[int]]
    table: list[int]


def _corners(limits: Mapping[str, Sequence[int]], typical: Point) -> list[Point]:
    """The first point of each combination of ranges."""
    starts = [[1, *(end + 1 for end in ends)] for ends in limits.values()]
    return [{**typical, **dict(zip(limits, at, strict=True))} for at in itertools.product(*starts)]


def _agreeing(source: Source, constants: Constants) -> list[Probe]:
    return [probe for probe in source.probes if set(constants) <= set(probe.constants)]


def _trace(
    source: Source, decided: Decisions, *, recorded: bool = False, loops: int | None = None
) -> Traced:
    """What is not yet decided has the value that it had in a probe."""
    probe = _agreeing(source, decided.constants)[0]
    fixed = {**probe.traced.open_sizes.by_key, **dict(decided.sizes)}
    sizes = OpenSizes((), fixed=fixed, loops=loops)
    tracer = _timeline.trace_recorded if recorded else trace_function
    return source._run(tracer, probe.constants, sizes, dict(decided.schedules))


@dataclass(frozen=True, eq=False)
class _Turn:
    """One stage under the earlier turns' decisions. To a Selection, it is a Source."""

    whole: Source
    stage: int
    decided: Decisions

    def __getattr__(self, name: str) -> object:
        return getattr(self.whole, name)

    def _reprobed(self, probe: Probe) -> Traced:
        if not self.decided.sizes:
            return probe.traced
        sizes = OpenSizes(probe=probe.traced.open_sizes.probe, fixed=dict(self.decided.sizes))
        return self.whole._run(trace_function, probe.constants, sizes, Schedule())

    @functools.cached_property
    def probes(self) -> list[Probe]:
        """One for each combination of the listed constants that matter to this stage."""
        candidates = _agreeing(self.whole, self.decided.constants)
        names = _constants_that_matter(candidates, self.stage)
        distinct: dict[Constants, Probe] = {}
        for probe in candidates:
            distinct.setdefault(tuple(pair for pair in probe.constants if pair[0] in names), probe)
        probes = []
        for constants, probe in distinct.items():
            traced = self._reprobed(probe)
            stage = traced.stages[self.stage]
            sizes = [traced.open_sizes.by_key[key] for key in stage.sizes]
            probes.append(Probe(constants, stage.text, sizes, traced))
        return probes

    @property
    def is_open(self) -> bool:
        return bool(self.probes[0].constants or self.probes[0].sizes)

    def after(self, choice: Choice, note: str = "") -> Decisions:
        probe = next(probe for probe in self.probes if probe.constants == choice.constants)
        sizes = zip(probe.traced.stages[self.stage].sizes, choice.sizes, strict=True)
        return Decisions(
            (*self.decided.constants, *choice.constants),
            (*self.decided.sizes, *sizes),
            (*self.decided.schedules, (self.stage, choice.schedule)),
            self.decided.notes + (note and f"in stage {self.stage + 1}, {note}\n"),
        )

    def trace(self, choice: Choice, *, recorded: bool = False) -> str:
        return _trace(self.whole, self.after(choice), recorded=recorded).stages[self.stage].text

    def check(self, choice: Choice) -> None:
        """Traces only as far as the last stage that has one of this stage's open sizes."""
        stages = self.probes[0].traced.stages
        own = set(stages[self.stage].sizes)
        last = max([self.stage, *(n for n, stage in enumerate(stages) if own & set(stage.sizes))])
        # A size from before the first loop may be a constant, which any stage can use as a number.
        loops = None if any(before == 0 for before, _ in own) else last + 1
        with contextlib.suppress(Accepted):
            _trace(self.whole, self.after(choice), loops=loops)


def _constants_that_matter(probes: Sequence[Probe], stage: int) -> set[str]:
    """Those that change the stage's text while all the others stay as they are."""
    names = set()
    for name, _ in probes[0].constants:
        texts: dict[Constants, str] = {}
        for probe in probes:
            others = tuple(pair for pair in probe.constants if pair[0] != name)
            text = probe.traced.stages[stage].text
            if texts.setdefault(others, text) != text:
                names.add(name)
    return names


class Chain:
    """The compiler's choices for one source of several stages, on one device."""

    def __init__(
        self, source: Source, device: Device, num_sms: int | None, batch_invariant: bool
    ) -> None:
        self._source, self._device, self._options = source, device, (num_sms, batch_invariant)
        stages = source.probes[0].traced.stages
        if any(len(probe.traced.stages) != len(stages) for probe in source.probes):
            raise CompileError(
                f"how many `work` loops `{source.signature.name}` has must not depend on a "
                "constant that is left to the compiler; give that constant a value"
            )
        self._has_dot = [stage.has_dot for stage in stages]
        self._order = [
            stage
            for stage in sorted(range(len(stages)), key=lambda stage: not self._has_dot[stage])
            if _Turn(source, stage, Decisions()).is_open
        ]
        self._turns: dict[Hashable, _Turn] = {}
        self._selections: dict[Hashable, Selection] = {}
        self._built: dict[Hashable, tuple[str, compiler.Bundle]] = {}

    def _turn(self, stage: int, decided: Decisions) -> _Turn:
        if (turn := self._turns.get((stage, decided))) is None:
            turn = self._turns[stage, decided] = _Turn(self._source, stage, decided)
        return turn

    def _selection(self, turn: _Turn) -> Selection:
        # Most decisions leave the other stages as they were, and so their short lists.
        key = tuple((probe.constants, probe.text) for probe in turn.probes)
        if key not in self._selections:
            self._selections[key] = Selection(cast(Source, turn), self._device, *self._options)
        return self._selections[key]

    def _take_turns(
        self, point: Point, *, must_fit: bool = False, recorded: bool = False
    ) -> Iterator[tuple[int, Selection, Decisions]]:
        """Each stage that asks the cost model, and all that is decided after its turn.

        With `must_fit`, each turn compiles its stage, and may fall back to a smaller choice.
        """
        decided = Decisions()
        for stage in self._order:
            turn = self._turn(stage, decided)
            if not (turn.is_open or self._has_dot[stage]):
                continue
            selection, note = self._selection(turn), ""
            if not turn.is_open:
                # Other stages chose its sizes, but the model still picks a schedule for its dots.
                choice = Choice(schedule=selection.choose(point).schedule)
            elif must_fit:
                entry = selection.short_list.look_up(point)
                choice, *_, note = selection.build(entry, recorded=recorded)
            else:
                choice = selection.choose(point)
            decided = turn.after(choice, note)
            yield stage, selection, decided

    def decide(self, point: Point, **options: bool) -> Decisions:
        return [Decisions(), *(decided for *_, decided in self._take_turns(point, **options))][-1]

    def _constants_turns(self, point: Point) -> list[tuple[int, Selection, Decisions]]:
        """The turns up to that which decides the last listed constant."""
        turns = []
        for turn in self._take_turns(point):
            turns.append(turn)
            if len(turn[2].constants) == len(self._source.probes[0].constants):
                break
        return turns

    def choose_constants(self, point: Point) -> Constants:
        turns = self._constants_turns(point)
        # One that no stage depends on keeps its first value.
        return _agreeing(self._source, turns[-1][2].constants if turns else ())[0].constants

    def trace(self, point: Point) -> str:
        return _trace(self._source, self.decide(point)).text

    def explain(self, point: Point) -> str:
        turns = sorted(self._take_turns(point), key=lambda turn: turn[0])
        return "".join(f"sizes of stage {n + 1}:\n{own.explain(point)}" for n, own, _ in turns)

    def limits_at(self, point: Point, *, of_constants: bool = False) -> dict[str, set[int]]:
        """For each dynamic size that the choices at `point` depend on, where they change."""
        limits: dict[str, set[int]] = {}
        for _, selection, _ in (self._constants_turns if of_constants else self._take_turns)(point):
            for name, ends in selection.short_list.limits.items():
                limits.setdefault(name, set()).update(ends)
        return limits

    def tabulate(self, typical: Point) -> Table:
        """The combinations of choices that between them serve every value of the dynamic sizes."""
        limits: dict[str, list[int]] = {}
        corners: list[Point] = []
        # A later turn's ranges appear only once an earlier one has decided.
        while corners != (corners := _corners(limits, typical)):
            for point in corners:
                for name, ends in self.limits_at(point).items():
                    limits[name] = sorted(ends.union(limits.get(name, ())))
        cells = [self.decide(point) for point in corners]
        points = dict(zip(cells, corners, strict=True))
        return Table(list(points.values()), limits, list(map(list(points).index, cells)))

    def build(self, point: Point, *, recorded: bool = False) -> tuple[str, compiler.Bundle]:
        """The stages' MLIR, and their linked code."""
        decided = self.decide(point)
        if (decided, recorded) not in self._built:
            try:
                built = self._compile(decided, recorded)
            except CompileError as error:
                if error._refusal is None or not self._order:
                    raise
                fitting = self.decide(point, must_fit=True, recorded=recorded)
                built = self._compile(fitting, recorded)
            self._built[decided, recorded] = built
        return self._built[decided, recorded]

    def _compile(self, decided: Decisions, recorded: bool) -> tuple[str, compiler.Bundle]:
        traced = _trace(self._source, decided, recorded=recorded)
        texts = [stage.text for stage in traced.stages]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            bundles = list(pool.map(compile_checked, texts, [self._device] * len(texts)))
        linked = link(self._source.signature.name, bundles, traced.scratch)
        return traced.text, linked._replace(explain=decided.notes + linked.explain)
