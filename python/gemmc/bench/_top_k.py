"""The columns of the K largest FP32 values in each of T rows of S, in any order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..jit.autotune._timing import Rotation
from ._work import Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

DIMENSIONS = ("T", "S", "K")
SUITES: dict[str, list[Shape]] = {
    "baseline": [(64, 32768, 2048), (8, 131072, 2048), (2048, 8192, 2048)]
}


def rows(shape: Shape) -> int:
    return shape[0]


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    import torch

    from ..ops import top_k

    t, s, k = shape
    # In a model the logits have just been written, so those that fit are in L2.
    rotation = Rotation(sets=2, calls=24, rest=0.002, evict=False)
    sets = [x.view(torch.float32).normal_() for x in pool.outputs(rotation.sets, t, 2 * s)]
    values = sets[0].new_empty(t, k)
    # Only call 0 writes the first of each pair.
    found, picked = (sets[0].new_zeros(2, t, k, dtype=each) for each in (torch.int32, torch.int64))

    def ours(index: int) -> None:
        top_k(sets[index % 2], k, out=found[min(index, 1)])

    def theirs(index: int) -> None:
        torch.topk(sets[index % 2], k, sorted=False, out=(values, picked[min(index, 1)]))

    def result(columns: Tensor) -> Tensor:
        chosen = sets[0].gather(1, columns.long()).sort(descending=True).values
        columns.zero_()
        return chosen

    expected = functools.cache(lambda: sets[0].sort(descending=True).values[:, :k])
    contenders = {
        name: Contender({"default": call}, expected, 0, functools.partial(result, columns[0]))
        for name, call, columns in (("gemmc", ours, found), ("torch", theirs, picked))
        if name in names
    }
    return Workload(contenders, values, rotation)
