"""Linear layers and an expert layer with 4-bit weights, from BF16 rows, quantiser included."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..jit.autotune._timing import Call, plan_rotation
from . import _moe
from ._work import TOLERANCE, Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ..ops._weight import Weight
    from ._data import Pool

_WEIGHTS = (4096, 7168), (7168, 2048), (28672, 8192)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
# Humming adds the parts of a split sum in BF16, and rounds INT4 weights to it.
_HUMMING_TOLERANCE = 1e-2


def make_weight(codes: Tensor, form: str) -> Weight:
    """Any bytes are valid codes, and their low bits also serve as random scales."""
    import torch

    from ..ops._weight import Weight

    codes = codes.view(torch.uint8)
    if form == "mxfp4":
        return Weight(codes, (codes[..., ::16] & 3) + 123, format=form)
    if form == "nvfp4":
        return Weight(codes, ((codes[..., ::8] & 15) + 32).view(torch.float8_e4m3fn), format=form)
    return Weight(codes, ((codes[..., ::64] & 15) + 16).bfloat16() / 128, format=form)


def dequantised(weight: Weight, *index: int) -> Tensor:
    """A matrix, or the one at `index` in a stack, in FP32."""
    import torch

    codes, scales = weight.values[index], weight.scales[index].float()
    table = scales.new_tensor(range(-8, 8) if weight.format == "int4" else _E2M1)
    values = table[torch.stack([codes & 15, codes >> 4], -1).int()].view(*scales.shape, -1)
    scales = (scales - 127).exp2() if weight.format == "mxfp4" else scales
    return values.mul_(scales[..., None]).flatten(1)


def _rotating(runs: Sequence[Callable[[], object]]) -> dict[str, Call]:
    return {"default": lambda index: runs[index % len(runs)]()}


@dataclass(frozen=True)
class Linear:
    form: str
    activations: str = "bf16"
    heights: tuple[int, ...] = (1, 16, 128, 4096)

    DIMENSIONS = ("M", "N", "K")

    @property
    def SUITES(self) -> Mapping[str, Sequence[Shape]]:
        return {"baseline": [(m, n, k) for m in self.heights for n, k in _WEIGHTS]}

    def rows(self, shape: Shape) -> int:
        return shape[0]

    def workload(self, shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
        import torch

        from ..ops import linear

        m, n, k = shape
        rotation = plan_rotation(n * k // 2 + 2 * m * (n + k), rows=m, products=m * n * k)
        count, is_fp8 = rotation.sets, self.activations == "fp8"
        xs, outs = pool.normal(count, m, k, "a"), pool.outputs(count, m, n)
        codes = pool.weights(count, n, k // 2)

        @functools.cache
        def weights(form: str) -> list[Weight]:
            return [make_weight(each, form) for each in codes]

        @functools.cache
        def expected(form: str, is_quantised: bool) -> Tensor:
            x = _moe.requantised(xs[0]) if is_quantised else xs[0].double()
            return x @ dequantised(weights(form)[0]).double().T

        def ours(form: str) -> Contender:
            runs = [
                functools.partial(linear, x, w, activations=self.activations, out=out)
                for x, w, out in zip(xs, weights(form), outs, strict=True)
            ]
            return Contender(_rotating(runs), lambda: expected(form, is_fp8))

        contenders = {}
        if "gemmc" in names:
            contenders["gemmc"] = ours(self.form)
        if "mxfp4" in names and self.form == "nvfp4":
            contenders["mxfp4"] = ours("mxfp4")
        if "humming" in names and self.form != "nvfp4":
            from . import _humming

            variants = _humming.linear(xs, weights(self.form), outs, is_fp8)
            reference = functools.partial(expected, self.form, is_fp8)
            contenders["humming"] = Contender(variants, reference, _HUMMING_TOLERANCE)
        if "bf16" in names:
            runs = [
                functools.partial(torch.mm, x, dequantised(w).bfloat16().T, out=out)
                for x, w, out in zip(xs, weights(self.form), outs, strict=True)
            ]
            # cuBLAS may round the parts of a split sum to BF16.
            reference = functools.partial(expected, self.form, False)
            contenders["bf16"] = Contender(_rotating(runs), reference, 2 * TOLERANCE)
        return Workload(contenders, outs[0], rotation)


class Experts:
    """The `moe` kind's layers in MXFP4, with FP8 activations."""

    DIMENSIONS, SUITES = _moe.DIMENSIONS, _moe.SUITES

    def rows(self, shape: Shape) -> int:
        return shape[0]

    def workload(self, shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
        from ..ops import moe

        tokens, experts, h, f = shape
        pairs = tokens * _moe.TOP
        size = min(experts, pairs) * 3 * f * h // 2 + 4 * tokens * h
        rotation = plan_rotation(size, rows=pairs, products=pairs * 3 * f * h)
        layers = _moe.layers(pool, shape, rotation.sets)

        def halved(stack: Tensor) -> Weight:
            codes = stack.flatten()[: stack.numel() // 2]
            return make_weight(codes.view(*stack.shape[:2], -1), "mxfp4")

        stacks = [(halved(layer.w13), halved(layer.w2)) for layer in layers[:2]]

        def expected(block: int | None) -> Callable[[], Tensor]:
            def matrices(expert: int) -> list[Tensor]:
                return [dequantised(stack, expert).double() for stack in stacks[0]]

            return functools.cache(lambda: _moe.reference(layers[0], matrices, block))

        def ours(index: int) -> None:
            own = index % len(layers)
            layer, (w13, w2) = layers[own], stacks[own % 2]
            moe(*layer[:3], w13=w13, w2=w2, activations="fp8", out=layer.out)

        contenders = {}
        if "gemmc" in names:
            contenders["gemmc"] = Contender({"default": ours}, expected(128), _moe.TOLERANCE)
        if "humming" in names:
            from . import _humming

            # It has one scale for each token, which is its fastest recipe.
            variants = _humming.experts(layers, stacks)
            contenders["humming"] = Contender(variants, expected(None), _moe.BF16_GATE_TOLERANCE)
        return Workload(contenders, layers[0].out, rotation)


MXFP4_FP8, MXFP4_BF16, INT4 = Linear("mxfp4", "fp8"), Linear("mxfp4"), Linear("int4")
NVFP4 = Linear("nvfp4", heights=(16, 128, 4096))
EXPERTS = Experts()
