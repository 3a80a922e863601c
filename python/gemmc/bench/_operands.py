"""Products in INT8, TF32 and MXFP8, and one in FP8 whose weights are not contiguous along K."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..jit.autotune._timing import Rotation
from ._work import TOLERANCE, Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

# Every case's operands are larger than L2 or nearly so, and two sets push one another out.
_ROTATION = Rotation(sets=2, calls=6, rest=0.01, evict=False)
_EXPERTS = 8

_Runs = Mapping[str, Callable[[int], object]]
_Made = tuple[_Runs, "Tensor", Callable[[], "Tensor"]]
"""Each contender's call on a set of operands, the first set's output, and what that should be."""


@dataclass(frozen=True)
class _Kind:
    make: Callable[[Shape, Pool], _Made]
    shapes: tuple[Shape, ...] = ((4096, 4096, 4096),)

    DIMENSIONS = ("M", "N", "K")

    @property
    def SUITES(self) -> Mapping[str, Sequence[Shape]]:
        return {"baseline": self.shapes}

    def rows(self, shape: Shape) -> int:
        return shape[0]

    def workload(self, shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
        runs, output, expected = self.make(shape, pool)
        expected = functools.cache(expected)

        def contender(run: Callable[[int], object]) -> Contender:
            variants = {"default": lambda index: run(index % _ROTATION.sets)}
            return Contender(variants, expected, 2 * TOLERANCE)

        chosen = {name: contender(run) for name, run in runs.items() if name in names}
        return Workload(chosen, output, _ROTATION)


def _plain(is_integer: bool, shape: Shape, pool: Pool) -> _Made:
    import torch

    from ._operand_kernels import product

    m, n, k = shape
    a, b = (
        [(x * 20).to(torch.int8) if is_integer else x.float() for x in pool.normal(2, *sizes)]
        for sizes in ((m, k, "a"), (n, k, "b"))
    )
    outs = [x.new_empty(m, n, dtype=torch.int32 if is_integer else x.dtype) for x in a]

    def cublas(own: int) -> None:
        before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
        (torch._int_mm if is_integer else torch.mm)(a[own], b[own].T, out=outs[own])
        torch.backends.cuda.matmul.allow_tf32 = before

    runs = {"gemmc": lambda own: product(a[own], b[own], outs[own]), "cublaslt": cublas}
    return runs, outs[0], lambda: a[0].double() @ b[0].double().T


def _mxfp8(shape: Shape, pool: Pool) -> _Made:
    import torch

    from ..ops import quantize, scaled_mm

    m, n, k = shape
    a, b = (
        [quantize(x, block=(1, 32), scale_dtype="e8m0") for x in pool.normal(2, *sizes)]
        for sizes in ((m, k, "a"), (n, k, "b"))
    )
    outs = pool.outputs(2, m, n)

    def widened(values: Tensor, scales: Tensor) -> Tensor:
        return values.bfloat16() * scales.float().bfloat16().repeat_interleave(32, 1)

    wide = [(widened(*x), widened(*w).T) for x, w in zip(a, b, strict=True)]
    runs = {
        "gemmc": lambda own: scaled_mm(*a[own], *b[own], block=(1, 32), out=outs[own]),
        "bf16": lambda own: torch.mm(*wide[own], out=outs[own]),
    }
    return runs, outs[0], lambda: wide[0][0].double() @ wide[0][1].double()


def _input_gradient(shape: Shape, pool: Pool) -> _Made:
    """The rows are dealt evenly to a few experts, each of N x K."""
    import torch

    from ._data import BLOCK, cdiv, dequantised
    from ._operand_kernels import input_gradient

    m, n, k = shape
    dy, dy_scale = pool.activations(2, m, n), pool.activation_scales(2, m, n)
    w = [x.view(_EXPERTS, n, k) for x in pool.weights(2, _EXPERTS * n, k)]
    scales = [x.view(_EXPERTS, n // BLOCK, -1) for x in pool.weight_scales(2, _EXPERTS * n, k)]
    tiles, outs = cdiv(m, BLOCK), pool.outputs(2, m, k)
    experts = torch.arange(tiles, dtype=torch.int32, device=dy[0].device) * _EXPERTS // tiles

    def on(weights: Sequence[Tensor]) -> Callable[[int], object]:
        return lambda i: input_gradient(dy[i], dy_scale[i], weights[i], scales[i], experts, outs[i])

    def expected() -> Tensor:
        matrices = [dequantised(*expert, BLOCK) for expert in zip(w[0], scales[0], strict=True)]
        parts = zip(dequantised(dy[0], dy_scale[0], 1).split(BLOCK), experts.tolist(), strict=True)
        return torch.cat([rows @ matrices[expert] for rows, expert in parts])

    return {"gemmc": on(w), "transposed": on([x.mT.contiguous().mT for x in w])}, outs[0], expected


INT8, TF32 = _Kind(functools.partial(_plain, True)), _Kind(functools.partial(_plain, False))
MXFP8 = _Kind(_mxfp8, ((4096, 4096, 7168), (4096, 7168, 2048), (4096, 28672, 8192)))
INPUT_GRADIENT = _Kind(_input_gradient, ((8192, 4096, 7168), (8192, 7168, 2048)))
