"""The lightning indexer's logits, over contiguous or paged keys."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from ... import runtime
from ..._errors import ArgumentError, CompileError
from ...jit import _target
from ...jit._kernel import Kernel
from ...lang._dtypes import e4m3, f32, i32
from ...lang._schedule import count_in
from ...lang._signature import stand_in
from ...lang._sizes import cdiv
from ...runtime import Argument, Call, Device, View, bind, empty, scratch, view_of
from .._op import Op, checked_sms, prepare
from .._options import switch
from . import _schedules, indexer
from .indexer import KEYS, Tiling

_MAX_HEADS = 128
_DEPTHS = (32, 64, 128)
_MAX_PAGE = 256
_MAX_QUERIES = 8
# Keeps the coordinates of a last, partial tile within 32 bits.
_MAX_KEYS = 2**30
_SCALE_BYTES = 4
# What starting a sequence costs an SM, in tiles of keys: each of its CTAs loads the queries.
_SM_SETUP = 5
_PAGED_NAMES = {"k": "cache", "k_scale": "cache", "cuts": "shares"}
_ANY_SHARES = stand_in(i32[2, 3], "shares")


class _Sharing(NamedTuple):
    """The constants of `balance`, and how many shares it makes."""

    group: int
    setup: int
    shares: int


class _Launches(NamedTuple):
    fill: runtime.Kernel
    logits: runtime.Kernel | None = None
    """None if no token can have a key."""
    balance: runtime.Kernel | None = None
    """None if the caller gave the shares."""
    shares: int = 0


def indexer_logits(
    q: Any,
    k: Any,
    k_scale: Any,
    weights: Any,
    starts: Any,
    ends: Any,
    *,
    mask: Any = None,
    max_keys: int | None = None,
    fill: bool = True,
    out: Any = None,
    num_sms: int | None = None,
) -> Any:
    """`out[t, j] = k_scale[j] * sum(weights[t, h] * relu(q[t, h] @ k[j]) for each h)`, in FP32.

    H is 1 to 128 and D is 32, 64 or 128, and both are compiled in. The result has at most 2^30
    columns. Every tensor may have any strides. TMA carries the keys when their rows are contiguous
    and 16-byte aligned; other layouts go by a slower transfer, with a warning.

    Args:
        q: E4M3 `[T, H, D]`.
        k: E4M3 `[S, D]`.
        k_scale: FP32 `[S]`.
        weights: `[T, H]` in FP32, BF16 or FP16. Fold the scales of `q` into them.
        starts: int32 `[T]`. Token `t` has the keys `starts[t] <= j < ends[t]`.
        ends: int32 `[T]`. The range is cut to the S keys, and is empty if it does not ascend.
        mask: `[T, S]` in FP32, BF16 or FP16, added to the logits of those keys.
        max_keys: If given, the result has this many columns, and key `j` goes to column
            `j - max(starts[t], 0)`.
        fill: Whether the other keys get -inf. If not, `out` keeps what it held there.
        out: `[T, S]` or `[T, max_keys]`, in FP32 or BF16. It is allocated, in FP32, if left out.
        num_sms: The most SMs to use.
    """
    if max_keys is not None:
        max_keys = count_in("max_keys", max_keys, 0, _MAX_KEYS)
        if out is not None and (columns := _shape(out, "out", 2)[1]) != max_keys:
            raise ArgumentError(f"`out` has {columns} columns, but `max_keys` is {max_keys}")
    if out is None:
        out = _logits_results(q, k, max_keys)
    kernel = indexer.logits if max_keys is None else indexer.logits_from_start
    operands = (q, k, k_scale, weights, starts, ends, mask, out)
    _run(LOGITS, kernel, operands, (starts, ends, None, _shape(k, "k", 2)[0]), None, fill, num_sms)
    return out


def _logits_results(q: Any, k: Any, max_keys: Any) -> Any:
    columns = _shape(k, "k", 2)[0] if max_keys is None else max_keys
    return empty(q, (_shape(q, "q", 3)[0], columns), "f32")


def paged_indexer_logits(
    q: Any,
    cache: Any,
    weights: Any,
    context_lens: Any,
    block_table: Any,
    *,
    max_context_len: int | None = None,
    shares: Any = None,
    fill: bool = True,
    out: Any = None,
    num_sms: int | None = None,
) -> Any:
    """`indexer_logits` for B sequences of Q tokens, whose keys lie in pages.

    It has that op's limits on sizes and layouts. Q and the page size are compiled in too. Pages
    that are not a multiple of 64 keys are gathered by `cp.async`, and not by TMA.

    Args:
        q: E4M3 `[B, Q, H, D]`, with Q from 1 to 8.
        cache: uint8 `[pages, page, 1, D + 4]`, in DeepGEMM's layout: a page holds its 1 to 256 E4M3
            keys, then their FP32 scales. Each page is contiguous, and starts at a multiple of 4
            bytes.
        weights: `[B * Q, H]` in FP32, BF16 or FP16.
        context_lens: int32 `[B, Q]`: how many keys each token has. Below 1 it has none. A context
            longer than the table or the result is cut to the shorter of the two.
        block_table: int32 `[B, width]`: each sequence's pages, in order. A page below 0 or past the
            cache has keys and scales of 0, so inside a context its logits are 0.
        max_context_len: The columns of the result; by default `width * page`, or those of `out`.
        shares: From `paged_indexer_shares`. If left out, one more launch makes them.
        fill: Whether the other keys get -inf. If not, `out` keeps what it held there.
        out: `[B * Q, max_context_len]`, in FP32 or BF16. It is allocated, in FP32, if left out.
        num_sms: The most SMs to use.
    """
    inputs = q, cache, weights, context_lens, block_table
    return run_paged(*inputs, max_context_len, shares, fill, out, num_sms)


def run_paged(
    q: Any,
    cache: Any,
    weights: Any,
    context_lens: Any,
    block_table: Any,
    max_context_len: int | None,
    shares: Any,
    fill: bool,
    out: Any,
    num_sms: int | None,
    by_sms: bool = False,
) -> Any:
    """`paged_indexer_logits`. With `by_sms`, its `shares` come from `share_among_sms`."""
    k, k_scale = _split_pages(cache, _shape(q, "q", 4)[3])
    reach = _shape(block_table, "block_table", 2)[1] * k.shape[1]
    if max_context_len is not None:
        max_context_len = count_in("max_context_len", max_context_len, 0, _MAX_KEYS)
    if out is None:
        out = _paged_results(q, cache, block_table, max_context_len)
    columns = _shape(out, "out", 2)[1]
    if max_context_len not in (None, columns):
        raise ArgumentError(
            f"`out` has {columns} columns, but `max_context_len` is {max_context_len}"
        )
    keys = min(reach, columns)
    operands = (q, k, k_scale, weights, context_lens, block_table, keys, out)
    ranges = None, None, context_lens, keys
    _run(PAGED, indexer.paged_logits, operands, ranges, shares, fill, num_sms, by_sms)
    return out


def _paged_results(q: Any, cache: Any, block_table: Any, max_context_len: Any) -> Any:
    batch, queries, _, _ = _shape(q, "q", 4)
    if max_context_len is None:
        max_context_len = _shape(block_table, "block_table", 2)[1] * _shape(cache, "cache", 4)[1]
    return empty(q, (batch * queries, max_context_len), "f32")


def paged_indexer_shares(
    context_lens: Any, *, heads: int = 64, page: int = 64, num_sms: int | None = None
) -> Any:
    """How `paged_indexer_logits` should split these contexts among the SMs.

    One result serves every layer of a step. Shares made for other arguments only cost speed.

    Args:
        context_lens: int32 `[B, Q]`.
        heads: H.
        page: The keys in a page.
        num_sms: The most SMs to use.
    """
    balance, count = SHARES.plan(bind(context_lens), (context_lens,), (heads, page, num_sms))
    shares = scratch(context_lens, (2, count), "i32")
    if balance:
        balance.launch(bind(None, None, context_lens, _MAX_KEYS, shares), num_sms)
    return shares


def share_among_sms(context_lens: Any, shares: Any) -> None:
    """Fills `shares[2, SMs]` for any number of heads. The CTAs of an SM divide its share.

    That balances a little less well than `paged_indexer_shares`, but fits DeepGEMM's metadata.
    """
    batch, queries = _shape(context_lens, "context_lens", 2)
    _check_queries("context_lens", queries)
    if batch:
        indexer.balance(None, None, context_lens, _MAX_KEYS, shares, GROUP=queries, SETUP=_SM_SETUP)


def _plan_balance(
    call: Call, arguments: Sequence[Any], heads: Any, page: Any, num_sms: Any
) -> tuple[runtime.Kernel | None, int]:
    """The kernel, unless there is no sequence, and how many shares it makes."""
    (context_lens,) = arguments
    batch, queries = _shape(context_lens, "context_lens", 2)
    options = _checked_sharing(heads, page, num_sms)
    if batch == 0:
        return None, 0
    device = _target.restricted(runtime.device_of(call, ["context_lens"]))
    sharing = _plan_shares(queries, *options, device)
    return _prepare_balance(
        (None, None, context_lens, _MAX_KEYS), context_lens, sharing
    ), sharing.shares


def _shares_results(context_lens: Any, heads: int, page: int, num_sms: int | None) -> Any:
    """What `paged_indexer_shares` allocates, for a tracer's tensor, which has no address."""
    batch, queries = _shape(context_lens, "context_lens", 2)
    place = context_lens.device
    device = _target.restricted(
        runtime.gpu(place.index) if place.type == "cuda" else runtime.EMULATOR
    )
    sharing = _plan_shares(int(queries), *_checked_sharing(heads, page, num_sms), device)
    return empty(context_lens, (2, sharing.shares if batch else 0), "i32")


