"""The candidates of a search: grids that the user lists, and the schedules near a winner."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ..._errors import ArgumentError
from ...lang._schedule import Schedule
from .._kernel import _constants_key
from .._source import Choice

MAX_CANDIDATES = 4096
_FIELDS = tuple(field.name for field in dataclasses.fields(Schedule))
# What refinement tries. `dependent_launch` and `eviction` depend on a kernel's neighbours.
_ALTERNATIVES: dict[str, tuple[Any, ...]] = {
    "warpgroups": (1, 2, 4),
    "split_k": (1, 2, 4, 8),
    "swap": (False, True),
    "stages": (2, 3, 4, 6, 8),
    "piece": (64, 128),
    "in_flight": (1, 2),
    "unroll": (1, 2, 4),
    "band": (1, 4, 16),
    "overlap_epilogue": (False, True),
    "ctas_per_sm": (1, 2, 4),
    "prefetch": (0, 4),
}


class Candidate:
    """Values for some of a kernel's constants, a schedule, and a choice for whatever is open."""

    def __init__(
        self, constants: Mapping[str, Any], schedule: Schedule, choice: Choice | None = None
    ) -> None:
        self.constants = dict(constants)
        self.schedule = schedule
        self.choice = choice or Choice()
        self._key = (_constants_key(dict(sorted(constants.items()))), schedule, self.choice)

    def merged(self) -> tuple[dict[str, Any], Schedule]:
        """The constants and the schedule, with the compiler's choices in them."""
        schedule = dataclasses.replace(self.choice.schedule, **self.schedule._given())
        return self.constants | dict(self.choice.constants), schedule

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        constants, schedule = self.merged()
        sizes = [("sizes", self.choice.sizes)] * bool(self.choice.sizes)
        settings = [*constants.items(), *sizes, *schedule._given().items()]
        return " ".join(f"{name}={label(value)}" for name, value in settings) or "as written"

    def as_json(self) -> dict[str, Any]:
        own = {"constants": labels(self.constants), "schedule": labels(self.schedule._given())}
        chosen = {
            "constants": labels(dict(self.choice.constants)),
            "sizes": list(self.choice.sizes),
            "schedule": labels(self.choice.schedule._given()),
        }
        return own if self.choice == Choice() else own | {"chosen": chosen}


def label(value: Any) -> Any:
    """A constant as JSON that is the same in every process."""
    if isinstance(value, tuple):
        return list(map(label, value))
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    return getattr(value, "__qualname__", None) or repr(value)


def labels(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: label(value) for name, value in values.items()}


def spelling(value: Any) -> str:
    """JSON text that equal values share. It tells 1 from 1.0 and true."""
    return json.dumps(value, sort_keys=True)


def _values(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | range) or not values:
        raise ArgumentError(f"`{name}` needs a list of values to try, not {values!r}")
    if values[MAX_CANDIDATES:]:
        raise ArgumentError(f"`{name}` has too many values; the most is {MAX_CANDIDATES}")
    return list(values)


class Space:
    """The union of grids, each of which maps constants and schedule fields to lists of values."""

    def __init__(self, grids: Sequence[Mapping[str, Any]], constants: Collection[str]) -> None:
        self._constants = constants
        self._grids = [
            {name: _values(name, values) for name, values in grid.items()} for grid in grids or [{}]
        ]
        count = sum(math.prod(map(len, grid.values())) for grid in self._grids)
        if count > MAX_CANDIDATES:
            raise ArgumentError(f"the grids have {count} points; the most is {MAX_CANDIDATES}")
        self._by_label: dict[tuple[str, str], Any] = {}
        for grid in self._grids:
            for name, values in grid.items():
                for value in values:
                    self._admit(name, value)
        described = [{n: list(map(label, v)) for n, v in grid.items()} for grid in self._grids]
        self.digest = hashlib.sha256(spelling(described).encode()).hexdigest()[:12]

    @property
    def is_empty(self) -> bool:
        return self._grids == [{}]

    def _admit(self, name: str, value: Any) -> None:
        if name in self._constants:
            key = _constants_key({name: value})
            known = self._by_label.setdefault((name, spelling(label(value))), value)
            if _constants_key({name: known}) != key:
                raise ArgumentError(
                    f"two values of `{name}` are both called {label(value)}, so a tuning file "
                    "could not tell them apart"
                )
        elif name in _FIELDS:
            Schedule(**{name: value})
        else:
            raise ArgumentError(
                f"`{name}` is neither a field of Schedule nor a constant of the kernel "
                f"({', '.join(self._constants) or 'it has none'})"
            )

    def candidates(self, pinned: Mapping[str, Any], base: Schedule) -> list[Candidate]:
        """Each point of each grid, over `base`. The `pinned` constants are left to the caller."""
        found: list[Candidate] = []
        for grid in self._grids:
            for point in itertools.product(*grid.values()):
                settings = dict(zip(grid, point, strict=True))
                fields = {n: v for n, v in settings.items() if n not in self._constants}
                constants = {n: v for n, v in settings.items() if n not in (*fields, *pinned)}
                found += _with(Candidate(constants, base), fields)
        return list(dict.fromkeys(found))

    def neighbours(self, best: Candidate, base: Schedule, axes: int) -> Iterator[Candidate]:
        """`best` with another value in one field that neither a grid nor `base` sets."""
        pairs = [tuple(1 + (d == axis) for d in range(axes)) for axis in range(axes)]
        fixed = {*base._given(), *itertools.chain(*self._grids)}
        for name, values in (_ALTERNATIVES | {"cluster": ((1,) * axes, *pairs)}).items():
            for value in () if name in fixed else values:
                yield from _with(best, {name: value})

    def decode(self, winner: Mapping[str, Any]) -> Candidate | None:
        """The candidate that `as_json` described, or None if this space has no such constants."""
        keys = [(name, spelling(value)) for name, value in winner["constants"].items()]
        if not all(key in self._by_label for key in keys):
            return None
        constants = {key[0]: self._by_label[key] for key in keys}
        return Candidate(constants, Schedule(**winner["schedule"]))


def _with(candidate: Candidate, fields: Mapping[str, Any]) -> list[Candidate]:
    """The changed candidate, or nothing if the fields contradict one another."""
    try:
        schedule = dataclasses.replace(candidate.schedule, **fields)
        changed = Candidate(candidate.constants, schedule, candidate.choice)
        changed.merged()
    except ArgumentError:
        return []
    return [changed]
