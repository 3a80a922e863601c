"""What the layers that hold a `gemmc.Weight` in their buffers have in common."""

# PyTorch is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._errors import ArgumentError
from ...ops._weight import Weight


def weight_of(
    format: str, tensors: Mapping[str, torch.Tensor], block: Sequence[int | None] | None = None
) -> Weight:
    """From tensors named as `Weight`'s arguments. A "divisor" is one over a global scale."""
    divisor = tensors.get("divisor")
    return Weight(
        tensors["values"],
        tensors.get("scales"),
        format=format,
        block=block,
        zero_points=tensors.get("zero_points"),
        global_scale=tensors.get("global_scale") if divisor is None else divisor.reciprocal(),
    )


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, run: Callable[..., torch.Tensor], what: str, *tensors: Any
    ) -> torch.Tensor:
        context.what = what
        return run(*tensors)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> None:
        raise ArgumentError(f"no gradient passes through {context.what}")


def without_gradient(run: Callable[..., torch.Tensor], what: str, *tensors: Any) -> torch.Tensor:
    """Lets a forward pass run with autograd on, where a backward pass would silently be wrong."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        return _NoGradient.apply(run, what, *tensors)
    return run(*tensors)
