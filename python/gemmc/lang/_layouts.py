"""Decides what a kernel may assume about a tensor, so that few kernels serve many calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._types import Argument
from ._dtypes import BY_NAME, DType

# TMA and vector accesses gain nothing from more.
MAX_ALIGNMENT = 16


class Layout(NamedTuple):
    """None stands for a size or stride that is read at run time."""

    dtype: DType
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    alignment: int
    """In bytes, of the address and of every dynamic stride."""

    def memref(self) -> str:
        def spell(values: Sequence[int | None]) -> list[str]:
            return ["?" if value is None else str(value) for value in values]

        shape, strides = "x".join(spell(self.shape)), ", ".join(spell(self.strides))
        return f"memref<{shape}x{self.dtype._mlir}, strided<[{strides}]>>"

    def aligned_at_most(self, alignment: int) -> Layout:
        return self._replace(alignment=max(min(self.alignment, alignment), self.dtype.itemsize))

    def with_any_strides(self) -> Layout:
        return self._replace(strides=(None,) * len(self.shape))


def _chosen_strides(tensor: Argument, dynamic: Sequence[bool], itemsize: int) -> list[int]:
    """The strides, with those that no access uses set to what a larger tensor would have."""
    shape, strides = tensor.shape, list(tensor.strides)
    unit = MAX_ALIGNMENT // itemsize
    used = [d for d, size in enumerate(shape) if size > 1]
    free = [d for d in reversed(range(len(shape))) if d not in used]
    if free and not any(strides[d] == 1 for d in used):
        inner = next((d for d in free if dynamic[d]), free[0])
        strides[inner] = 1
        free.remove(inner)
        used.append(inner)
    for d in free:
        extent = max(abs(strides[other]) * shape[other] for other in used) or 1
        if not dynamic[d]:
            strides[d] = -(-extent // unit) * unit
        elif strides[d] < extent or strides[d] % unit:
            strides[d] = extent
        used.append(d)
    return strides


def layout_of(tensor: Argument, dynamic: Sequence[bool]) -> Layout:
    dtype = BY_NAME[tensor.dtype]
    shape = tuple(None if flag else size for size, flag in zip(tensor.shape, dynamic, strict=True))
    if 0 in shape:
        return Layout(dtype, shape, (), dtype.itemsize).with_any_strides()
    strides = _chosen_strides(tensor, dynamic, dtype.itemsize)
    alignment = math.gcd(tensor.address, MAX_ALIGNMENT)
    known: list[int | None] = []
    for d, stride in enumerate(strides):
        # A stride that steps over a dynamic dimension usually grows with it.
        outer = any(
            other != d and dynamic[other] and 0 < abs(strides[other]) <= abs(stride)
            for other in range(len(strides))
        )
        if not outer or stride == 1:
            known.append(stride)
        elif shape[d] == 1:
            known.append(MAX_ALIGNMENT // dtype.itemsize)
        else:
            # TMA cannot step backwards, and takes an aligned stride that it cannot see as forwards.
            alignment = math.gcd(alignment, stride * dtype.itemsize) if stride > 0 else 1
            known.append(None)
    return Layout(dtype, shape, tuple(known), max(alignment, dtype.itemsize))
