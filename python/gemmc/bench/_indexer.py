"""What the indexer's two kinds of work share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._work import Contender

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
    deepgemm: Callable[[int], Tensor],
    ends: Tensor,
    logits: Callable[[], Tensor],
) -> dict[str, Contender]:
    """Each callable takes the number of an operand set. Only keys below `ends` are checked."""
    # DeepGEMM allocates its result. Holding on to it makes the results rotate as ours do.
    results: dict[int, Tensor] = {}

    def defined(values: Tensor) -> Tensor:
        keys = torch.arange(values.shape[1], device=values.device)
        return values.where(keys < ends.view(-1, 1), 0)

    def run(function: Callable[[int], Tensor], index: int) -> None:
        results[index % sets] = function(index % sets)

    def run_peer(pdl: bool, index: int) -> None:
        import deep_gemm

        deep_gemm.set_pdl(pdl)
        run(deepgemm, index)

    variants = {
        "gemmc": {"default": functools.partial(run, ours)},
        "deepgemm": {
            "PDL off": functools.partial(run_peer, False),
            "PDL on": functools.partial(run_peer, True),
        },
    }
    expected = functools.cache(lambda: defined(logits()))
    return {
        name: Contender(variants[name], expected, result=lambda: defined(results[0]))
        for name in names
        if name in variants
    }
