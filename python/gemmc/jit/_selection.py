"""Asks the compiler's cost model for a kernel's open sizes, and compiles what it chooses."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import compiler
from .._errors import CompileError
from .._types import Argument, Device
from ..compiler._model import ask_model
from ..lang._schedule import Schedule
from ._driver import compile_checked
from ._source import Choice, Source

# Each round of tracing rules out at least one choice, and most rule out a size for good.
_MAX_ROUNDS = 16
# A fallback that is estimated to be this many times as slow as the first choice gets a warning.
_NOTABLE_LOSS = 1.25

Point = Mapping[str, int]
"""The value of each dynamic size, as "a.0" for a dimension and by its name for a scalar."""


def point_of(names: Sequence[str], described: Sequence[Argument], values: Sequence[Any]) -> Point:
    point = {}
    for name, argument, value in zip(names, described, values, strict=True):
        if argument.kind == "tensor":
            point.update({f"{name}.{dim}": size for dim, size in enumerate(argument.shape)})
        elif argument.kind == "int":
            point[name] = int(value)
    return point


class ShortList(NamedTuple):
    """A few choices that between them serve every value of a kernel's dynamic sizes."""

    choices: list[Choice]
    limits: dict[str, list[int]]
    """For each size that matters, the largest value of each of its ranges but the last."""
    table: list[int]
    """The choice for each combination of ranges. The last size's range varies fastest."""
    made_for: list[list[int]]
    """For each choice, the values of those sizes at which it was estimated."""

    def look_up(self, point: Point) -> int:
        cell = 0
        for name, limits in self.limits.items():
            cell = cell * (len(limits) + 1) + bisect.bisect_left(limits, point[name])
        return self.table[cell]


class Built(NamedTuple):
    choice: Choice
    mlir: str
    bundle: compiler.Bundle
    note: str = ""
    """A line for the explanation, if this stands in for the first choice."""


