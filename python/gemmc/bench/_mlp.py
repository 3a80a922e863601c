"""An MLP block in FP8: a residual sum and RMSNorm, the gate and up projections, SwiGLU, down.

gemmc's is the one function of examples/mlp_block.py, as it stands there, so this needs a checkout.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..jit.autotune._timing import Call, plan_rotation
from ._attention import _example
from ._moe import Layer, reference
from ._work import BenchError, Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

DIMENSIONS = ("M", "H", "F")
_LAYERS = ((4096, 12288), (5120, 6400), (7168, 2304), (7168, 256), (2048, 768))
SUITES: dict[str, list[Shape]] = {
    "baseline": [(m, *layer) for layer in _LAYERS for m in (1, 16, 64, 256)]
}

EPS = 1e-6
# Whatever rounds before a quantisation tips some values to the next step of E4M3.
_TOLERANCE = 4e-2


class Block(NamedTuple):
    x: Tensor
    residual: Tensor
    gain: Tensor
    w13: Tensor
    w13_scale: Tensor
    w2: Tensor
    w2_scale: Tensor
    out: Tensor


def rows(shape: Shape) -> int:
    return shape[0]


def _reference(block: Block) -> Tensor:
    """That of an expert layer with one expert."""
    import torch

    total = (block.x + block.residual).float()
    normed = total * (total.square().mean(1, keepdim=True) + EPS).rsqrt() * block.gain
    ones = total.new_ones(len(total), 1)
    weights = (tensor[None] for tensor in block[3:7])
    return reference(Layer._make((normed, torch.zeros_like(ones).int(), ones, *weights, block.out)))


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    m, h, f = shape
    if h % 128 or f % 128:
        raise BenchError("the peer needs H and F to be multiples of 128")
    rotation = plan_rotation(3 * f * h + 8 * m * h, rows=m, products=3 * m * f * h)
    count, sets = rotation.sets, []
    for x, residual, values, scales, out in zip(
        *(pool.normal(count, m, h, name) for name in ("x", "residual")),
        pool.weights(count, 3 * f, h),
        pool.weight_scales(count, 3 * f, h),
        pool.outputs(count, m, h),
        strict=True,
    ):
        (w13, w2), (w13_scale, w2_scale) = values.split(2 * f), scales.split(2 * f // 128)
        # Gates of about unit variance, as in a model.
        gain, down = x.new_full((h,), h**-0.5), (w2.view(h, f), w2_scale.view(h // 128, f // 128))
        sets.append(Block(x, residual, gain, w13, w13_scale, *down, out))
    answer, kernel = functools.cache(lambda: _reference(sets[0])), _example("mlp_block")
    # The example updates the residual in place, so each call has its own.
    residuals = [sets[index % count].residual.clone() for index in range(rotation.calls)]

    def ours(index: int) -> None:
        block = sets[index % count]
        kernel(block.x, residuals[index], block.gain, *block[5:7], *block[3:5], block.out)

    def expected() -> Tensor:
        """This is called before the first check and after each, so it also resets call 0."""
        residuals[0].copy_(sets[0].residual)
        return answer()

    def rotating(run: Callable[[Block], None]) -> Call:
        return lambda index: run(sets[index % count])

    contenders = {}
    if "gemmc" in names:
        contenders["gemmc"] = Contender({"default": ours}, expected, _TOLERANCE)
    if "deepgemm" in names:
        variants = importlib.import_module("._deepgemm_mlp", __package__).variants(shape)
        calls = {key: rotating(run) for key, run in variants.items()}
        contenders["deepgemm"] = Contender(calls, expected, _TOLERANCE)
    return Workload(contenders, sets[0].out, rotation)
