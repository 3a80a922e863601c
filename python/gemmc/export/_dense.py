"""Exports the kernels that `scaled_mm` uses for every M."""

from __future__ import annotations

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .. import runtime
from .._errors import ArgumentError
from ..jit import _target, _timeline
from ..jit._export import write_set
from ..jit._header import checked_name
from ..lang._dtypes import bf16, e4m3, f32
from ..lang._layouts import MAX_ALIGNMENT
from ..lang._schedule import count_in
from ..lang._signature import stand_in
from ..lang._sizes import cdiv
from ..ops._dense import _choosing
from ..ops._options import FP8, REAL, SCALE, dtype_among

# Where the choice of tiles is looked up. Any M takes that of the next of these.
_ROWS = (*range(1, 64), *range(64, 1024, 16), *range(1024, 16385, 128))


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
    bias = runtime.bind(None).arguments[0]
    if bias_dtype is not None:
        bias = stand_in(dtype_among(bias_dtype, REAL, "bias_dtype")[n], "bias")

    def arguments(m: int) -> list[runtime.Argument]:
        # A whole number of TMA's units, so that each layout is the same for every M.
        m = cdiv(m, MAX_ALIGNMENT) * MAX_ALIGNMENT
        a_scale = scale[m, depth] if row_major_scales else scale[depth, m].T
        inputs = operand[m, k], a_scale, operand[n, k], scale[cdiv(n, 128), depth]
        return [*(stand_in(tensor, "") for tensor in inputs), bias, stand_in(result[m, n], "")]

    problem = _choosing._Problem(
        arguments(1), _target.OFFLINE, constant_weights, num_sms, batch_invariant
    )

    def variant(m: int) -> tuple[Any, ...]:
        return tuple(_choosing._forms(arguments(m))), next(iter(problem.rank(m)))

    variants = {m: variant(m) for m in _ROWS}
    examples = {key: m for m, key in variants.items()}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        built = pool.map(lambda key: problem.build(key[0], problem.rank(examples[key])), examples)
        code = dict(zip(examples, map(runtime.bundle_of, built), strict=True))
    bundles = list(dict.fromkeys(code.values()))
    runs = itertools.groupby(_ROWS, lambda m: bundles.index(code[variants[m]]))
    ends, table = zip(*((max(rows), index) for index, rows in runs), strict=True)
    return write_set(folder, name, bundles, {"a.0": ends[:-1]}, table, {"a.0": 1})
