"""The columns of each row's largest values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._errors import ArgumentError
from ...lang._schedule import count_in
from ...lang._sizes import cdiv
from ...runtime import Call, bind, empty
from .._op import NOTHING, Launchable, Op, as_matrix, check, checked_sms, prepare
from . import top_k as kernels

MAX_K = 2048
# The widest chunk whose ranks fit in an SM's registers, and the narrowest that is worth a kernel.
_WIDEST, _NARROWEST = 16384, 512


def top_k(
    x: Any,
    k: int,
    *,
    starts: Any = None,
    ends: Any = None,
    out: Any = None,
    num_sms: int | None = None,
) -> Any:
    """The int32 columns of the `k` largest values in each row of `x[T, S]`, in increasing order.

    The result is exact, and is ordered by column, not by value. Ties go to the lower column, and 0
    ties with -0. NaN ranks above infinity, whatever its sign. A row with too few columns ends with
    -1s.

    `k` is compiled in, and S only as a range. Each power of two up to 16384 has a kernel. Longer
    rows are cut into such chunks, whose results are selected again.

    Args:
        x: In BF16, FP16 or FP32.
        k: From 1 to 2048.
        starts: `[T]` int32, each row's first column.
        ends: `[T]` int32, the column before which each row stops. Both are read on the device, and
            clipped to S.
        out: `[T, k]` int32. It is allocated if left out.
        num_sms: The most SMs to use.
    """
    if out is None:
        out = _results(as_matrix(x, "[T, S]"), count_in("k", k, 1, MAX_K))
    call = bind(*(arguments := (x, starts, ends, out)))
    OP.plan(call, arguments, (k, num_sms)).launch(call, num_sms)
    return out


def _results(x: Any, k: Any) -> Any:
    return empty(x, (x.shape[0], k), "i32")


def _widths(columns: int, k: int) -> tuple[int, ...]:
    """The width of each level's chunks. The last level has one chunk for each row."""
    if columns <= _WIDEST:
        return (max(1 << max(columns - 1, 0).bit_length(), _NARROWEST),)
    return _WIDEST, *_widths(cdiv(columns, _WIDEST) * k, k)


def _plan(call: Call, arguments: Sequence[Any], k: Any, num_sms: Any) -> Launchable:
    k, num_sms = count_in("k", k, 1, MAX_K), checked_sms(num_sms)
    check(kernels.top_k._signature, call)
    (rows, columns), given = call.arguments[0].shape, call.arguments[3].shape
    if given[1] != k:
        raise ArgumentError(f"`out` must have shape {[rows, k]}, not {list(given)}")
    if rows == 0:
        return NOTHING
    return prepare(kernels.top_k, call, arguments, {"WIDTHS": _widths(columns, k)}, num_sms)


OP = Op(top_k, _plan, _results)
