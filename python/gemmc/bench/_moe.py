"""A whole expert layer, from BF16 tokens to BF16 tokens, with eight random experts a token."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..jit.autotune._timing import Call, plan_rotation
from ._work import BenchError, Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

DIMENSIONS = ("T", "E", "H", "F")
TOP = 8
# DeepSeek-V3 split over eight GPUs by expert and by tensor, and Qwen3 30B-A3B.
_LAYERS = ((32, 7168, 2048), (256, 7168, 256), (128, 2048, 768))
SUITES: dict[str, list[Shape]] = {
    "baseline": [(tokens, *layer) for layer in _LAYERS for tokens in (1, 16, 128, 1024, 4096)]
}

_CONTENDERS = ("gemmc", "deepgemm", "triton")

# Whatever rounds before the requantisation tips some values to the next step of E4M3.
TOLERANCE = 1e-2
BF16_GATE_TOLERANCE = 4e-2


class Layer(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    w13: Tensor
    w13_scale: Tensor
    w2: Tensor
    w2_scale: Tensor
    out: Tensor


def rows(shape: Shape) -> int:
    return shape[0]


def _variants(name: str, shape: Shape) -> Mapping[str, Callable[[Layer], object]]:
    if name == "gemmc":
        moe = importlib.import_module("gemmc.ops").moe
        return {"default": lambda layer: moe(*layer[:-1], out=layer.out)}
    return dict(importlib.import_module(f"._{name}_moe", __package__).variants(shape))


def layers(pool: Pool, shape: Shape, count: int) -> list[Layer]:
    """Sets that differ in their tokens and routes. Up to two copies of the weights serve them."""
    import torch

    tokens, experts, h, f = shape
    if experts < TOP or h % 128 or f % 128:
        raise BenchError(f"the peers need at least {TOP} experts, and H and F multiples of 128")
    random = torch.Generator("cuda").manual_seed(tokens)
    values, scales = pool.weights(2, experts * 3 * f, h), pool.weight_scales(2, experts * 3 * f, h)
    sets = []
    for index, out in enumerate(pool.outputs(count, tokens, h)):
        logits = torch.randn(tokens, experts, generator=random, device="cuda").topk(TOP)
        w13, w2 = values[index % 2].split(experts * 2 * f)
        w13_scale, w2_scale = scales[index % 2].split(experts * 2 * f // 128)
        # Gates of about unit variance, as in a model.
        x = torch.randn(tokens, h, generator=random, device="cuda") * h**-0.5
        layer = Layer(
            x.bfloat16(),
            logits.indices.int(),
            logits.values.softmax(1),
            w13.view(experts, 2 * f, h),
            w13_scale.view(experts, 2 * f // 128, h // 128),
            w2.view(experts, h, f),
            w2_scale.view(experts, h // 128, f // 128),
            out,
        )
        sets.append(layer)
    return sets


def requantised(values: Tensor, block: int | None = 128) -> Tensor:
    """In FP64, after a trip through E4M3 with a scale for each `block` of a row, or for the row."""
    import torch

    blocks = values.float().unflatten(1, (-1, block or values.shape[1]))
    # Dividing by a number would multiply by its rounded reciprocal.
    scales = blocks.abs().amax(2, keepdim=True) / blocks.new_full((), 448)
    return ((blocks * (1 / scales)).to(torch.float8_e4m3fn).double() * scales).flatten(1)


def reference(
    layer: Layer, matrices: Callable[[int], Sequence[Tensor]] | None = None, block: int | None = 128
) -> Tensor:
    """The layer in FP64, but for the two quantisations that every contender makes.

    `matrices` gives an expert's two weights, if they are not the layer's own.
    """
    from ._data import dequantised

    def own(expert: int) -> Sequence[Tensor]:
        both = (layer.w13, layer.w13_scale), (layer.w2, layer.w2_scale)
        return [dequantised(values[expert], scales[expert], 128) for values, scales in both]

    x = requantised(layer.x, block)
    total = x.new_zeros(x.shape)
    for expert in layer.ids.unique().tolist():
        tokens, choices = (layer.ids == expert).nonzero().T
        w13, w2 = (matrices or own)(expert)
        gate, up = (x[tokens] @ w13.T).chunk(2, 1)
        result = requantised(gate * gate.sigmoid() * up, block) @ w2.T
        total[tokens] += result * layer.weights[tokens, choices, None]
    return total


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    tokens, experts, h, f = shape
    pairs = tokens * TOP
    rotation = plan_rotation(
        min(experts, pairs) * 3 * f * h + 4 * tokens * h, rows=pairs, products=pairs * 3 * f * h
    )
    sets = layers(pool, shape, rotation.sets)
    expected = functools.cache(lambda: reference(sets[0]))

    def rotating(run: Callable[[Layer], object]) -> Call:
        return lambda index: run(sets[index % len(sets)])

    contenders = {}
    for name in filter(names.__contains__, _CONTENDERS):
        variants = {key: rotating(run) for key, run in _variants(name, shape).items()}
        tolerance = TOLERANCE if name == "gemmc" else BF16_GATE_TOLERANCE
        contenders[name] = Contender(variants, expected, tolerance)
    return Workload(contenders, sets[0].out, rotation)
