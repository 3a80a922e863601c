"""The weight gradient D[M,N] += A[M,K] · B[N,K]ᵀ in FP32, with 1×128 scales on both sides."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..jit.autotune._timing import plan_rotation
from ._work import DEEPGEMM_MODULES, Contender, Shape, Workload, pdl_variants

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import DenseSet, Pool

DIMENSIONS = ("M", "N", "K")
SUITES: dict[str, list[Shape]] = {
    "baseline": [(4096, 7168, 4096), (7168, 2048, 4096)],
    # No schedule may be fitted to these.
    "held-out": [(4096, 14336, 8192), (6144, 4096, 2048)],
}

# What D holds before a call that is checked.
_START = 1.0


def rows(shape: Shape) -> int:
    return shape[0]


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    import torch

    from ._data import DenseSet, dequantised

    m, n, k = shape
    rotation = plan_rotation((m + n) * k + 4 * m * n, rows=m, products=m * n * k)
    # A set that two calls of a graph added into could not be checked as one call is.
    rotation = replace(rotation, sets=rotation.calls)
    values = pool.activations(2 * rotation.sets, max(m, n), k)
    scales = pool.activation_scales(2 * rotation.sets, max(m, n), k)

    def operand(index: int, size: int) -> tuple[Tensor, Tensor]:
        pitch = -(-size // 4) * 4
        return values[index][:size], scales[index].as_strided((size, -(-k // 128)), (1, pitch))

    def start() -> Tensor:
        return torch.full((m, n), _START, device=values[0].device)

    sets = [
        DenseSet(*operand(2 * i, m), *operand(2 * i + 1, n), start()) for i in range(rotation.sets)
    ]

    @functools.cache
    def expected() -> Tensor:
        x = sets[0]
        return dequantised(x.a, x.a_scale, 1) @ dequantised(x.b, x.b_scale, 1).T + _START

    def contender(variants: dict[str, Callable[[DenseSet], object]]) -> Contender:
        own = [sets[0]._replace(out=start()), *sets[1:]]

        def result() -> Tensor:
            total = own[0].out.clone()
            own[0].out.fill_(_START)
            return total

        def call(run: Callable[[DenseSet], object], index: int) -> None:
            run(own[index])

        calls = {name: functools.partial(call, run) for name, run in variants.items()}
        return Contender(calls, expected, result=result)

    contenders = {name: contender(_VARIANTS[name]) for name in names if name in _VARIANTS}
    return Workload(contenders, sets[0].out, rotation)


def _gemmc(x: DenseSet) -> None:
    from ..ops._training import weight_gradient

    weight_gradient(x.a, x.a_scale, x.b, x.b_scale, out=x.out, accumulate=True)


def _by_deepgemms_interface(module: str) -> dict[str, Callable[[DenseSet], object]]:
    def run(pdl: bool, x: DenseSet) -> None:
        library = importlib.import_module(module)
        library.set_pdl(pdl)
        library.fp8_gemm_nt((x.a, x.a_scale), (x.b, x.b_scale), x.out, c=x.out, recipe=(1, 1, 128))

    return {name: functools.partial(run, pdl) for name, pdl in pdl_variants(module).items()}


_VARIANTS: dict[str, dict[str, Callable[[DenseSet], object]]] = {
    "gemmc": {"default": _gemmc},
    **{name: _by_deepgemms_interface(module) for name, module in DEEPGEMM_MODULES.items()},
}
