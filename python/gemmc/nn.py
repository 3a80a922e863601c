"""PyTorch's linear layer in FP8 and in 4 bits. Importing this also registers `torch.ops.gemmc`."""

# PyTorch is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

import torch

from ._errors import ArgumentError
from .integrations.torch import _eager
from .integrations.torch._frozen import SCALE_DTYPES, Frozen, as_scale
from .integrations.torch._linear import BLOCK, is_distributed, linear
from .integrations.torch._weights import weight_of, without_gradient
from .lang._sizes import cdiv
from .ops import linear as weight_linear
from .ops import quantize
from .ops._options import pair_among, switch
from .ops._weight import Weight, checked_activations

__all__ = ["Linear", "QuantizedLinear", "WeightLinear"]

_BUFFERS = {
    "values": "weight",
    "scales": "weight_scale",
    "zero_points": "weight_zero_point",
    "global_scale": "weight_scale_2",
}


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` for training, whose three products run in FP8.

    The parameters keep their precision. Each call quantises the weight to E4M3 in blocks of 128 x
    128, and activations and gradients in runs of 128 along each sum. The input is saved for the
    backward pass in FP8. The result has the input's dtype, or autocast's. There is no second
    derivative.

    Batches may have any length. One whose tokens number 128 times a power of two, times 1, 3, 5 or
    7, gets transposing quantisers compiled for it. All other lengths, and those that
    `torch.compile` keeps dynamic, share one quantiser, and pay for a transposed copy of the input
    and of the gradient.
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

    The tensors are used as they are, as the buffers `weight` and `weight_scale_inv`. `.to(dtype)`
    and `.type()` leave those alone, and `load_state_dict` refuses what it would have to round.
    Gradients reach the input, and the bias if it asks for them.

    It is a `torch.nn.Linear` so that libraries that look for those, such as peft, find it.

    Args:
        scale: In FP32, BF16 or E8M0. Scales given as `uint8` are E8M0.
        block: 1, 32, 64 or 128 rows, and 32, 64 or 128 columns. With one row, no gradient passes
            through.
        constant_weights: The promise that `gemmc.ops.scaled_mm` takes.
        power_of_two: Rounds the scales of the activations up to powers of two.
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
        # A module finds its tensors only after a failed look-up, which decoding would notice.
        own = self._buffers
        is_usual = "weight" in own and "weight_scale_inv" in own and "bias" in self._parameters
        return linear(
            input,
            own["weight"] if is_usual else self.weight,
            own["weight_scale_inv"] if is_usual else self.weight_scale_inv,
            self._parameters["bias"] if is_usual else self.bias,
            self.block,
            self.constant_weights,
            self.power_of_two,
        )

    def reset_parameters(self) -> None:
        """Does nothing, as the weight is frozen."""

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, block={self.block}"


class WeightLinear(Frozen):
    """A linear layer for inference, with a frozen `gemmc.Weight` of `[N, K]` in any format.

    `activations` and `power_of_two` are as in `gemmc.ops.linear`. An FP32 input is rounded to BF16.
    Its buffers are `weight`, `weight_scale`, `weight_zero_point` and, for a global scale,
    `weight_scale_2`.
    """

    def __init__(
        self,
        weight: Weight,
        bias: torch.Tensor | None = None,
        *,
        activations: str = "bf16",
        power_of_two: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(weight, Weight) or len(weight.shape) != 2:
            raise ArgumentError(f"`weight` must be a gemmc.Weight of [N, K], not {weight!r}")
        if not isinstance(weight.values, torch.Tensor):
            raise ArgumentError("`weight` must be made of PyTorch tensors")
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ArgumentError(
                f"`bias` must have shape [{self.out_features}], not {_describe(bias)}"
            )
        self.format, self.block = weight.format, weight.block
        self.activations = checked_activations(activations)
        self.power_of_two = switch(power_of_two, "power_of_two")
        self._names: dict[str, str] = {}
        tensors = {role: getattr(weight, role) for role in _BUFFERS}
        self._hold({role: x for role, x in tensors.items() if x is not None}, _BUFFERS)
        self.register_buffer("bias", None if bias is None else bias.detach())

    def _hold(self, tensors: Mapping[str, torch.Tensor], names: Mapping[str, str]) -> None:
        """Keeps the weight's tensors under `names`. Both are by role; see `weight_of`."""
        for name in self._names.values():
            delattr(self, name)
        self._names = {role: names[role] for role in tensors}
        # A checkpoint may hold others, such as the weight's shape.
        self._operands = {role: names[role] for role in (*_BUFFERS, "divisor") if role in tensors}
        for role, tensor in tensors.items():
            self.register_buffer(names[role], tensor.detach())

    def _save_to_state_dict(
        self, state: dict[str, torch.Tensor], prefix: str, keep_vars: bool
    ) -> None:
        # Files have no place for the room between rows of scales.
        state.update(
            {prefix + name: x.contiguous() for name, x in self.named_buffers(recurse=False)}
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        own = self._buffers
        if "bias" in own and _eager.is_unobserved(input, own.get(self._names["values"]), None):
            tensors = {role: own[name] for role, name in self._operands.items()}
            options = self.format, self.block, self.activations, self.power_of_two
            if (result := _eager.weight_product(input, tensors, own["bias"], options)) is not None:
                return result
        return without_gradient(self._run, "a WeightLinear", input)

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        tensors = {role: getattr(self, name) for role, name in self._names.items()}
        rows = x.reshape(-1, x.shape[-1])
        y = weight_linear(
            rows.bfloat16() if x.dtype == torch.float32 else rows,
            weight_of(self.format, tensors, self.block),
            activations=self.activations,
            bias=self.bias,
            power_of_two=self.power_of_two,
            out_dtype=x.dtype,
        )
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format!r}"


def _checked_block(block: object) -> tuple[int, int]:
    return cast(tuple[int, int], pair_among(block, (1, 32, 64, 128), (32, 64, 128), "block"))


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"
