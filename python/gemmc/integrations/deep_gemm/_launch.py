"""Chooses tiles for this package's own products, and launches them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from ... import runtime
from ...jit import _target
from ...jit._kernel import Kernel, Prepared, remember
from ...lang._schedule import Schedule
from ...ops._fitting import Tiling, first_that_fits, restricted, usable_sms
from ._settings import settings

_calls: dict[Hashable, Prepared] = {}


def height_for(rows: float) -> int:
    return next((height for height in (16, 32, 64) if rows <= height), 128)


def bf16_tilings(height: int, n: int, sms: int, cluster: tuple[int, ...]) -> Iterator[Tiling]:
    """From the best to the smallest. They keep the height, for which a table may be made."""
    if height == 128 and n > 256 and sms > 1:
        yield Tiling({"BN": 256, "BK": 64}, Schedule(cluster=cluster))
    yield Tiling({"BN": 128, "BK": 64}, Schedule())
    yield Tiling({"BN": 64, "BK": 32}, Schedule())


def launch(
    kernel: Kernel,
    arguments: Sequence[Any],
    tilings: Callable[[int], Iterable[Tiling]],
    **constants: Any,
) -> None:
    """Runs the first of `tilings(sms)` that fits."""
    call, signature = kernel._bind(arguments), kernel._signature
    key = (kernel, call.key, *constants.values(), settings.num_sms, _target.active.get())
    if (prepared := _calls.get(key)) is None:
        forms = signature.specialise(call.arguments, {})
        device = runtime.device_of(call, signature.names)
        choices = tilings(usable_sms(device, settings.num_sms))
        loaded = first_that_fits(
            signature.name, kernel, forms, constants, choices, *restricted(device)
        )
        prepared = Prepared(loaded, runtime.written_by(loaded, signature.names))
        remember(_calls, key, prepared)
    prepared.launch(call, arguments, settings.num_sms)
