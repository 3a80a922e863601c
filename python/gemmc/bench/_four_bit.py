"""A linear layer with MXFP4 weights, from BF16 rows. The time includes any quantiser."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..jit.autotune._timing import plan_rotation
from ._work import TOLERANCE, Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

DIMENSIONS = ("M", "N", "K")
WEIGHTS = (4096, 7168), (7168, 2048), (28672, 8192)

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def rows(shape: Shape) -> int:
    return shape[0]


def workload(activations: str, shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    import torch

    from ..ops import linear
    from ..ops._weight import Weight

    m, n, k = shape
    rotation = plan_rotation(n * k // 2 + 2 * m * (n + k), rows=m, products=m * n * k)
    count = rotation.sets
    xs, outs = pool.normal(count, m, k, "a"), pool.outputs(count, m, n)
    # Any bytes are valid codes. The scales span four binades.
    codes = [x.view(torch.uint8) for x in pool.weights(count, n, k // 2)]
    weights = [Weight(x, (x[:, ::16] & 3) + 120, format="mxfp4") for x in codes]

    def dequantised(weight: Weight) -> Tensor:
        table = xs[0].new_tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)])
        values = table[torch.stack([weight.values & 15, weight.values >> 4], -1).int()]
        scales = (weight.scales.float() - 127).exp2().bfloat16()
        return (values.view(n, -1, 32) * scales[..., None]).view(n, k)

    @functools.cache
    def expected(is_quantised: bool) -> Tensor:
        x = xs[0].float()
        if is_quantised:
            blocks = x.view(m, -1, 128)
            scales = (blocks.abs().amax(-1, keepdim=True) / x.new_tensor(448)).clamp(min=2.0**-126)
            x = ((blocks * (1 / scales)).to(torch.float8_e4m3fn).float() * scales).view(m, k)
        return x.double() @ dequantised(weights[0]).double().T

    def ours(index: int) -> None:
        own = index % count
        linear(xs[own], weights[own], activations=activations, out=outs[own])

    contenders = {}
    if "gemmc" in names:
        reference = functools.partial(expected, activations == "fp8")
        contenders["gemmc"] = Contender({"default": ours}, reference)
    if "bf16" in names:
        wide = list(map(dequantised, weights))

        def in_bf16(index: int) -> None:
            torch.mm(xs[index % count], wide[index % count].T, out=outs[index % count])

        # cuBLAS may round the parts of a split sum to BF16.
        contenders["bf16"] = Contender({"default": in_bf16}, lambda: expected(False), 2 * TOLERANCE)
    return Workload(contenders, outs[0], rotation)
