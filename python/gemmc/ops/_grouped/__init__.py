"""The grouped block-scaled product, in its three layouts.

`tiling.py` turns offsets, counts or ids into a table of tiles, each within one group. `grouped.py`
has the product, whose work loop runs over that table.
"""

# The annotations of `_packed` and `_masked` are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ...jit._kernel import Kernel
from ...lang._dtypes import BY_NAME, bf16, f32, i32
from ...lang._schedule import Schedule, count_in
from ...lang._signature import Signature
from ...lang._sizes import cdiv
from ...runtime import Argument, Call, bind, device_of, dtype_name, scratch, view_of
from .._dense import check_out_dtype, product_results
from .._dense._recipe import BLOCK, NO_OFFSET, Recipe
from .._op import Launcher, Op, checked_sms
from .._options import FP8, quantized_pair, switch
from .._weight import Format, Tensors, Weight
from . import tiling as tables
from .grouped import AK, WK, WN, G, K, N, R, fp8, grouped, masked, operand, real, scale
from .tiling import integer

# Callers pad each group of the layout by ids to a multiple of this, so tiles restart there.
_WINDOW = 128
# The fields of a banded table of tiles.
_BANDED = 5
# With up to this many groups, each item finds its own tile, which saves the launch that lists them.
_FEW_GROUPS = 8


class _Plan(NamedTuple):
    kernel: Kernel
    keywords: dict[str, Any]
    usual_rows: int
    """Of all the groups together."""
    height: int
    """Of a tile. The table of tiles and the product must agree on it."""
    is_listed: bool
    launch: Launcher


@Signature
def _packed(
    a: operand[R, K],
    a_scale: scale[R, AK] | None,
    b: operand[G, N, K],
    b_scale: scale[G, WN, WK] | None,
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
    a: operand[G, R, K],
    a_scale: scale[G, R, AK] | None,
    b: operand[G, N, K],
    b_scale: scale[G, WN, WK] | None,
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
    b_scale: Any = None,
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
    batch_invariant: bool = False,
) -> Any:
    """`a[rows] @ b[group].T + bias[group]` for each group of rows, in FP8 with block scales.

    One of `offsets`, `group_ids` and `counts` says, on the device and in int32 or int64, which rows
    each group has. Rows of no group may hold anything, and their rows of `out` are not written.
    `block`, `scale_offset`, `activation`, `accumulate` and an FP8 result are as in `scaled_mm`,
    except that `a` always has scales for each row.

    Args:
        a: `[R, K]`, or with `counts` `[G, capacity, K]`.
        a_scale: The shape of `a`, with `ceil(K / 128)` for K. 16-bit operands may have None. It
            loads fastest when its rows are neighbours in memory and its other strides are multiples
            of 16 bytes.
        b: `[G, N, K]`: a tensor, or a `Weight` in any format, which brings its own scales and takes
            no `scale_offset`. `a` may then be FP8 or 16-bit, and `block` gives only the length of
            its scales' blocks.
        b_scale: `[G, ceil(N / 128), ceil(K / 128)]` in FP32, BF16 or E8M0.
        offsets: `[G + 1]`: group `i` has rows `offsets[i]` up to `offsets[i + 1]`. They are clamped
            to 0 and R. If they do not ascend, the values in `out` are undefined, and the emulator
            reports rows that two groups store.
        group_ids: `[R]`: the group of each row. An id out of range, such as -1, marks padding. Ids
            may come in any order, but each run of equal ids, and each multiple of 128 rows, starts
            a new tile.
        counts: `[G]`: how many rows of `a[i]` group `i` uses, clamped to 0 and the capacity.
        expected_rows: The usual size of a group, by which the tiles are chosen. It defaults to R /
            G, or to the capacity.
        bias: `[G, N]`.
        out: The shape of `a`, with N for K. It is allocated, with `out_dtype`, if left out.
        num_sms: The most SMs to use.
        batch_invariant: Makes the bits of each row depend only on that row and its group's weights.
            A `Weight` and `a` must then be both FP8 or both 16-bit.
    """
    values, out_scale = quantized_pair(out) if type(out) is tuple else (out, None)
    weight, form = Tensors(b, b_scale), None
    if isinstance(b, Weight):
        if b_scale is not None:
            raise ArgumentError("`b` is a Weight, which has its scales, so `b_scale` must be None")
        weight, form = b._tensors, b._format
    call = bind(a, a_scale, *weight, bias, values, out_scale, offsets, group_ids, counts)
    options = block, scale_offset, activation, accumulate, expected_rows, out_dtype, num_sms
    plan = OP.plan(call, (b,), (form, *options, batch_invariant))
    if call.has_dlpack:
        a, b, group_ids, values = map(view_of, (a, b, group_ids, values))
    if out is None:
        out = product_results(a, b, out_dtype)
        values, out_scale = out if type(out) is tuple else (out, None)
    groups = b.shape[0]
    if groups == 0 or 0 in values.shape:
        return out
    tiles = _list_tiles(plan, a, groups, offsets, group_ids, counts) if plan.is_listed else None
    bounds = None if plan.is_listed else offsets if counts is None else counts
    plan.launch(
        plan.kernel,
        *(a, a_scale, *weight[:2], bias, bounds, tiles, values, out_scale, plan.usual_rows),
        *weight[2:],
        **plan.keywords,
    )
    return out