class Selection:
    """The compiler's choices for one source on one device. Nothing is timed."""

    def __init__(
        self, source: Source, device: Device, num_sms: int | None, batch_invariant: bool
    ) -> None:
        self.source, self.device = source, device
        self._options = [f"--num-sms={min(num_sms or device.sms, device.sms)}"]
        self._options += ["--batch-invariant"] * batch_invariant
        if device.rates and device.rates.memory_gbps and device.rates.l2_bytes:
            self._options += [f"--memory-rate={device.rates.memory_gbps}"]
            self._options += [f"--l2-bytes={device.rates.l2_bytes}"]
        # Rows of a variant and its sizes, in which 0 stands for any size.
        self._refused: list[list[int]] = []
        self._objections: dict[Hashable, str | None] = {}

    def _ask(self, point: Point | None = None, **request: Any) -> Any:
        expected = [f"--expect={name}={value}" for name, value in (point or {}).items()]
        texts = [probe.text for probe in self.source.probes]
        request["refused"] = self._refused
        return ask_model(texts, self.device, [*self._options, *expected], request)

    def _read(self, choice: Mapping[str, Any]) -> Choice:
        constants = self.source.probes[choice["variant"]].constants
        schedule = Schedule(**choice["schedule"])
        return Choice(constants, tuple(choice["sizes"]), schedule, choice["microseconds"])

    def _objection(self, choice: Choice) -> str | None:
        # The author's code never sees the schedule, so choices that differ only there share this.
        key = choice.constants, choice.sizes
        if key not in self._objections:
            try:
                self.source.check(choice)
                self._objections[key] = None
            except Exception as failure:  # The author's own code may object to a size.
                self._objections[key] = str(failure) or type(failure).__name__
        return self._objections[key]

    def _rule_out(self, variant: int, choice: Choice) -> None:
        """Blames each size that tracing refuses by itself, or else the sizes together."""
        probes = [int(size) for size in self.source.probes[variant].sizes]
        blamed = []
        for place, size in enumerate(choice.sizes):
            alone = (*probes[:place], size, *probes[place + 1 :])
            if self._objection(Choice(choice.constants, alone)):
                blamed.append([variant, *[0] * place, size])
        self._refused += blamed or [[variant, *choice.sizes]]

    @functools.cached_property
    def short_list(self) -> ShortList:
        objection = None
        for _ in range(_MAX_ROUNDS):
            try:
                answer = self._ask()
            except CompileError as error:
                if objection is None:
                    raise
                reason = f"{error}\nTracing refused the others; the last time so:\n{objection}"
                raise CompileError(reason, _refusal=error._refusal) from None
            choices = [self._read(choice) for choice in answer["choices"]]
            before = len(self._refused)
            for spelled, choice in zip(answer["choices"], choices, strict=True):
                if choice.sizes and (found := self._objection(choice)):
                    objection = found
                    self._rule_out(spelled["variant"], choice)
            if len(self._refused) == before:
                limits = {variable["name"]: variable["limits"] for variable in answer["variables"]}
                made_for = [spelled["made_for"] for spelled in answer["choices"]]
                return ShortList(choices, limits, answer["table"], made_for)
        raise CompileError(
            f"`{self.source.signature.name}` refuses most of the sizes that the compiler chooses. "
            f"List those that it takes, as in `auto(64, 128)`. The last refusal was:\n{objection}"
        )

    def choose(self, point: Point) -> Choice:
        return self.short_list.choices[self.short_list.look_up(point)]

    def rank(self, point: Point, count: int) -> list[Choice]:
        """The best choices at one point, whether or not they are on the short list."""
        return [self._read(choice) for choice in self._ask(point, ask="ranking", count=count)]

    def explain(self, point: Point) -> str:
        if not self.source.is_open:
            return str(self._ask(point, ask="advice"))
        constants = [_spell(Choice(probe.constants)) for probe in self.source.probes]
        return str(self._ask(point, ask="explanation", constants=constants))

    def _attempts(self, index: int) -> Iterator[Choice]:
        yield self.short_list.choices[index]
        # The answer is about the entry that serves a point, so the point must be in its range.
        for choice in map(self._read, self._ask(self._served_by(index), ask="fallbacks")):
            if not self._objection(choice):
                yield choice

    def _served_by(self, index: int) -> dict[str, int]:
        point, cell = {}, self.short_list.table.index(index)
        for name, limits in reversed(self.short_list.limits.items()):
            cell, place = divmod(cell, len(limits) + 1)
            point[name] = limits[place - 1] + 1 if place else 1
        return point

    def build(self, index: int, *, recorded: bool = False) -> Built:
        """Compiles an entry of the short list or, if it does not fit, the next smaller choice."""
        first, refusal = self.short_list.choices[index], None
        for choice in self._attempts(index):
            mlir = self.source.trace(choice, recorded=recorded)
            try:
                bundle = compile_checked(mlir, self.device)
            except CompileError as error:
                if error._refusal is None:
                    raise
                # Only the text: an exception would keep its callers' tensors alive.
                refusal = str(error), error._refusal
                continue
            line = ""
            if refusal:
                note = f"the cost model's first choice does not fit, so {_spell(choice)} stands in"
                estimates = f"{choice.microseconds:.1f} us against {first.microseconds:.1f}"
                sizes = zip(self.short_list.limits, self.short_list.made_for[index], strict=True)
                point = ", ".join(f"{name} = {value}" for name, value in sizes)
                line = (
                    f"{note}, and the lines below are about that; "
                    f"the estimate is {estimates}{point and ' at ' + point}"
                )
                bundle = bundle._replace(explain=f"{line}\n{bundle.explain}")
                if choice.microseconds > _NOTABLE_LOSS * first.microseconds:
                    compiler._warn(f"`{self.source.signature.name}`: {note}, and is slower")
            return Built(choice, mlir, bundle, line)
        assert refusal is not None
        raise CompileError(
            f"{refusal[0]}\nThat is with {_spell(choice)}, the smallest that the compiler tried; "
            f"it began with {_spell(first)}.",
            _refusal=refusal[1],
        )


def _spell(choice: Choice) -> str:
    parts = [f"{name} = {value!r}" for name, value in choice.constants]
    if choice.sizes:
        parts.append(f"blocks of {' x '.join(map(str, choice.sizes))}")
    return ", ".join(parts)
