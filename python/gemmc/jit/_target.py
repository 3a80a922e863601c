"""Which GPU to compile for, and how much of its shared memory to use."""

from __future__ import annotations

import json
import os
import sys
from contextvars import ContextVar
from dataclasses import dataclass, field

from .. import compiler, runtime
from .._errors import ArgumentError
from ..lang._schedule import count_in
from ..runtime import EMULATOR, Device, _emulate

_SMS = {"h100": 132, "h100-pcie": 114, "h200": 132, "h800": 132, "h20": 78}
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Target:
    """`with Target(...):` compiles every kernel and op called inside for this description.

    What is left as None comes from an enclosing Target, or else from the device. The setting
    belongs to the current thread or task.
    """

    name: str | None = None
    """One of "h100", "h100-pcie", "h200", "h800" and "h20"."""
    max_shared_memory: int | None = None
    """The most bytes of shared memory that a CTA may use."""
    file: str | os.PathLike[str] | None = field(default=None, compare=False, kw_only=True)
    """From `python -m gemmc.calibrate`. It is read at once, and gives the name too."""
    _measurements: bytes | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.name not in (None, *_SMS):
            raise ArgumentError(f"a target is one of {', '.join(_SMS)}, not {self.name!r}")
        if self.max_shared_memory is not None:
            limit = count_in("max_shared_memory", self.max_shared_memory, 1, 2**31 - 1)
            object.__setattr__(self, "max_shared_memory", limit)
        if self.file is not None:
            measurements = read_target_file(self.file)
            try:
                name = json.loads(measurements)["target"]
            except ValueError as error:  # The compiler's parser takes numbers such as `22.` too.
                raise ArgumentError(f"{self.file} is not JSON: {error}") from None
            if self.name not in (None, name):
                raise ArgumentError(f"{self.file} describes {name}, not {self.name}")
            object.__setattr__(self, "name", name)
            object.__setattr__(self, "_measurements", measurements)

    def __enter__(self) -> Target:
        active.set((*active.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        active.set(active.get()[:-1])


def read_target_file(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"`file` must be a path, not {path!r}")
    try:
        with open(path, "rb") as file:
            measurements = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read the target file: {error}") from None
    if fault := compiler.check_measurements(measurements):
        raise ArgumentError(f"cannot use the target file '{path}': {fault}")
    return measurements


active: ContextVar[tuple[Target, ...]] = ContextVar("gemmc.Target", default=())

# What `Kernel.compile` assumes with no GPU to ask. Unlike the emulator, it gets a cubin.
OFFLINE = EMULATOR._replace(ordinal=0, name="H100")


def restricted(device: Device) -> Device:
    """`device` as the active targets describe it."""
    most = device.shared_memory
    for target in active.get():
        if target._measurements or target.name not in (None, device.target):
            device = device._replace(measurements=target._measurements)
        if target.name not in (None, device.target):
            device = device._replace(rates=None)
        if target.name:
            device = device._replace(target=target.name, sms=_SMS[target.name])
        if target.max_shared_memory:
            device = device._replace(shared_memory=min(target.max_shared_memory, most))
    return device


def default_device(index: int | None) -> tuple[Device, bool]:
    """The device to build for, and whether it is a GPU that kernels can be loaded onto."""
    if index is not None:
        return runtime.gpu(count_in("device", index, 0, 2**31 - 1)), True
    if _emulate.current.get() is not None:
        return runtime.EMULATOR, False
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return runtime.gpu(torch.cuda.current_device()), True
    return (runtime.gpu(), True) if runtime.has_gpu() else (OFFLINE, False)