def _checked_sharing(heads: Any, page: Any, num_sms: Any) -> tuple[int, int, int | None]:
    sizes = count_in("heads", heads, 1, _MAX_HEADS), count_in("page", page, 1, _MAX_PAGE)
    return *sizes, checked_sms(num_sms)


def _plan_shares(
    queries: int, heads: int, page: int, num_sms: int | None, device: Device
) -> _Sharing:
    """For the tiling that a usual call with these sizes gets."""
    _check_queries("context_lens", queries)
    depth, rows = max(_DEPTHS), 2 * queries
    q = stand_in(e4m3[2, queries, heads, depth], "q")._replace(device=device.ordinal)
    keys, tables = (e4m3[2, page, depth], f32[2, page]), (i32[2, queries], i32[2, 2])
    arguments = q, *keys, f32[rows, heads], *tables, page, f32[rows, page], _ANY_SHARES
    try:
        tiling = _choose(indexer.paged_logits, arguments, queries, heads)
    except CompileError:
        tiling = Tiling(1, 1, heads)
    return _sharing(tiling, _schedules.spans_pages(page), device, num_sms)


def _choose(kernel: Kernel, arguments: Sequence[Any], tokens: int | None, heads: int) -> Tiling:
    warpgroups = _schedules.count_warpgroups(tokens, heads)
    tilings = _schedules.tilings(warpgroups, tokens, heads)
    chosen = kernel.choose(
        *arguments, TILING=tilings, schedule=_schedules.open_schedule(warpgroups)
    )
    return cast(Tiling, chosen["TILING"])


