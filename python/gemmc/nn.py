"""PyTorch's linear layer in block-scaled FP8. Importing this also registers `torch.ops.gemmc`."""

# PyTorch is opaque to the type checker.
# mypy: disable-error-code="misc, untyped-decorator"

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ._errors import ArgumentError
from ._torch import _ops, traceable
from .lang._sizes import cdiv
from .ops import _dense, _quantize, _training
from .ops._options import pair_among

__all__ = ["Linear", "QuantizedLinear"]

_BLOCK = (128, 128)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SCALE_DTYPES = [_ops._DTYPES[name] for name in ("f32", "bf16", "e8m0")]

_scaled_mm = traceable(_dense.scaled_mm)
_quantized = traceable(_quantize.quantize)
_weight_gradient = traceable(_training.weight_gradient)


def _product(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor | None,
    block: Any,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    constant: bool = False,
) -> torch.Tensor:
    """`x @ weight.T + bias`. A weight with no scale is quantised first."""
    operand = _quantized(weight, block=block) if scale is None else (weight, scale)
    rows = _quantized(x, block=(1, block[1]))
    return _scaled_mm(
        *rows, *operand, block=block, bias=bias, out_dtype=dtype, constant_weights=constant
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor | None,
        bias: torch.Tensor | None,
        block: Any,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        # Only the weight's gradient needs `x`, in FP8 and with the tokens innermost.
        saved = _quantized(x.T) if context.needs_input_grad[1] else (None, None)
        context.save_for_backward(weight, scale, *saved)
        context.dtypes = x.dtype, None if bias is None else bias.dtype
        context.block = block
        return _product(x, weight, scale, block, bias, dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, scale, x_values, x_scale = context.saved_tensors
        x_dtype, bias_dtype = context.dtypes
        gradient = gradient.contiguous()
        of_x = of_weight = of_bias = None
        if context.needs_input_grad[0]:
            rows, columns = context.block
            if scale is None:
                of_x = _product(gradient, weight.T, None, (columns, rows), None, x_dtype)
            elif rows == 1:
                raise ArgumentError("no gradient passes through a weight with blocks of one row")
            else:
                # FP8 products read both operands along the sum.
                turned = weight.T.contiguous(), scale.T, (columns, rows)
                of_x = _product(gradient, *turned, None, x_dtype)
        if context.needs_input_grad[1]:
            of_weight = _weight_gradient(*_quantized(gradient.T), x_values, x_scale)
            of_weight = of_weight.to(weight.dtype)
        if context.needs_input_grad[3]:
            of_bias = gradient.sum(0, dtype=torch.float32).to(bias_dtype)
        return of_x, of_weight, None, of_bias, None, None


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    block: Any = _BLOCK,
    constant: bool = False,
) -> torch.Tensor:
    n, k = weight.shape
    if x.dim() == 0 or x.shape[-1] != k:
        raise ArgumentError(f"the input must have shape [..., {k}], not {list(x.shape)}")
    kind = "cuda" if x.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    rows = x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)
    trains = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    if trains and torch.is_grad_enabled():
        result = _Product.apply(rows, weight, scale, bias, block, dtype)
    else:
        result = _product(rows, weight, scale, block, bias, dtype, constant)
    return result.view(*x.shape[:-1], n)


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` for training, whose three products run in FP8.

    The parameters keep their precision. Each call quantises the weight in blocks of 128 x 128, and
    activations and gradients in runs of 128 along each sum.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _linear(input, self.weight, None, self.bias)

    def quantized(self) -> QuantizedLinear:
        """A layer that gives the same results from a weight quantised once, now."""
        bias = None if self.bias is None else self.bias.detach().clone()
        values, scales = _quantized(self.weight.detach(), block=_BLOCK)
        return QuantizedLinear(values, scales, bias)


class QuantizedLinear(torch.nn.Module):
    """A linear layer with a frozen FP8 `weight[N, K]`, and a `scale` for each `block` of it.

    The tensors are used as they are. Gradients reach the input, and the bias if it asks for them.
    `constant_weights` is the promise that `gemmc.ops.scaled_mm` takes.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        block: Sequence[int] = _BLOCK,
        constant_weights: bool = False,
    ) -> None:
        super().__init__()
        if weight.dim() != 2 or weight.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise ArgumentError(f"`weight` must be an FP8 matrix, not {_describe(weight)}")
        self.out_features, self.in_features = weight.shape
        self.block = _checked_block(block)
        shape = [cdiv(size, step) for size, step in zip(weight.shape, self.block, strict=True)]
        if list(scale.shape) != shape or scale.dtype not in _SCALE_DTYPES:
            raise ArgumentError(
                f"`scale` must be FP32, BF16 or E8M0 of shape {shape}, not {_describe(scale)}"
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ArgumentError(f"`bias` must have shape [{len(weight)}], not {_describe(bias)}")
        self.constant_weights = constant_weights
        self.register_buffer("weight", weight.detach())
        # The name in published checkpoints, though it multiplies the weight.
        self.register_buffer("weight_scale_inv", scale.detach())
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        scale, constant = self.weight_scale_inv, self.constant_weights
        return _linear(input, self.weight, scale, self.bias, self.block, constant)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, block={self.block}"

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to(dtype)` and its like convert every floating buffer, so these pass as integers."""
        dtypes = {name: buffer.dtype for name, buffer in self._buffers.items()}
        try:
            for name, dtype in dtypes.items():
                self._buffers[name] = self._buffers[name].view(_INTEGERS[dtype.itemsize])
            return super()._apply(function, recurse)
        finally:
            for name, dtype in dtypes.items():
                self._buffers[name] = self._buffers[name].view(dtype)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        for name, buffer in self._buffers.items():
            given = state.get(prefix + name)
            if given is not None and buffer.dtype not in (given.dtype, torch.float32):
                raise ArgumentError(
                    f"`{prefix}{name}` is {given.dtype}, and would be rounded to {buffer.dtype}"
                )
        super()._load_from_state_dict(state, prefix, *rest)


def _checked_block(block: Any) -> Any:
    return pair_among(block, (1, 32, 64, 128), (32, 64, 128), "block")


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"
