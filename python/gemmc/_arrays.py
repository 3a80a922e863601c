"""What gemmc knows of PyTorch, NumPy and DLPack. It imports neither library unasked."""

import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ._errors import ArgumentError

# The launch plan's dtypes, with the name that PyTorch, NumPy and ml_dtypes share.
LIBRARY_NAMES = {
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e8m0": "float8_e8m0fnu",
    "bf16": "bfloat16",
    "f16": "float16",
    "f32": "float32",
    "i8": "int8",
    "i32": "int32",
    "i64": "int64",
}
_PLAN_NAMES = {library: plan for plan, library in LIBRARY_NAMES.items()}
_DLPACK_CUDA = 2
_DLPACK_LEGACY_STREAM = 1
_ALIGNMENT = 256

_torch_dtypes: dict[str, Any] = {}


def any_dtype_name(dtype: Any) -> str:
    """The plan's name for `dtype` if it has one, or else its library's."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    return _PLAN_NAMES.get(name, name)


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

    if name in ("f16", "f32", "i8", "i32", "i64"):
        return numpy.dtype(LIBRARY_NAMES[name])
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentError(f"NumPy arrays of {name} need the ml_dtypes package") from None
    return numpy.dtype(getattr(ml_dtypes, LIBRARY_NAMES[name]))


def empty(like: Any, shape: Sequence[int], dtype: str, strides: Sequence[int] | None = None) -> Any:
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
        raise ArgumentError(f"cannot allocate a result like a {type(like).__name__}; pass `out=`")
    element = numpy_dtype(dtype)
    count = math.prod(shape)
    if strides is not None:
        count = count and 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        strides = [step * element.itemsize for step in strides]
    # Aligned as on a GPU, so that the emulator gets the same kernel.
    storage = numpy.empty(count * element.itemsize + _ALIGNMENT, numpy.uint8)
    return numpy.ndarray(shape, element, storage, -storage.ctypes.data % _ALIGNMENT, strides)


def current_stream(device: int) -> int:
    """PyTorch's current stream if it is using CUDA, or else the default stream."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    return int(torch.cuda.current_stream(device).cuda_stream)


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
        return "host", _describe_numpy
    if issubclass(kind, numbers.Integral):
        return "int", None
    if issubclass(kind, numbers.Real):
        return "float", None
    if hasattr(kind, "__dlpack__"):
        return "dlpack", _export
    return "other", None


def _describe_numpy(array: Any) -> tuple[int, str, tuple[int, ...], tuple[int, ...], bool]:
    size = array.itemsize
    if not size or any(s % size for s, n in zip(array.strides, array.shape, strict=True) if n > 1):
        raise ValueError(f"its strides {array.strides} are not whole elements")
    strides = tuple(stride // size for stride in array.strides)
    if not array.size and not any(strides):
        # NumPy zeroes the strides of a new empty array, where PyTorch keeps them row-major.
        extents = [max(extent, 1) for extent in array.shape]
        strides = tuple(math.prod(extents[d + 1 :]) for d in range(array.ndim))
    # A byte-swapped dtype prints as ">f4", and so matches no plan.
    dtype = any_dtype_name(array.dtype)
    return array.ctypes.data, dtype, array.shape, strides, not array.flags.writeable


def _export(array: Any) -> object:
    """A DLPack capsule whose data is ready on the stream that the launch will use."""
    kind, index = map(operator.index, array.__dlpack_device__())
    stream = (current_stream(index) or _DLPACK_LEGACY_STREAM) if kind == _DLPACK_CUDA else None
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1), copy=False)
    except TypeError:
        return array.__dlpack__(stream=stream)
