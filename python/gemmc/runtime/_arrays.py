"""What gemmc knows of PyTorch and NumPy. It imports neither library unasked."""

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import ArgumentError
from .._types import LIBRARY_NAMES, any_dtype_name
from . import _dlpack
from ._dlpack import ALIGNMENT, View, current_stream

_torch_dtypes: dict[str, Any] = {}


def dtype_name(dtype: Any, argument: str = "dtype") -> str:
    """The plan's name for a PyTorch, NumPy or ml_dtypes dtype, or for what prints as one."""
    name = any_dtype_name(dtype)
    if name not in LIBRARY_NAMES:
        known = ", ".join(LIBRARY_NAMES.values())
        raise ArgumentError(f"`{argument}` must be one of {known}, not {name}")
    return name


def torch_dtype(name: str) -> Any:
    import torch

    if not hasattr(torch, LIBRARY_NAMES[name]):
        raise ArgumentError(f"PyTorch {torch.__version__} has no {LIBRARY_NAMES[name]}")
    return _torch_dtypes.setdefault(name, getattr(torch, LIBRARY_NAMES[name]))


def numpy_dtype(name: str) -> Any:
    import numpy

    if name in ("f16", "f32", "i8", "u8", "i32", "i64"):
        return numpy.dtype(LIBRARY_NAMES[name])
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentError(f"NumPy arrays of {name} need the ml_dtypes package") from None
    return numpy.dtype(getattr(ml_dtypes, LIBRARY_NAMES[name]))


def _allocator(for_others: Callable[[Any, Sequence[int], str, Any], Any]) -> Callable[..., Any]:
    def allocate(
        like: Any, shape: Sequence[int], dtype: str, strides: Sequence[int] | None = None
    ) -> Any:
        """An uninitialised array of the kind and on the device of `like`.

        `dtype` is a plan's name. `strides` count elements, and are row-major if left out.
        """
        if hasattr(like, "new_empty"):
            element = _torch_dtypes.get(dtype) or torch_dtype(dtype)
            if strides is None and shape:
                # PyTorch parses sizes faster one by one.
                return like.new_empty(*shape, dtype=element)
            return like.new_empty_strided(shape, strides or (), dtype=element)
        numpy = sys.modules.get("numpy")
        if numpy is None or not isinstance(like, numpy.ndarray):
            return for_others(like, shape, dtype, strides)
        element = numpy_dtype(dtype)
        count = math.prod(shape)
        if strides is not None:
            count = _dlpack.span(shape, strides)
            strides = [step * element.itemsize for step in strides]
        storage = numpy.empty(count * element.itemsize + ALIGNMENT, numpy.uint8)
        return numpy.ndarray(shape, element, storage, -storage.ctypes.data % ALIGNMENT, strides)

    return allocate


# They differ only for DLPack arrays: a result goes back to the caller, and scratch only to kernels.
empty = _allocator(lambda like, shape, dtype, _: _dlpack.result(like, shape, LIBRARY_NAMES[dtype]))
scratch = _allocator(_dlpack.scratch)


def reader_for(kind: type) -> tuple[str, Any]:
    """Says, once for each type, how `_native.bind` reads its values."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and issubclass(kind, torch.Tensor):
        exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        stream: Callable[[int], int] = getattr(
            torch._C, "_cuda_getCurrentRawStream", current_stream
        )
        return "torch", (exchange, stream)
    if numpy and issubclass(kind, numpy.ndarray):
        return "view", _describe_numpy
    if kind is View:
        return "view", View.describe
    if issubclass(kind, numbers.Integral):
        return "int", None
    if issubclass(kind, numbers.Real):
        return "float", None
    if hasattr(kind, "__dlpack__"):
        return "dlpack", _dlpack.export
    return "other", None


def _describe_numpy(array: Any) -> tuple[int, str, tuple[int, ...], tuple[int, ...], bool]:
    size = array.itemsize
    if not size or any(s % size for s, n in zip(array.strides, array.shape, strict=True) if n > 1):
        raise ValueError(f"its strides {array.strides} are not whole elements")
    strides = tuple(stride // size for stride in array.strides)
    if not array.size and not any(strides):
        # NumPy zeroes the strides of a new empty array, where PyTorch keeps them row-major.
        strides = _dlpack.row_major(array.shape)
    # A byte-swapped dtype prints as ">f4", and so matches no plan.
    dtype = any_dtype_name(array.dtype)
    return array.ctypes.data, dtype, array.shape, strides, not array.flags.writeable
