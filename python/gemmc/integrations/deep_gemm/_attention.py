"""The lightning indexer's logits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ... import ops, runtime
from ...lang._dtypes import BY_NAME, f32
from ...lang._schedule import count_in
from ...lang._sizes import cdiv
from ...ops import _indexer
from ...ops._options import dtype_among
from ...runtime import _emulate
from ._checks import BLACKWELL, FP4, expect, is_torch, pair, refuse, tensor
from ._libraries import library_of
from ._settings import settings

# Engines' top-k kernels may count on rows that are as aligned as DeepGEMM's.
_ROW_BYTES = 1024
_MAX_KEYS = 2**30

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _empty_logits(like: Any, rows: int, columns: int, dtype: str) -> Any:
    unit = _ROW_BYTES // BY_NAME[dtype].itemsize
    return runtime.empty(like, (rows, cdiv(columns, unit) * unit), dtype)[:, :columns]


def _queries(q: Any) -> Any:
    values, scales = pair(q, "q")
    if scales is not None:
        refuse("FP4 queries, which a scale in `q` selects", FP4)
    return values


def _lens_by_token(context_lens: Any, batch: int, tokens: int) -> Any:
    """`[B, Q]`. A length for each sequence is that of its last token, which sees the others."""
    if len(tensor(context_lens, "context_lens", 1, 2).shape) == 2:
        return context_lens
    expect(context_lens, "context_lens", [batch], "i32")
    if tokens == 1:
        return context_lens[:, None]
    library = library_of(context_lens)
    place = {"device": context_lens.device} if is_torch(context_lens) else {}
    return context_lens[:, None] + library.arange(1 - tokens, 1, dtype=library.int32, **place)


def _or_without_clean_logits(position: int, *later: str) -> Callable[[_Function], _Function]:
    """DeepGEMM 2.8 dropped the flag at `position`, so anything else there begins `later`."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def either(*arguments: Any, **keywords: Any) -> Any:
            rest = arguments[position:]
            if not rest or len(rest) > len(later) or _is_flag(rest, later):
                return function(*arguments, **keywords)
            named = dict(zip(later, rest, strict=False))
            return function(*arguments[:position], clean_logits=False, **named, **keywords)

        return cast(_Function, either)

    return decorate


def _is_flag(rest: tuple[Any, ...], later: tuple[str, ...]) -> bool:
    """Whether `rest` begins with `clean_logits`. A number is one unless a size may stand there."""
    if isinstance(rest[0], bool):
        return True
    # In 2.8 a dtype follows the size.
    number = rest[1:2] if later[0] == "max_seqlen_k" else rest[:1]
    return any(isinstance(value, int) for value in number)


@_or_without_clean_logits(5, "max_seqlen_k", "logits_dtype", "schedule_meta")
def fp8_fp4_mqa_logits(
    q: Any,
    kv: Any,
    weights: Any,
    cu_seq_len_k_start: Any,
    cu_seq_len_k_end: Any,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: Any = f32,
    schedule_meta: Any = None,
) -> Any:
    """`gemmc.ops.indexer_logits`, for `q` as `(values, None)` and `kv` as `(keys, scales)`.

    With `max_seqlen_k`, the result has that many columns, and each row begins at its first key.
    `schedule_meta` has no effect, as each call shares out its own work.

    The keys' scales may also be `[N, 1]`. `max_seqlen_k` is taken together with `clean_logits`, and
    the rest of each row then gets -inf.

    As in DeepGEMM 2.8, `max_seqlen_k, logits_dtype, schedule_meta` may stand from the sixth place
    on. The sixth is 2.6's `clean_logits` if it is a `bool`, or if an integer follows it.
    """
    values, (k, k_scale) = _queries(q), pair(kv, "kv")
    starts, ends = cu_seq_len_k_start, cu_seq_len_k_end
    dtype = dtype_among(logits_dtype, ("f32", "bf16"), "logits_dtype").name
    width = count_in("max_seqlen_k", max_seqlen_k, 0, _MAX_KEYS)
    keys = tensor(k, "kv[0]", 2).shape[0]
    if getattr(k_scale, "shape", None) == (keys, 1):
        k_scale = k_scale[:, 0]
    logits = _empty_logits(values, tensor(values, "q", 3).shape[0], width or keys, dtype)
    options: dict[str, Any] = {"fill": clean_logits, "out": logits, "num_sms": settings.num_sms}
    ops.indexer_logits(values, k, k_scale, weights, starts, ends, max_keys=width or None, **options)
    return logits


