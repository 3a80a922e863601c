"""What the indexer's two kinds of work share."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from ._work import DEEPGEMM_MODULES, Contender, pdl_variants

# Bounds the FP64 scores of the reference.
_MOST_SCORES = 64 << 20


def reference(q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor) -> Tensor:
    """The FP64 logits of every token of `q[T, H, D]` with every key."""
    keys, step = k.double().T, max(1, _MOST_SCORES // (q.shape[1] * len(k)))
    parts = [
        (w.double()[:, None] @ (x.double() @ keys).relu_())[:, 0]
        for x, w in zip(q.split(step), weights.split(step), strict=True)
    ]
    return torch.cat(parts).mul_(k_scale)


def contenders(
    names: Sequence[str],
    sets: int,
    ours: Callable[[int], Tensor],
    deepgemm: Callable[[ModuleType, int], Tensor],
    ends: Tensor,
    logits: Callable[[], Tensor],
) -> dict[str, Contender]:
    """`ours` takes the number of an operand set, and `deepgemm` first that library or the drop-in.

    Only keys below `ends` are checked.
    """
    # DeepGEMM allocates its result. Holding on to it makes the results rotate as ours do.
    results: dict[int, Tensor] = {}

    def defined(values: Tensor) -> Tensor:
        keys = torch.arange(values.shape[1], device=values.device)
        return values.where(keys < ends.view(-1, 1), 0)

    def run(function: Callable[[int], Tensor], index: int) -> None:
        results[index % sets] = function(index % sets)

    def run_library(module: str, pdl: bool, index: int) -> None:
        library = importlib.import_module(module)
        library.set_pdl(pdl)
        run(functools.partial(deepgemm, library), index)

    variants = {"gemmc": {"default": functools.partial(run, ours)}}
    for name, module in DEEPGEMM_MODULES.items():
        variants[name] = {
            variant: functools.partial(run_library, module, pdl)
            for variant, pdl in pdl_variants(module).items()
        }
    expected = functools.cache(lambda: defined(logits()))
    return {
        name: Contender(variants[name], expected, result=lambda: defined(results[0]))
        for name in names
        if name in variants
    }
