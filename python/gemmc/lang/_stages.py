"""Cuts a trace that has several `work` loops into *stages*, one kernel for each loop.

A stage is its loop, with the lines outside the loops that this needs. So a scalar that two loops
use is computed by both, and only tensors pass from one stage to the next.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from . import _trace
from ._schedule import Schedule
from ._trace import Line, Trace, WorkLoop

# Each pattern passes over strings first, since a user's text may look like anything.
_STRING = r'"[^"]*"|'
_VALUE = re.compile(_STRING + r"(%\d+)")
_ACCESS = re.compile(_STRING + r"(%[\w.]+)\[")
_NUMBERED = re.compile(_STRING + r"(%|#loc)\d+")
_DOT = re.compile(_STRING + r"= (tile\.\w*dot\w*) ")


def _find(pattern: re.Pattern[str], text: str) -> set[str]:
    return set(pattern.findall(text)) - {""}


@dataclass
class Slice:
    """One stage. It knows tensors by their MLIR names."""

    lines: list[Line]
    schedule: Schedule
    touched: set[str]
    written: set[str]
    has_dot: bool
    settled: frozenset[str] = frozenset()
    """What it reads that no unfinished kernel can be writing, by the compiler's reasoning."""


def _needed(seeds: Sequence[Line], makers: Mapping[str, Line]) -> set[Line]:
    needed, pending = set(seeds), list(seeds)
    while pending:
        found = {makers[name] for name in _find(_VALUE, pending.pop().text) if name in makers}
        pending += found - needed
        needed |= found
    return needed


def _check_loads(
    trace: Trace, lines: set[Line], earlier: Sequence[WorkLoop], places: Mapping[Line, int]
) -> None:
    """A stage repeats the loads outside its loop, so they must still give what they first did."""
    for loop in earlier:
        for line in (line for line in lines if places[line] < places[loop.line]):
            if stale := _find(_ACCESS, line.text) & loop.written.keys():
                name, store = loop.written[min(stale)]
                raise _trace.error(
                    f"this loads from `{name}` before a `work` loop writes it, and a later loop "
                    "uses the value; load it after that loop, or keep it in a scratch tensor",
                    (store, "the store is here"),
                    at=line.location,
                )


def cut(trace: Trace, schedule: Schedule, constant: set[str]) -> list[Slice]:
    """`constant` has the tensors that the author declared so."""
    lines = [line for line in trace.root.lines if line.needed]
    places = {line: place for place, line in enumerate(lines)}
    makers = {
        name: line
        for line in lines
        if (results := re.match(r"\s*(%[%\d, ]+) = ", line.text))
        for name in results[1].split(", ")
    }
    slices = []
    for number, loop in enumerate(trace.loops):
        needed = _needed([loop.line], makers)
        touched = set().union(*(_find(_ACCESS, line.text) for line in needed))
        unused = {view._name for view in trace.scratch if view._ssa not in touched}
        needed |= _needed([line for line, about in trace.facts if about not in unused], makers)
        _check_loads(trace, needed, trace.loops[:number], places)
        # Constants are written where they are first used, which depends on the other stages.
        constants = {line for line in needed if re.match(r"\s*%\d+ = arith.constant ", line.text)}
        place = trace.loc(trace.root.location)
        own = [Line(f"{line.text.rpartition(' loc(')[0]} {place}\n") for line in constants]
        own.sort(key=lambda line: line.text.partition("=")[2])
        own += sorted(needed - constants - {loop.line}, key=places.__getitem__)
        has_dot = bool(_find(_DOT, loop.line.text))
        merged = loop.over(schedule)
        slices.append(Slice([*own, loop.line], merged, touched, set(loop.written), has_dot))
    for previous, stage in itertools.pairwise(slices):
        _load_early(previous, stage, constant)
    return slices


def _load_early(previous: Slice, stage: Slice, constant: set[str]) -> None:
    """Lets a stage fetch its dots' operands while the previous one runs.

    If `previous` lets it start only once every earlier kernel has ended, then all that `previous`
    does not write is as good as constant. That delays the start, so it is asked for only where the
    stage has a dot, and so producers that can run ahead.
    """
    settled = stage.touched - stage.written - previous.written - constant
    if not (settled and stage.has_dot) or stage.schedule.dependent_launch is False:
        return
    if previous.schedule.dependent_launch is not False:
        if previous.schedule.launch_after_wait is False:
            return
        previous.schedule = replace(previous.schedule, launch_after_wait=True)
    stage.settled = frozenset(settled)


def renumbered(text: str, aliases: Mapping[str, str]) -> str:
    """`text` with its values and locations numbered afresh, and then those locations' aliases.

    A stage's text then stays the same when another stage changes, and so does its cached code.
    """
    numbers: dict[str, str] = {}

    def rename(match: re.Match[str]) -> str:
        return numbers.setdefault(match[0], f"{match[1]}{len(numbers)}") if match[1] else match[0]

    text = _NUMBERED.sub(rename, text)
    return text + "".join(f"{numbers[old]} = {aliases[old]}\n" for old in numbers if old in aliases)
