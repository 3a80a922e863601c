"""The switch that sends calls on CPU data to the emulator."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from .._errors import ArgumentError


class Emulation(NamedTuple):
    sms: int
    seed: int


current: ContextVar[Emulation | None] = ContextVar("gemmc.emulate", default=None)


@contextmanager
def emulate(*, sms: int = 132, seed: int = 0) -> Iterator[None]:
    """Run kernels and ops on NumPy arrays or PyTorch CPU tensors, by emulating their PTX.

    Calls get the kernel that an H100 would get. A smaller `sms` shrinks the grid, so that small
    problems reach the persistent loops. `seed` draws the order in which warps run and copies
    complete. The setting belongs to the current thread or task. CUDA tensors still use their GPU.
    """
    token = current.set(Emulation(_integer("sms", sms, 1, 2**16), _integer("seed", seed, 0, 2**64)))
    try:
        yield
    finally:
        current.reset(token)


def _integer(name: str, value: Any, start: int, stop: int) -> int:
    if hasattr(value, "__index__") and start <= operator.index(value) < stop:
        return operator.index(value)
    raise ArgumentError(f"`{name}` must be an integer from {start} to {stop - 1}, not {value!r}")
