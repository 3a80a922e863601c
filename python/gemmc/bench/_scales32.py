"""The dense product D[M,N] = A[M,K] · B[N,K]ᵀ with 1×32 and 32×32 scales."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..jit.autotune._timing import Call, Rotation, plan_rotation
from ._work import Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import DenseSet, Pool

DIMENSIONS = ("M", "N", "K")
SUITES: dict[str, list[Shape]] = {
    "baseline": [
        (m, n, k) for m in (16, 4096) for n, k in ((4096, 7168), (7168, 2048), (24576, 1536))
    ],
    # No schedule may be fitted to these.
    "held-out": [(m, n, k) for m in (16, 4096) for n, k in ((6144, 4096), (5120, 8192))],
}

_BLOCK = 32
# Its operands are rounded to BF16 as well as its result.
_BF16_TOLERANCE = 4e-3


def rows(shape: Shape) -> int:
    return shape[0]


def operands(shape: Shape, pool: Pool) -> tuple[list[DenseSet], Rotation]:
    from ._data import BLOCK, DenseSet

    m, n, k = shape
    rotation = plan_rotation((m + n) * k + 2 * m * n, rows=m, products=m * n * k)
    finer, count = BLOCK // _BLOCK, rotation.sets
    tensors = zip(
        pool.activations(count, m, k),
        pool.activation_scales(count, m, finer * k),
        pool.weights(count, n, k),
        pool.weight_scales(count, finer * n, finer * k),
        pool.outputs(count, m, n),
        strict=True,
    )
    return [DenseSet(*x) for x in tensors], rotation


def dequantised(values: Tensor, scales: Tensor, block_rows: int) -> Tensor:
    spread = scales.repeat_interleave(block_rows, 0).repeat_interleave(_BLOCK, 1)
    return values.double().mul_(spread[: len(values), : values.shape[1]])


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    import torch

    from ..ops import scaled_mm

    sets, rotation = operands(shape, pool)

    def both(x: DenseSet) -> tuple[Tensor, Tensor]:
        return dequantised(x.a, x.a_scale, 1), dequantised(x.b, x.b_scale, _BLOCK).T

    def rotating(run: Callable[[DenseSet], object]) -> Call:
        return lambda index: run(sets[index % len(sets)])

    def ours(x: DenseSet) -> None:
        scaled_mm(x.a, x.a_scale, x.b, x.b_scale, block=(_BLOCK, _BLOCK), out=x.out)

    expected = functools.cache(lambda: torch.mm(*both(sets[0])))
    contenders = {}
    if "gemmc" in names:
        contenders["gemmc"] = Contender({"default": rotating(ours)}, expected)
    if "triton" in names:
        from . import _triton_scales32 as peer

        variants = {
            "x".join(map(str, tiling)): rotating(functools.partial(peer.scaled_mm, tiling))
            for tiling in peer.tilings(shape[0])
        }
        contenders["triton"] = Contender(variants, expected)
    if "bf16" in names:
        wide = [[matrix.bfloat16() for matrix in both(x)] for x in sets]

        def in_bf16(index: int) -> None:
            torch.mm(*wide[index % len(sets)], out=sets[index % len(sets)].out)

        contenders["bf16"] = Contender({"default": in_bf16}, expected, _BF16_TOLERANCE)
    return Workload(contenders, sets[0].out, rotation)
