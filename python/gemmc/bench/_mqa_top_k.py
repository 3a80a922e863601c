"""The indexer's best 2048 keys for each of the last T tokens of a prompt of S keys.

DeepGEMM has only the logits, so gemmc's `top_k` follows it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..jit.autotune._timing import Call
from ._mqa import DIMENSIONS, SUITES, deepgemm_logits, prompts, rows
from ._work import Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

__all__ = ["DIMENSIONS", "SUITES", "rows", "workload"]

TOP = 2048


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    import torch

    from ..ops import indexer_top_k, top_k
    from ._indexer import reference

    sets, rotation = prompts(shape, pool)
    first, (tokens, keys) = sets[0], shape
    # Only call 0 writes the first of the two.
    columns = first.ends.new_full((2, tokens, TOP), -1)

    def ours(index: int) -> None:
        indexer_top_k(*sets[index % len(sets)], TOP, out=columns[min(index, 1)])

    def theirs(pdl: bool, index: int) -> None:
        import deep_gemm

        deep_gemm.set_pdl(pdl)
        x = sets[index % len(sets)]
        logits = deepgemm_logits(deep_gemm, x)
        top_k(logits, TOP, starts=x.starts, ends=x.ends, out=columns[min(index, 1)])

    @functools.cache
    def logits() -> Tensor:
        is_past = torch.arange(keys, device=columns.device) >= first.ends[:, None]
        return reference(*first[:4]).masked_fill_(is_past, -math.inf)

    def in_order(values: Tensor) -> Tensor:
        """Keys whose logits nearly tie may change places, so the check is on their logits."""
        return values.topk(min(TOP, keys)).values.nan_to_num_(neginf=0)

    def result() -> Tensor:
        chosen = logits().gather(1, columns[0].long().clamp_(min=0))
        chosen.masked_fill_(columns[0] < 0, -math.inf)
        columns[0].fill_(-1)
        return in_order(chosen)

    variants: dict[str, dict[str, Call]] = {
        "gemmc": {"default": ours},
        "deepgemm": {
            "PDL off": functools.partial(theirs, False),
            "PDL on": functools.partial(theirs, True),
        },
    }
    expected = functools.cache(lambda: in_order(logits()))
    contenders = {
        name: Contender(variants[name], expected, result=result)
        for name in names
        if name in variants
    }
    return Workload(contenders, first.weights.new_empty(1), rotation)
