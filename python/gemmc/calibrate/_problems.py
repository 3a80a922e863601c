"""Random problems for the sweep, each with its result from PyTorch."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..lang._schedule import Schedule
from ..lang._sizes import cdiv
from ..ops._indexer import indexer
from ..runtime import torch_dtype
from . import _workloads
from ._kernels import linear
from ._trials import Trial, aligned_to

_HEADS, _DEPTH = 64, 128


class Problem(NamedTuple):
    trial: Trial
    out: int
    """Which argument is the result."""
    expected: Any


def _random(where: str, dtype: str, *shape: int) -> Any:
    import torch

    return torch.randn(shape, device=where).to(torch_dtype(dtype))


def _scales(where: str, *shape: int) -> Any:
    return _random(where, "f32", *shape).abs() + 0.5


def _shuffled(where: str, count: int) -> Any:
    import torch

    return torch.randperm(count, dtype=torch.int32, device=where)


def dense(
    where: str,
    shape: tuple[int, int, int],
    tile: tuple[int, int],
    *,
    align_a: int = 16,
    align_b: int = 16,
    scales_by_row: bool = False,
    bias: bool = False,
    **schedule: Any,
) -> Problem:
    m, n, k = shape
    a, b = _random(where, "e4m3", m, k), _random(where, "e4m3", n, k)
    a_scale = _scales(where, m, k // 128) if scales_by_row else _scales(where, k // 128, m).T
    b_scale, added = _scales(where, cdiv(n, 128), k // 128), _scales(where, n) * k**0.5
    x = a.float() * a_scale.repeat_interleave(128, 1)
    w = b.float() * b_scale.repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)
    expected = x @ w.T + added if bias else x @ w.T
    operands = aligned_to(a, align_a), a_scale, aligned_to(b, align_b), b_scale
    arguments = *operands, added if bias else None, expected.bfloat16()
    constants = {"BM": tile[0], "BN": tile[1], "BK": 128}
    return Problem(Trial(linear, arguments, Schedule(**schedule), constants), 5, expected)


def product(
    where: str,
    shape: tuple[int, int, int],
    tile: tuple[int, int],
    dtype: str,
    *,
    align_a: int = 16,
    gathered: bool = False,
    row_scale: bool = False,
    residual: bool = False,
    **schedule: Any,
) -> Problem:
    m, n, k = shape
    a, b = _random(where, dtype, m, k), _random(where, dtype, n, k)
    rows = _shuffled(where, m) if gathered else None
    scale = _scales(where, m) if row_scale else None
    added = _random(where, "bf16", m, n) * k**0.5 if residual else None
    expected = a.float() @ b.float().T
    expected = expected if scale is None else expected * scale[:, None]
    expected = expected if rows is None else expected[rows.long()]
    expected = expected if added is None else expected + added
    arguments = aligned_to(a, align_a), rows, scale, b, added, expected.bfloat16()
    constants = {"BM": tile[0], "BN": tile[1]}
    trial = Trial(_workloads.product, arguments, Schedule(**schedule), constants)
    return Problem(trial, 5, expected)


def row_norms(
    where: str, shape: tuple[int, int], tile: tuple[int, int], **schedule: Any
) -> Problem:
    x = _random(where, "bf16", *shape)
    expected, constants = x.float().norm(dim=1), {"BM": tile[0], "BK": tile[1]}
    trial = Trial(_workloads.row_norms, (x, expected.clone()), Schedule(**schedule), constants)
    return Problem(trial, 1, expected)


def paged(
    where: str, sequences: int, tokens: int, context: int, page: int, **schedule: Any
) -> Problem:
    """The indexer, with one sequence to a share."""
    import torch

    pages, rows = sequences * context // page, sequences * tokens
    q = _random(where, "e4m3", sequences, tokens, _HEADS, _DEPTH)
    k, k_scale = _random(where, "e4m3", pages, page, _DEPTH), _scales(where, pages, page)
    weights, table = _random(where, "f32", rows, _HEADS), _shuffled(where, pages)
    keys = k.float()[table.long()].view(sequences, 1, context, _DEPTH)
    scores = (q.float() @ keys.mT).relu().view(rows, _HEADS, context)
    scales = k_scale[table.long()].view(sequences, context).repeat_interleave(tokens, 0)
    expected = (weights[:, None] @ scores)[:, 0] * scales
    lengths, cuts = table.new_full((sequences, tokens), context), table.new_zeros((2, sequences))
    cuts[0] = torch.arange(sequences)
    operands = q, k, k_scale, weights, lengths, table.view(sequences, -1), context
    pieces = 2 if tokens > 2 else 1
    trial = Trial(
        indexer.paged_logits,
        (*operands, expected.clone(), cuts),
        Schedule(warpgroups=1, unroll=1, in_flight=pieces, **schedule),
        {"TILING": indexer.Tiling(1, tokens, _HEADS, pieces)},
    )
    return Problem(trial, 7, expected)
