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

# The cost model cuts each doubling of a size into at most 32 ranges, so this visits all of them.
_COUNTS_IN_A_DOUBLING = 64
# Below this, each count of tokens is tried: the expert layer changes its method several times.
_EVERY_COUNT = 256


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


def token_counts(most: int) -> list[int]:
    """Enough counts to meet every kernel that a layer has for 1 to `most` tokens."""
    counts, start = {*range(1, _EVERY_COUNT), most}, _EVERY_COUNT
    while start < most:
        for count in range(start, 2 * start, start // _COUNTS_IN_A_DOUBLING):
            # A stride that follows the count is aligned for the first, and not for the second.
            counts |= {count, count + 1}
        start *= 2
    return sorted(count for count in counts if count <= most)
