"""Chooses the indexer's tiles, and compiles its kernels."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ... import runtime
from ..._errors import CompileError
from ...jit import _source
from ...jit._kernel import Kernel, remember
from ...lang._dtypes import BY_NAME, i32
from ...lang._layouts import MAX_ALIGNMENT, Layout
from ...lang._schedule import Schedule
from ...lang._signature import stand_in
from ...runtime import Argument, Device, bind
from . import indexer
from ._indexer_tilings import Choice, rank

# No access to these gains from more than an element's alignment, so one kernel serves them all.
_UNALIGNED = ("starts", "ends", "context_lens", "block_table", "out", "cuts")
ANY_SHARES = stand_in(i32[2, 3], "shares")

_refusals: dict[Hashable, str] = {}


def load(
    kernel: Kernel,
    arguments: Sequence[Argument],
    device: Device,
    schedule: Schedule | None = None,
    **constants: Any,
) -> runtime.Kernel:
    forms = kernel._signature.specialise(arguments, {})
    for i, (name, form) in enumerate(zip(kernel._signature.names, forms, strict=True)):
        if name in _UNALIGNED and isinstance(form, Layout):
            forms[i] = form.aligned_at_most(1)
    return kernel._load_choice(
        kernel._source(forms, constants, kernel._checked(schedule)), _source.Choice(), device
    )


def load_balance(ranges: Sequence[Any], choice: Choice, device: Device) -> runtime.Kernel:
    arguments = (*bind(*ranges).arguments, ANY_SHARES)
    return load(indexer.balance, arguments, device, GROUP=choice.tiling.group, SETUP=choice.setup)


def count_shares(choice: Choice, device: Device, num_sms: int | None) -> int:
    """As many as CTAs run at once. Under a limit, an SM takes only one."""
    if num_sms is not None and num_sms < device.sms:
        return num_sms
    return device.sms * (choice.schedule.ctas_per_sm or 1)


def choose(
    kernel: Kernel, arguments: Sequence[Argument], device: Device
) -> tuple[Choice, runtime.Kernel]:
    named, is_paged = (
        dict(zip(kernel._signature.names, arguments, strict=True)),
        kernel is indexer.paged_logits,
    )
    *_, tokens, heads, depth = named["q"].shape
    choices = rank(
        tokens if is_paged else None,
        heads,
        depth,
        device.shared_memory,
        by_tma=[name for name in ("q", "weights") if _suits_tma(named[name])],
        gathers=is_paged and named["k"].shape[1] % indexer.KEYS != 0,
    )
    return _first_that_fits(kernel, arguments, choices, device)


def _suits_tma(tensor: Argument) -> bool:
    """Whether its rows are contiguous, apart, and whole multiples of 16 bytes."""
    *outer, unit = tensor.strides
    steps = [step for step, size in zip(outer, tensor.shape, strict=False) if size > 1]
    period = MAX_ALIGNMENT // BY_NAME[tensor.dtype].itemsize
    is_aligned = all(step > 0 and step % period == 0 for step in (*steps, tensor.shape[-1]))
    return unit == 1 and is_aligned and tensor.address % MAX_ALIGNMENT == 0


def _first_that_fits(
    kernel: Kernel, arguments: Sequence[Argument], choices: Iterable[Choice], device: Device
) -> tuple[Choice, runtime.Kernel]:
    refusal = ""
    for choice in choices:
        key = (kernel, tuple(kernel._signature.specialise(arguments, {})), choice, device)
        if key not in _refusals:
            try:
                loaded = load(kernel, arguments, device, choice.schedule, TILING=choice.tiling)
            except CompileError as error:
                if not error._refusal or error._refusal.kind not in ("registers", "shared_memory"):
                    raise
                remember(_refusals, key, str(error))
            else:
                return choice, loaded
        refusal = _refusals.get(key, refusal)
    raise CompileError(refusal)
