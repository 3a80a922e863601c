"""A linear layer with a weight in any format."""

# The annotations of `_layer` are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import math
from collections.abc import Sequence
from typing import Any

from ..._errors import ArgumentError
from ...lang._dtypes import bf16, e4m3, f16
from ...lang._signature import Signature
from ...runtime import Call, bind, device_of, dtype_name, empty
from .._dense._recipe import BLOCK, NO_OFFSET, Recipe
from .._dense.matmul import K, M, N, real
from .._op import NOTHING, Launchable, Op, as_matrix, checked_sms, prepare
from .._options import REAL, dtype_among, switch
from .._weight import Format, Weight, checked_activations
from .linear import Method
from .linear import linear as kernel

_NAMES = ("x", "weight", "scales", "zero_points", "scales", "bias", "out")


@Signature
def _layer(
    weight: e4m3[N, K], x: (bf16 | f16)[M, K], bias: real[N] | None, out: real[M, N]
) -> None:
    """What a call must look like."""


def linear(
    x: Any,
    weight: Weight,
    *,
    activations: str = "bf16",
    bias: Any = None,
    activation: str | None = None,
    power_of_two: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    constant_weights: bool = False,
    num_sms: int | None = None,
) -> Any:
    """`activation(x @ weight.T + bias)` for `x[M, K]` in BF16 or FP16, and a `Weight` of `[N, K]`.

    With a 4-bit weight, a first stage may store the rows with K interleaved. FP8 rows always have
    such a stage, and 16-bit rows get one only if they are few and the weight is large.

    Args:
        activations: "bf16" multiplies `x` as it is, even in FP16. "fp8" first quantises it to E4M3,
            in the same plan, with a scale for each 128 of a row. "fp8" is refused for NVFP4, whose
            blocks are shorter than one FP8 MMA.
        bias: `[N]` in BF16, FP16 or FP32.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        power_of_two: Rounds the scales of FP8 activations up to powers of two.
        out: `[M, N]`. It is allocated, with `out_dtype` or else the dtype of `x`, if left out.
        constant_weights: Promises that no unfinished kernel writes `weight` or `bias`, which may
            then be loaded before the previous kernel ends.
        num_sms: The most SMs to use.
    """
    if not isinstance(weight, Weight):
        raise ArgumentError(f"`weight` must be a gemmc.Weight, not a {type(weight).__name__}")
    if out is None:
        out = _results(as_matrix(x, "[M, K]"), weight, out_dtype)
    call = bind(*(arguments := (x, *weight._tensors, bias, out)))
    options = activations, activation, power_of_two, out_dtype, constant_weights, num_sms
    OP.plan(call, (weight, *arguments), (weight._format, *options)).launch(call, num_sms)
    return out


def _results(x: Any, weight: Weight, out_dtype: Any) -> Any:
    dtype = (
        dtype_name(x.dtype, "x")
        if out_dtype is None
        else dtype_among(out_dtype, REAL, "out_dtype").name
    )
    return empty(x, (x.shape[0], weight.shape[-2]), dtype)


def _choose_method(form: Format, is_fp8: bool, rows: int, weights: int) -> Method:
    """Each method after the first adds stages, which the work that it saves must pay for."""
    if not is_fp8:
        return "interleaved" if rows <= 256 and weights >= 2**26 else "plain"
    # Rebasing saves promotions, whose count grows with the rows.
    if form.name == "mxfp4" and (rows > 64 or (rows > 16 and (rows - 12) * weights >= 10**9)):
        return "widened" if rows >= 512 else "rebased"
    return "interleaved"


def _plan(
    call: Call,
    given: Sequence[Any],
    form: Format,
    activations: Any,
    activation: Any,
    power_of_two: Any,
    out_dtype: Any,
    constant_weights: Any,
    num_sms: Any,
) -> Launchable:
    (x, values, *_, bias, out), (weight, *arguments) = call.arguments, given
    _layer.specialise([weight._stand_in(values), x, bias, out], {})
    device_of(call, _NAMES)
    is_fp8 = checked_activations(activations) == "fp8"
    weight._check_rows("e4m3" if is_fp8 else x.dtype, "activations")
    if out_dtype is not None and dtype_name(out_dtype, "out_dtype") != out.dtype:
        raise ArgumentError(
            f"`out` has dtype {out.dtype}, but `out_dtype` is {dtype_name(out_dtype)}"
        )
    if switch(power_of_two, "power_of_two") and not is_fp8:
        raise ArgumentError("`power_of_two` is for the scales of `activations='fp8'`")
    constants = {
        "FORMAT": form,
        "QUANTIZE": is_fp8,
        "POWER_OF_TWO": bool(power_of_two),
        "METHOD": _choose_method(form, is_fp8, x.shape[0], math.prod(weight.shape)),
        "ACTIVATION": Recipe.checked(BLOCK, NO_OFFSET, activation, False).activation,
        "CONSTANT_WEIGHTS": switch(constant_weights, "constant_weights"),
    }
    num_sms = checked_sms(num_sms)
    return NOTHING if 0 in out.shape else prepare(kernel, call, arguments, constants, num_sms)


OP = Op(linear, _plan, _results)
