"""The grouped block-scaled product, in its three layouts."""

# The annotations of `_packed` and `_masked` are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import contextlib
import sys
from collections.abc import Hashable, Sequence
from typing import Any

from ... import runtime
from ..._errors import ArgumentError
from ...jit import _target
from ...jit._kernel import remember
from ...lang._dtypes import bf16, f32
from ...lang._schedule import count_in
from ...lang._signature import Signature
from ...lang._sizes import cdiv
from ...runtime import Argument, Call, bind, empty, scratch, view_of
from .._dense._matmul import BLOCK, NO_OFFSET, Recipe
from .._options import FP8, REAL, dtype_among, quantized_pair
from .._quantize import empty_quantized
from . import _group_tilings
from . import tiling as tables
from ._group_tilings import Tiling, first_that_fits
from .grouped import AK, WK, WN, G, K, N, R, fp8, grouped, masked, real, scale
from .tiling import integer

# Callers pad each group of the layout by ids to a multiple of this, so tiles restart there.
_WINDOW = 128
# The fields of a banded table of tiles.
_BANDED = 5

_tilings: dict[Hashable, tuple[Tiling, Recipe]] = {}


@Signature
def _packed(
    a: fp8[R, K],
    a_scale: scale[R, AK],
    b: fp8[G, N, K],
    b_scale: scale[G, WN, WK],
    bias: real[G, N] | None,
    out: (real | fp8)[R, N] | None,
    out_scale: f32[R, cdiv(N, 128)] | None,
    offsets: integer[G + 1] | None,
    group_ids: integer[R] | None,
    counts: integer[G] | None,
) -> None:
    """What a call with `offsets` or `group_ids` must look like."""


