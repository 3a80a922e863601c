"""Humming's products with 4-bit weights, which it first repacks. It picks its own tiles."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from ..jit.autotune._timing import Call
from ..ops import quantize
from ..ops._weight import Weight
from ._data import BLOCK, cdiv, round_up
from ._moe import TOP, Layer
from ._triton_moe import _combine

_SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b",
}


def _repacked(weight: Weight, rows: dict[str, Any]) -> HummingLayer:
    *stack, n, k = weight.shape
    scales, form = weight.scales, {"dtype": "uint4", "group_size": weight.block[1]}
    if weight.format == "mxfp4":
        scales = scales.view(torch.float8_e8m0fnu)
        form |= {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"}
    experts = stack[0] if stack else None
    with torch.device("cuda"):
        layer = HummingLayer(n, k, form, rows, num_experts=experts, torch_dtype=torch.bfloat16)
    layer.load_from_tensors({"weight": weight.values.view(torch.int32), "weight_scale": scales})
    layer.transform()
    return layer


def _tuned(layer: HummingLayer, rows: int, **method: Any) -> dict[str, str]:
    """Left to itself, Humming would compile its choices for every count of rows."""
    tuning = get_heuristics_config(layer.humming_config, rows, **method)
    return {"compute_config": json.dumps(method), "tuning_config": json.dumps(tuning)}


def linear(
    xs: Sequence[torch.Tensor],
    weights: Sequence[Weight],
    outs: Sequence[torch.Tensor],
    is_fp8: bool,
) -> dict[str, Call]:
    """With FP8 it gets gemmc's quantiser, and its scales in either order."""
    m, k = xs[0].shape
    rows = {"dtype": "float8e4m3", "group_size": BLOCK} if is_fp8 else {}
    layers = [_repacked(weight, dict(rows)) for weight in weights]
    values = xs[0].new_empty(m, k, dtype=torch.float8_e4m3fn)

    def variant(by_columns: bool) -> Call:
        tuned = _tuned(layers[0], m, gemm_type="dense", use_m_major_input_scale=by_columns)
        shape = (k // BLOCK, round_up(m, 4)) if by_columns else (m, k // BLOCK)
        scales = xs[0].new_zeros(shape, dtype=torch.float32) if is_fp8 else None

        def run(index: int) -> None:
            own = index % len(xs)
            x = xs[own]
            if scales is not None:
                x, _ = quantize(x, out=(values, scales.T[:m] if by_columns else scales))
            layers[own](x, outs[own], scales, **tuned)

        return run

    return {"default": variant(False)} | ({"scales by columns": variant(True)} if is_fp8 else {})


def _sort_program(
    ids: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    total: tl.tensor,
    pairs: tl.constexpr,
    SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Lists one expert's pairs, padded with `pairs` to whole tiles, and marks those tiles."""
    expert, everyone = tl.program_id(0), tl.arange(0, EXPERTS)
    counts = tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, pairs, SIZE):
        pair = first + tl.arange(0, SIZE)
        counts += tl.histogram(tl.load(ids + pair, pair < pairs, 0), EXPERTS, pair < pairs)
    tiles = tl.cdiv(counts, ROWS)
    start = tl.sum(tl.where(everyone < expert, tiles, 0))
    stop = tl.sum(tl.where(everyone <= expert, tiles, 0))
    place = start * ROWS
    for first in range(0, pairs, SIZE):
        pair = first + tl.arange(0, SIZE)
        is_own = tl.load(ids + pair, pair < pairs, -1) == expert
        tl.store(order + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        place += tl.sum(is_own.to(tl.int32))
    spare = place + tl.arange(0, 256)
    tl.store(order + spare, pairs, spare < stop * ROWS)
    for tile in range(start, stop):
        tl.store(owners + tile, expert)
    if expert == 0:
        tl.store(total, tl.sum(tiles) * ROWS)


_sort = triton.jit(_sort_program)


def _sorted(ids: torch.Tensor, experts: int, rows: int) -> dict[str, torch.Tensor]:
    pairs = ids.numel()
    tiles = min(pairs, pairs // rows + experts)
    order, owners, total = (ids.new_empty(size) for size in (tiles * rows, tiles, 1))
    size = min(max(triton.next_power_of_2(pairs), 128), 4096)
    sizes = pairs, size, triton.next_power_of_2(experts), rows
    _sort[(experts,)](ids, order, owners, total, *sizes, num_warps=max(size // 256, 4))
    return {"sorted_ids": order, "expert_ids": owners, "num_tokens_padded": total}


def experts(layers: Sequence[Layer], stacks: Sequence[Sequence[Weight]]) -> dict[str, Call]:
    """Its products gather and scatter their rows. Sorting and summing the pairs are in Triton."""
    repacked = [[_repacked(weight, {"dtype": "float8e4m3"}) for weight in two] for two in stacks]
    (tokens, h), count = layers[0].x.shape, stacks[0][0].shape[0]
    tuned = [_tuned(each, tokens * TOP, gemm_type="indexed") for each in repacked[0]]
    heights = [json.loads(each["tuning_config"])["block_shape"][0] for each in tuned]

    def run(index: int) -> None:
        own = index % len(layers)
        layer = layers[own]
        sort: Callable[[int], Any] = functools.cache(functools.partial(_sorted, layer.ids, count))
        x = layer.x
        for step, product in enumerate(repacked[own % 2]):
            activation = _SWIGLU if step else {}
            x, _, scales = may_process_input(product.humming_config, x, **activation)
            routes = sort(heights[step]) | {"top_k": 1 if step else TOP}
            x = product(x, input_scale=scales, **routes, **tuned[step])
        _combine[cdiv(h, 1024), tokens](x, layer.weights, layer.out, h, TOP)

    return {"default": run}
