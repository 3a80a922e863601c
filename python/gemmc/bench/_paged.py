"""The indexer's logits for B sequences of Q tokens, with no fill.

Contexts have 0.7 to 1.3 times S keys, in shuffled pages. Each library splits the work among the SMs
beforehand, outside the timing, as a model does that once for all its layers.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, cast

from ..jit.autotune._timing import plan_rotation
from ._mqa import DEPTH, HEADS
from ._work import Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

DIMENSIONS = ("B", "Q", "S")
SUITES: dict[str, list[Shape]] = {
    "baseline": [(64, 1, 8192), (256, 2, 8192)],
    "extra": [(4, 1, 65536), (32, 2, 32768), (4096, 1, 1024)],
}
_PAGE = 64


def rows(shape: Shape) -> int:
    return shape[0]


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    import torch

    from ..ops import paged_indexer_logits, paged_indexer_shares
    from ._indexer import contenders, reference

    batch, queries, mean = shape
    random = torch.Generator().manual_seed(0)
    lengths = ((0.7 + 0.6 * torch.rand(batch, generator=random)) * mean).int().clamp_(min=queries)
    counts = (lengths + _PAGE - 1) // _PAGE
    pages, width, tokens = int(counts.sum()), int(counts.max()), batch * queries
    table = torch.zeros(batch, width, dtype=torch.int32)
    table[torch.arange(width) < counts[:, None]] = torch.randperm(pages, generator=random).int()
    keys = pages * _PAGE
    rotation = plan_rotation(
        (keys + tokens * HEADS) * (DEPTH + 4) + 4 * queries * keys,
        rows=tokens,
        products=keys * queries * HEADS * DEPTH,
    )
    sets = rotation.sets
    q = [
        x.view(batch, queries, HEADS, DEPTH) for x in pool.activations(sets, tokens * HEADS, DEPTH)
    ]
    k = [x.view(pages, _PAGE * DEPTH) for x in pool.weights(sets, keys, DEPTH)]
    k_scale = [x[:, 0].view(pages, _PAGE) for x in pool.activation_scales(sets, keys, DEPTH)]
    cache = [
        torch.cat([x.view(torch.uint8) for x in parts], 1).view(pages, _PAGE, 1, DEPTH + 4)
        for parts in zip(k, k_scale, strict=True)
    ]
    device = k[0].device
    table = table.to(device)
    ends = (lengths[:, None] - torch.arange(queries).flip(0)).int().to(device)
    weights = torch.randn(sets, tokens, HEADS, generator=random).to(device).unbind()
    out = torch.empty(sets, tokens, width * _PAGE, device=device).unbind()

    shares = functools.cache(lambda: paged_indexer_shares(ends, heads=HEADS))

    def ours(i: int) -> Tensor:
        operands = q[i], cache[i], weights[i], ends, table
        paged_indexer_logits(*operands, shares=shares(), fill=False, out=out[i])
        return out[i]

    @functools.cache
    def schedule(library: ModuleType) -> object:
        return library.get_paged_mqa_logits_metadata(ends, _PAGE, library.get_num_sms())

    def deepgemm(library: ModuleType, i: int) -> Tensor:
        operands = (q[i], None), cache[i], weights[i], ends, table, schedule(library), width * _PAGE
        return cast("Tensor", library.fp8_fp4_paged_mqa_logits(*operands))

    def expected() -> Tensor:
        values = k[0].bfloat16()
        parts = [
            reference(x, values[own].view(-1, DEPTH), k_scale[0][own].view(-1), w)
            for x, own, w in zip(q[0], table, weights[0].split(queries), strict=True)
        ]
        return torch.cat(parts)

    return Workload(contenders(names, sets, ours, deepgemm, ends, expected), out[0], rotation)