def _sharing(tiling: Tiling, gathers: bool, device: Device, num_sms: int | None) -> _Sharing:
    """As many shares as CTAs run at once. Under a limit, an SM takes only one."""
    ctas, _, setup = _schedules.occupancy(tiling, gathers)
    count = num_sms if num_sms is not None and num_sms < device.sms else device.sms * ctas
    return _Sharing(tiling.group, setup, count)


def _prepare_balance(ranges: Sequence[Any], like: Any, sharing: _Sharing) -> runtime.Kernel:
    arguments = *ranges, scratch(like, _ANY_SHARES.shape, "i32")
    constants = {"GROUP": sharing.group, "SETUP": sharing.setup}
    return prepare(indexer.balance, bind(*arguments), arguments, constants, None)


def _shape(tensor: Any, name: str, rank: int) -> Sequence[int]:
    shape: Sequence[int] | None = getattr(tensor, "shape", None)
    if shape is None:
        found = bind(tensor).arguments[0]
        if found.kind != "tensor":
            what = found.dtype if hasattr(tensor, "__dlpack__") else f"a {type(tensor).__name__}"
            raise ArgumentError(f"`{name}` must be a tensor, but is {what}")
        shape = found.shape
    if len(shape) != rank:
        raise ArgumentError(f"`{name}` must have {rank} dimensions, not shape {list(shape)}")
    return shape


