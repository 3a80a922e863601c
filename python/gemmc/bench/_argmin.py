"""The minimum and argmin of each row of B products A[M,K] · P[N,K]ᵀ in BF16."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..jit.autotune._timing import Rotation
from ._work import Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

DIMENSIONS = ("B", "M", "N", "K")
SUITES: dict[str, list[Shape]] = {"baseline": [(8, 4096, 16384, 128)]}

# PyTorch rounds the products to BF16 first, so it may pick one that is nearly the least.
_TOLERANCE = 3e-3


def rows(shape: Shape) -> int:
    return shape[1]


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    import torch

    from ..ops._dense.argmin import argmin

    batch, m, n, k = shape
    rotation = Rotation(sets=6, calls=6, rest=0.01, evict=False)
    matrices = pool.outputs(rotation.sets, batch * (m + n), k)
    sets = [
        [half.view(batch, -1, k) for half in x.normal_().split((batch * m, batch * n))]
        for x in matrices
    ]

    def empty(columns: int, dtype: torch.dtype) -> Tensor:
        return matrices[0].new_zeros((batch, m, columns), dtype=dtype)

    # Only call 0 writes the first of each.
    found = [(empty(1, torch.float32), empty(1, torch.int32)) for _ in range(2)]
    picked = [(empty(1, torch.bfloat16), empty(1, torch.int64)) for _ in range(2)]
    products = empty(n, torch.bfloat16)

    def ours(index: int) -> None:
        argmin(*sets[index], None, *found[index > 0])

    def theirs(index: int) -> None:
        a, b = sets[index]
        torch.min(torch.bmm(a, b.mT, out=products), 2, keepdim=True, out=picked[index > 0])

    @functools.cache
    def expected() -> Tensor:
        lows = [(a.double() @ b.double().T).amin(1) for a, b in zip(*sets[0], strict=True)]
        return torch.stack(lows).expand(2, batch, m)

    def result(values: Tensor, indices: Tensor) -> Tensor:
        """The minima as they are reported, and as the indices give them."""
        a, b = sets[0]
        chosen = b.gather(1, indices.long().expand(batch, m, k))
        both = torch.stack([values[..., 0].double(), (a.double() * chosen.double()).sum(2)])
        values.zero_()
        indices.zero_()
        return both

    contenders = {
        name: Contender({"default": call}, expected, _TOLERANCE, functools.partial(result, *pair))
        for name, call, pair in (("gemmc", ours, found[0]), ("torch", theirs, picked[0]))
        if name in names
    }
    return Workload(contenders, found[0][0], rotation)
