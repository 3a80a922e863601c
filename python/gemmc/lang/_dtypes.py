"""Element types, and the annotations of tensor arguments that are made from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from .._types import any_dtype_name
from . import _trace
from ._sizes import Size


class DTypes:
    """The element types that an argument may have: `e4m3 | e5m2`."""

    def __init__(self, *choices: DType) -> None:
        self._choices = choices

    def __or__(self, other: DTypes | None) -> Any:
        if other is None:
            return Annotation(self._choices, None, optional=True)
        if not isinstance(other, DTypes):
            return NotImplemented
        return DTypes(*dict.fromkeys(self._choices + other._choices))

    def __getitem__(self, shape: Any) -> Annotation:
        if any(dtype._is_packed for dtype in self._choices):
            raise _trace.error(
                f"a tensor of {self} is passed as its bytes: annotate it as u8[N, K // 2], and "
                f"read it through `packed(tensor, {self})`"
            )
        extents = shape if isinstance(shape, tuple) else (shape,)
        if not extents or not all(
            # A scratch tensor's shape may hold traced scalars.
            extent >= 0 if isinstance(extent, int) else isinstance(extent, Size) or _trace.tracing()
            for extent in extents
        ):
            raise _trace.error(f"a shape is one or more sizes or counts, not {shape!r}")
        return Annotation(self._choices, extents)

    def __repr__(self) -> str:
        return " | ".join(dtype.name for dtype in self._choices)


class DType(DTypes):
    """An element type. It annotates a scalar argument, or with a shape a tensor: `bf16[M, N]`."""

    __module__ = "gemmc"

    def __init__(self, name: str, mlir: str, bits: int) -> None:
        super().__init__(self)
        self.name = name
        self.itemsize = max(bits // 8, 1)
        self._mlir = mlir
        self._bits = bits
        self._is_float = not mlir.startswith("i")
        # A tile of a 4-bit type holds its values in f32 or i32. The type says how few they are.
        self._is_packed = 1 < bits < 8


e4m3 = DType("e4m3", "f8E4M3FN", 8)
"""FP8 with 4 bits of exponent and 3 of mantissa. It reaches 448, and has no infinity."""
e5m2 = DType("e5m2", "f8E5M2", 8)
"""FP8 with 5 bits of exponent and 2 of mantissa. It reaches 57344."""
e8m0 = DType("e8m0", "f8E8M0FNU", 8)
"""A power of two in one byte, for scales: 2 ** (byte - 127), or NaN for 255."""
bf16 = DType("bf16", "bf16", 16)
"""bfloat16: the range of f32, with 7 bits of mantissa."""
f16 = DType("f16", "f16", 16)
"""IEEE half precision."""
f32 = DType("f32", "f32", 32)
"""IEEE single precision, in which all arithmetic on floats is done."""
i8 = DType("i8", "i8", 8)
"""A signed 8-bit integer."""
u8 = DType("u8", "i8", 8)
"""An unsigned 8-bit integer, such as a byte of packed weights."""
i32 = DType("i32", "i32", 32)
"""A signed 32-bit integer, the type of indices and sizes."""
i64 = DType("i64", "i64", 64)
"""A signed 64-bit integer."""
boolean = DType("bool", "i1", 1)
e2m1 = DType("e2m1", "f32", 4)
"""FP4, for `packed`: plus or minus 0, 0.5, 1, 1.5, 2, 3, 4 or 6."""
i4 = DType("i4", "i32", 4)
"""A 4-bit integer from -8 to 7, for `packed`."""
u4 = DType("u4", "i32", 4)
"""A 4-bit integer from 0 to 15, for `packed`."""

any_dtype = DTypes(e4m3, e5m2, e8m0, bf16, f16, f32, i8, u8, i32, i64)
"""Annotates a tensor that may have any dtype, as in `any_dtype[M, K]`."""
BY_NAME = {dtype.name: dtype for dtype in any_dtype._choices}


def as_dtype(dtype: Any) -> DType:
    """Also takes the dtypes of PyTorch, NumPy and ml_dtypes."""
    found = dtype if isinstance(dtype, DType) else BY_NAME.get(any_dtype_name(dtype))
    if found is None:
        raise _trace.error(f"{dtype!r} is not one of the element types {', '.join(BY_NAME)}")
    return found


@dataclass(frozen=True, eq=False)
class Annotation:
    """What an argument must be. With one dtype and integer sizes, it can stand in for one."""

    dtypes: tuple[DType, ...]
    shape: tuple[Size | int, ...] | None
    """None for a scalar."""
    optional: bool = False
    constant: bool | str = False
    """A string names the compile-time constant that decides."""
    column_major: bool = False
    unaligned: bool = False

    def __or__(self, other: None) -> Annotation:
        if other is not None:
            raise _trace.error("write several element types as `(e4m3 | e5m2)[M, K]`")
        return replace(self, optional=True)

    __ror__ = __or__

    @property
    def T(self) -> Annotation:
        """The transpose of a stand-in, as a view: `f32[56, 4096].T` is column-major."""
        shape = self.shape and self.shape[::-1]
        return replace(self, shape=shape, column_major=not self.column_major)


def constant(tensor: Annotation, *, when: str | None = None) -> Annotation:
    """Promises that no unfinished kernel writes this argument: `constant(e4m3[N, K])`.

    It may then be loaded before the previous kernel ends. `when` names a compile-time constant; the
    promise then holds only if that is true.
    """
    if not isinstance(tensor, Annotation) or tensor.shape is None:
        raise _trace.error("`constant` takes a tensor's annotation, such as e4m3[N, K]")
    return replace(tensor, constant=when or True)


def unaligned(tensor: Annotation) -> Annotation:
    """Assumes only an element's alignment, so that one kernel serves every offset and row pitch.

    The kernel then uses neither TMA nor vectors on the tensor. That suits one that is read or
    written an element at a time, such as a table of indices: `unaligned(i32[B, W])`.
    """
    if not isinstance(tensor, Annotation) or tensor.shape is None:
        raise _trace.error("`unaligned` takes a tensor's annotation, such as i32[B, W]")
    return replace(tensor, unaligned=True)
