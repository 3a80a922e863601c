"""An expert layer from DeepGEMM's grouped products, with `torch.compile`d code between them."""

import functools
from collections.abc import Callable

import deep_gemm
import torch
from torch import Tensor

from ._data import BLOCK, cdiv, round_up
from ._moe import TOP, Layer
from ._work import Shape

# Up to this many tokens, every expert gets room for all of them, as in decoding.
_MOST_MASKED_TOKENS = 128
_MOST_COMPARED_PAIRS = 1024


def _quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (blocks / scales).flatten(-2), scales[..., 0]


def _route(ids: Tensor, experts: int, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair's row, each expert's count, and without a capacity each row's expert."""
    ids = ids.flatten().long()
    pairs, every = (torch.arange(size, device=ids.device) for size in (len(ids), experts))
    counts = (ids == every[:, None]).sum(1)
    if len(ids) <= _MOST_COMPARED_PAIRS:
        ranks = ((ids == ids[:, None]) & (pairs < pairs[:, None])).sum(1)
    else:
        ordered, order = ids.short().sort()
        ranks = torch.empty_like(ids)
        ranks[order] = pairs - (counts.cumsum(0) - counts)[ordered.long()]
    if capacity:
        return ids * capacity + ranks, counts.int(), counts.int()
    padded = (counts + BLOCK - 1) // BLOCK * BLOCK
    places = (padded.cumsum(0) - padded)[ids] + ranks
    owners = ids.new_full((round_up(len(ids) + experts * (BLOCK - 1), BLOCK),), -1).int()
    owners[places] = ids.int()
    return places, counts.int(), owners


def _scatter(values: Tensor, scales: Tensor, places: Tensor, into: tuple[Tensor, Tensor]) -> None:
    """Writes only the routed rows of FP8 `[groups, rows, K]` and scales `[groups, K/128, rows]`."""
    group, row = places // into[0].shape[1], places % into[0].shape[1]
    into[0][group, row] = values.to(torch.float8_e4m3fn).view(torch.uint8)
    into[1][group, :, row] = scales


def _permute(
    x: Tensor, ids: Tensor, experts: int, capacity: int, into: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    places, counts, owners = _route(ids, experts, capacity)
    values, scales = _quantised(x)
    _scatter(values[:, None], scales[:, None], places.view(ids.shape), into)
    return places, counts, owners


def _activate(both: Tensor, places: Tensor, into: tuple[Tensor, Tensor]) -> None:
    gate, up = both.flatten(0, 1)[places].float().chunk(2, 1)
    _scatter(*_quantised(torch.nn.functional.silu(gate) * up), places, into)


def _combine(results: Tensor, places: Tensor, weights: Tensor, out: Tensor) -> None:
    own = results.flatten(0, 1)[places.view(weights.shape)]
    out.copy_((own.float() * weights[..., None]).sum(1))


def variants(shape: Shape) -> dict[str, Callable[[Layer], None]]:
    tokens, experts, h, f = shape
    capacity = round_up(tokens, BLOCK) if tokens <= _MOST_MASKED_TOKENS else 0
    size = (
        (experts, capacity)
        if capacity
        else (1, round_up(tokens * TOP + experts * (BLOCK - 1), BLOCK))
    )
    zeros = functools.partial(torch.zeros, device="cuda")
    a, hidden = (
        (zeros(*size, k, dtype=torch.uint8), zeros(size[0], k // BLOCK, size[1])) for k in (h, f)
    )
    both, results = (zeros(*size, n, dtype=torch.bfloat16) for n in (2 * f, h))
    # Every case is compiled for its own sizes, and the limit on recompiling counts across cases.
    torch.compiler.reset()
    permute, activate, combine = (
        torch.compile(function, dynamic=False, fullgraph=True)
        for function in (_permute, _activate, _combine)
    )

    def run(pdl: bool, layer: Layer) -> None:
        def multiply(x: tuple[Tensor, Tensor], w: tuple[Tensor, Tensor], out: Tensor) -> None:
            values, scales = x[0].view(torch.float8_e4m3fn), x[1].transpose(1, 2)
            if capacity:
                expected = cdiv(tokens * TOP, experts)
                deep_gemm.m_grouped_fp8_gemm_nt_masked((values, scales), w, out, counts, expected)
            else:
                deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                    (values[0], scales[0]), w, out[0], owners
                )

        deep_gemm.set_pdl(pdl)
        places, counts, owners = permute(layer.x, layer.ids, experts, capacity, a)
        multiply(a, (layer.w13, layer.w13_scale), both)
        activate(both, places, hidden)
        multiply(hidden, (layer.w2, layer.w2_scale), results)
        combine(results, places, layer.weights, layer.out.detach())

    return {"PDL off": functools.partial(run, False), "PDL on": functools.partial(run, True)}
