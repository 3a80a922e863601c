"""The indexer's logits for the last T tokens of a prompt of S keys: causal, and with no fill."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, cast

from ..jit.autotune._timing import Rotation, plan_rotation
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


class Prompt(NamedTuple):
    q: Tensor
    k: Tensor
    k_scale: Tensor
    weights: Tensor
    starts: Tensor
    ends: Tensor


def prompts(shape: Shape, pool: Pool) -> tuple[list[Prompt], Rotation]:
    """The operand sets to rotate through, and how to time them."""
    import torch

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
    operands = zip(q, k, k_scale, weights, strict=True)
    return [Prompt(*tensors, starts, ends) for tensors in operands], rotation


def deepgemm_logits(library: ModuleType, x: Prompt) -> Tensor:
    operands = (x.q, None), (x.k, x.k_scale), x.weights, x.starts, x.ends
    return cast("Tensor", library.fp8_fp4_mqa_logits(*operands, max_seqlen_k=len(x.k)))


def workload(shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
    from ..ops import indexer_logits
    from ._indexer import contenders, reference

    sets, rotation = prompts(shape, pool)
    out = sets[0].weights.new_empty(len(sets), *shape).unbind()

    def ours(i: int) -> Tensor:
        indexer_logits(*sets[i], fill=False, out=out[i])
        return out[i]

    def deepgemm(library: ModuleType, i: int) -> Tensor:
        return deepgemm_logits(library, sets[i])

    def expected() -> Tensor:
        return reference(*sets[0][:4])

    found = contenders(names, len(sets), ours, deepgemm, sets[0].ends, expected)
    return Workload(found, out[0], rotation)
