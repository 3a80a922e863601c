"""A run's results as they are stored in JSON, and the ratios that follow from them."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict, cast

from ._work import OURS, PEERS, BenchError

FORMAT = "gemmc.bench"
VERSION = 1

# The most rows in each band but the last: bound by memory, in between, bound by arithmetic.
_BAND_LIMITS = (16, 1024)


class Outcome(TypedDict, total=False):
    """Either the first three fields or the last two."""

    us: float
    variant: str
    error: float
    failure: str  # "refused" or "wrong"
    reason: str


class CaseResult(TypedDict):
    kind: str
    shape: list[int]
    rows: int
    suites: list[str]
    calls: int
    outcomes: dict[str, Outcome]


class HostResult(TypedDict):
    contender: str
    shape: list[int]
    import_s: float
    first_call_s: float
    warm_call_us: float


class Results(TypedDict):
    format: str
    version: int
    command: str
    date: str
    card: str
    versions: dict[str, str]
    complete: bool
    cases: list[CaseResult]
    host: list[HostResult]
    seconds: dict[str, float]


class Summary(NamedTuple):
    """Over the cases where both sides have a time."""

    cases: int
    mean: float
    worst: float
    worst_shape: list[int]


def save(results: Results, path: Path) -> None:
    """With a line for each case, so that a file of many stays easy to read and to compare."""
    head = json.dumps({name: v for name, v in results.items() if name != "cases"}, indent=1)
    cases = ",\n".join(f"  {json.dumps(case)}" for case in results["cases"])
    path.write_text(f'{head[:-2]},\n "cases": [\n{cases}\n ]\n}}\n', encoding="utf-8")


def load(path: Path) -> Results:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise BenchError(f"cannot read {path}: {error}") from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise BenchError(f"{path} was not written by `python -m gemmc.bench --json`")
    if stored.get("version") != VERSION:
        raise BenchError(f"{path} has version {stored.get('version')}; this gemmc reads {VERSION}")
    _require_fields(path, "the file", [stored], Results.__required_keys__)
    _require_fields(path, "each case", stored["cases"], CaseResult.__required_keys__)
    _require_fields(path, "each host time", stored["host"], HostResult.__required_keys__)
    return cast(Results, stored)


def _require_fields(path: Path, what: str, records: object, fields: frozenset[str]) -> None:
    if not isinstance(records, list) or not all(
        isinstance(record, dict) and fields <= record.keys() for record in records
    ):
        raise BenchError(f"{path} is damaged: {what} must have {', '.join(sorted(fields))}")


def shape_text(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape))


def time_of(case: CaseResult, name: str) -> float | None:
    return case["outcomes"][name].get("us") if name in case["outcomes"] else None


def ratio(case: CaseResult, name: str, rivals: Sequence[str] = PEERS) -> float | None:
    """The fastest rival's time ÷ the named contender's: above 1, the contender wins."""
    own = time_of(case, name)
    theirs = [time for rival in rivals if (time := time_of(case, rival))]
    return min(theirs) / own if own and theirs else None


def summarise(
    cases: Iterable[CaseResult], name: str, rivals: Sequence[str] = PEERS
) -> Summary | None:
    ratios = [(value, case["shape"]) for case in cases if (value := ratio(case, name, rivals))]
    if not ratios:
        return None
    return Summary(len(ratios), statistics.geometric_mean(r for r, _ in ratios), *min(ratios))


def by_suite(cases: Iterable[CaseResult]) -> dict[str, list[CaseResult]]:
    suites: dict[str, list[CaseResult]] = {}
    for case in cases:
        for suite in case["suites"]:
            suites.setdefault(f"{case['kind']} {suite}", []).append(case)
    return suites


def by_band(cases: Iterable[CaseResult]) -> dict[str, list[CaseResult]]:
    """The cases in each band of M, named for the values of M that occur in it."""
    bands: dict[int, list[CaseResult]] = {}
    for case in sorted(cases, key=lambda case: case["rows"]):
        bands.setdefault(sum(case["rows"] > limit for limit in _BAND_LIMITS), []).append(case)
    named = {}
    for band in bands.values():
        least, most = band[0]["rows"], band[-1]["rows"]
        named[str(least) if least == most else f"{least}-{most}"] = band
    return named


def our_failures(cases: Iterable[CaseResult]) -> list[tuple[CaseResult, str]]:
    return [
        (case, name)
        for case in cases
        for name, outcome in case["outcomes"].items()
        if name in OURS and "failure" in outcome
    ]
