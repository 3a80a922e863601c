"""Grouped products. Each group has 0.7 to 1.3 times the mean number of rows."""

from __future__ import annotations

import functools
import importlib
import itertools
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..jit.autotune._timing import Call, plan_rotation
from ._work import DEEPGEMM_MODULES, Contender, Shape, Workload, pdl_variants

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import DenseSet, Pool

DIMENSIONS = ("G", "M", "N", "K")
# DeepGEMM needs each group to start at a multiple of this.
_ALIGNMENT = 128


def suites(*groups: tuple[int, int]) -> dict[str, list[Shape]]:
    """Each count and mean size of groups, with the two projections of a DeepSeek-V3 expert."""
    return {"baseline": [(*each, *nk) for each in groups for nk in ((4096, 7168), (7168, 2048))]}


def rows(shape: Shape) -> int:
    return shape[1]


class Problem:
    """Operands in which group `i` starts at row `starts[i]`, however they are then shaped."""

    def __init__(self, shape: Shape, pool: Pool, layout: str) -> None:
        import torch

        from ._data import DenseSet, cdiv, round_up

        groups, self.mean, n, k = shape
        draw = random.Random(groups * self.mean)
        self.sizes = [max(1, int(self.mean * draw.uniform(0.7, 1.3))) for _ in range(groups)]
        capacity = round_up(2 * self.mean, _ALIGNMENT)
        spaces = [capacity if layout == "counts" else round_up(m, _ALIGNMENT) for m in self.sizes]
        self.starts = [0, *itertools.accumulate(spaces)]
        total, real = self.starts[-1], sum(self.sizes)
        self.rotation = plan_rotation(
            groups * n * k + real * (k + 2 * n), rows=real, products=real * n * k
        )
        count, padded = self.rotation.sets, round_up(n, 128)
        operands = zip(
            pool.activations(count, total, k),
            pool.activation_scales(count, total, k),
            (b.view(groups, n, k) for b in pool.weights(count, groups * n, k)),
            (
                s.view(groups, -1, cdiv(k, 128))
                for s in pool.weight_scales(count, groups * padded, k)
            ),
            pool.outputs(count, total, n),
            strict=True,
        )
        self.sets = [DenseSet(*tensors) for tensors in operands]
        self.integers = functools.partial(torch.tensor, dtype=torch.int32, device="cuda")
        self.ids = self.integers(
            [
                group if row < size else -1
                for group, (size, space) in enumerate(zip(self.sizes, spaces, strict=True))
                for row in range(space)
            ]
        )
        self.real_rows = (self.ids >= 0).nonzero()[:, 0]
        self.output = self.sets[0].out
        if layout == "counts":
            self.sets = [_with_capacity(x, capacity) for x in self.sets]

    @functools.cached_property
    def expected(self) -> Tensor:
        import torch

        from ._data import DenseSet, dense_reference

        x, parts = self.sets[0], []
        a, a_scale = x.a.flatten(0, -2), x.a_scale.flatten(0, -2)
        for start, size, b, b_scale in zip(self.starts, self.sizes, x.b, x.b_scale, strict=False):
            own = slice(start, start + size)
            parts.append(dense_reference(DenseSet(a[own], a_scale[own], b, b_scale, x.out)))
        return torch.cat(parts)

    def unpadded(self) -> list[DenseSet]:
        """The sets with the real rows only. Each output is the top of the padded one."""
        import torch

        count = len(self.real_rows)
        return [
            x._replace(
                a=x.a.view(torch.uint8)[self.real_rows].view(x.a.dtype),
                a_scale=torch.empty_like(x.a_scale)[:count].copy_(x.a_scale[self.real_rows]),
                out=x.out[:count],
            )
            for x in self.sets
        ]


def _with_capacity(x: DenseSet, capacity: int) -> DenseSet:
    a, depth = x.a.unflatten(0, (-1, capacity)), x.a_scale.shape[1]
    a_scale = x.a_scale.T.view(len(a), depth, capacity).transpose(1, 2)
    return x._replace(a=a, a_scale=a_scale, out=x.out.unflatten(0, (-1, capacity)))


def workload(layout: str, shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    """`layout` is the argument by which gemmc gets the groups. DeepGEMM always pads them."""
    problem = Problem(shape, pool, layout)

    def padded_result() -> Tensor:
        return problem.output[problem.real_rows]

    def unpadded_result() -> Tensor:
        return problem.output[: len(problem.real_rows)]

    contenders = {}
    for name, variants in _VARIANTS.items():
        if name in names:
            result = unpadded_result if (name, layout) == ("gemmc", "offsets") else padded_result
            calls = variants(problem, layout)
            contenders[name] = Contender(calls, lambda: problem.expected, result=result)
    return Workload(contenders, problem.output, problem.rotation)


def _rotating(sets: Sequence[DenseSet], run: Callable[[DenseSet], object]) -> Call:
    return lambda index: run(sets[index % len(sets)])


def _gemmc(problem: Problem, layout: str) -> dict[str, Call]:
    multiply = importlib.import_module("gemmc.ops").grouped_scaled_mm
    groups = {
        "offsets": problem.integers([0, *itertools.accumulate(problem.sizes)]),
        "group_ids": problem.ids,
        "counts": problem.integers(problem.sizes),
    }
    options: dict[str, Any] = {layout: groups[layout], "expected_rows": problem.mean}
    sets = problem.unpadded() if layout == "offsets" else problem.sets
    return {"default": _rotating(sets, lambda x: multiply(*x[:4], out=x.out, **options))}


def _by_deepgemms_interface(module: str, problem: Problem, layout: str) -> dict[str, Call]:
    library, counts = importlib.import_module(module), problem.integers(problem.sizes)

    def run(pdl: bool, x: DenseSet) -> None:
        library.set_pdl(pdl)
        operands = (x.a, x.a_scale), (x.b, x.b_scale), x.out
        if layout == "counts":
            library.m_grouped_fp8_gemm_nt_masked(*operands, counts, problem.mean)
        else:
            library.m_grouped_fp8_gemm_nt_contiguous(*operands, problem.ids)

    return {
        name: _rotating(problem.sets, functools.partial(run, pdl))
        for name, pdl in pdl_variants(module).items()
    }


_VARIANTS: dict[str, Callable[[Problem, str], dict[str, Call]]] = {
    "gemmc": _gemmc,
    **{
        name: functools.partial(_by_deepgemms_interface, module)
        for name, module in DEEPGEMM_MODULES.items()
    },
}
