"""The indexer's logits for the last T tokens of a prompt of S keys: causal, and with no fill."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from ..jit.autotune._timing import plan_rotation
from ._work import BenchError, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

DIMENSIONS = ("T", "S")
SUITES: dict[str, list[Shape]] = {
    "baseline": [(2048, 8192), (4096, 32768)],
    "extra": [(256, 65536), (1000, 20000), (4096, 4096)],
}
HEADS, DEPTH = 64, 128


def rows(shape: Shape) -> int:
    return shape[0]


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    import torch

    from ..ops import indexer_logits
    from ._indexer import contenders, reference

    tokens, keys = shape
    if tokens > keys:
        raise BenchError(f"a prompt of {keys} keys does not have {tokens} tokens")
    rotation = plan_rotation(
        (tokens * HEADS + keys) * (DEPTH + 4) + 4 * tokens * keys,
        rows=tokens * HEADS,
        products=tokens * HEADS * keys * DEPTH,
    )
    sets = rotation.sets
    q = [x.view(tokens, HEADS, DEPTH) for x in pool.activations(sets, tokens * HEADS, DEPTH)]
    k = pool.weights(sets, keys, DEPTH)
    k_scale = [x[:, 0] for x in pool.activation_scales(sets, keys, DEPTH)]
    device = k[0].device
    random = torch.Generator(device).manual_seed(0)
    weights = torch.randn(sets, tokens, HEADS, generator=random, device=device).unbind()
    ends = torch.arange(keys - tokens, keys, dtype=torch.int32, device=device) + 1
    starts = torch.zeros_like(ends)
    out = torch.empty(sets, tokens, keys, device=device).unbind()

    def ours(i: int) -> Tensor:
        indexer_logits(q[i], k[i], k_scale[i], weights[i], starts, ends, fill=False, out=out[i])
        return out[i]

    def deepgemm(i: int) -> Tensor:
        from deep_gemm import fp8_fp4_mqa_logits

        operands = (q[i], None), (k[i], k_scale[i]), weights[i], starts, ends
        return cast("Tensor", fp8_fp4_mqa_logits(*operands, max_seqlen_k=keys))

    def expected() -> Tensor:
        return reference(q[0], k[0], k_scale[0], weights[0])

    return Workload(contenders(names, sets, ours, deepgemm, ends, expected), out[0], rotation)
