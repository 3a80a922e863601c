"""The lightning indexer's logits, over contiguous or paged keys."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ... import runtime
from ..._errors import ArgumentError, CompileError
from ...jit import _target
from ...jit._kernel import Kernel, remember
from ...lang._dtypes import BY_NAME, i32
from ...lang._layouts import MAX_ALIGNMENT, Layout
from ...lang._schedule import Schedule, count_in
from ...lang._signature import stand_in
from ...lang._sizes import cdiv
from ...runtime import Argument, Device, View, bind, empty, scratch, view_of
from . import _indexer_tilings, indexer
from ._indexer_tilings import Choice
from .indexer import KEYS

_MAX_HEADS = 128
_DEPTHS = (32, 64, 128)
_MAX_PAGE = 256
_MAX_QUERIES = 8
# Keeps the coordinates of a last, partial tile within 32 bits.
_MAX_KEYS = 2**30
_SCALE_BYTES = 4
# No access to these gains from more than an element's alignment, so one kernel serves them all.
_UNALIGNED = ("starts", "ends", "context_lens", "block_table", "out", "cuts")
_ANY_SHARES = stand_in(i32[2, 3], "shares")
_PAGED_NAMES = {"k": "cache", "k_scale": "cache", "cuts": "shares"}


class _Launches(NamedTuple):
    fill: runtime.Kernel
    logits: runtime.Kernel | None = None
    """None if no token can have a key."""
    balance: runtime.Kernel | None = None
    """None if the caller gave the shares."""
    shares: int = 0


_targets = _target.active.get
_calls: dict[Hashable, _Launches] = {}
_balances: dict[Hashable, tuple[runtime.Kernel, int]] = {}
_refusals: dict[Hashable, str] = {}


def indexer_logits(
    q: Any,
    k: Any,
    k_scale: Any,
    weights: Any,
    starts: Any,
    ends: Any,
    *,
    mask: Any = None,
    fill: bool = True,
    out: Any = None,
    num_sms: int | None = None,
) -> Any:
    """`out[t, j] = k_scale[j] * sum(weights[t, h] * relu(q[t, h] @ k[j]) for each h)`, in FP32.

    Args:
        q: E4M3 `[T, H, D]`.
        k: E4M3 `[S, D]`.
        k_scale: `[S]`.
        weights: `[T, H]`.
        starts, ends: int32 `[T]`. Token `t` has the keys `starts[t] <= j < ends[t]`.
        mask: `[T, S]`, added to the logits of those keys.
        fill: Whether the other keys get -inf. If not, `out` keeps what it held there.
        out: `[T, S]`. It is allocated if left out.
        num_sms: The most SMs to use.
    """
    tokens, keys = _shape(q, "q", 3)[0], _shape(k, "k", 2)[0]
    if out is None:
        out = empty(q, (tokens, keys), "f32")
    operands = (q, k, k_scale, weights, starts, ends, mask, out)
    _run(indexer.logits, operands, (starts, ends, None, keys), None, fill, num_sms)
    return out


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

    Args:
        q: E4M3 `[B, Q, H, D]`.
        cache: uint8 `[pages, page, 1, D + 4]`. A page holds its E4M3 keys, then their FP32 scales.
        weights: `[B * Q, H]`.
        context_lens: int32 `[B, Q]`: how many keys each token has.
        block_table: int32 `[B, width]`: each sequence's pages, in order.
        max_context_len: The columns of the result; by default `width * page`, or those of `out`.
        shares: From `paged_indexer_shares`. If left out, one more launch makes them.
        fill: Whether the other keys get -inf. If not, `out` keeps what it held there.
        out: `[B * Q, max_context_len]`. It is allocated if left out.
        num_sms: The most SMs to use.
    """
    batch, queries, _, depth = _shape(q, "q", 4)
    k, k_scale = _split_pages(cache, depth)
    reach = _shape(block_table, "block_table", 2)[1] * k.shape[1]
    if max_context_len is not None:
        max_context_len = count_in("max_context_len", max_context_len, 0, _MAX_KEYS)
    if out is None:
        columns = reach if max_context_len is None else max_context_len
        out = empty(q, (batch * queries, columns), "f32")
    columns = _shape(out, "out", 2)[1]
    if max_context_len not in (None, columns):
        raise ArgumentError(
            f"`out` has {columns} columns, but `max_context_len` is {max_context_len}"
        )
    keys = min(reach, columns)
    operands = (q, k, k_scale, weights, context_lens, block_table, keys, out)
    _run(indexer.paged_logits, operands, (None, None, context_lens, keys), shares, fill, num_sms)
    return out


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
    batch, queries = _shape(context_lens, "context_lens", 2)
    options = _checked_sharing(heads, page, num_sms)
    if batch == 0:
        return scratch(context_lens, (2, 0), "i32")
    ranges, call = (None, None, context_lens, _MAX_KEYS), bind(context_lens)
    key = (call.key, options, _targets())
    if (known := _balances.get(key)) is None:
        device = _target.restricted(runtime.device_of(call, ["context_lens"]))
        choice, count = _plan_shares(queries, *options, device)
        known = remember(_balances, key, (_load_balance(ranges, choice, device), count))
    shares = scratch(context_lens, (2, known[1]), "i32")
    known[0].launch(bind(*ranges, shares), options[-1])
    return shares


