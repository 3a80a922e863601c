"""Takes the best of an op's tilings that the GPU, or the cap on its shared memory, has room for."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .. import compiler, runtime
from .._errors import CompileError
from ..jit import _target
from ..jit._kernel import Kernel, remember
from ..jit._source import Choice
from ..lang._schedule import Schedule, count_in
from ..lang._signature import Form
from ..runtime import Device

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
        return kernel._load_choice(kernel._source(forms, constants, schedule), Choice(), device)
    except CompileError as error:
        if _kind_of(error) != "registers" or (schedule.unroll or 1) == 1:
            raise
    return _load(kernel, forms, constants, dataclasses.replace(schedule, unroll=None), device)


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
