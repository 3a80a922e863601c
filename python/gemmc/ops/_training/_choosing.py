"""Chooses the tiles of a weight gradient."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ... import runtime
from ...jit._kernel import Kernel
from ...lang._dtypes import f32
from ...lang._layouts import MAX_ALIGNMENT, Layout
from ...lang._schedule import Schedule
from ...lang._signature import Form
from ...lang._sizes import cdiv
from ...runtime import Argument, Device
from .._fitting import Tiling, first_that_fits, restricted, usable_sms


def _tilings(
    groups: int | None, m: int, n: int, sms: int, has_usual_scales: bool
) -> Iterator[Tiling]:
    lead = () if groups is None else (1,)
    short, tall = (cdiv((groups or 1) * cdiv(m, bm) * cdiv(n, 128), sms) for bm in (128, 256))
    # Reading the columns' scales is the limit. A tall tile shares them, with no registers to spare.
    if has_usual_scales and 1.95 * tall < short:
        pair = (*lead, 1, 2) if sms > 1 and n > 128 else None
        schedule = Schedule(cluster=pair, piece=128, unroll=1, overlap_epilogue=False)
        yield Tiling({"BM": 256, "BN": 128}, schedule)
    pair = (*lead, 2, 1) if sms > 1 and m > 128 else None
    schedule = Schedule(cluster=pair, in_flight=1, unroll=8, overlap_epilogue=False)
    yield Tiling({"BM": 128, "BN": 128}, schedule)
    yield Tiling({"BM": 64, "BN": 64}, Schedule())


def _is_usual(scales: Form) -> bool:
    """Whether scales lie as `quantize` writes them."""
    return isinstance(scales, Layout) and (scales.dtype, scales.strides[0], scales.alignment) == (
        f32,
        1,
        MAX_ALIGNMENT,
    )


def choose(
    kernel: Kernel,
    arguments: Sequence[Argument],
    constants: Mapping[str, Any],
    device: Device,
    num_sms: int | None,
) -> runtime.Kernel:
    forms = kernel._signature.specialise(arguments, constants)
    *groups, m, n = arguments[4].shape
    is_usual = _is_usual(forms[1]) and _is_usual(forms[3])
    tilings = _tilings(groups[0] if groups else None, m, n, usable_sms(device, num_sms), is_usual)
    return first_that_fits(
        "weight_gradient", kernel, forms, constants, tilings, *restricted(device)
    )