def empty_shares(context_lens: Any, heads: int, page: int, num_sms: int | None) -> Any:
    """What `paged_indexer_shares` allocates, for a tracer's tensor, which has no address."""
    batch, queries = _shape(context_lens, "context_lens", 2)
    place = context_lens.device
    device = _target.restricted(
        runtime.gpu(place.index) if place.type == "cuda" else runtime.EMULATOR
    )
    _, count = _plan_shares(int(queries), *_checked_sharing(heads, page, num_sms), device)
    return empty(context_lens, (2, count if batch else 0), "i32")


def _checked_sharing(heads: Any, page: Any, num_sms: Any) -> tuple[int, int, int | None]:
    sizes = count_in("heads", heads, 1, _MAX_HEADS), count_in("page", page, 1, _MAX_PAGE)
    return *sizes, _checked_sms(num_sms)


def _plan_shares(
    queries: int, heads: int, page: int, num_sms: int | None, device: Device
) -> tuple[Choice, int]:
    _check_queries("context_lens", queries)
    room, gathers = device.shared_memory, page % KEYS != 0
    choice = next(_indexer_tilings.rank(queries, heads, max(_DEPTHS), room, gathers=gathers))
    return choice, _count_shares(choice, device, num_sms)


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
    if described.dtype != "uint8":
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


def _checked_sms(num_sms: Any) -> int | None:
    return None if num_sms is None else count_in("num_sms", num_sms, 1, sys.maxsize)


def _run(
    kernel: Kernel,
    operands: Sequence[Any],
    ranges: Sequence[Any],
    shares: Any,
    fill: Any,
    num_sms: Any,
) -> None:
    """`operands` and `ranges` are the arguments of `kernel` and of `balance`, less their last."""
    if not isinstance(fill, int) or fill not in (0, 1):
        raise ArgumentError(f"`fill` must be True or False, not {fill!r}")
    num_sms = _checked_sms(num_sms)
    call = bind(*operands, shares)
    key = (call.key, num_sms, _targets())
    if (launches := _calls.get(key)) is None:
        launches = remember(_calls, key, _prepare(kernel, operands, ranges, shares, num_sms))
    if launches.balance:
        shares = scratch(operands[0], (2, launches.shares), "i32")
        launches.balance.launch(bind(*ranges, shares), num_sms)
        call = bind(*operands, shares)
    if launches.logits:
        launches.logits.launch(call, num_sms)
    if fill:
        launches.fill.launch(bind(*ranges, operands[-1]), num_sms)


