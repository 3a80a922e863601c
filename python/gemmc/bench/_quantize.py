"""Quantising BF16 [M,K] to E4M3, beside a device copy that moves as many bytes.

A scale is shared by ROWS × COLUMNS. LAYOUT is 1 for a row-major input, and 2 for a column-major
one, which is transposed on the way.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..jit.autotune._timing import plan_rotation
from ._work import Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

DIMENSIONS = ("M", "K", "ROWS", "COLUMNS", "LAYOUT")
_RECIPES = ((1, 128, 1), (1, 32, 1), (128, 128, 1), (1, 128, 2), (128, 128, 2))
SUITES: dict[str, list[Shape]] = {
    "baseline": [(16384, 7168, *recipe) for recipe in (*_RECIPES, (1, 7168, 1))],
    # No schedule may be fitted to these.
    "held-out": [(14336, 4096, *recipe) for recipe in (*_RECIPES, (1, 4096, 1))],
}

# Rounding to E4M3 alone gives 2.7e-2.
_TOLERANCE = 3e-2


def rows(shape: Shape) -> int:
    return shape[0]


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    import torch

    from ..ops._quantize import empty_quantized, quantize

    m, k, height, width, layout = shape
    block = height, None if width >= k else width
    traffic = 3 * m * k + 4 * -(-m // height) * -(-k // width)
    rotation = plan_rotation(traffic, rows=m, products=0)
    count = rotation.sets
    inputs = pool.outputs(count, *((m, k) if layout == 1 else (k, m)))
    inputs = [x.normal_() if layout == 1 else x.normal_().T for x in inputs]
    outputs = [empty_quantized(x, (m, k), *block, "e4m3", "f32") for x in inputs]
    # A copy of anything but whole pages of 4 KB is a fifth slower, which would flatter gemmc.
    sources = [torch.randn(-(-traffic // 8192) * 1024, device=inputs[0].device) for _ in inputs]
    copies = [torch.empty_like(source) for source in sources]

    def ours(index: int) -> None:
        quantize(inputs[index % count], block=block, out=outputs[index % count])

    def restored() -> Tensor:
        values, scales = outputs[0]
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:m, :k]
        result = values.float() * spread
        # So that the next check sees only what its own call writes.
        values.view(torch.int8).zero_()
        scales.zero_()
        return result

    def copy(index: int) -> None:
        copies[index % count].copy_(sources[index % count])

    contenders = {
        "gemmc": Contender(
            {"default": ours}, functools.cache(inputs[0].float), _TOLERANCE, result=restored
        ),
        "torch": Contender({"copy": copy}, lambda: sources[0], 0),
    }
    return Workload({n: contenders[n] for n in names if n in contenders}, copies[0], rotation)
