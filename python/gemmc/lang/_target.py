"""Which GPU to compile for, and how much of its shared memory to use."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

from .._errors import ArgumentError
from .._runtime import EMULATOR, Device
from ._schedule import count_in

_SMS = {"h100": 132, "h100-pcie": 114, "h200": 132, "h800": 132, "h20": 78}


@dataclass(frozen=True)
class Target:
    """`with Target(...):` compiles every kernel and op called inside for this description.

    What is left as None comes from an enclosing Target, or else from the device. The setting
    belongs to the current thread or task.
    """

    name: str | None = None
    max_shared_memory: int | None = None
    """The most bytes of shared memory that a CTA may use."""

    def __post_init__(self) -> None:
        if self.name not in (None, *_SMS):
            raise ArgumentError(f"a target is one of {', '.join(_SMS)}, not {self.name!r}")
        if self.max_shared_memory is not None:
            limit = count_in("max_shared_memory", self.max_shared_memory, 1, 2**31 - 1)
            object.__setattr__(self, "max_shared_memory", limit)

    def __enter__(self) -> Target:
        active.set((*active.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        active.set(active.get()[:-1])


active: ContextVar[tuple[Target, ...]] = ContextVar("gemmc.Target", default=())

# What `Kernel.compile` assumes with no GPU to ask. Unlike the emulator, it gets a cubin.
OFFLINE = EMULATOR._replace(ordinal=0, name="H100")


def restricted(device: Device) -> Device:
    """`device` as the active targets describe it."""
    most = device.shared_memory
    for target in active.get():
        if target.name:
            device = device._replace(target=target.name, sms=_SMS[target.name])
        if target.max_shared_memory:
            device = device._replace(shared_memory=min(target.max_shared_memory, most))
    return device
