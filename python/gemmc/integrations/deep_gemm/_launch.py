"""Chooses tiles for this package's own products, and launches them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ... import runtime
from ...jit._kernel import Kernel, Prepared
from ...lang._schedule import Schedule
from ...ops._fitting import Tiling, first_that_fits, restricted, usable_sms
from ...ops._op import Op, check
from ._settings import settings

_Tilings = Callable[[int], Iterable[Tiling]]


def height_for(rows: float) -> int:
    return next((height for height in (16, 32, 64) if rows <= height), 128)


def bf16_tilings(height: int, n: int, sms: int, cluster: tuple[int, ...]) -> Iterator[Tiling]:
    """From the best to the smallest. They keep the height, for which a table may be made."""
    if height == 128 and n > 256 and sms > 1:
        yield Tiling({"BN": 256, "BK": 64}, Schedule(cluster=cluster))
    yield Tiling({"BN": 128, "BK": 64}, Schedule())
    yield Tiling({"BN": 64, "BK": 32}, Schedule())


def run(kernel: Kernel, /, *arguments: Any, **constants: Any) -> None:
    """Runs a kernel on the SMs that the settings allow."""
    kernel(*arguments, num_sms=settings.num_sms, **constants)


def launch(kernel: Kernel, arguments: Sequence[Any], tilings: _Tilings, **constants: Any) -> None:
    """Runs the first of `tilings(sms)` that fits."""
    call, num_sms = kernel._bind(arguments), settings.num_sms
    prepared = _OP.plan(call, (tilings,), (kernel, tuple(constants.items()), num_sms))
    prepared.launch(call, arguments, num_sms)


def _plan(
    call: runtime.Call,
    tilings: Sequence[_Tilings],
    kernel: Kernel,
    constants: Iterable[tuple[str, Any]],
    num_sms: int | None,
) -> Prepared:
    signature = kernel._signature
    device, forms = check(signature, call), signature.specialise(call.arguments, {})
    choices = tilings[0](usable_sms(device, num_sms))
    loaded = first_that_fits(
        signature.name, kernel, forms, dict(constants), choices, *restricted(device)
    )
    return Prepared(loaded, runtime.written_by(loaded, signature.names))


_OP = Op(launch, _plan)
