"""The grouped block-scaled product, in its three layouts."""

# The annotations of `_packed` and `_masked` are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import sys
from collections.abc import Hashable
from typing import Any

from .. import _runtime
from .._errors import ArgumentError
from .._runtime import Call, bind, empty
from ..kernels import tiling as tables
from ..kernels.grouped import G, K, N, R, fp8, grouped, masked, real, scale
from ..kernels.tiling import integer
from ..lang import _target
from ..lang._dtypes import bf16
from ..lang._kernel import remember
from ..lang._schedule import count_in
from ..lang._signature import Signature
from ..lang._sizes import cdiv
from . import _group_tilings
from ._group_tilings import Tiling, first_that_fits

# Callers pad each group of the layout by ids to a multiple of this, so tiles restart there.
_WINDOW = 128
# The fields of a banded table of tiles.
_BANDED = 5
_OUT_DTYPES = ("bf16", "f16", "f32")

_tilings: dict[Hashable, Tiling] = {}


@Signature
def _packed(
    a: fp8[R, K],
    a_scale: scale[R, cdiv(K, 128)],
    b: fp8[G, N, K],
    b_scale: scale[G, cdiv(N, 128), cdiv(K, 128)],
    bias: real[G, N] | None,
    out: real[R, N] | None,
    offsets: integer[G + 1] | None,
    group_ids: integer[R] | None,
    counts: integer[G] | None,
) -> None:
    """What a call with `offsets` or `group_ids` must look like."""


@Signature
def _masked(
    a: fp8[G, R, K],
    a_scale: scale[G, R, cdiv(K, 128)],
    b: fp8[G, N, K],
    b_scale: scale[G, cdiv(N, 128), cdiv(K, 128)],
    bias: real[G, N] | None,
    out: real[G, R, N] | None,
    offsets: integer[G + 1] | None,
    group_ids: integer[R] | None,
    counts: integer[G] | None,
) -> None:
    """What a call with `counts` must look like."""


def grouped_scaled_mm(
    a: Any,
    a_scale: Any,
    b: Any,
    b_scale: Any,
    offsets: Any = None,
    *,
    group_ids: Any = None,
    counts: Any = None,
    expected_rows: int | None = None,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = bf16,
    num_sms: int | None = None,
) -> Any:
    """`a[rows] @ b[group].T + bias[group]` for each group of rows, in FP8 with block scales.

    One of `offsets`, `group_ids` and `counts` says, on the device, which rows each group has.
    Rows of no group are not written.

    Args:
        a: `[R, K]`, or with `counts` `[G, capacity, K]`.
        a_scale: The shape of `a`, with `ceil(K / 128)` for K.
        b: `[G, N, K]`.
        b_scale: `[G, ceil(N / 128), ceil(K / 128)]`.
        offsets: `[G + 1]`, ascending: group `i` has rows `offsets[i]` up to `offsets[i + 1]`.
        group_ids: `[R]`: the group of each row, or -1.
        counts: `[G]`: how many rows of `a[i]` group `i` uses.
        expected_rows: The usual size of a group, by which the tiles are chosen.
        bias: `[G, N]`.
        out: The shape of `a`, with N for K. It is allocated, with `out_dtype`, if left out.
        num_sms: The most SMs to use.
    """
    call = bind(a, a_scale, b, b_scale, bias, out, offsets, group_ids, counts)
    key = (call.key, expected_rows, out_dtype, num_sms, _target.active.get())
    known = recall(_tilings, key)
    if known is None:
        if sum(groups is not None for groups in (offsets, group_ids, counts)) != 1:
            raise ArgumentError("give exactly one of `offsets`, `group_ids` and `counts`")
        sms = check(_packed if counts is None else _masked, call, num_sms)
        asked = _runtime.dtype_name(out_dtype, "out_dtype")
        if asked not in _OUT_DTYPES:
            raise ArgumentError(f"`out_dtype` must be {' or '.join(_OUT_DTYPES)}, not {asked}")
        if out is not None and out_dtype is not bf16 and asked != call.arguments[5].dtype:
            given = call.arguments[5].dtype
            raise ArgumentError(f"`out` has dtype {given}, but `out_dtype` is {asked}")
        if expected_rows is not None:
            count_in("expected_rows", expected_rows, 0, sys.maxsize)
    groups, n, k = b.shape
    if out is None:
        out = empty(a, (*a.shape[:-1], n), _runtime.dtype_name(out_dtype))
    if groups == 0 or 0 in out.shape:
        return out

    def run(tiling: Tiling) -> None:
        multiply(tiling, a, a_scale, b, b_scale, bias, out, offsets, group_ids, counts, num_sms)

    if known is not None:
        run(known)
        return out
    most = a.shape[0] / groups if counts is None else a.shape[1]
    rows = most if expected_rows is None else expected_rows
    choices = _group_tilings.for_product(rows, groups, n, k, sms, by_ids=group_ids is not None)
    remember(_tilings, key, first_that_fits("grouped_scaled_mm", choices, run))
    return out


