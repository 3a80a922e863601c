"""Binds arguments and launches compiled kernels, on a GPU or the emulator.

    call = bind(a, b, None, out, 2.0)
    kernel = kernels.get(call.key)
    if kernel is None:
        device = device_of(call, ["a", "b", "bias", "out", "alpha"])
        source = specialise(call.arguments, device)
        kernel = kernels[call.key] = load(compiler.compile_for(source, device))
    kernel.launch(call, num_sms)

The plan's arguments are the bound values that are not None, in order. `bind` refuses nothing, as
it knows no names: `device_of` and `launch` do.
"""

import functools
import json
from collections.abc import Sequence

from .. import _native
from .._errors import ArgumentError, CompileError, DeviceError, EmulationError
from .._native import Call, Kernel, bind
from .._types import HOST, Argument, Device, Rates, any_dtype_name
from ..compiler import Bundle
from . import _arrays, _dlpack, _emulate
from ._arrays import dtype_name, empty, numpy_dtype, scratch, torch_dtype
from ._dlpack import View, view_of
from ._workspace import with_scratch

__all__ = [
    "EMULATOR",
    "HOST",
    "Argument",
    "Call",
    "Device",
    "Kernel",
    "View",
    "bind",
    "bundle_of",
    "device_of",
    "dtype_name",
    "empty",
    "gpu",
    "has_gpu",
    "load",
    "numpy_dtype",
    "scratch",
    "torch_dtype",
    "view_of",
    "with_scratch",
    "written_by",
]

# Kernels are chosen for a whole H100, however few SMs `emulate` then runs them on.
EMULATOR = Device(HOST, "emulator", 132, 232448, "h100")

# Never emptied: a CUDA graph may hold a kernel that Python no longer does.
_kernels: dict[tuple[str, str, bytes | None], Kernel] = {}
_bundles: dict[Kernel, Bundle] = {}


def _target_of(name: str) -> str:
    """The family of a card. NVL cards and MIG instances differ from it in SMs and rates."""
    if "H200" in name:
        return "h200"
    if "H20" in name:
        return "h20"
    if "PCIe" in name:
        return "h100-pcie"
    return "h800" if "H800" in name else "h100"


@functools.cache
def gpu(ordinal: int = 0) -> Device:
    """Describes a GPU. Raises DeviceError if there is no driver or it is not a Hopper."""
    name, sms, shared_memory, kilohertz, bytes_per_second, l2_bytes = _native.query_device(ordinal)
    rates = Rates(kilohertz // 1000, bytes_per_second // 10**9, l2_bytes)
    return Device(ordinal, name, sms, shared_memory, _target_of(name), rates=rates)


def has_gpu() -> bool:
    """Whether GPU 0 can run kernels."""
    try:
        gpu()
    except DeviceError:
        return False
    return True


def _place(device: int) -> str:
    return "the CPU" if device == HOST else f"cuda:{device}"


def device_of(call: Call, names: Sequence[str]) -> Device:
    """The one device that holds the call's tensors. `names` has one name for each bound value.

    Refuses a value of the kind "other", mixed devices, and CPU data outside `emulate`.
    """
    tensors = []
    for name, argument in zip(names, call.arguments, strict=True):
        if argument.kind == "other":
            raise ArgumentError(f"`{name}` must be a tensor or a number, but is {argument.dtype}")
        if argument.kind == "tensor":
            tensors.append((name, argument.device))
    if not tensors:
        raise ArgumentError("the call has no tensor to say which device it runs on")
    first, device = tensors[0]
    for name, other in tensors:
        if other != device:
            raise ArgumentError(
                f"`{name}` is on {_place(other)}, but `{first}` is on {_place(device)}"
            )
    if device != HOST:
        return gpu(device)
    if _emulate.current.get() is None:
        raise ArgumentError(
            f"`{first}` is on the CPU; move it to a GPU, or call inside `with gemmc.emulate():`"
        )
    return EMULATOR


def load(bundle: Bundle) -> Kernel:
    """A launchable kernel. Its code reaches each device at its first launch there."""
    key = (bundle.plan, bundle.ptx, bundle.cubin)
    kernel = _kernels.get(key) or _kernels.setdefault(key, _native.create_kernel(*key))
    _bundles.setdefault(kernel, bundle)
    return kernel


def bundle_of(kernel: Kernel) -> Bundle:
    """What `load` made a kernel from."""
    return _bundles[kernel]


@functools.cache
def _written_names(kernel: Kernel) -> frozenset[str]:
    arguments = json.loads(_bundles[kernel].plan)["arguments"]
    return frozenset(each["name"] for each in arguments if "write" in each.get("access", ""))


def written_by(kernel: Kernel, names: Sequence[str]) -> tuple[int, ...]:
    """The positions in `names` of the tensors that a kernel, or a wrapper's `inner`, writes."""
    written = _written_names(getattr(kernel, "inner", kernel))
    return tuple(position for position, name in enumerate(names) if name in written)


_native.install(
    Argument,
    (ArgumentError, CompileError, DeviceError, EmulationError),
    _emulate.current.get,
    _arrays.reader_for,
    any_dtype_name,
    _dlpack.current_stream,
)
