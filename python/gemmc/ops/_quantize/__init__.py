"""Quantising to FP8 with block scales."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ... import runtime
from ..._errors import ArgumentError
from ...jit import _target
from ...jit._kernel import remember
from ...lang._dtypes import BY_NAME, e4m3, f32
from ...lang._layouts import MAX_ALIGNMENT
from ...lang._schedule import Schedule
from ...lang._sizes import cdiv
from ...runtime import Argument, Call, bind, empty
from .._fitting import Tiling, first_that_fits, restricted, usable_sms
from .._options import FP8, dtype_among, pair_among, quantized_pair, switch
from .quantize import quantizers

_NAMES = ("x", "out[0]", "out[1]")
_targets = _target.active.get
# With each kernel, whether it takes the scales as bytes.
_calls: dict[Hashable, tuple[runtime.Kernel, bool]] = {}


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

    The values are row-major whatever `x` is, so `quantize(x.T)` transposes.

    Args:
        block: The rows and columns that share a scale. `(1, None)` is a whole row.
        dtype: E4M3 or E5M2.
        scale_dtype: FP32, or E8M0, whose scales are always powers of two.
        power_of_two: Rounds each scale up to a power of two.
        out: The values and the scales, in any layout. They are allocated if left out.
        num_sms: The most SMs to use.
    """
    options = (tuple(block) if type(block) is list else block, dtype, scale_dtype, power_of_two)
    try:
        recipe = _known_recipe(*options)
    except TypeError:
        recipe = _recipe(*options)
    if out is None:
        try:
            out = empty_quantized(x, x.shape, *recipe[:4])
        except (AttributeError, TypeError, ValueError):
            _check_input(found := bind(x).arguments[0])
            out = empty_quantized(x, found.shape, *recipe[:4])
    values, scales = quantized_pair(out)
    call = bind(x, values, scales)
    key = (call.key, options, _targets())
    if (known := _calls.get(key)) is None:
        if (known := _prepare(call, recipe, dtype is e4m3, scale_dtype is f32)) is None:
            usable_sms(runtime.device_of(call, _NAMES), num_sms)
            return out
        remember(_calls, key, known)
    kernel, as_bytes = known
    kernel.launch(bind(x, values, _bytes_of(scales)) if as_bytes else call, num_sms)
    return out


def empty_quantized(
    like: Any, shape: Sequence[int], rows: int, columns: int | None, dtype: str, scale_dtype: str
) -> tuple[Any, Any]:
    """Laid out for TMA: aligned rows of values, and aligned columns of scales for single rows."""
    *batch, m, k = shape
    height, width = cdiv(m, rows), 1 if columns is None else cdiv(k, columns)
    value_strides = scale_strides = None
    if k % MAX_ALIGNMENT:
        pitch = cdiv(k, MAX_ALIGNMENT) * MAX_ALIGNMENT
        value_strides = (*[m * pitch] * len(batch), pitch, 1)
    if rows == 1:
        unit = MAX_ALIGNMENT // BY_NAME[scale_dtype].itemsize
        pitch = max(cdiv(m, unit), 1) * unit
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


def _is_column_major(x: Argument) -> bool:
    return x.strides[-2] == 1 and x.strides[-1] != 1 and min(x.shape[-2:]) > 1


def _tilings(rows: int, columns: int | None, x: Argument) -> Iterator[Tiling]:
    m, k = x.shape[-2:]

    def tiling(bm: int, bk: int, run: int = 1, **schedule: Any) -> Tiling:
        return Tiling({"BM": bm, "BK": bk, "RUN": run}, Schedule(**schedule))

    # Many CTAs keep memory busy, but leave registers only for packed vectors of 16-bit elements.
    is_packed = (
        x.dtype != "f32"
        and x.address % MAX_ALIGNMENT == k % 128 == 0
        and all(stride == 1 or stride % 8 == 0 for stride in x.strides)
        and 1 in x.strides[-2:]
    )
    if _is_column_major(x):
        if is_packed and m % 128 == 0 and columns is not None:
            yield tiling(128, 128, 16, warpgroups=1, ctas_per_sm=3)
        yield tiling(max(rows, 64), 128, 8, warpgroups=1 + (rows > 64))
    elif columns is None:
        width = min(max(1 << (k - 1).bit_length(), 256), 4096)
        if is_packed and width == 4096:
            yield tiling(1, width, ctas_per_sm=8)
        yield tiling(4096 // width, width)
    else:
        if is_packed and rows == 128:
            yield tiling(rows, 128, warpgroups=4, ctas_per_sm=2)
        yield tiling(max(rows, 32), 128)


def _prepare(
    call: Call, recipe: _Recipe, any_dtype: bool, any_scale_dtype: bool
) -> tuple[runtime.Kernel, bool] | None:
    """The kernel for a call not seen before, or None if there is nothing to write."""
    x, values, scales = call.arguments
    _check_input(x)
    device = runtime.device_of(call, _NAMES)
    for argument, name, allowed, option, is_free in (
        (values, "values", FP8, "dtype", any_dtype),
        (scales, "scales", ("f32", "e8m0"), "scale_dtype", any_scale_dtype),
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
        scales = scales._replace(dtype="i8")
    kernel = quantizers(len(x.shape) == 3, _is_column_major(x))[recipe.columns is None]
    constants: dict[str, Any] = {"POWER_OF_TWO": recipe.power_of_two or as_bytes}
    if recipe.columns is not None:
        constants |= {"ROWS": recipe.rows, "COLUMNS": recipe.columns}
    forms = kernel._signature.specialise([x, values, scales], constants)
    if 0 in scales.shape:
        return None
    tilings = _tilings(recipe.rows, recipe.columns, x)
    built = first_that_fits("quantize", kernel, forms, constants, tilings, *restricted(device))
    return built, as_bytes
