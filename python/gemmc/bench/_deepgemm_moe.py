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
_CHUNK = 128


def _quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (blocks / scales).flatten(-2), scales[..., 0]


def _ranks(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each pair's rank among those of its expert, and each expert's count."""
    size = len(ids) if len(ids) <= _MOST_COMPARED_PAIRS else _CHUNK
    chunks = torch.nn.functional.pad(ids, (0, -len(ids) % size), value=-1).view(-1, size)
    every, chunk, pair = (torch.arange(n, device=ids.device) for n in (experts, *chunks.shape))
    counts = (chunks == every[:, None, None]).sum(2, dtype=torch.int32)
    same = (chunks[:, None] == chunks[..., None]) & (pair < pair[:, None])
    ranks = same.sum(2, dtype=torch.int32)
    if len(chunks) > 1:
        ranks = ranks + (counts.cumsum(1, dtype=torch.int32) - counts)[chunks, chunk[:, None]]
    return ranks.flatten()[: len(ids)], counts.sum(1, dtype=torch.int32)


def _route(ids: Tensor, experts: int, layout: str, room: int, rows: int) -> tuple[Tensor, Tensor]:
    """Each pair's row, and the tensor that tells DeepGEMM the groups.

    `room` is an expert's capacity, or the multiple to which its rows are padded.
    """
    if layout == "ids" and len(ids) == 1:
        # One token's experts all differ, so there is nothing to sort.
        row = torch.arange(rows, device=ids.device)
        return row[::room].clone(), torch.where(row % room == 0, ids[0, row // room], -1)
    ids = ids.flatten()
    ranks, counts = _ranks(ids, experts)
    if layout == "masked":
        return ids * room + ranks, counts
    padded = (counts + room - 1) // room * room
    starts = padded.cumsum(0, dtype=torch.int32) - padded
    places = starts[ids] + ranks
    if layout == "ends":
        return places, starts + counts
    owners = ids.new_full((rows,), -1)
    owners[places] = ids
    return places, owners


def _scatter(values: Tensor, scales: Tensor, places: Tensor, into: tuple[Tensor, Tensor]) -> None:
    """Writes only the routed rows of FP8 `[groups, rows, K]` and scales `[groups, K/128, rows]`."""
    groups, rows, _ = into[0].shape
    group, row = (places // rows, places % rows) if groups > 1 else (places * 0, places)
    into[0][group, row] = values.to(torch.float8_e4m3fn).view(torch.uint8)
    into[1][group, :, row] = scales


def _permute(
    x: Tensor, ids: Tensor, experts: int, layout: str, room: int, into: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    places, groups = _route(ids, experts, layout, room, into[0].shape[1])
    values, scales = _quantised(x)
    _scatter(values[:, None], scales[:, None], places.view(ids.shape), into)
    return places, groups


def _activate(both: Tensor, places: Tensor) -> Tensor:
    gate, up = both.flatten(0, 1)[places].chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


def _requantise(hidden: Tensor, places: Tensor, into: tuple[Tensor, Tensor]) -> None:
    """Compiled with `_activate`, this becomes a looped reduction that takes twice as long."""
    _scatter(*_quantised(hidden), places, into)


def _combine(results: Tensor, places: Tensor, weights: Tensor, out: Tensor) -> None:
    """Inductor's code for `sum(1)` takes three times as long."""
    rows, places = results.flatten(0, 1), places.view(weights.shape)
    out.copy_(sum(rows[places[:, k]].float() * weights[:, k, None] for k in range(TOP)))


def variants(shape: Shape) -> dict[str, Callable[[Layer], None]]:
    """Each of DeepGEMM's layouts that suits the batch, with and without dependent launch."""
    tokens, experts, h, f = shape
    pairs = tokens * TOP
    if 1 < tokens <= _MOST_MASKED_TOKENS:
        layouts, room = ["masked"], round_up(tokens, BLOCK)
        size = experts, room
    else:
        layouts = ["ids"] if tokens == 1 else ["ids", "ends"]
        room = 64 if pairs <= 48 * experts else BLOCK
        size = 1, min(pairs, pairs // room + experts) * room
    zeros = functools.partial(torch.zeros, device="cuda")
    a, hidden = (
        (zeros(*size, k, dtype=torch.uint8), zeros(size[0], k // BLOCK, size[1])) for k in (h, f)
    )
    both, results = (zeros(*size, n, dtype=torch.bfloat16) for n in (2 * f, h))
    # Every case is compiled for its own sizes, and the limit on recompiling counts across cases.
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, dynamic=False, fullgraph=True)
    permute = compiled(_permute)
    # `permute` has checked the places.
    activate, requantise, combine = (
        compiled(function, options={"assert_indirect_indexing": False})
        for function in (_activate, _requantise, _combine)
    )

    def run(layout: str, pdl: bool, layer: Layer) -> None:
        def multiply(x: tuple[Tensor, Tensor], w: tuple[Tensor, Tensor], out: Tensor) -> None:
            values, scales = x[0].view(torch.float8_e4m3fn), x[1].transpose(1, 2)
            expected = cdiv(pairs, experts)
            if layout == "masked":
                deep_gemm.m_grouped_fp8_gemm_nt_masked((values, scales), w, out, groups, expected)
                return
            ends = {"use_psum_layout": True, "expected_m_for_psum_layout": expected}
            deep_gemm.set_mk_alignment_for_contiguous_layout(room)
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                (values[0], scales[0]), w, out[0], groups, **(ends if layout == "ends" else {})
            )
            deep_gemm.set_mk_alignment_for_contiguous_layout(BLOCK)

        deep_gemm.set_pdl(pdl)
        places, groups = permute(layer.x, layer.ids, experts, layout, room, a)
        multiply(a, (layer.w13, layer.w13_scale), both)
        requantise(activate(both, places), places, hidden)
        multiply(hidden, (layer.w2, layer.w2_scale), results)
        combine(results, places, layer.weights, layer.out.detach())

    return {
        f"{layout}, PDL {'on' if pdl else 'off'}": functools.partial(run, layout, pdl)
        for layout in layouts
        for pdl in (False, True)
    }