@Signature
def _masked(
    a: fp8[G, R, K],
    a_scale: scale[G, R, AK],
    b: fp8[G, N, K],
    b_scale: scale[G, WN, WK],
    bias: real[G, N] | None,
    out: (real | fp8)[G, R, N] | None,
    out_scale: f32[G, R, cdiv(N, 128)] | None,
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
    block: Sequence[int | None] = BLOCK,
    scale_offset: Sequence[int] = NO_OFFSET,
    bias: Any = None,
    activation: str | None = None,
    accumulate: bool = False,
    out: Any = None,
    out_dtype: Any = bf16,
    num_sms: int | None = None,
) -> Any:
    """`a[rows] @ b[group].T + bias[group]` for each group of rows, in FP8 with block scales.

    One of `offsets`, `group_ids` and `counts` says, on the device, which rows each group has.
    Rows of no group are not written. `block`, `scale_offset`, `activation`, `accumulate` and an FP8
    result are as in `scaled_mm`.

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
    values, out_scale = quantized_pair(out) if type(out) is tuple else (out, None)
    call = bind(a, a_scale, b, b_scale, bias, values, out_scale, offsets, group_ids, counts)
    options = block, scale_offset, activation, accumulate
    key = (call.key, options, expected_rows, out_dtype, num_sms, _target.active.get())
    known = recall(_tilings, key)
    if known is None:
        if sum(groups is not None for groups in (offsets, group_ids, counts)) != 1:
            raise ArgumentError("give exactly one of `offsets`, `group_ids` and `counts`")
        sms = check(_packed if counts is None else _masked, call, num_sms)
        recipe = Recipe.checked(*options)
        _check_recipe(recipe, call.arguments, out_dtype)
        if expected_rows is not None:
            count_in("expected_rows", expected_rows, 0, sys.maxsize)
    if call.has_dlpack:
        a, b, group_ids, values = map(view_of, (a, b, group_ids, values))
    groups, n, k = b.shape
    if out is None:
        shape, name = (*a.shape[:-1], n), runtime.dtype_name(out_dtype)
        if name in FP8:
            out = values, out_scale = empty_quantized(a, shape, 1, 128, name, "f32")
        else:
            out = values = empty(a, shape, name)
    if groups == 0 or 0 in values.shape:
        return out

    def run(tiling: Tiling, recipe: Recipe) -> None:
        tiles = _list_tiles(tiling, a, groups, offsets, group_ids, counts, num_sms)
        bounds = offsets if counts is None else counts
        (grouped if counts is None else masked)(
            *(a, a_scale, b, b_scale, bias, bounds if tiles is None else None, tiles),
            *(values, out_scale),
            BM=tiling.bm,
            BN=tiling.bn,
            PEERS=None if tiling.walk == "whole groups" else (tiling.schedule.cluster or (1, 1))[1],
            RECIPE=recipe,
            schedule=tiling.schedule,
            num_sms=num_sms,
        )

    if known is not None:
        run(*known)
        return out
    most = a.shape[0] / groups if counts is None else a.shape[1]
    rows = most if expected_rows is None else expected_rows
    if recipe == Recipe() and out_scale is None:
        choices = _group_tilings.for_product(rows, groups, n, k, sms, by_ids=group_ids is not None)
    else:
        choices = _group_tilings.for_recipe(rows, recipe, sms, to_fp8=out_scale is not None)
    best = first_that_fits("grouped_scaled_mm", choices, lambda tiling: run(tiling, recipe))
    # Options given as lists cannot be a key, and are checked on every call.
    with contextlib.suppress(TypeError):
        remember(_tilings, key, (best, recipe))
    return out


def _check_recipe(recipe: Recipe, arguments: Sequence[Argument], out_dtype: Any) -> None:
    """Checks what the signatures cannot say."""
    a, a_scale, b, b_scale, _, out, out_scale = arguments[:7]
    asked = dtype_among(out_dtype, (*REAL, *FP8), "out_dtype").name
    if out.kind == "none" and recipe.accumulate:
        raise ArgumentError("`accumulate` needs an `out` to add to")
    if out.kind != "none" and out_dtype is not bf16 and asked != out.dtype:
        raise ArgumentError(f"`out` has dtype {out.dtype}, but `out_dtype` is {asked}")
    recipe.check_dtypes(a, out, out_scale)
    rows, weights = recipe.scale_shapes(a.shape[-2], *b.shape[1:])
    recipe.check_shape("a_scale", a_scale, (*a.shape[:-2], *rows))
    recipe.check_shape("b_scale", b_scale, (b.shape[0], *weights))


def recall(cache: dict[Hashable, Any], key: Any) -> Any:
    """None for a new call, and for an option that cannot be hashed, which its check refuses."""
    try:
        return cache.get(key)
    except TypeError:
        return None


def check(signature: Signature, call: Call, num_sms: Any) -> int:
    """Refuses a bad call before any of its kernels runs. Returns how many SMs it may use."""
    signature.specialise(call.arguments, {})
    sms = runtime.device_of(call, signature.names).sms
    return sms if num_sms is None else min(sms, count_in("num_sms", num_sms, 1, sys.maxsize))


def _list_tiles(
    tiling: Tiling,
    a: Any,
    groups: int,
    offsets: Any,
    group_ids: Any,
    counts: Any,
    num_sms: int | None,
) -> Any:
    """Launches the kernels that make the table of tiles, if the product needs one."""
    rows, height = a.shape[-2], tiling.bm
    if group_ids is not None:
        return _tiles_by_ids(a, group_ids, groups, height, num_sms, _BANDED)
    if tiling.walk != "listed":
        return None
    most = most_tiles(rows, groups, height) if counts is None else groups * cdiv(rows, height)
    tiles, bounds = scratch(a, (most + 1, _BANDED), "i32"), offsets if counts is None else counts
    tables.tiles_from_bounds(
        bounds, rows, tiles, BM=height, COUNTED=counts is not None, num_sms=num_sms
    )
    return tiles


def most_tiles(rows: int, groups: int, height: int) -> int:
    """A bound on the tiles of groups that share `rows` rows: each has at most one short tile."""
    return min(rows, rows // height + groups)


def _tiles_by_ids(
    like: Any, ids: Any, groups: int, height: int, num_sms: int | None, fields: int = 3
) -> Any:
    rows = ids.shape[0]
    counts, tiles = (
        scratch(like, (cdiv(rows, _WINDOW),), "i32"),
        scratch(like, (rows + 1, fields), "i32"),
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
