"""Casts to FP8 that give DeepGEMM's bits. They are array code, so they need no GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._errors import ArgumentError
from ...lang._schedule import count_in
from ._checks import FP4, not_offered, tensor
from ._libraries import converted, library_of, padded, require
from ._real import or_real

_E4M3_MAX = 448.0
_LEAST_MAGNITUDE = 1e-4
_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1

cast_back_from_fp4 = or_real(not_offered("cast_back_from_fp4", FP4))
per_token_cast_to_fp4 = or_real(not_offered("per_token_cast_to_fp4", FP4))
transpose_packed_fp4 = or_real(not_offered("transpose_packed_fp4", FP4))


def ceil_div(x: Any, y: Any) -> Any:
    return -(-x // y)


def align(x: Any, y: Any) -> Any:
    return x + -x % y


def ceil_to_ue8m0(x: Any) -> Any:
    """The least power of two, from 2**-126 to 2**127, that is at least `abs(x)`."""
    library = library_of(x)
    bits = library.clip(abs(converted(x, "f32")), 2.0**-126, 2.0**127).view(library.int32)
    # Any bit of the mantissa carries into the exponent.
    return ((bits + _MANTISSA) & ~_MANTISSA).view(library.float32)


def _exponents(x: Any) -> Any:
    """The exponents of FP32 values, four to an int32 along the last dimension."""
    library = library_of(x)
    fields = converted(x.view(library.int32) >> _MANTISSA_BITS, "i8")
    return padded(fields, (*x.shape[:-1], align(x.shape[-1], 4)), "i8").view(library.int32)


def pack_ue8m0_to_int(x: Any) -> Any:
    """Each four FP32 powers of two along the last dimension, as one int32.

    A value that is not a positive power of two is refused on the CPU. On a GPU, where no call waits
    for a verdict, it becomes 255, which is NaN.
    """
    if tensor(x, "x").dtype != "f32" or not x.shape or x.shape[-1] % 4:
        raise ArgumentError("packing needs FP32 scales whose last dimension is a multiple of 4")
    library = library_of(x)
    bits = x.view(library.int32)
    are_powers = (bits >= 0) & (bits & _MANTISSA == 0)
    if getattr(x, "is_cuda", False):
        # Reading a verdict would wait for the GPU. Infinity has the exponent that is UE8M0's NaN.
        return _exponents(library.where(are_powers, x, library.inf))
    require(are_powers.all(), "packing needs scales that are positive powers of two")
    return _exponents(x)


def unpack_ue8m0_from_int(packed_sf: Any) -> Any:
    library = library_of(packed_sf)
    return (converted(packed_sf.view(library.uint8), "i32") << _MANTISSA_BITS).view(library.float32)


def _cast(x: Any, axes: tuple[int, ...], use_ue8m0: bool) -> tuple[Any, Any]:
    """E4M3 values for FP32 `x`, and the scales that `axes` share, which keep those dimensions."""
    library = library_of(x)
    largest = library.amax(abs(x), axis=axes, keepdims=True) if axes else abs(x)
    scales = library.clip(largest, _LEAST_MAGNITUDE, None) / _E4M3_MAX
    if use_ue8m0:
        scales = ceil_to_ue8m0(scales)
    return converted(x * (1.0 / scales), "e4m3"), scales


def _cast_blocks(x: Any, rows: int, columns: int, use_ue8m0: bool) -> tuple[Any, Any]:
    m, n = tensor(x, "x", 2).shape
    height, width = ceil_div(m, rows), ceil_div(n, columns)
    whole = padded(x, (height * rows, width * columns), "f32")
    values, scales = _cast(whole.reshape(height, rows, width, columns), (1, 3), use_ue8m0)
    values = values.reshape(whole.shape)[:m, :n]
    return padded(values, (m, n), "e4m3"), scales.reshape(height, width)


def per_token_cast_to_fp8(
    x: Any, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Any, Any]:
    """A scale for each `gran_k` values of a row."""
    values, scales = _cast_blocks(x, 1, _size(gran_k), use_ue8m0)
    return values, pack_ue8m0_to_int(scales) if use_packed_ue8m0 else scales


def per_channel_cast_to_fp8(x: Any, use_ue8m0: bool, gran_k: int = 128) -> tuple[Any, Any]:
    """A scale for each `gran_k` values of a column."""
    return _cast_blocks(x, _size(gran_k), 1, use_ue8m0)


def per_block_cast_to_fp8(x: Any, use_ue8m0: bool, gran_k: int = 128) -> tuple[Any, Any]:
    """A scale for each square of side `gran_k`."""
    return _cast_blocks(x, _size(gran_k), gran_k, use_ue8m0)


def per_custom_dims_cast_to_fp8(x: Any, dims: Sequence[int], use_ue8m0: bool) -> tuple[Any, Any]:
    """A scale for each index along `dims`. The scales have no dimensions of size 1."""
    rank = len(tensor(x, "x").shape)
    kept = {count_in("dims", dim, 0, rank - 1) for dim in dims}
    shared = tuple(axis for axis in range(rank) if axis not in kept)
    values, scales = _cast(converted(x, "f32"), shared, use_ue8m0)
    return values, scales.squeeze()


def _size(gran_k: Any) -> int:
    return count_in("gran_k", gran_k, 1, 2**30)
