"""Quantising to FP8 with block scales."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import runtime
from ..._errors import ArgumentError
from ...lang._dtypes import BY_NAME, e4m3, f32
from ...lang._layouts import MAX_ALIGNMENT
from ...runtime import Argument, Call, bind, empty
from .._op import NOTHING, Launchable, Op, checked_sms, prepare
from .._options import FP8, dtype_among, pair_among, quantized_pair, switch
from .quantize import quantizers

_NAMES = ("x", "out[0]", "out[1]")


class _Recipe(NamedTuple):
    rows: int
    columns: int | None
    dtype: str
    scale_dtype: str
    power_of_two: bool


def quantize(
    x: Any,
    *,
    block: Sequence[int | None] = (1, 128),
    dtype: Any = e4m3,
    scale_dtype: Any = f32,
    power_of_two: bool = False,
    out: tuple[Any, Any] | None = None,
    num_sms: int | None = None,
) -> tuple[Any, Any]:
    """FP8 values and their scales for `x[M, K]` or `x[G, M, K]`, laid out as the products like.

    A block's scale is its largest magnitude divided by the dtype's, and at least 2^-126. Its values
    are `x * (1 / scale)`, rounded to nearest. A block with a NaN or an infinity gets a scale that
    is not finite.

    The results are laid out for TMA: the values are row-major, the scales of single rows are
    column-major, and both are padded to 16 bytes. So `quantize(x.T)` transposes in the same pass. K
    is compiled in, and so is M if `x` is column-major: keep the count of tokens fixed when
    transposing.

    Args:
        x: In BF16, FP16 or FP32.
        block: The rows (1, 32, 64 or 128) and columns (32, 64 or 128) that share a scale.
            `(1, None)` is a whole row.
        dtype: E4M3 or E5M2.
        scale_dtype: FP32, or E8M0, whose scales are always powers of two.
        power_of_two: Rounds each scale up to a power of two.
        out: The values and the scales, in any layout. They are allocated if left out.
        num_sms: The most SMs to use.
    """
    if out is None:
        try:
            out = _results(x, block, dtype, scale_dtype, power_of_two)
        except (AttributeError, TypeError, ValueError):
            _recipe(block, dtype, scale_dtype, power_of_two)
            _check_input(bind(x).arguments[0])
            out = _results(runtime.view_of(x), block, dtype, scale_dtype, power_of_two)
    values, scales = quantized_pair(out)
    call = bind(x, values, scales)
    options = block, dtype, scale_dtype, power_of_two, num_sms
    kernel, as_bytes = OP.plan(call, (x, values, scales), options)
    kernel.launch(bind(x, values, _bytes_of(scales)) if as_bytes else call, num_sms)
    return out


def _results(x: Any, block: Any, dtype: Any, scale_dtype: Any, power_of_two: Any) -> Any:
    try:
        recipe = _known_recipe(block, dtype, scale_dtype, power_of_two)
    except TypeError:
        recipe = _recipe(block, dtype, scale_dtype, power_of_two)
    return empty_quantized(x, x.shape, *recipe[:4])


def empty_quantized(
    like: Any, shape: Sequence[int], rows: int, columns: int | None, dtype: str, scale_dtype: str
) -> tuple[Any, Any]:
    """Laid out for TMA: aligned rows of values, and aligned columns of scales for single rows.

    The sizes may be a tracer's symbols, which stay symbols.
    """
    *batch, m, k = shape
    height, width = (m + rows - 1) // rows, 1 if columns is None else (k + columns - 1) // columns
    value_strides = scale_strides = None
    if type(k) is not int or k % MAX_ALIGNMENT:
        pitch = (k + MAX_ALIGNMENT - 1) // MAX_ALIGNMENT * MAX_ALIGNMENT
        value_strides = (*[m * pitch] * len(batch), pitch, 1)
    if rows == 1:
        unit = MAX_ALIGNMENT // BY_NAME[scale_dtype].itemsize
        larger = sys.modules["torch"].sym_max if hasattr(m, "__sym_max__") else max
        pitch = larger((m + unit - 1) // unit, 1) * unit
        scale_strides = (*[width * pitch] * len(batch), 1, pitch)
    values = empty(like, shape, dtype, value_strides)
    return values, empty(like, (*batch, height, width), scale_dtype, scale_strides)


def _recipe(block: Any, dtype: Any, scale_dtype: Any, power_of_two: Any) -> _Recipe:
    rows, columns = pair_among(block, (1, 32, 64, 128), (32, 64, 128, None), "block")
    assert rows is not None
    if columns is None and rows != 1:
        raise ArgumentError(f"a `block` of whole rows must be (1, None), not {block!r}")
    return _Recipe(
        rows,
        columns,
        dtype_among(dtype, FP8, "dtype").name,
        dtype_among(scale_dtype, ("f32", "e8m0"), "scale_dtype").name,
        switch(power_of_two, "power_of_two"),
    )


_known_recipe = functools.lru_cache(maxsize=256)(_recipe)


def _bytes_of(scales: Any) -> Any:
    if hasattr(scales, "new_empty"):
        return scales.view(runtime.torch_dtype("i8"))
    view = runtime.view_of(scales)
    return scales.view("int8") if view is scales else dataclasses.replace(view, dtype="i8")


def _check_input(x: Argument) -> None:
    if x.kind != "tensor":
        found = x.dtype if x.kind == "other" else "None" if x.kind == "none" else "a number"
        raise ArgumentError(f"`x` must be a tensor, but is {found}")
    if len(x.shape) not in (2, 3):
        raise ArgumentError(f"`x` must have shape [M, K] or [G, M, K], not {list(x.shape)}")


def _plan(
    call: Call,
    arguments: Sequence[Any],
    block: Any,
    dtype: Any,
    scale_dtype: Any,
    power_of_two: Any,
    num_sms: Any,
) -> tuple[Launchable, bool]:
    """The kernel, and whether it takes the scales as bytes."""
    recipe, num_sms = _recipe(block, dtype, scale_dtype, power_of_two), checked_sms(num_sms)
    x, values, scales = call.arguments
    _check_input(x)
    runtime.device_of(call, _NAMES)
    for argument, name, allowed, option, is_free in (
        (values, "values", FP8, "dtype", dtype is e4m3),
        (scales, "scales", ("f32", "e8m0"), "scale_dtype", scale_dtype is f32),
    ):
        if argument.dtype not in allowed:
            raise ArgumentError(
                f"the {name} in `out` must have dtype {' or '.join(allowed)}, not {argument.dtype}"
            )
        asked = getattr(recipe, option)
        if not is_free and asked != argument.dtype:
            raise ArgumentError(
                f"the {name} in `out` have dtype {argument.dtype}, but `{option}` is {asked}"
            )
    as_bytes = scales.dtype == "e8m0"
    if as_bytes:
        arguments = *arguments[:2], _bytes_of(arguments[2])
        call = bind(*arguments)
    is_column_major = x.strides[-2] == 1 and x.strides[-1] != 1 and min(x.shape[-2:]) > 1
    kernel = quantizers(len(x.shape) == 3, is_column_major)[recipe.columns is None]
    constants: dict[str, Any] = {"POWER_OF_TWO": recipe.power_of_two or as_bytes}
    if recipe.columns is not None:
        constants |= {"ROWS": recipe.rows, "COLUMNS": recipe.columns}
    kernel._signature.specialise(call.arguments, constants)
    if 0 in scales.shape:
        return NOTHING, False
    return prepare(kernel, call, arguments, constants, num_sms), as_bytes


OP = Op(quantize, _plan, _results)
