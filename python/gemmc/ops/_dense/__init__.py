"""The dense block-scaled product."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..._errors import ArgumentError
from ...lang._dtypes import bf16
from ...runtime import Argument, Call, bind, empty, view_of
from .._op import NOTHING, Launchable, Op, check, checked_sms, prepare
from .._options import FP8, OUT_DTYPES, dtype_among, quantized_pair, switch
from .._quantize import empty_quantized
from . import mxfp8
from ._recipe import BLOCK, NO_OFFSET, Recipe
from .matmul import matmul


def scaled_mm(
    a: Any,
    a_scale: Any,
    b: Any,
    b_scale: Any,
    *,
    block: Sequence[int | None] = BLOCK,
    scale_offset: Sequence[int] = NO_OFFSET,
    bias: Any = None,
    activation: str | None = None,
    accumulate: bool = False,
    fast_accum: bool = False,
    out: Any = None,
    out_dtype: Any = bf16,
    constant_weights: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`activation(a @ b.T + bias)` for `a[M, K]` and `b[N, K]`, each with block scales.

    Each block of K is summed on the tensor cores, then scaled and added in FP32. FP8 sums move to
    FP32 at least every 128 elements of K, whatever the block. `bias`, `activation` and `accumulate`
    then apply in that order, in FP32, and the result is rounded once.

    For a batch, give every tensor but `bias` one more dimension in front. Every size may be ragged
    or 0, and every tensor may have any strides. TMA carries `a`, `b` and `out` when their rows are
    contiguous and 16-byte aligned, and `a_scale` when its columns are. Other layouts go by slower
    transfers, with a warning for `a` and `b`.

    From 512 rows, MXFP8 is multiplied in BF16, with `2 * M * K` bytes of scratch memory. That is
    exact unless a block with values has a scale outside 2^-117 to 2^112. Each call checks this on
    the GPU, and if the check fails multiplies in FP8, which is slower. A call with a batch, a
    `scale_offset`, an FP8 result or `batch_invariant` always multiplies in FP8.

    Args:
        a: `[M, K]` in E4M3, E5M2, BF16 or FP16.
        a_scale: `[M, ceil(K / k)]` in FP32, BF16 or E8M0. If k is None, `[M, 1]` or `[1, 1]`.
            Operands of 16 bits may have None for scales.
        b: `[N, K]`, in either FP8 dtype if `a` is FP8, and else in the dtype of `a`.
        b_scale: `[ceil(N / n), ceil(K / k)]` in FP32, BF16 or E8M0.
        block: `(n, k)`, the part of `b` that shares a scale: n is 1, 32, 64 or 128, and k is 32, 64
            or 128. None is a whole dimension, as in `(1, None)` and `(None, None)`.
        scale_offset: Where `b[0, 0]` lies in its block, for a shard that starts inside one. Along K
            it is a multiple of 32 bytes. It does not apply to `a`, whose blocks start at its own
            first column.
        bias: `[N]` in BF16, FP16 or FP32, added to each row.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        accumulate: Adds the result to `out`, which must be given and cannot be FP8. In FP32,
            subnormal values may become zero.
        fast_accum: Lets the tensor cores keep the whole sum, as cuBLAS's option of that name does.
            In FP8 that is faster, and its error grows with K. The scales must not change along K.
        out: `[M, N]` in BF16, FP16, FP32 or FP8. It is allocated, with `out_dtype`, if left out. An
            FP8 result is quantised as `quantize` does by default, and is a tuple of the values and
            their FP32 scales, `[M, ceil(N / 128)]`.
        constant_weights: Promises that no unfinished kernel writes `b`, `b_scale` or `bias`, which
            may then be loaded before the previous kernel ends.
        num_sms: The most SMs to use.
        batch_invariant: Makes the bits of each row independent of M.
    """
    if out is None:
        if accumulate is not False and switch(accumulate, "accumulate"):
            raise ArgumentError("`accumulate` needs an `out` to add to")
        try:
            out = product_results(a, b, out_dtype)
        except (AttributeError, IndexError, TypeError, ValueError):
            dtype_among(out_dtype, OUT_DTYPES, "out_dtype")
            _check_ranks(bind(a, a_scale, b, b_scale, bias, None, None))
            out = product_results(view_of(a), view_of(b), out_dtype)
    if type(out) is tuple:
        arguments = a, a_scale, b, b_scale, bias, *quantized_pair(out)
    else:
        arguments = a, a_scale, b, b_scale, bias, out, None
    call = bind(*arguments)
    options = (
        block,
        scale_offset,
        activation,
        accumulate,
        fast_accum,
        out_dtype,
        constant_weights,
        batch_invariant,
        num_sms,
    )
    OP.plan(call, arguments, options).launch(call, num_sms)
    return out


def product_results(a: Any, b: Any, out_dtype: Any) -> Any:
    """For `a[..., M, K]` and `b[..., N, K]`."""
    sizes, name = a.shape, "bf16" if out_dtype is bf16 else _out_dtype_name(out_dtype)
    # Slicing a torch.Size is slow.
    shape = (sizes[0], b.shape[-2]) if len(sizes) == 2 else (sizes[0], sizes[1], b.shape[-2])
    return empty_quantized(a, shape, 1, 128, name, "f32") if name in FP8 else empty(a, shape, name)


@functools.lru_cache(maxsize=64)
def _out_dtype_name(dtype: Any) -> str:
    return dtype_among(dtype, OUT_DTYPES, "out_dtype").name


def check_out_dtype(out: Argument, out_dtype: Any) -> None:
    """`bf16` itself is the default, and agrees with any `out`."""
    asked = dtype_among(out_dtype, OUT_DTYPES, "out_dtype").name
    if out.kind != "none" and out_dtype is not bf16 and asked != out.dtype:
        raise ArgumentError(f"`out` has dtype {out.dtype}, but `out_dtype` is {asked}")


def _check_ranks(call: Call) -> None:
    """Explains why the result has no shape, unless that is only for want of `.shape`."""
    a, _, b, *_ = call.arguments
    if len(a.shape) != len(b.shape) or len(a.shape) not in (2, 3):
        check(matmul(False)._signature, call)


def _plan(
    call: Call,
    arguments: Sequence[Any],
    block: Any,
    scale_offset: Any,
    activation: Any,
    accumulate: Any,
    fast_accum: Any,
    out_dtype: Any,
    constant_weights: Any,
    batch_invariant: Any,
    num_sms: Any,
) -> Launchable:
    recipe = Recipe.checked(block, scale_offset, activation, accumulate, fast_accum)
    a, _, b, _, _, out, _ = call.arguments
    kernel = matmul(len(a.shape) == len(b.shape) == 3)
    check(kernel._signature, call)
    check_out_dtype(out, out_dtype)
    constants = recipe.constants(call.arguments)
    constants["CONSTANT_WEIGHTS"] = switch(constant_weights, "constant_weights")
    constants["batch_invariant"] = switch(batch_invariant, "batch_invariant")
    num_sms = checked_sms(num_sms)
    if 0 in out.shape:
        return NOTHING
    widening = mxfp8.constants_for(call.arguments, constants)
    if widening is not None and a.shape[0] >= mxfp8.LEAST_ROWS:
        kernel, constants = mxfp8.widened, widening
    return prepare(kernel, call, arguments, constants, num_sms)


OP = Op(scaled_mm, _plan, product_results)
