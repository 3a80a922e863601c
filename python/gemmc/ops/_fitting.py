"""Takes the best of an op's tilings that the GPU, or the cap on its shared memory, has room for."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from .. import compiler, runtime
from .._errors import CompileError
from ..jit import _target
from ..jit._kernel import Kernel, remember
from ..lang._schedule import Schedule, count_in
from ..lang._signature import Form
from ..runtime import Device
from ._op import Launcher

_Choice = TypeVar("_Choice")

# Only the text: an exception would keep its callers' frames, and their tensors, alive.
_refusals: dict[Hashable, str] = {}


class Tiling(NamedTuple):
    sizes: Mapping[str, int]
    """The kernel's constants that say how large its tiles are."""
    schedule: Schedule


def usable_sms(device: Device, num_sms: Any) -> int:
    sms = _target.restricted(device).sms
    return sms if num_sms is None else min(sms, count_in("num_sms", num_sms, 1, sys.maxsize))


def _kind_of(error: CompileError) -> str | None:
    return error._refusal.kind if error._refusal else None


def _load(
    kernel: Kernel,
    forms: Sequence[Form],
    constants: Mapping[str, Any],
    schedule: Schedule,
    device: Device,
) -> runtime.Kernel:
    """An op's unrolling is worth less than its tiles, so it gives way if registers run out."""
    try:
        return kernel._load(forms, constants, schedule, device)
    except CompileError as error:
        if _kind_of(error) != "registers" or (schedule.unroll or 1) == 1:
            raise
    return kernel._load(forms, constants, dataclasses.replace(schedule, unroll=None), device)


def first_that_fits(
    op: str,
    kernel: Kernel,
    forms: Sequence[Form],
    constants: Mapping[str, Any],
    tilings: Iterable[Tiling],
    device: Device,
    is_capped: bool,
) -> runtime.Kernel:
    """`device` is as the active targets describe it. Only a cap excuses a misfit without a word."""
    refusal = f"`{op}` has no tiles for this call"
    for sizes, schedule in tilings:
        chosen = {**sizes, **constants}
        key = (kernel, tuple(forms), tuple(chosen.items()), schedule, device)
        if known := _refusals.get(key):
            refusal = known
            continue
        try:
            return _load(kernel, forms, chosen, schedule, device)
        except CompileError as error:
            cause = str(error).partition("error: ")[2].partition("\n")[0]
            lacks_registers = _kind_of(error) == "registers"
            if not lacks_registers and _kind_of(error) != "shared_memory":
                raise
            refusal = remember(_refusals, key, str(error))
            if lacks_registers or not is_capped:
                tiles = " x ".join(str(size) for name, size in sizes.items() if name[0] == "B")
                compiler._warn(f"{op} passes over tiles of {tiles}: {cause}")
    raise CompileError(refusal)


def restricted(device: Device) -> tuple[Device, bool]:
    """The device as the active targets describe it, and whether they cap its shared memory."""
    described = _target.restricted(device)
    return described, described.shared_memory < device.shared_memory


class FirstThatRuns(Generic[_Choice]):
    """For an op of several kernels: settles, at its first call, on a choice whose kernels fit."""

    def __init__(
        self, op: str, choices: Callable[[], Iterable[_Choice]], num_sms: int | None
    ) -> None:
        self._op, self._choices, self._num_sms = op, choices, num_sms
        self._settled: tuple[Launcher, _Choice] | None = None

    def run(self, body: Callable[[Launcher, _Choice], None]) -> None:
        """`body` must write no result before its last kernel."""
        if self._settled is not None:
            body(*self._settled)
            return
        refusal = f"`{self._op}` has no tiles for this call"
        for choice in self._choices():
            launcher = Launcher(self._num_sms)
            try:
                body(launcher, choice)
            except CompileError as error:
                cause = str(error).partition("error: ")[2].partition("\n")[0]
                if _kind_of(error) not in ("registers", "shared_memory"):
                    raise
                if _kind_of(error) == "registers":
                    compiler._warn(f"{self._op} passes over its best tiles: {cause}")
                refusal = str(error)
            else:
                self._settled = launcher, choice
                return
        raise CompileError(refusal)
