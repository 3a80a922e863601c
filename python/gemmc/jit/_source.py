"""A kernel's function with all that it is specialised for, ready to be traced."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._errors import ArgumentError
from ..lang._function import Traced, trace_function
from ..lang._open import PROBES, Auto, OpenSize, OpenSizes
from ..lang._schedule import Schedule
from ..lang._signature import Form, Signature
from . import _timeline

# Each combination of listed constants is traced before any is chosen.
MAX_VARIANTS = 256

Constants = tuple[tuple[str, Hashable], ...]


@dataclass(frozen=True)
class Choice:
    """What the compiler chose for a kernel that left it the choice."""

    constants: Constants = ()
    """One of the listed values of each constant that is `auto(...)`."""
    sizes: tuple[int, ...] = ()
    """The other open sizes, in the order that the kernel asks for them."""
    schedule: Schedule = field(default_factory=Schedule)
    """Fields that the author did not set. The compiler may give some up if registers run out."""
    microseconds: float = field(default=math.nan, compare=False)
    """The cost model's estimate, at the sizes that it was chosen for."""


class Probe(NamedTuple):
    """A trace from which the cost model can tell what any open sizes would cost."""

    constants: Constants
    text: str
    sizes: Sequence[OpenSize]
    traced: Traced


@dataclass(frozen=True, eq=False)
class Source:
    function: Callable[..., Any]
    signature: Signature
    forms: Sequence[Form]
    constants: Mapping[str, Any]
    schedule: Schedule

    def trace(self, choice: Choice, *, recorded: bool = False) -> str:
        """The tile IR. With `recorded`, it has one more argument, for a timeline."""
        if choice == Choice() and not recorded and not self.is_open:
            return self.probes[0].text
        tracer = _timeline.trace_recorded if recorded else trace_function
        return self._run(tracer, choice.constants, OpenSizes(choice.sizes), choice.schedule).text

    def check(self, choice: Choice) -> None:
        """Raises whatever tracing with `choice` raises."""
        self.trace(choice)

    def _run(
        self,
        tracer: Callable[..., Traced],
        listed: Constants,
        sizes: OpenSizes,
        chosen: Schedule | Mapping[int, Schedule],
    ) -> Traced:
        # The language is stricter about blocks whose size the author cannot know.
        opened = {name: OpenSize(v) if type(v) is int else v for name, v in listed}
        constants = {**self.constants, **opened}
        return tracer(
            self.function, self.signature, self.forms, constants, self.schedule, sizes, chosen
        )

    def _combinations(self) -> list[Constants]:
        listed = {
            name: value.choices
            for name, value in self.constants.items()
            if isinstance(value, Auto) and value.choices
        }
        if (count := math.prod(map(len, listed.values()))) > MAX_VARIANTS:
            raise ArgumentError(
                f"the choices of {', '.join(listed)} make {count} combinations, but the most is "
                f"{MAX_VARIANTS}; a block's size needs no list, so it may be `auto` alone"
            )
        return [tuple(zip(listed, row, strict=True)) for row in itertools.product(*listed.values())]

    @functools.cached_property
    def probes(self) -> list[Probe]:
        """One for each combination of listed constants that the kernel accepts."""
        probes, failures = [], []
        for listed in self._combinations():
            for probe in PROBES:
                sizes = OpenSizes(probe=probe)
                try:
                    traced = self._run(trace_function, listed, sizes, Schedule())
                except Exception as failure:  # The author's own code may object to a size.
                    failures.append(failure)
                    if not sizes.sizes:
                        break
                else:
                    probes.append(Probe(listed, traced.text, sizes.sizes, traced))
                    break
        try:
            if not probes:
                raise failures[0]
        finally:
            # An exception that this frame holds would keep its callers' tensors alive.
            failures.clear()
        return probes

    @property
    def is_chain(self) -> bool:
        """Whether it has several `work` loops or scratch tensors, which `_chain.py` deals with."""
        return any(probe.traced.is_chain for probe in self.probes)

    @property
    def is_open(self) -> bool:
        """Whether the kernel leaves any size or constant to the compiler."""
        first = self.probes[0]
        return bool(first.constants or first.sizes)