def _load(
    kernel: Kernel,
    arguments: Sequence[Argument],
    device: Device,
    schedule: Schedule | None = None,
    **constants: Any,
) -> runtime.Kernel:
    forms = kernel._signature.specialise(arguments, {})
    for i, (name, form) in enumerate(zip(kernel._signature.names, forms, strict=True)):
        if name in _UNALIGNED and isinstance(form, Layout):
            forms[i] = form.aligned_at_most(1)
    return kernel._load(forms, constants, kernel._checked(schedule), device)


def _load_balance(ranges: Sequence[Any], choice: Choice, device: Device) -> runtime.Kernel:
    arguments = (*bind(*ranges).arguments, _ANY_SHARES)
    return _load(indexer.balance, arguments, device, GROUP=choice.tiling.group, SETUP=choice.setup)


def _count_shares(choice: Choice, device: Device, num_sms: int | None) -> int:
    """As many as CTAs run at once. Under a limit, an SM takes only one."""
    if num_sms is not None and num_sms < device.sms:
        return num_sms
    return device.sms * (choice.schedule.ctas_per_sm or 1)


def _prepare(
    kernel: Kernel, operands: Sequence[Any], ranges: Sequence[Any], shares: Any, num_sms: int | None
) -> _Launches:
    """Checks a call not seen before, and builds all its kernels before any of them runs."""
    call, is_paged = bind(*operands, shares), kernel is indexer.paged_logits
    *arguments, cuts = call.arguments
    if shares is not None and (cuts.dtype, len(cuts.shape), cuts.shape[:1]) != ("i32", 2, (2,)):
        raise ArgumentError("`shares` must come from `paged_indexer_shares`")
    has_shares = shares is not None and cuts.shape[1] > 0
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
    if columns > _MAX_KEYS:
        raise ArgumentError(f"the result would have {columns} columns; the most is 2^30")

    fill = _load(indexer.fill, bind(*ranges, operands[-1]).arguments, device)
    if rows == 0 or ranges[-1] == 0:
        return _Launches(fill)
    choices = _indexer_tilings.rank(
        tokens if is_paged else None,
        heads,
        depth,
        device.shared_memory,
        by_tma=[name for name in ("q", "weights") if _suits_tma(arguments[names.index(name)])],
        gathers=is_paged and arguments[1].shape[1] % KEYS != 0,
    )
    choice, logits = _first_that_fits(kernel, arguments, choices, device)
    if has_shares:
        return _Launches(fill, logits)
    count = min(_count_shares(choice, device, num_sms), rows * cdiv(columns, KEYS))
    return _Launches(fill, logits, _load_balance(ranges, choice, device), count)


def _suits_tma(tensor: Argument) -> bool:
    """Whether its rows are contiguous, apart, and whole multiples of 16 bytes."""
    *outer, unit = tensor.strides
    steps = [step for step, size in zip(outer, tensor.shape, strict=False) if size > 1]
    period = MAX_ALIGNMENT // BY_NAME[tensor.dtype].itemsize
    is_aligned = all(step > 0 and step % period == 0 for step in (*steps, tensor.shape[-1]))
    return unit == 1 and is_aligned and tensor.address % MAX_ALIGNMENT == 0


def _first_that_fits(
    kernel: Kernel, arguments: Sequence[Argument], choices: Iterable[Choice], device: Device
) -> tuple[Choice, runtime.Kernel]:
    refusal = ""
    for choice in choices:
        key = (kernel, tuple(kernel._signature.specialise(arguments, {})), choice, device)
        if key not in _refusals:
            try:
                loaded = _load(kernel, arguments, device, choice.schedule, TILING=choice.tiling)
            except CompileError as error:
                cause = str(error).partition("error: ")[2].partition("\n")[0]
                if not error._spills and "shared memory" not in cause:
                    raise
                remember(_refusals, key, str(error))
            else:
                return choice, loaded
        refusal = _refusals.get(key, refusal)
    raise CompileError(refusal)
