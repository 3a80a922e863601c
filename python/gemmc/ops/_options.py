"""Checks of the options that several ops take."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from .. import runtime
from .._errors import ArgumentError
from ..lang._dtypes import BY_NAME, DType

FP8 = ("e4m3", "e5m2")
REAL = ("bf16", "f16", "f32")
OUT_DTYPES = (*REAL, *FP8)
SCALE = ("f32", "bf16", "e8m0")

Block = tuple[int | None, int | None]


def dtype_among(dtype: Any, names: Sequence[str], argument: str) -> DType:
    name = runtime.dtype_name(dtype, argument)
    if name not in names:
        raise ArgumentError(f"`{argument}` must be {' or '.join(names)}, not {name}")
    return BY_NAME[name]


def switch(value: Any, argument: str) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise ArgumentError(f"`{argument}` must be True or False, not {value!r}")
    return bool(value)


def pair_among(
    value: Any, first: Sequence[int | None], second: Sequence[int | None], argument: str
) -> Block:
    """Two sizes, each from its list."""

    def is_among(size: Any, sizes: Sequence[int | None]) -> bool:
        is_integer = isinstance(size, numbers.Integral) and not isinstance(size, bool)
        return (size is None or is_integer) and size in sizes

    if (
        isinstance(value, tuple | list)
        and len(value) == 2
        and all(map(is_among, value, (first, second)))
    ):
        return value[0] and int(value[0]), value[1] and int(value[1])
    rows, columns = (", ".join(map(str, sizes)) for sizes in (first, second))
    raise ArgumentError(
        f"`{argument}` must be a pair: one of {rows}, then one of {columns}; not {value!r}"
    )


def quantized_pair(out: Any) -> tuple[Any, Any]:
    if not isinstance(out, tuple) or len(out) != 2 or out[0] is None or out[1] is None:
        raise ArgumentError("for an FP8 result, `out` must be a tuple of the values and the scales")
    return out