def _plan(
    call: Call,
    arguments: Sequence[Any],
    form: Format | None,
    block: Any,
    scale_offset: Any,
    activation: Any,
    accumulate: Any,
    expected_rows: Any,
    out_dtype: Any,
    num_sms: Any,
    batch_invariant: Any,
) -> _Plan:
    a, a_scale, *rest = call.arguments
    weight, (bias, out, out_scale, *layouts) = Tensors(*rest[:4]), rest[4:]
    b, b_scale = weight[:2]
    if form:
        b, b_scale = arguments[0]._stand_in(b), bind(None).arguments[0]
    if sum(groups.kind != "none" for groups in layouts) != 1:
        raise ArgumentError("give exactly one of `offsets`, `group_ids` and `counts`")
    signature = _packed if layouts[-1].kind == "none" else _masked
    signature.specialise([a, a_scale, b, b_scale, *rest[4:]], {})
    device_of(call, ["a", "a_scale", "b", *["b_scale"] * 3, *signature.names[4:]])
    num_sms, recipe = (
        checked_sms(num_sms),
        Recipe.checked(block, scale_offset, activation, accumulate),
    )
    check_out_dtype(out, out_dtype)
    if out.kind == "none" and recipe.accumulate:
        raise ArgumentError("`accumulate` needs an `out` to add to")
    recipe.check_dtypes(a, out, out_scale)
    rows, weights = recipe.scale_shapes(a.shape[-2], *b.shape[1:])
    shapes, invariant = (
        [(*a.shape[:-2], *rows), (b.shape[0], *weights)],
        switch(batch_invariant, "batch_invariant"),
    )
    if form:
        _check_with_weight(arguments[0], a, a_scale, shapes[0], recipe, invariant)
    else:
        recipe.check_operands([a, a_scale, b, b_scale], shapes)
    constants = {"RECIPE": recipe, "FORMAT": form}
    offsets, group_ids, counts = (layout if layout.kind != "none" else None for layout in layouts)
    groups, usual = b.shape[0], math.prod(a.shape[:-1])
    if expected_rows is not None:
        usual = groups * count_in("expected_rows", expected_rows, 0, sys.maxsize)
    usual, is_listed = min(usual, 2**31 - 1), bool(group_ids) or groups > _FEW_GROUPS
    kernel, shape, tile = masked if counts else grouped, (*a.shape[:-1], b.shape[1]), {"BM": 0}
    if groups and 0 not in shape:
        results: Sequence[Any] = out, out_scale
        if out.kind == "none":
            dtype = BY_NAME[dtype_name(out_dtype)]
            scales = f32[(*shape[:-1], cdiv(shape[-1], 128))]
            results = dtype[shape], scales if dtype.name in FP8 else None
        bounds_or_tiles = (None, i32[2, _BANDED]) if is_listed else (offsets or counts, None)
        arguments = a, a_scale, *weight[:2], bias, *bounds_or_tiles, *results, usual, *weight[2:]
        schedule = Schedule(split_k=1) if invariant else None
        tile = kernel.choose(*arguments, **constants, schedule=schedule, num_sms=num_sms)
    # A tile's shape changes no bits. Left open, it would have to be one for every call.
    keywords: dict[str, Any] = (
        {**tile, "batch_invariant": True} if invariant else {"BM": tile["BM"]}
    )
    return _Plan(kernel, keywords | constants, usual, tile["BM"], is_listed, Launcher(num_sms))


def _check_with_weight(
    weight: Weight,
    a: Argument,
    a_scale: Argument,
    shape: tuple[int, ...],
    recipe: Recipe,
    batch_invariant: bool,
) -> None:
    weight._check_rows(a.dtype, "`a`")
    weight._check_invariance(batch_invariant, a.dtype)
    if any(recipe.offset):
        raise ArgumentError("`scale_offset` is for a tensor of FP8, and `b` is a Weight")
    if a_scale.kind == "none" and a.dtype in FP8:
        raise ArgumentError("`a_scale` must be a tensor, but is None")
    if a_scale.kind != "none":
        recipe.check_shape("a_scale", a_scale, shape)


def _list_tiles(plan: _Plan, a: Any, groups: int, offsets: Any, group_ids: Any, counts: Any) -> Any:
    """Launches the kernels that make the table of tiles."""
    launch, rows, height = plan.launch, a.shape[-2], plan.height
    if group_ids is not None:
        return tiles_by_ids(launch, a, group_ids, groups, height, _BANDED)
    most = most_tiles(rows, groups, height) if counts is None else groups * cdiv(rows, height)
    tiles, bounds = scratch(a, (most + 1, _BANDED), "i32"), offsets if counts is None else counts
    launch(tables.tiles_from_bounds, bounds, rows, tiles, BM=height, COUNTED=counts is not None)
    return tiles


def most_tiles(rows: int, groups: int, height: int) -> int:
    """A bound on the tiles of groups that share `rows` rows: each has at most one short tile."""
    return min(rows, rows // height + groups)


def tiles_by_ids(
    launch: Callable[..., None], like: Any, ids: Any, groups: int, height: int, fields: int = 3
) -> Any:
    rows = ids.shape[0]
    counts, tiles = (
        scratch(like, (cdiv(rows, _WINDOW),), "i32"),
        scratch(like, (rows + 1, fields), "i32"),
    )
    launch(tables.count_runs, ids, counts, BM=height, WINDOW=_WINDOW, GROUPS=groups)
    launch(tables.tiles_from_runs, ids, counts, tiles, BM=height, WINDOW=_WINDOW, GROUPS=groups)
    return tiles


OP = Op(grouped_scaled_mm, _plan, product_results)
