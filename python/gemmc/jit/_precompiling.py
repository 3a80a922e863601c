"""Builds the kernels of any code ahead of time, by running it with its launches left out.

`Kernel.precompile` needs a description of each argument, which is hard to give for an op of several
kernels, or for tensors that another library lays out. Making the calls themselves is always exact:

    with precompiling():
        for count in counts:
            layer(x[:count])    # Launches nothing, so its result is undefined.
    # Every kernel that those calls need has now been built, in parallel, and loaded.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from .. import runtime
from ._target import Target


class Deferred(NamedTuple):
    """Stands in for a runtime kernel, and notes that a call would have launched it."""

    family: Hashable
    """Shared by the calls that choose from one short list."""
    identify: Callable[[], Hashable]
    """Which kernel of the family it is. A family's first answer asks the cost model."""
    build: Callable[[], runtime.Kernel]
    device: int

    def launch(self, call: runtime.Call, num_sms: int | None = None, /) -> None:
        launches = current.get()
        assert launches is not None
        launches.append(self)


class _Marker(Target):
    """Restricts nothing. Every cache of calls has the targets in its key, so this splits them."""


current: ContextVar[list[Deferred] | None] = ContextVar("gemmc.precompiling", default=None)


@contextmanager
def precompiling() -> Iterator[None]:
    launches: list[Deferred] = []
    token = current.set(launches)
    try:
        with _Marker():
            yield
    finally:
        current.reset(token)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        families = {each.family: each for each in launches}.values()
        list(pool.map(lambda each: each.identify(), families))
        distinct = {(each.family, each.identify()): each for each in launches}.values()
        kernels = list(pool.map(lambda each: each.build(), distinct))
    for each, kernel in zip(distinct, kernels, strict=True):
        if each.device != runtime.HOST:
            kernel.load(each.device)
