"""Arrays that gemmc knows only through DLPack: their stream, views, scratch and results.

DLPack says where an array lies, but offers no allocator and no current stream. A framework reuses
freed memory in the order of its own stream, so gemmc borrows none for scratch, and allocates a
result only where the framework is sure to read it after the kernel.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _native
from .._errors import ArgumentError
from .._types import HOST

_CUDA, _MANAGED = 2, 13
_LEGACY_STREAM = 1
# As on a GPU, so that the emulator gets the same kernel.
ALIGNMENT = 256
_ITEM_BYTES = {"bf16": 2, "f16": 2, "f32": 4, "i32": 4, "i64": 8}


@dataclass(frozen=True, eq=False)
class View:
    """Memory that a kernel takes as a tensor. It has no operations."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_read_only: bool
    device: int
    owner: Any = field(repr=False)
    """What keeps the memory alive."""
    source: Any = field(default=None, repr=False)
    """The caller's array, if it is a view of one."""

    def describe(self) -> tuple[Any, ...]:
        """As `_native.bind` reads it."""
        return self.address, self.dtype, self.shape, self.strides, self.is_read_only, self.device


def _stream_and_owner(device: int) -> tuple[int, Any]:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        # PyTorch never destroys a stream.
        return int(torch.cuda.current_stream(device).cuda_stream), None
    if cupy is not None:
        stream = cupy.cuda.get_current_stream(device)
        return int(stream.ptr), stream
    return 0, None


def current_stream(device: int) -> int:
    """PyTorch's current stream if it is using CUDA, or else CuPy's, or else the default stream."""
    return _stream_and_owner(device)[0]


def _current_gpu() -> int:
    """By the same rule as `current_stream`."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return 0 if cupy is None else int(cupy.cuda.get_device_id())


def export(array: Any, managed_on: int) -> tuple[object, int]:
    """A DLPack capsule whose data is ready on the stream that the launch will use.

    Any GPU can reach managed memory, so its device id means nothing. It counts as being on the GPU
    `managed_on`, which starts as the host, is settled by the first such array, and is returned.
    """
    kind, index = map(operator.index, array.__dlpack_device__())
    if kind == _MANAGED:
        index = managed_on = _current_gpu() if managed_on == HOST else managed_on
    stream = (current_stream(index) or _LEGACY_STREAM) if kind in (_CUDA, _MANAGED) else None
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1), copy=False), managed_on
    except TypeError:
        return array.__dlpack__(stream=stream), managed_on


def view_of(value: Any) -> Any:
    """A View of a DLPack array, which need have no attributes. Any other value is returned."""
    call = _native.bind(value)
    if not call.has_dlpack or (found := call.arguments[0]).kind != "tensor":
        return value
    layout = found.address, found.dtype, found.shape, found.strides
    return View(*layout, call.has_read_only, found.device, call, value)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    extents = [max(extent, 1) for extent in shape]
    return tuple(math.prod(extents[d + 1 :]) for d in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first to the last."""
    steps = ((extent - 1) * step for extent, step in zip(shape, strides, strict=True))
    return 0 if 0 in shape else 1 + sum(steps)


def _device_of(like: Any) -> int:
    found = _native.bind(like).arguments[0]
    if found.kind != "tensor":
        what = found.dtype if found.kind == "other" else repr(like)
        raise ArgumentError(f"expected a tensor, not {what}")
    return found.device


def scratch(like: Any, shape: Sequence[int], dtype: str, strides: Sequence[int] | None) -> View:
    """gemmc's own memory on the device of `like`, for kernels on the current stream."""
    strides, device = tuple(strides or row_major(shape)), _device_of(like)
    size = max(span(shape, strides), 1) * _ITEM_BYTES.get(dtype, 1)
    owner: Any
    if device == HOST:
        owner = ctypes.create_string_buffer(size + ALIGNMENT)
        address = -(-ctypes.addressof(owner) // ALIGNMENT) * ALIGNMENT
    else:
        owner = _native.allocate(device, size, *_stream_and_owner(device))
        address = owner.address
    return View(address, dtype, tuple(shape), strides, False, device, owner)


def result(like: Any, shape: Sequence[int], dtype: str) -> Any:
    """A row-major array of the framework of `like`. `dtype` is named as in NumPy."""
    device, like = _device_of(like), like.source if isinstance(like, View) else like
    cupy, kind = sys.modules.get("cupy"), type(like).__name__

    def refusal(cause: str) -> ArgumentError:
        return ArgumentError(f"cannot allocate a result like a {kind}, as {cause}; pass `out=`")

    place: Any = contextlib.nullcontext()
    if cupy is not None and isinstance(like, cupy.ndarray):
        if cupy.cuda.get_current_stream(device).ptr != current_stream(device):
            raise refusal("the call runs on PyTorch's current stream, which is not CuPy's")
        library, place, options = cupy, like.device, {}
    elif not hasattr(like, "__array_namespace__"):
        raise refusal("DLPack has no allocator")
    elif device != HOST:
        raise refusal("its framework would not wait for the kernel that writes it")
    else:
        library, options = like.__array_namespace__(), {"device": like.device}
    if not hasattr(library, dtype):
        raise refusal(f"its framework has no {dtype}")
    with place:
        return library.empty(tuple(shape), dtype=getattr(library, dtype), **options)
