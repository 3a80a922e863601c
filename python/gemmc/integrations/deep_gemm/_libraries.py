"""The little that PyTorch and NumPy spell differently. PyTorch's tracers can follow all of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._errors import ArgumentError
from ..._types import LIBRARY_NAMES
from ...runtime._arrays import empty, numpy_dtype
from ._checks import is_torch, tensor


def library_of(x: Any) -> Any:
    tensor(x, "x")
    if is_torch(x):
        import torch

        return torch
    import numpy

    return numpy


def is_traced(x: Any) -> bool:
    return is_torch(x) and library_of(x).compiler.is_compiling()


def strides_of(x: Any) -> tuple[float, ...]:
    """In elements."""
    return x.stride() if is_torch(x) else tuple(step / x.itemsize for step in x.strides)


def _element(like: Any, dtype: str) -> Any:
    return getattr(library_of(like), LIBRARY_NAMES[dtype]) if is_torch(like) else numpy_dtype(dtype)


def allocated(like: Any, shape: Sequence[int], dtype: str) -> Any:
    # `empty` fills a table of dtypes, on which a traced graph would then depend.
    if is_torch(like):
        return like.new_empty(shape, dtype=_element(like, dtype))
    return empty(like, shape, dtype)


def converted(x: Any, dtype: str) -> Any:
    element = _element(x, dtype)
    return x.to(element) if is_torch(x) else x.astype(element, copy=False)


def padded(x: Any, shape: Sequence[int], dtype: str) -> Any:
    """A row-major copy of `x`, which zeros extend to `shape`."""
    result = allocated(x, shape, dtype)
    if tuple(shape) != tuple(x.shape):
        result[...] = 0
    result[tuple(slice(size) for size in x.shape)] = x
    return result


def require(holds: Any, message: str) -> None:
    """Checks a condition on data. Where there is none yet, the graph checks it when it runs."""
    if is_traced(holds) or getattr(holds, "is_meta", False):
        library_of(holds)._assert_async(holds, message)
    elif not holds:
        raise ArgumentError(message)
