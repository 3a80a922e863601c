"""Builds a weight shape's kernels ahead of time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...lang._dtypes import Annotation, bf16, e4m3, f32
from ...lang._schedule import count_in
from ...lang._signature import stand_in
from ...lang._sizes import cdiv
from ...runtime import Argument, bind
from .._options import FP8, OUT_DTYPES, REAL, SCALE, dtype_among, switch
from . import mxfp8
from ._recipe import BLOCK, NO_OFFSET, Recipe
from .matmul import matmul

_NO_ARGUMENT = bind(None).arguments[0]


def precompile(
    n: int,
    k: int,
    *,
    dtype: Any = e4m3,
    scale_dtype: Any = f32,
    block: Sequence[int | None] = BLOCK,
    scale_offset: Sequence[int] = NO_OFFSET,
    bias_dtype: Any = None,
    activation: str | None = None,
    accumulate: bool = False,
    fast_accum: bool = False,
    out_dtype: Any = bf16,
    constant_weights: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
    device: int | None = None,
) -> None:
    """Builds, in parallel, every kernel that `scaled_mm` can need for weights of `[n, k]`.

    After it, no `scaled_mm` with the same options compiles, at any M, if `a_scale` is row-major or
    column-major and the other tensors are contiguous. It does not cover batches of products, or one
    scale for all of `a`.

    Args:
        scale_dtype: None means no scales.
        device: The index of the GPU that loads the kernels, by default the current one. With no
            GPU, it fills the disk cache for an H100, or for the enclosing `gemmc.Target`.
    """
    n, k = count_in("n", n, 1, 2**31 - 1), count_in("k", k, 0, 2**31 - 1)
    recipe = Recipe.checked(block, scale_offset, activation, accumulate, fast_accum)
    operand = dtype_among(dtype, (*FP8, "bf16", "f16"), "dtype")
    has_scales = scale_dtype is not None or operand.name in FP8
    scale = dtype_among(scale_dtype, SCALE, "scale_dtype") if has_scales else f32
    result = dtype_among(out_dtype, OUT_DTYPES, "out_dtype")
    bias = None if bias_dtype is None else dtype_among(bias_dtype, REAL, "bias_dtype")[n]
    (_, depth), weight_blocks = recipe.scale_shapes(1, n, k)

    def arguments(m: int, a_scale: Annotation) -> list[Argument]:
        scales = (a_scale, scale[weight_blocks]) if has_scales else (None, None)
        tensors = operand[m, k], scales[0], operand[n, k], scales[1], bias, result[m, n], None
        described = [_NO_ARGUMENT if t is None else stand_in(t, "") for t in tensors]
        if result.name in FP8:
            # As `scaled_mm` allocates them.
            described[5] = described[5]._replace(strides=(cdiv(n, 16) * 16, 1))
            described[6] = stand_in(f32[m, cdiv(n, 128)], "")._replace(strides=(1, cdiv(m, 4) * 4))
        return described

    # A column-major layout is as aligned as M is.
    calls = [arguments(m, scale[depth, m].T) for m in (128, 129, 130)]
    calls += [arguments(m, scale[m, depth]) for m in (128, 1)]
    keywords = recipe.constants(calls[0]) | {
        "CONSTANT_WEIGHTS": switch(constant_weights, "constant_weights"),
        "batch_invariant": switch(batch_invariant, "batch_invariant"),
        "num_sms": num_sms,
    }
    matmul(False)._precompile(calls, None, device, keywords)
    if (widening := mxfp8.constants_for(calls[0], keywords)) is not None:
        mxfp8.widened._precompile(calls, None, device, widening | {"num_sms": num_sms})
