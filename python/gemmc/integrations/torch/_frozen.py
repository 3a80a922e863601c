"""The base of layers whose buffers are FP8 weights and their scales."""

# PyTorch is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._errors import ArgumentError
from ...ops._torch import DTYPES
from ...runtime._arrays import torch_dtype

SCALE_DTYPES = [DTYPES[name] for name in ("f32", "bf16", "e8m0")]


def as_scale(stored: torch.Tensor) -> torch.Tensor:
    """The same scales in a type that kernels read. Bytes are E8M0."""
    if stored.dtype == torch.uint8:
        return stored.view(torch_dtype("e8m0"))
    return stored.float() if stored.dtype == torch.float16 else stored


class Frozen(torch.nn.Module):
    """Its buffers follow it from device to device, but are never rounded or widened."""

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        buffers = list(self._buffers.values())

        def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
            if any(tensor is buffer for buffer in buffers):
                trial = function(tensor.new_empty(0))
                if trial.dtype != tensor.dtype:
                    return tensor.to(trial.device)
            return function(tensor)

        return super()._apply(keeping_dtype, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, buffer in self._buffers.items():
            if isinstance(given := state.get(prefix + name), torch.Tensor):
                state[prefix + name] = exactly_for(buffer, given, prefix + name)
        super()._load_from_state_dict(state, prefix, *rest)


def exactly_for(buffer: torch.Tensor, given: torch.Tensor, name: str) -> torch.Tensor:
    """`given`, in a form whose values a copy into `buffer` keeps."""
    if buffer.dtype in SCALE_DTYPES:
        given = as_scale(given)
    widens = buffer.dtype == torch.float32 and given.dtype in SCALE_DTYPES
    if given.dtype != buffer.dtype and not widens:
        raise ArgumentError(f"`{name}` is {given.dtype}, and would be rounded to {buffer.dtype}")
    return given
