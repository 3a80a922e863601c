"""The product of a linear layer in FP8, and its gradients."""

# PyTorch is opaque to the type checker.
# mypy: disable-error-code="misc, untyped-decorator"

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from ..._errors import ArgumentError
from ...ops import quantize, scaled_mm, weight_gradient
from . import _eager

BLOCK = (128, 128)
# The counts of tokens that get a transposing quantiser of their own: four to each doubling.
_ROUND_COUNTS = frozenset(odd * 128 << power for odd in (1, 3, 5, 7) for power in range(24))


def _product(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor | None,
    block: Any,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    constant: bool = False,
    power_of_two: bool = False,
) -> torch.Tensor:
    """`x @ weight.T + bias`. A weight with no scale is quantised first."""
    operand = quantize(weight, block=block) if scale is None else (weight, scale)
    rows = quantize(x, block=(1, block[1]), power_of_two=power_of_two)
    return scaled_mm(
        *rows, *operand, block=block, bias=bias, out_dtype=dtype, constant_weights=constant
    )


def _along_tokens(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`quantize(x.T)`, perhaps with zeros after the last token.

    A quantiser is compiled for the length of its rows, and batches may all differ in length. So
    most are transposed by PyTorch, and quantised as any number of rows of 128.
    """
    tokens, width = x.shape
    if has_static_value(tokens) and int(tokens) in _ROUND_COUNTS:
        return quantize(x.T)
    blocks = (tokens + 127) // 128
    turned = torch.nn.functional.pad(x.T, (0, blocks * 128 - tokens)).contiguous()
    values, scales = quantize(turned.view(width * blocks, 128))
    # The product is fastest with column-major scales.
    return values.view(width, blocks * 128), scales.view(width, blocks).T.contiguous().T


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
        power_of_two: bool,
    ) -> torch.Tensor:
        # Only the weight's gradient needs `x`, in FP8 and with the tokens innermost.
        saved = _along_tokens(x) if context.needs_input_grad[1] else (None, None)
        context.save_for_backward(weight, scale, *saved)
        context.dtypes = x.dtype, None if bias is None else bias.dtype
        context.block = block
        return _product(x, weight, scale, block, bias, dtype, power_of_two=power_of_two)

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
                of_x = _product(gradient, weight.T, scale.T, (columns, rows), None, x_dtype)
        if context.needs_input_grad[1]:
            of_weight = weight_gradient(*_along_tokens(gradient), x_values, x_scale)
            of_weight = of_weight.to(weight.dtype)
        if context.needs_input_grad[3]:
            of_bias = gradient.sum(0, dtype=torch.float32).to(bias_dtype)
        return of_x, of_weight, None, of_bias, None, None, None


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor."""
    return hasattr(tensor, "device_mesh")


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    block: Any = BLOCK,
    constant: bool = False,
    power_of_two: bool = False,
) -> torch.Tensor:
    if scale is not None and _eager.is_unobserved(x, weight, bias):
        result = _eager.fp8_product(x, weight, scale, bias, block, constant, power_of_two)
        if result is not None:
            return result
    n, k = weight.shape
    # Slicing a torch.Size is slow.
    *batch, width = x.shape or [None]
    if width != k:
        raise ArgumentError(f"the input must have shape [..., {k}], not {list(x.shape)}")
    is_plain = type(x) is torch.Tensor and type(weight) is torch.Tensor
    if not is_plain and (is_distributed(x) or is_distributed(weight)):
        # torch.distributed.tensor is slow to import, and whoever has such a tensor has done that.
        from ._sharding import on_shards

        local = functools.partial(linear, block=block, constant=constant, power_of_two=power_of_two)
        return on_shards(local, x, weight, scale, bias)
    dtype = _eager.result_dtype(x)
    rows = x if len(batch) == 1 else x.flatten(0, -2) if batch else x.unsqueeze(0)
    if rows.stride(1) != 1:
        # The quantiser of a column-major matrix is compiled for its number of rows.
        rows = rows.contiguous()
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        result = _Product.apply(rows, weight, scale, bias, block, dtype, power_of_two)
    else:
        result = _product(rows, weight, scale, block, bias, dtype, constant, power_of_two)
    return result if len(batch) == 1 else result.view(*batch, n)
