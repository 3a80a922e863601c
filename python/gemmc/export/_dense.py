"""Exports the kernels that `scaled_mm` uses for every M."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from ..jit import _timeline
from ..jit._export import kernel
from ..jit._header import checked_name
from ..lang._dtypes import bf16, e4m3, f32
from ..lang._layouts import MAX_ALIGNMENT
from ..lang._schedule import count_in
from ..lang._sizes import cdiv
from ..ops._dense.matmul import matmul
from ..ops._options import FP8, REAL, SCALE, dtype_among, switch


def scaled_mm(
    n: int,
    k: int,
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    dtype: Any = e4m3,
    scale_dtype: Any = f32,
    bias_dtype: Any = None,
    out_dtype: Any = bf16,
    row_major_scales: bool = False,
    constant_weights: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
) -> Path:
    """Writes the kernels that `gemmc.ops.scaled_mm` uses for weights of `[n, k]` and every M.

    They are for an H100, or the enclosing Target. At every M, tensors must be row-major and 16-byte
    aligned, but `a_scale` has such columns unless `row_major_scales`. Returns the header's path.
    """
    n, k = count_in("n", n, 1, 2**31 - 1), count_in("k", k, 1, 2**31 - 1)
    name = checked_name(f"scaled_mm_{n}x{k}" if name is None else name)
    if _timeline.current.get() is not None:
        raise ArgumentError("kernels cannot be exported inside `gemmc.timeline`")
    operand, scale = (
        dtype_among(dtype, FP8, "dtype"),
        dtype_among(scale_dtype, SCALE, "scale_dtype"),
    )
    result, depth = dtype_among(out_dtype, REAL, "out_dtype"), cdiv(k, 128)
    bias = None if bias_dtype is None else dtype_among(bias_dtype, REAL, "bias_dtype")[n]

    # A whole number of TMA's units, so that each layout is the same for every M.
    m = MAX_ALIGNMENT
    a_scale = scale[m, depth] if row_major_scales else scale[depth, m].T
    tensors = operand[m, k], a_scale, operand[n, k], scale[cdiv(n, 128), depth], bias, result[m, n]
    keywords: dict[str, Any] = {
        "CONSTANT_WEIGHTS": switch(constant_weights, "constant_weights"),
        "batch_invariant": switch(batch_invariant, "batch_invariant"),
        "num_sms": num_sms,
    }
    return kernel(matmul(False).compile(*tensors, **keywords), folder, name=name)
