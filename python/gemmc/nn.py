"""PyTorch's linear layer in block-scaled FP8. Importing this also registers `torch.ops.gemmc`."""

# PyTorch is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch

from ._errors import ArgumentError
from .integrations.torch._frozen import SCALE_DTYPES, Frozen, as_scale
from .integrations.torch._linear import BLOCK, is_distributed, linear
from .lang._sizes import cdiv
from .ops import quantize
from .ops._options import pair_among, switch

__all__ = ["Linear", "QuantizedLinear"]


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` for training, whose three products run in FP8.

    The parameters keep their precision. Each call quantises the weight in blocks of 128 x 128, and
    activations and gradients in runs of 128 along each sum.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, None, self.bias)

    def quantized(self) -> QuantizedLinear:
        """A layer that gives the same results from a weight quantised once, now."""
        if is_distributed(self.weight):
            raise ArgumentError("a sharded layer cannot be quantised; gather its weight first")
        bias = None if self.bias is None else self.bias.detach().clone()
        values, scales = quantize(self.weight.detach(), block=BLOCK)
        return QuantizedLinear(values, scales, bias)


class QuantizedLinear(Frozen, torch.nn.Linear):
    """A linear layer with a frozen FP8 `weight[N, K]`, and a `scale` for each `block` of it.

    The tensors are used as they are. Gradients reach the input, and the bias if it asks for them.
    `constant_weights` is the promise that `gemmc.ops.scaled_mm` takes. `power_of_two` rounds the
    scales of the activations up to powers of two.

    It is a `torch.nn.Linear` so that libraries that look for those, such as peft, find it.
    """

    # For layers that were pickled without it.
    power_of_two = False

    def __init__(
        self,
        weight: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        block: Sequence[int] = BLOCK,
        constant_weights: bool = False,
        power_of_two: bool = False,
    ) -> None:
        # torch.nn.Linear's own would allocate a weight.
        torch.nn.Module.__init__(self)
        if weight.dim() != 2 or weight.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise ArgumentError(f"`weight` must be an FP8 matrix, not {_describe(weight)}")
        self.out_features, self.in_features = weight.shape
        self.block = _checked_block(block)
        shape = [cdiv(size, step) for size, step in zip(weight.shape, self.block, strict=True)]
        scale = as_scale(scale)
        if list(scale.shape) != shape or scale.dtype not in SCALE_DTYPES:
            raise ArgumentError(
                f"`scale` must be FP32, BF16 or E8M0 of shape {shape}, not {_describe(scale)}"
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ArgumentError(f"`bias` must have shape [{len(weight)}], not {_describe(bias)}")
        self.constant_weights = constant_weights
        self.power_of_two = switch(power_of_two, "power_of_two")
        self.register_buffer("weight", weight.detach())
        # The name in published checkpoints, though it multiplies the weight.
        self.register_buffer("weight_scale_inv", scale.detach())
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(
            input,
            self.weight,
            self.weight_scale_inv,
            self.bias,
            self.block,
            self.constant_weights,
            self.power_of_two,
        )

    def reset_parameters(self) -> None:
        """Does nothing, as the weight is frozen."""

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, block={self.block}"


def _checked_block(block: object) -> tuple[int, int]:
    return cast(tuple[int, int], pair_among(block, (1, 32, 64, 128), (32, 64, 128), "block"))


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"
