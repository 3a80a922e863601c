"""What a call that goes past PyTorch's dispatcher owes it. Callers pass the `torch` module in."""

from __future__ import annotations

from typing import Any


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


def mark_written(torch: Any, out: Any) -> None:
    """Lets autograd notice that a tensor which it saved, or any of several, has changed."""
    if isinstance(out, torch.Tensor):
        torch.autograd.graph.increment_version(out)
    elif isinstance(out, (tuple, list)):
        for part in out:
            mark_written(torch, part)