def recall(cache: dict[Hashable, Any], key: Any) -> Any:
    """None for a new call, and for an option that cannot be hashed, which its check refuses."""
    try:
        return cache.get(key)
    except TypeError:
        return None


def check(signature: Signature, call: Call, num_sms: Any) -> int:
    """Refuses a bad call before any of its kernels runs. Returns how many SMs it may use."""
    signature.specialise(call.arguments, {})
    sms = _runtime.device_of(call, signature.names).sms
    return sms if num_sms is None else min(sms, count_in("num_sms", num_sms, 1, sys.maxsize))


def multiply(
    tiling: Tiling,
    a: Any,
    a_scale: Any,
    b: Any,
    b_scale: Any,
    bias: Any,
    out: Any,
    offsets: Any = None,
    group_ids: Any = None,
    counts: Any = None,
    num_sms: int | None = None,
) -> None:
    """Launches the product, after the kernels that list its tiles."""
    rows, groups, height = a.shape[-2], b.shape[0], tiling.bm
    bounds, tiles = offsets if counts is None else counts, None
    if group_ids is not None:
        tiles = _tiles_by_ids(a, group_ids, groups, height, num_sms, _BANDED)
    elif tiling.walk == "listed":
        most = most_tiles(rows, groups, height) if counts is None else groups * cdiv(rows, height)
        tiles = empty(a, (most + 1, _BANDED), "i32")
        tables.tiles_from_bounds(
            bounds, rows, tiles, BM=height, COUNTED=counts is not None, num_sms=num_sms
        )
        bounds = None
    (grouped if counts is None else masked)(
        *(a, a_scale, b, b_scale, bias, bounds, tiles, out),
        BM=height,
        BN=tiling.bn,
        PEERS=None if tiling.walk == "whole groups" else (tiling.schedule.cluster or (1, 1))[1],
        schedule=tiling.schedule,
        num_sms=num_sms,
    )


def most_tiles(rows: int, groups: int, height: int) -> int:
    """A bound on the tiles of groups that share `rows` rows: each has at most one short tile."""
    return min(rows, rows // height + groups)


def _tiles_by_ids(
    like: Any, ids: Any, groups: int, height: int, num_sms: int | None, fields: int = 3
) -> Any:
    rows = ids.shape[0]
    counts, tiles = (
        empty(like, (cdiv(rows, _WINDOW),), "i32"),
        empty(like, (rows + 1, fields), "i32"),
    )
    options: dict[str, Any] = {
        "BM": height,
        "WINDOW": _WINDOW,
        "GROUPS": groups,
        "num_sms": num_sms,
    }
    tables.count_runs(ids, counts, **options)
    tables.tiles_from_runs(ids, counts, tiles, **options)
    return tiles
