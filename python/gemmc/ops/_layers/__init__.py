"""The steps between a model's products, as kernels that start before the previous one ends."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from ..._errors import ArgumentError
from ...lang._dtypes import bf16
from ...runtime import Call, bind, dtype_name, empty
from .._op import NOTHING, Launchable, Op, as_matrix, check, checked_sms, prepare
from .._options import REAL, dtype_among, switch
from .._quantize import empty_quantized
from . import layers

# A row must fit in one SM's registers.
MAX_WIDTH = 16384
# A fused SwiGLU ties each item to 128 columns of both halves, which leaves SMs idle with fewer
# hidden values than this. With more, writing them out and reading them back costs more.
_LEAST_FUSED = 1 << 20


def add_norm_quantize(
    x: Any,
    residual: Any,
    weight: Any,
    *,
    eps: float = 1e-6,
    power_of_two: bool = False,
    out: tuple[Any, Any, Any] | None = None,
    num_sms: int | None = None,
) -> tuple[Any, Any, Any]:
    """The RMSNorm of `x + residual` as FP8 values and their scales, and then that sum.

    Returns `(values, scales, total)`. `total` is `x + residual`, rounded to the dtype of `x`. The
    values and scales are what `quantize` gives for `total / sqrt(mean(total**2) + eps) * weight`,
    which is computed in FP32.

    Args:
        x: `[T, H]`. H is at most 16384, and is compiled in.
        residual: `[T, H]`, or None, which makes `total` a copy of `x`.
        weight: `[H]`, which multiplies the normalised rows.
        power_of_two: Rounds each scale up to a power of two.
        out: The values, the scales and the sum, which may be `residual` itself. They are allocated
            if left out.
        num_sms: The most SMs to use.
    """
    if out is None:
        out = _normalised(as_matrix(x))
    if not isinstance(out, tuple) or len(out) != 3 or any(part is None for part in out):
        raise ArgumentError("`out` must be a tuple of the values, the scales and the sum")
    if not isinstance(eps, numbers.Real) or not 0 <= float(eps) < 3e38:
        raise ArgumentError(f"`eps` must be a finite number that is not negative, not {eps!r}")
    in_place = out[2] is residual
    call = bind(*(arguments := (x, None if in_place else residual, weight, *out, eps)))
    NORM.plan(call, arguments, (in_place, power_of_two, num_sms)).launch(call, num_sms)
    return out


def _normalised(x: Any) -> tuple[Any, Any, Any]:
    values, scales = empty_quantized(x, x.shape, 1, 128, "e4m3", "f32")
    return values, scales, empty(x, x.shape, dtype_name(x.dtype, "x"))


def _plan_norm(
    call: Call, arguments: Sequence[Any], in_place: bool, power_of_two: Any, num_sms: Any
) -> Launchable:
    constants = {"IN_PLACE": in_place, "POWER_OF_TWO": switch(power_of_two, "power_of_two")}
    check(layers.add_norm_quantize._signature, call)
    shape, num_sms = call.arguments[0].shape, checked_sms(num_sms)
    if shape[1] > MAX_WIDTH:
        raise ArgumentError(f"`x` may have up to {MAX_WIDTH} columns, not {shape[1]}")
    if 0 in shape:
        return NOTHING
    return prepare(layers.add_norm_quantize, call, arguments, constants, num_sms)


def gated_mlp(
    x: Any,
    x_scale: Any,
    w13: Any,
    w13_scale: Any,
    w2: Any,
    w2_scale: Any,
    *,
    power_of_two: bool = False,
    constant_weights: bool = False,
    out: Any = None,
    out_dtype: Any = bf16,
    num_sms: int | None = None,
) -> Any:
    """`(silu(x @ gate.T) * (x @ up.T)) @ w2.T` in FP8, where `w13` is `gate` above `up`.

    One call makes two or three launches. The hidden values are quantised to E4M3 as `quantize`
    would.

    Args:
        x: `[T, H]` in FP8.
        x_scale: `[T, ceil(H / 128)]`.
        w13: `[2 F, H]` in FP8.
        w13_scale: `[ceil(2 F / 128), ceil(H / 128)]`.
        w2: `[H, F]` in FP8.
        w2_scale: `[ceil(H / 128), ceil(F / 128)]`.
        power_of_two: Rounds the scales of the hidden values up to powers of two.
        constant_weights: Promises that no unfinished kernel writes the weights or their scales.
        out: `[T, H]`. It is allocated, with `out_dtype`, if left out.
        num_sms: The most SMs to use.
    """
    if out is None:
        out = _projected(as_matrix(x), out_dtype)
    call = bind(*(arguments := (x, x_scale, w2, w2_scale, w13, w13_scale, out)))
    MLP.plan(call, arguments, (power_of_two, constant_weights, num_sms)).launch(call, num_sms)
    return out


def _projected(x: Any, out_dtype: Any) -> Any:
    return empty(x, x.shape, dtype_among(out_dtype, REAL, "out_dtype").name)


def _plan_mlp(
    call: Call, arguments: Sequence[Any], power_of_two: Any, constant_weights: Any, num_sms: Any
) -> Launchable:
    constants = {
        "POWER_OF_TWO": switch(power_of_two, "power_of_two"),
        "CONSTANT_WEIGHTS": switch(constant_weights, "constant_weights"),
    }
    check(layers.gated_mlp._signature, call)
    num_sms = checked_sms(num_sms)
    if 0 in (shape := call.arguments[2].shape):
        raise ArgumentError(f"`w2` is empty: it has shape {list(shape)}")
    if 0 in call.arguments[0].shape:
        return NOTHING
    constants["FUSED"] = call.arguments[0].shape[0] * shape[1] >= _LEAST_FUSED
    return prepare(layers.gated_mlp, call, arguments, constants, num_sms)


NORM = Op(add_norm_quantize, _plan_norm, _normalised)
MLP = Op(gated_mlp, _plan_mlp, _projected)
