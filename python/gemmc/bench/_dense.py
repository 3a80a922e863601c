"""The dense product D[M,N] = A[M,K] · B[N,K]ᵀ with 1×128 and 128×128 scales."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..jit.autotune._timing import Call
from ._work import Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import DenseSet, Pool

DIMENSIONS = ("M", "N", "K")

# (N, K): DeepSeek-V3's projections, then narrow, shallow and odd-sized ones.
_BASELINE_WEIGHTS = (
    (2112, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (4096, 7168),
    (7168, 2048),
    (512, 7168),
    (7168, 256),
    (3072, 1536),
    (5120, 3200),
)
_LARGE_WEIGHTS = ((7168, 16384), (4096, 7168), (7168, 2048), (24576, 1536), (32768, 512))
# (N, K) and two values of M. No schedule or cost model may be fitted to these.
_HELD_OUT = (
    (6144, 4096, (3, 333)),  # Llama 3.1 8B: QKV
    (4096, 4096, (47, 3001)),  # attention output
    (28672, 4096, (7, 191)),  # gate and up
    (4096, 14336, (13, 777)),  # down
    (2560, 8192, (5, 2049)),  # Llama 3.1 70B over four GPUs: QKV
    (8192, 7168, (97, 1531)),  # down
    (4608, 3584, (11, 513)),  # Qwen2.5 7B: QKV
    (3584, 18944, (1, 257)),  # down
    (10240, 5120, (33, 4099)),  # Qwen3 32B: QKV
    (5120, 8192, (15, 1001)),  # attention output
    (19456, 2560, (129, 2731)),  # Qwen3 4B: gate and up
    (2560, 9728, (9, 6007)),  # down
)

SUITES: dict[str, list[Shape]] = {
    "baseline": [
        (m, n, k) for m in (1, 16, 64, 128, 256, 512, 1024, 4096) for n, k in _BASELINE_WEIGHTS
    ],
    "large": [(4096, n, k) for n, k in _LARGE_WEIGHTS],
    "held-out": sorted((m, n, k) for n, k, ms in _HELD_OUT for m in ms),
}

# Fast accumulation never promotes to FP32, so its error grows with K.
_UNSCALED_TOLERANCE = 1e-2


def rows(shape: Shape) -> int:
    return shape[0]


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    from ._data import dense_reference, dense_sets

    sets, rotation = dense_sets(pool, *shape)
    expected = functools.cache(lambda: dense_reference(sets[0]))
    contenders = {}
    for name in filter(_VARIANTS.__contains__, names):
        variants = _VARIANTS[name](sets)
        if name == "unscaled":
            unscaled = functools.cache(lambda: sets[0].a.double() @ sets[0].b.double().T)
            contenders[name] = Contender(variants, unscaled, _UNSCALED_TOLERANCE)
        else:
            contenders[name] = Contender(variants, expected)
    return Workload(contenders, sets[0].out, rotation)


def _rotating(sets: Sequence[DenseSet], run: Callable[[DenseSet], object]) -> Call:
    return lambda index: run(sets[index % len(sets)])


def _gemmc(sets: Sequence[DenseSet], constant_weights: bool = False) -> dict[str, Call]:
    scaled_mm = importlib.import_module("gemmc.ops").scaled_mm

    def run(x: DenseSet) -> None:
        scaled_mm(x.a, x.a_scale, x.b, x.b_scale, out=x.out, constant_weights=constant_weights)

    return {"default": _rotating(sets, run)}


def _readme(sets: Sequence[DenseSet]) -> dict[str, Call]:
    """The kernel adds a bias, which the peers do not. It is zero, so that the results agree."""
    from ._readme import linear

    bias = sets[0].b_scale.new_zeros(len(sets[0].b))
    return {"default": _rotating(sets, lambda x: linear(*x[:4], bias, x.out))}


def _deepgemm(sets: Sequence[DenseSet]) -> dict[str, Call]:
    import deep_gemm

    def run(pdl: bool, x: DenseSet) -> None:
        deep_gemm.set_pdl(pdl)
        deep_gemm.fp8_gemm_nt((x.a, x.a_scale), (x.b, x.b_scale), x.out)

    return {
        "PDL off": _rotating(sets, functools.partial(run, False)),
        "PDL on": _rotating(sets, functools.partial(run, True)),
    }


def _cublaslt(sets: Sequence[DenseSet]) -> dict[str, Call]:
    import torch

    def padded(scales: Tensor) -> Tensor:
        # cuBLASLt reads rows padded to 4 scales, while PyTorch insists on unpadded strides.
        storage = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4))
        return storage.as_strided(scales.shape, scales.stride())

    def run(x: DenseSet) -> None:
        torch._scaled_mm(x.a, x.b.T, x.a_scale, x.b_scale.T, out_dtype=x.out.dtype, out=x.out)

    return {"default": _rotating([x._replace(b_scale=padded(x.b_scale)) for x in sets], run)}


def _triton(sets: Sequence[DenseSet]) -> dict[str, Call]:
    from ._triton_dense import scaled_mm, tilings

    return {
        f"{tiling.rows}x{tiling.columns}": _rotating(sets, functools.partial(scaled_mm, tiling))
        for tiling in tilings(len(sets[0].a))
    }


def _unscaled(sets: Sequence[DenseSet]) -> dict[str, Call]:
    import torch

    one = torch.ones((), device=sets[0].a.device)

    def run(x: DenseSet) -> None:
        torch._scaled_mm(
            x.a, x.b.T, one, one, out_dtype=x.out.dtype, use_fast_accum=True, out=x.out
        )

    return {"default": _rotating(sets, run)}


_VARIANTS: dict[str, Callable[[Sequence[DenseSet]], dict[str, Call]]] = {
    "gemmc": _gemmc,
    "gemmc_constant": functools.partial(_gemmc, constant_weights=True),
    "gemmc_open": _readme,
    "deepgemm": _deepgemm,
    "cublaslt": _cublaslt,
    "triton": _triton,
    "unscaled": _unscaled,
}
