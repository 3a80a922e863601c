"""The weight-gradient product, dense and grouped along K."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from ... import runtime
from ..._errors import ArgumentError
from ...jit import _target
from ...jit._kernel import remember
from ...lang._dtypes import f32
from ...lang._layouts import MAX_ALIGNMENT, Layout
from ...lang._schedule import Schedule
from ...lang._signature import Form
from ...lang._sizes import cdiv
from ...runtime import Call, bind, empty
from .._fitting import Tiling, first_that_fits, restricted, usable_sms
from .._options import switch
from . import training

_targets = _target.active.get
_calls: dict[Hashable, runtime.Kernel] = {}


def weight_gradient(
    a: Any,
    a_scale: Any,
    b: Any,
    b_scale: Any,
    *,
    block_offsets: Any = None,
    out: Any = None,
    accumulate: bool = False,
    num_sms: int | None = None,
) -> Any:
    """`a @ b.T` in FP32 for FP8 `a[M, K]` and `b[N, K]`, where K counts tokens.

    Args:
        a_scale: `[M, ceil(K / 128)]`, in any layout.
        b_scale: `[N, ceil(K / 128)]`, in any layout.
        block_offsets: `[G + 1]` int32, read on the device. Group `i` sums the blocks of 128 along K
            from `block_offsets[i]` up to `block_offsets[i + 1]`.
        out: `[M, N]`, or `[G, M, N]` with `block_offsets`. It is allocated if left out.
        accumulate: Adds to `out`.
        num_sms: The most SMs to use.
    """
    if out is None:
        if switch(accumulate, "accumulate"):
            raise ArgumentError("`accumulate` needs an `out` to add to")
        try:
            groups = () if block_offsets is None else (max(block_offsets.shape[0] - 1, 0),)
            out = empty(a, (*groups, a.shape[0], b.shape[0]), "f32")
        except (AttributeError, IndexError, TypeError, ValueError):
            out = _checked_result(a, bind(a, a_scale, b, b_scale, None, block_offsets))
    call = bind(a, a_scale, b, b_scale, out, block_offsets)
    key = (call.key, accumulate, num_sms, _targets())
    try:
        kernel = _calls[key]
    except (KeyError, TypeError):
        kernel = None
    if kernel is None:
        kernel = _prepare(call, switch(accumulate, "accumulate"), num_sms)
        if kernel is None:
            return out
        remember(_calls, key, kernel)
    kernel.launch(call, num_sms)
    return out


def _checked_result(like: Any, call: Call) -> Any:
    """The slow way to a result, which explains bad input and needs no attribute of an array."""
    a, _, b, _, _, offsets = call.arguments
    if len(a.shape) != 2 or len(b.shape) != 2:
        training.weight_gradient._signature.specialise(call.arguments[:5], {})
    if offsets.kind != "none" and len(offsets.shape) != 1:
        found = f", but is {offsets.dtype}" if offsets.kind == "other" else ""
        raise ArgumentError(f"`block_offsets` must be a tensor of shape [G + 1]{found}")
    groups = [max(size - 1, 0) for size in offsets.shape]
    return empty(like, (*groups, a.shape[0], b.shape[0]), "f32")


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


def _prepare(call: Call, accumulate: bool, num_sms: Any) -> runtime.Kernel | None:
    """The kernel for a call not seen before, or None if the result is empty."""
    is_grouped = call.arguments[5].kind != "none"
    kernel = training.grouped_weight_gradient if is_grouped else training.weight_gradient
    forms = kernel._signature.specialise(call.arguments[: 5 + is_grouped], {})
    device = runtime.device_of(call, training.grouped_weight_gradient._signature.names)
    sms = usable_sms(device, num_sms)
    shape = call.arguments[4].shape
    if 0 in shape:
        return None
    tilings = _tilings(
        shape[0] if is_grouped else None,
        shape[-2],
        shape[-1],
        sms,
        all(map(_is_usual, (forms[1], forms[3]))),
    )
    constants = {"ACCUMULATE": accumulate}
    return first_that_fits(
        "weight_gradient", kernel, forms, constants, tilings, *restricted(device)
    )
