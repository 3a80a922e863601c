"""The indexer's best keys for each token, from a band of tokens' logits at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..._errors import ArgumentError
from ...lang._dtypes import BY_NAME
from ...lang._schedule import count_in
from ...lang._sizes import cdiv
from ...runtime import View, bind, empty, scratch, view_of
from .._op import Op
from .._top_k import MAX_K, top_k
from . import _shape, indexer_logits

# A band this large keeps every SM busy for far longer than its launches take.
_MOST_LOGIT_BYTES = 256 << 20
# Each band of a tensor then starts as aligned as the whole, and so needs no kernel of its own.
_BAND_UNIT = 16


def indexer_top_k(
    q: Any,
    k: Any,
    k_scale: Any,
    weights: Any,
    starts: Any,
    ends: Any,
    count: int,
    *,
    mask: Any = None,
    out: Any = None,
    num_sms: int | None = None,
) -> Any:
    """`top_k` of `indexer_logits`, within each token's keys, without keeping all the logits.

    It works through the tokens in bands, and so keeps at most 256 MiB of logits, or 16 rows if
    those are more.

    Args:
        q: E4M3 `[T, H, D]`.
        k: E4M3 `[S, D]`.
        k_scale: `[S]`.
        weights: `[T, H]`.
        starts: int32 `[T]`. Token `t` has the keys `starts[t] <= j < ends[t]`.
        ends: int32 `[T]`.
        count: How many keys each token keeps, from 1 to 2048.
        mask: `[T, S]`, added to the logits.
        out: `[T, count]` int32. It is allocated if left out.
        num_sms: The most SMs to use.
    """
    count = count_in("count", count, 1, MAX_K)
    tokens, keys = _shape(q, "q", 3)[0], _shape(k, "k", 2)[0]
    if out is None:
        out = _results(q, count)
    rows = {"q": q, "weights": weights, "starts": starts, "ends": ends, "mask": mask, "out": out}
    for name, found in zip(rows, bind(*rows.values()).arguments, strict=True):
        is_absent = name == "mask" and found.kind == "none"
        if not is_absent and (found.kind != "tensor" or found.shape[:1] != (tokens,)):
            raise ArgumentError(f"`{name}` must be a tensor of {tokens} rows, as `q` is")

    pitch = cdiv(max(keys, 1), 4) * 4
    most = max(_MOST_LOGIT_BYTES // (4 * pitch * _BAND_UNIT), 1) * _BAND_UNIT
    bands = max(cdiv(tokens, most), 1)
    height = max(cdiv(tokens, bands * _BAND_UNIT), 1) * _BAND_UNIT
    logits = scratch(q, (min(height, tokens), keys), "f32", (pitch, 1))
    for first in range(0, max(tokens, 1), height):
        size = min(height, tokens - first)
        own = {name: _band(tensor, first, size) for name, tensor in rows.items()}
        ranges = {"starts": own["starts"], "ends": own["ends"], "num_sms": num_sms}
        operands = own["q"], k, k_scale, own["weights"]
        scores = indexer_logits(
            *operands, **ranges, mask=own["mask"], fill=False, out=_band(logits, 0, size)
        )
        top_k(scores, count, **ranges, out=own["out"])
    return out


def _band(tensor: Any, first: int, size: int) -> Any:
    whole = view_of(tensor)
    if not isinstance(whole, View):
        return None if tensor is None else tensor[first : first + size]
    # The kernels refuse any other dtype by name.
    itemsize = BY_NAME[whole.dtype].itemsize if whole.dtype in BY_NAME else 0
    address = whole.address + first * whole.strides[0] * itemsize
    return replace(whole, address=address, shape=(size, *whole.shape[1:]))


def _results(q: Any, count: int) -> Any:
    return empty(q, (_shape(q, "q", 3)[0], count), "i32")


# The two ops that it calls keep the plans.
OP = Op(indexer_top_k, lambda *_: None, _results)
