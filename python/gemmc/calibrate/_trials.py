"""Calls of a kernel with one operand's transfer forced: compiling many, and timing them."""

from __future__ import annotations

import contextvars
import dataclasses
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from .. import runtime
from .._errors import CompileError
from ..jit._kernel import Kernel
from ..lang._schedule import Schedule
from ..ops._op import prepare

TRANSFERS = ("tma", "multicast", "dsm", "cp_async", "staged", "direct")


class Trial(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Any]
    schedule: Schedule
    constants: Mapping[str, Any] = {}

    def forcing(self, operand: str, transfer: str) -> Trial:
        transfers = {**dict(self.schedule.transfers or ()), operand: transfer}
        return self._replace(schedule=dataclasses.replace(self.schedule, transfers=transfers))

    def run(self, arguments: Sequence[Any] | None = None) -> None:
        self.kernel(*(arguments or self.arguments), schedule=self.schedule, **self.constants)


class Built(NamedTuple):
    explanation: str = ""
    refusal: str = ""
    """Why the compiler refused, if it did."""

    def transfer_of(self, operand: str) -> str:
        found = re.search(rf"`{operand}` loads by (\w+)", self.explanation)
        return found[1] if found else ""


def _build(trial: Trial) -> Built:
    call = runtime.bind(*trial.arguments)
    try:
        loaded = prepare(
            trial.kernel, call, trial.arguments, trial.constants, None, schedule=trial.schedule
        )
    except CompileError as error:
        if not error._refusal:
            raise
        return Built(refusal=str(error).partition("error: ")[2].partition("\n")[0])
    return Built(runtime.bundle_of(loaded).explain)


def build(trials: Sequence[Trial]) -> list[Built]:
    """Compiles on every core. Slow paths are here on purpose, so their warnings are dropped."""
    with warnings.catch_warnings(), ThreadPoolExecutor(os.cpu_count()) as pool:
        warnings.simplefilter("ignore")
        jobs = [pool.submit(contextvars.copy_context().run, _build, trial) for trial in trials]
        return [job.result() for job in jobs]


def aligned_to(tensor: Any, alignment: int) -> Any:
    """A copy of a matrix whose rows start at multiples of `alignment` bytes, and no more."""
    if alignment >= 16:
        return tensor
    rows, columns = tensor.shape
    padded = tensor.new_empty((rows, columns + alignment // tensor.element_size()))
    return padded[:, :columns].copy_(tensor)
