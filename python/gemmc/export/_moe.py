"""Exports the kernels that `moe` uses for every count of tokens up to a limit."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from ..jit import _timeline
from ..jit._export import write_table
from ..jit._header import checked_name
from ..lang._dtypes import bf16, e4m3, f32, i32
from ..lang._schedule import count_in
from ..lang._signature import stand_in
from ..lang._sizes import cdiv
from ..ops import _moe
from ..ops._moe.layer import moe as kernel
from ..ops._options import REAL, dtype_among
from ..runtime import bind


def moe(
    experts: int,
    h: int,
    f: int,
    top: int,
    folder: str | os.PathLike[str],
    *,
    max_tokens: int,
    name: str | None = None,
    dtype: Any = bf16,
    all_experts: int | None = None,
    biases: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    power_of_two: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
) -> Path:
    """Writes what `gemmc.ops.moe` runs for `experts` of `h` x `f`, and `top` choices a token.

    The kernels are for an H100, or the enclosing Target. Tensors must be row-major and 16-byte
    aligned. Weights are E4M3, scales and `topk_weights` FP32, and ids int32. Returns the header's
    path.

    Args:
        max_tokens: The most tokens that the kernels are chosen for.
        dtype: Of `x`, `out` and the biases.
        all_experts: The length of `expert_map`, if the layer takes one.
        biases: Whether it takes `w2_bias` and `w13_bias`.
    """
    counts = {"experts": experts, "h": h, "f": f, "top": top, "max_tokens": max_tokens}
    experts, h, f, top, max_tokens = (count_in(n, v, 1, 2**30) for n, v in counts.items())
    name = checked_name(f"moe_{experts}x{h}x{f}" if name is None else name)
    if _timeline.current.get() is not None:
        raise ArgumentError("kernels cannot be exported inside `gemmc.timeline`")
    real = dtype_among(dtype, REAL, "dtype")
    weights = [
        *(e4m3[experts, h, f], f32[experts, cdiv(h, 128), cdiv(f, 128)]),
        *(e4m3[experts, 2 * f, h], f32[experts, cdiv(2 * f, 128), cdiv(h, 128)]),
        *((real[experts, h], real[experts, 2 * f]) if biases else (None, None)),
        None if all_experts is None else i32[count_in("all_experts", all_experts, 1, 2**30)],
    ]

    def layer(tokens: int) -> _moe.Layer:
        tensors = real[tokens, h], i32[tokens, top], f32[tokens, top], *weights, real[tokens, h]
        absent = bind(None).arguments[0]
        return _moe.Layer(*(absent if each is None else stand_in(each, "") for each in tensors))

    options = None, alpha, beta, limit, power_of_two, num_sms, batch_invariant
    common = _moe.checked_options(layer(max_tokens), *options)
    # Each range of tokens has one plan. `ends` has the last count of each range.
    ends, requests = [0], []
    while ends[-1] < max_tokens:
        tokens = ends[-1] + 1
        keywords = _moe.with_method(layer(tokens), common)
        changes = {max_tokens, _moe.most_tokens_alone(layer(tokens), common)}
        changes |= {most // top for most in _moe.FEW_PAIRS}
        if "BM" in keywords:
            changes |= _changes(layer(tokens), _moe.for_choosing_height(common), of_constants=True)
        changes |= _changes(layer(tokens), keywords, of_constants=False)
        ends.append(min(end for end in changes if end >= tokens))
        requests.append(kernel._describe(layer(tokens), None, keywords))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        bundles = list(pool.map(lambda each: kernel._chain(each).build(each.point)[1], requests))
    return write_table(folder, name, bundles, {"x.0": ends[1:-1]}, range(len(bundles)), {"x.0": 1})


def _changes(layer: _moe.Layer, keywords: dict[str, Any], *, of_constants: bool) -> set[int]:
    """The counts of tokens after which the compiler would choose otherwise."""
    keywords = dict(keywords)
    request = kernel._describe(layer, keywords.pop("schedule", None), keywords)
    limits = kernel._chain(request).limits_at(request.point, of_constants=of_constants)
    return limits.get("x.0", set())