def _split_pages(cache: Any, depth: int) -> tuple[Any, Any]:
    """Views of the cache's keys, [pages, page, D], and scales, [pages, page]."""
    pages, page, *entry = _shape(cache, "cache", 4)
    described = bind(cache).arguments[0]
    if described.dtype != "u8":
        if described.kind == "other":
            raise ArgumentError(f"`cache` must be a tensor, but is {described.dtype}")
        raise ArgumentError(f"`cache` must have dtype uint8, not {described.dtype}")
    _check_depth(depth)
    size = depth + _SCALE_BYTES
    if entry != [1, size] or not 1 <= page <= _MAX_PAGE:
        raise ArgumentError(
            f"`cache` must have shape [pages, 1 to {_MAX_PAGE}, 1, D + 4 = {size}], "
            f"not {list(described.shape)}"
        )
    pitch, step, _, unit = described.strides
    if pages and (unit != 1 or (page > 1 and step != size)):
        raise ArgumentError("each page of `cache` must be contiguous")
    if described.address % _SCALE_BYTES or (pages > 1 and pitch % _SCALE_BYTES):
        raise ArgumentError("each page of `cache` must start at a multiple of 4 bytes")
    is_torch = hasattr(cache, "new_empty")
    if not is_torch and isinstance(whole := view_of(cache), View):
        return (
            replace(whole, dtype="e4m3", shape=(pages, page, depth), strides=(pitch, depth, 1)),
            replace(
                whole,
                address=whole.address + page * depth,
                dtype="f32",
                shape=(pages, page),
                strides=(pitch // _SCALE_BYTES, 1),
            ),
        )
    dtype = runtime.torch_dtype if is_torch else runtime.numpy_dtype
    flat = cache.reshape(pages, page * size)
    keys = flat[:, : page * depth].view(dtype("e4m3")).reshape(pages, page, depth)
    return keys, flat[:, page * depth :].view(dtype("f32"))


def _check_depth(depth: int) -> None:
    if depth not in _DEPTHS:
        raise ArgumentError(f"`q` must have heads of 32, 64 or 128 elements, not {depth}")


def _check_queries(name: str, queries: int) -> None:
    if not 1 <= queries <= _MAX_QUERIES:
        raise ArgumentError(
            f"`{name}` must have 1 to {_MAX_QUERIES} tokens a sequence, not {queries}"
        )


def _run(
    op: Op[_Launches],
    kernel: Kernel,
    operands: Sequence[Any],
    ranges: Sequence[Any],
    shares: Any,
    fill: Any,
    num_sms: Any,
    by_sms: bool = False,
) -> None:
    """`operands` and `ranges` are the arguments of the logits and of `balance`, less their last."""
    call = bind(*operands, shares)
    launches = op.plan(call, (operands, ranges, shares), (kernel, fill, num_sms, by_sms))
    if launches.balance:
        shares = scratch(operands[0], (2, launches.shares), "i32")
        launches.balance.launch(bind(*ranges, shares), num_sms)
        call = bind(*operands, shares)
    if launches.logits:
        launches.logits.launch(call, num_sms)
    if fill:
        launches.fill.launch(bind(*ranges, operands[-1]), num_sms)


def _plan(
    call: Call, values: Sequence[Any], kernel: Kernel, fills: Any, num_sms: Any, by_sms: bool
) -> _Launches:
    """Builds all of a call's kernels before any of them runs. `values` are those of `_run`."""
    switch(fills, "fill")
    (operands, ranges, shares), num_sms = values, checked_sms(num_sms)
    is_paged = kernel is indexer.paged_logits
    *arguments, cuts = call.arguments
    if cuts.kind != "none" and (cuts.dtype, len(cuts.shape), cuts.shape[:1]) != ("i32", 2, (2,)):
        raise ArgumentError("`shares` must come from `paged_indexer_shares`")
    has_shares = cuts.kind != "none" and cuts.shape[1] > 0
    arguments.append(cuts if has_shares else _ANY_SHARES)
    kernel._signature.specialise(arguments, {})
    names = [_PAGED_NAMES.get(name, name) if is_paged else name for name in kernel._signature.names]
    device = _target.restricted(runtime.device_of(call, names))
    *_, tokens, heads, depth = arguments[0].shape
    _check_depth(depth)
    if not 1 <= heads <= _MAX_HEADS:
        raise ArgumentError(f"`q` must have 1 to {_MAX_HEADS} heads, not {heads}")
    if is_paged:
        _check_queries("q", tokens)
    rows, columns = arguments[-2].shape
    if not is_paged and ranges[-1] > _MAX_KEYS:
        raise ArgumentError(f"`k` has {ranges[-1]} keys; the most is 2^30")
    if columns > _MAX_KEYS:
        raise ArgumentError(f"the result would have {columns} columns; the most is 2^30")

    from_start = kernel is indexer.logits_from_start
    filling = *ranges, operands[-1]
    fill = prepare(indexer.fill, bind(*filling), filling, {"FROM_START": from_start}, None)
    if 0 in (rows, columns, ranges[-1]):
        return _Launches(fill)
    gathers = is_paged and _schedules.spans_pages(arguments[1].shape[1])
    given = *operands, shares if has_shares else scratch(operands[0], _ANY_SHARES.shape, "i32")

    def count_parts(tiling: Tiling) -> dict[str, int]:
        ctas = _sharing(tiling, gathers, device, num_sms).shares
        return {"PARTS": max(1, ctas // cuts.shape[1])} if by_sms and has_shares else {}

    queries = tokens if is_paged else None
    tiling, logits = _prepare_logits(kernel, given, queries, heads, gathers, count_parts)
    if has_shares:
        return _Launches(fill, logits)
    sharing = _sharing(tiling, gathers, device, num_sms)
    count = min(sharing.shares, rows * cdiv(columns, KEYS))
    return _Launches(fill, logits, _prepare_balance(ranges, operands[0], sharing), count)


def _prepare_logits(
    kernel: Kernel,
    arguments: Sequence[Any],
    tokens: int | None,
    heads: int,
    gathers: bool,
    more: Callable[[Tiling], dict[str, int]],
) -> tuple[Tiling, runtime.Kernel]:
    """`more` gives the constants that follow from the tiling."""
    call = bind(*arguments)
    tensors: dict[str, Argument] = dict(zip(kernel._signature.names, call.arguments, strict=True))
    try:
        tiling = _choose(kernel, arguments, tokens, heads)
        schedule = _schedules.stated_schedule(tiling, tensors, gathers)
        constants: dict[str, Any] = {"TILING": tiling, **more(tiling)}
        return tiling, prepare(kernel, call, arguments, constants, None, schedule=schedule)
    except CompileError:
        # That needs a whole SM. Under a cap on shared memory, the compiler finds what fits.
        tilings, schedule = _schedules.small_tilings(tokens, heads), _schedules.open_schedule(1)
    tiling = kernel.choose(*arguments, TILING=tilings, schedule=schedule)["TILING"]
    constants = {"TILING": tilings, **more(tiling)}
    return tiling, prepare(kernel, call, arguments, constants, None, schedule=schedule)


LOGITS = Op(indexer_logits, _plan, _logits_results)
PAGED = Op(paged_indexer_logits, _plan, _paged_results)
SHARES = Op(paged_indexer_shares, _plan_balance, _shares_results)
