"""Races the planner's choice for an operand against every transfer that can be forced on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..bench._work import BenchError
from ..jit.autotune._timing import ROTATED_BYTES, race
from ._problems import Problem
from ._trials import TRANSFERS, Trial, build

PLANNED = "planned"
TOLERANCE, LEAST_SHARE, LEAST_WINNERS = 1.03, 0.9, 3
_MAX_SETS = 24


class Case(NamedTuple):
    operand: str
    title: str
    make: Callable[[str], Problem]


class Outcome(NamedTuple):
    case: Case
    choice: str
    times: dict[str, float]
    """Microseconds, for the planner's kernel and each transfer that compiled."""

    @property
    def winner(self) -> str:
        return min(self.times.keys() - {PLANNED}, key=self.times.__getitem__)

    @property
    def ratio(self) -> float:
        return self.times[PLANNED] / self.times[self.winner]


class Contest(NamedTuple):
    case: Case
    problem: Problem
    choice: str
    trials: dict[str, Trial]

    def verify(self) -> None:
        """The planner's result must be near PyTorch's, and the others differ from it only as the
        order of a sum can make them."""
        out, expected = self.problem.trial.arguments[self.problem.out], self.problem.expected
        planned, slack = None, 1e-4 * expected.abs().mean().item()
        for name, trial in self.trials.items():
            out.fill_(float("nan"))
            trial.run()
            planned = out.clone() if planned is None else planned
            is_near = (out - expected).norm() < 1e-2 * expected.norm()
            if not (is_near and out.allclose(planned, rtol=2**-7, atol=slack)):
                raise BenchError(f"{self.case.title}: wrong with `{self.case.operand}` {name}")

    def time(self) -> Outcome:
        """Calls take turns among copies of the operands, so that L2 does not keep them."""
        arguments = self.problem.trial.arguments
        size = sum(getattr(value, "nbytes", 0) for value in arguments)
        count = max(2, -(-ROTATED_BYTES // size))
        sets = [[_copy(value) for value in arguments] for _ in range(min(count, _MAX_SETS))]

        def caller(trial: Trial) -> Callable[[int], None]:
            return lambda index: trial.run(sets[index % len(sets)])

        calls = {name: caller(trial) for name, trial in self.trials.items()}
        repeats = -(-8 // len(sets))
        times = race(calls, repeats * len(sets), 0.004, evict=count > _MAX_SETS)
        return Outcome(self.case, self.choice, times)


def _copy(value: Any) -> Any:
    if not hasattr(value, "stride"):
        return value
    return value.new_empty_strided(value.shape, value.stride()).copy_(value)


def prepare(cases: Sequence[Case], where: str) -> Iterator[Contest]:
    """Compiles each case, with its tensors on the PyTorch device `where`."""
    problems = [case.make(where) for case in cases]
    entrants = [
        {PLANNED: problem.trial} | {t: problem.trial.forcing(case.operand, t) for t in TRANSFERS}
        for case, problem in zip(cases, problems, strict=True)
    ]
    results = iter(build([trial for trials in entrants for trial in trials.values()]))
    for case, problem, trials in zip(cases, problems, entrants, strict=True):
        built = {name: next(results) for name in trials}
        if built[PLANNED].refusal:
            raise BenchError(f"{case.title}: {built[PLANNED].refusal}")
        legal = {name: trial for name, trial in trials.items() if not built[name].refusal}
        yield Contest(case, problem, built[PLANNED].transfer_of(case.operand), legal)


def heading() -> str:
    names = ("Case", "Operand", *TRANSFERS, "Planned", "Ratio")
    return f"| {' | '.join(names)} |\n|---|---|{'--:|' * len(TRANSFERS)}---|--:|"


def row(outcome: Outcome) -> str:
    times = [f"{outcome.times[name]:.1f}" if name in outcome.times else "" for name in TRANSFERS]
    planned = f"{outcome.choice} {outcome.times[PLANNED]:.1f}"
    cells = (outcome.case.title, outcome.case.operand, *times, planned, f"{outcome.ratio:.3f}")
    return f"| {' | '.join(cells)} |"


def verdict(outcomes: Sequence[Outcome]) -> tuple[bool, str]:
    near = sum(outcome.ratio <= TOLERANCE for outcome in outcomes)
    winners = [outcome.winner for outcome in outcomes]
    wins = [f"{name} {winners.count(name)}" for name in TRANSFERS if name in winners]
    passed = near >= LEAST_SHARE * len(outcomes) and len(wins) >= LEAST_WINNERS
    return passed, (
        f"The planner is within {TOLERANCE - 1:.0%} of the best forced transfer in {near} of "
        f"{len(outcomes)} cases; {LEAST_SHARE:.0%} must be. Wins: {', '.join(wins)}; "
        f"{LEAST_WINNERS} transfers must win."
    )
