"""Dense products with no scales along K: in BF16, and in FP8 with a scale for each channel."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..jit.autotune._timing import Call, Rotation, plan_rotation
from ._work import TOLERANCE, Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import DenseSet, Pool

# Fast accumulation never promotes to FP32, so its error grows with K.
_FAST_TOLERANCE = 1e-2


def rows(shape: Shape) -> int:
    return shape[0]


@dataclass(frozen=True)
class Product:
    is_fp8: bool
    fast_accum: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return {"block": (1, None), "fast_accum": self.fast_accum} if self.is_fp8 else {}

    def _operands(self, shape: Shape, pool: Pool) -> tuple[list[DenseSet], Rotation]:
        from ._data import DenseSet

        m, n, k = shape
        size = (m + n) * k * (1 if self.is_fp8 else 2) + 2 * m * n
        rotation = plan_rotation(size, rows=m, products=m * n * k)
        count = rotation.sets
        if self.is_fp8:
            a, b = pool.activations(count, m, k), pool.weights(count, n, k)
            a_scale, b_scale = pool.row_scales(count, m, "a"), pool.row_scales(count, n, "b")
        else:
            a, b = pool.normal(count, m, k, "a"), pool.normal(count, n, k, "b")
            a_scale = b_scale = [None] * count
        return list(map(DenseSet, a, a_scale, b, b_scale, pool.outputs(count, m, n))), rotation

    def workload(self, shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
        import torch

        sets, rotation = self._operands(shape, pool)
        scaled_mm = functools.partial(
            importlib.import_module("gemmc.ops").scaled_mm, **self.options
        )

        @functools.cache
        def expected() -> Tensor:
            x = sets[0]
            product = x.a.double() @ x.b.double().T
            return product * x.a_scale * x.b_scale.T if self.is_fp8 else product

        def cublas(x: DenseSet) -> None:
            if not self.is_fp8:
                torch.mm(x.a, x.b.T, out=x.out)
                return
            options = {"out_dtype": x.out.dtype, "use_fast_accum": self.fast_accum, "out": x.out}
            torch._scaled_mm(x.a, x.b.T, x.a_scale, x.b_scale.T, **options)

        def rotating(run: Callable[[DenseSet], object]) -> dict[str, Call]:
            return {"default": lambda index: run(sets[index % len(sets)])}

        runs = {"gemmc": lambda x: scaled_mm(*x[:4], out=x.out), "cublaslt": cublas}
        # cuBLAS may round the parts of a split sum to BF16.
        tolerance = _FAST_TOLERANCE if self.fast_accum else 2 * TOLERANCE
        contenders = {
            name: Contender(rotating(run), expected, tolerance)
            for name, run in runs.items()
            if name in names
        }
        return Workload(contenders, sets[0].out, rotation)
