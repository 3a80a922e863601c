"""The little that PyTorch and NumPy spell differently."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from ..._arrays import LIBRARY_NAMES, empty, numpy_dtype
from ..._errors import ArgumentError


def library_of(x: Any) -> Any:
    for name, kind in (("torch", "Tensor"), ("numpy", "ndarray")):
        library = sys.modules.get(name)
        if library and isinstance(x, getattr(library, kind)):
            return library
    raise ArgumentError(f"expected a PyTorch tensor or a NumPy array, not a {type(x).__name__}")


def converted(x: Any, dtype: str) -> Any:
    library = library_of(x)
    if library.__name__ == "torch":
        return x.to(getattr(library, LIBRARY_NAMES[dtype]))
    return x.astype(numpy_dtype(dtype), copy=False)


def padded(x: Any, shape: Sequence[int], dtype: str) -> Any:
    """A row-major copy of `x`, which zeros extend to `shape`."""
    result = empty(x, shape, dtype)
    if tuple(shape) != tuple(x.shape):
        result[...] = 0
    result[tuple(map(slice, x.shape))] = x
    return result
