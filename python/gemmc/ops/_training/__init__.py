"""The weight-gradient product, dense and grouped along K."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._errors import ArgumentError
from ...runtime import Call, bind, empty, view_of
from .._op import NOTHING, Launchable, Op, check, checked_sms, prepare
from .._options import switch
from . import training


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

    M and N are compiled in, and K is not.

    Args:
        a_scale: `[M, ceil(K / 128)]`, in any layout.
        b_scale: `[N, ceil(K / 128)]`, in any layout.
        block_offsets: `[G + 1]` int32, read on the device. Group `i` sums K from
            `128 * block_offsets[i]` up to `128 * block_offsets[i + 1]`, so pad each group's tokens
            with zeros to a multiple of 128. Offsets are clipped to K, and an empty group's sum is
            zero.
        out: `[M, N]`, or `[G, M, N]` with `block_offsets`. It is allocated if left out.
        accumulate: Adds to `out`.
        num_sms: The most SMs to use.
    """
    if out is None:
        if switch(accumulate, "accumulate"):
            raise ArgumentError("`accumulate` needs an `out` to add to")
        try:
            out = _results(a, b, block_offsets)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            _check_ranks(bind(a, a_scale, b, b_scale, None, block_offsets))
            out = _results(view_of(a), view_of(b), view_of(block_offsets))
    arguments: tuple[Any, ...] = a, a_scale, b, b_scale, out
    if block_offsets is not None:
        arguments += (block_offsets,)
    call = bind(*arguments)
    OP.plan(call, arguments, (accumulate, num_sms)).launch(call, num_sms)
    return out


def _results(a: Any, b: Any, block_offsets: Any) -> Any:
    groups = () if block_offsets is None else (block_offsets.shape[0] - 1,)
    return empty(a, (*groups, a.shape[0], b.shape[0]), "f32")


def _check_ranks(call: Call) -> None:
    """Explains why the result has no shape, unless that is only for want of `.shape`."""
    a, _, b, _, _, offsets = call.arguments
    if len(a.shape) != 2 or len(b.shape) != 2:
        training.weight_gradient._signature.specialise(call.arguments[:5], {})
    if offsets.kind != "none" and (len(offsets.shape) != 1 or 0 in offsets.shape):
        found = f", but is {offsets.dtype}" if offsets.kind == "other" else ""
        raise ArgumentError(f"`block_offsets` must be a tensor of shape [G + 1]{found}")


def _plan(call: Call, arguments: Sequence[Any], accumulate: Any, num_sms: Any) -> Launchable:
    constants, num_sms = {"ACCUMULATE": switch(accumulate, "accumulate")}, checked_sms(num_sms)
    kernel = training.grouped_weight_gradient if len(arguments) == 6 else training.weight_gradient
    check(kernel._signature, call)
    if 0 in call.arguments[4].shape:
        return NOTHING
    return prepare(kernel, call, arguments, constants, num_sms)


OP = Op(weight_gradient, _plan, _results)
