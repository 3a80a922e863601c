"""What a call that goes past PyTorch's dispatcher owes it. Callers pass the `torch` module in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._errors import ArgumentError


def needs_dispatcher(torch: Any, tensor: Any) -> bool:
    """Whether PyTorch must see a call on `tensor`, as something records it or it has no data.

    Every eager call pays for this, so it reads only flags.
    """
    if torch.compiler.is_dynamo_compiling():
        return True
    native, plain = torch._C, torch.Tensor
    if type(tensor) is not plain:
        if not isinstance(tensor, plain):
            return False
        if type(tensor).__torch_dispatch__ is not plain.__torch_dispatch__:
            return True
    return (  # type: ignore[no-any-return]
        tensor.is_meta
        or native._len_torch_dispatch_stack() > 0
        or native._is_tracing()
        or native._are_functorch_transforms_active()
        # Modes that trace before autograd are not on that stack. They come with a function mode.
        or (
            native._is_torch_function_mode_enabled()
            and native._dispatch_tls_is_dispatch_key_included(native.DispatchKey.PreDispatch)
        )
    )


def _is_recording(torch: Any) -> bool:
    """Whether a tracer is making a graph of the calls that reach the dispatcher."""
    native = torch._C
    # Dynamo breaks its graph at a launch, and so misses nothing.
    if torch.compiler.is_dynamo_compiling():
        return False
    if native._is_tracing():
        return True
    if not (native._len_torch_dispatch_stack() or native._is_torch_function_mode_enabled()):
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def refuse_tracers(torch: Any, name: str, arguments: Sequence[Any]) -> None:
    """For a kernel that has no custom op to fall back on."""
    if _is_recording(torch) and any(isinstance(value, torch.Tensor) for value in arguments):
        raise ArgumentError(
            f"PyTorch's tracer would leave the kernel `{name}` out of its graph; register a kernel "
            "with gemmc.custom_op, or a function that launches one with torch.library.custom_op"
        )


def mark_written(torch: Any, out: Any) -> None:
    """Lets autograd notice that a tensor which it saved, or any of several, has changed."""
    if isinstance(out, torch.Tensor):
        torch.autograd.graph.increment_version(out)
    elif isinstance(out, (tuple, list)):
        for part in out:
            mark_written(torch, part)