def get_paged_mqa_logits_metadata(
    context_lens: Any, block_kv: int, num_sms: int, indices: Any = None
) -> Any:
    """Where each SM's share of the keys starts, in DeepGEMM's shape of `[num_sms + 1, 2]`.

    Engines keep a buffer of that shape, and use one result for every layer of a step. Its numbers
    mean nothing to a real DeepGEMM. Metadata of other lengths only costs speed. `context_lens` is
    `[B, Q]` or `[B]`.
    """
    if indices is not None:
        refuse("`indices`", BLACKWELL)
    expect(context_lens, "context_lens", tensor(context_lens, "context_lens", 1, 2).shape, "i32")
    count_in("block_kv", block_kv, 1, 256)
    metadata = runtime.empty(context_lens, (count_in("num_sms", num_sms, 1, 2**16) + 1, 2), "i32")
    metadata[...] = 0
    # Like the layout helpers, this also takes tensors that no kernel can read. Zeros are valid.
    if getattr(metadata, "is_cuda", False) or _emulate.current.get():
        lengths = context_lens if len(context_lens.shape) == 2 else context_lens[:, None]
        _indexer.share_among_sms(lengths, metadata[:-1].T)
    return metadata


@_or_without_clean_logits(7, "logits_dtype", "indices")
def fp8_fp4_paged_mqa_logits(
    q: Any,
    kv_cache: Any,
    weights: Any,
    context_lens: Any,
    block_table: Any,
    schedule_meta: Any,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: Any = f32,
    indices: Any = None,
) -> Any:
    """`gemmc.ops.paged_indexer_logits`, for `q` as `(values, None)`.

    `context_lens` is `[B, Q]`, or `[B]` with the keys of each sequence's last token. Token `j` then
    has `context_lens[b] - Q + 1 + j` keys, which for Q > 1 costs two small launches.

    As in DeepGEMM 2.8, `logits_dtype, indices` may stand from the eighth place on.
    """
    if indices is not None:
        refuse("`indices`", BLACKWELL)
    values = _queries(q)
    dtype = dtype_among(logits_dtype, ("f32", "bf16"), "logits_dtype").name
    columns = count_in("max_context_len", max_context_len, 0, _MAX_KEYS)
    batch, tokens = tensor(values, "q", 4).shape[:2]
    context_lens = _lens_by_token(context_lens, batch, tokens)
    logits = _empty_logits(values, batch * tokens, columns, dtype)
    # Without metadata, one more launch shares out the work.
    shares = schedule_meta[:-1].T if getattr(schedule_meta, "shape", ())[1:] == (2,) else None
    inputs = values, kv_cache, weights, context_lens, block_table
    _indexer.run_paged(*inputs, None, shares, clean_logits, logits, settings.num_sms, by_sms=True)
    return logits


def fp8_mqa_logits(
    q: Any,
    kv: Any,
    weights: Any,
    cu_seq_len_k_start: Any,
    cu_seq_len_k_end: Any,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Any:
    """`fp8_fp4_mqa_logits` in FP32, for a bare `q`."""
    ranges = cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_fp4_mqa_logits((q, None), kv, weights, *ranges, clean_logits, max_seqlen_k)


def fp8_paged_mqa_logits(
    q: Any,
    kv_cache: Any,
    weights: Any,
    context_lens: Any,
    block_table: Any,
    schedule_meta: Any,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Any = None,
) -> Any:
    """`fp8_fp4_paged_mqa_logits` in FP32, for a bare `q`."""
    inputs = (q, None), kv_cache, weights, context_lens, block_table, schedule_meta
    return fp8_fp4_paged_mqa_logits(*inputs, max_context_len, clean_logits, indices=indices)
