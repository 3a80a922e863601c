"""A whole mixture-of-experts layer."""

# The annotations of `_layer` are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from ..._errors import ArgumentError
from ...lang._dtypes import e4m3, f32, i32
from ...lang._schedule import Schedule, count_in
from ...lang._signature import Signature
from ...lang._sizes import Size, cdiv
from ...runtime import Call, bind, dtype_name, empty, scratch, view_of
from .._grouped import most_tiles
from .._grouped.grouped import fp8, real, scale
from .._grouped.tiling import integer
from .._op import Launcher, Op, check, checked_sms
from .._options import switch
from . import routing
from .pairs import down_of_pairs, swiglu_of_pairs
from .routing import E, H, T
from .swiglu import FIRST, F, down, swiglu

# One kernel routes up to this many pairs of token and expert, by comparing each with each.
_FEW_PAIRS = 128
_CHUNK = 128
# Up to this many pairs, and this many choices for each token, are multiplied one by one.
_MOST_PAIRS_ALONE, _MOST_CHOICES_ALONE = 32, 16
# Each block of the hidden width gathers its rows anew. Above this width, a sorted copy is cheaper.
_MOST_GATHERED_WIDTH = 1024
# The products that follow it then need to wait only for what it writes.
_QUANTISING = Schedule(launch_after_wait=True)
_COUNTING = Schedule(warpgroups=2, ctas_per_sm=3)
_SORTING = Schedule(warpgroups=2, ctas_per_sm=4, band=1)
_COMBINING = Schedule(warpgroups=1, ctas_per_sm=8)

# How many scales the weights have along F, which depends on `scale_offset`.
_W2, _W13 = Size("blocks of F"), Size("blocks of 2 F")
_TOP, _IDS = Size("k"), Size("ids")


@Signature
def _layer(
    x: real[T, H],
    topk_ids: integer[T, _TOP],
    topk_weights: real[T, _TOP],
    w2: fp8[E, H, F],
    w2_scale: scale[E, cdiv(H, 128), _W2],
    w13: fp8[E, 2 * F, H],
    w13_scale: scale[E, _W13, cdiv(H, 128)],
    w2_bias: real[E, H] | None,
    w13_bias: real[E, 2 * F] | None,
    expert_map: integer[_IDS] | None,
    out: real[T, H] | None,
) -> None:
    """What a call must look like."""


class Layer(NamedTuple):
    x: Any
    topk_ids: Any
    topk_weights: Any
    w2: Any
    w2_scale: Any
    w13: Any
    w13_scale: Any
    w2_bias: Any
    w13_bias: Any
    expert_map: Any


class Plan(NamedTuple):
    tokens: Literal["by pairs", "gathered", "sorted"]
    """Whether each pair is multiplied alone, or else how an expert's tokens come together."""
    height: int
    """Of a tile. The routing and both products must agree on it."""
    usual_pairs: int
    """Those whose expert is here."""
    first: dict[str, Any]
    """The constants of the first product."""
    launch: Launcher
    batch_invariant: bool = False

    @property
    def second(self) -> dict[str, Any]:
        return {"OFFSET": self.first["OFFSET"] or 0}


def moe(
    x: Any,
    topk_ids: Any,
    topk_weights: Any,
    w13: Any,
    w13_scale: Any,
    w2: Any,
    w2_scale: Any,
    *,
    expert_map: Any = None,
    scale_offset: int | None = None,
    w13_bias: Any = None,
    w2_bias: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    power_of_two: bool = False,
    out: Any = None,
    num_sms: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """The weighted sum, for each token, of its experts' SwiGLU networks.

    An expert computes `gate * sigmoid(alpha * gate) * (up + beta)`, and projects that down.

    Args:
        x: `[T, H]`, the tokens.
        topk_ids: `[T, k]`, each token's experts. One that is not here, such as -1, adds nothing.
        topk_weights: `[T, k]`.
        w13: `[E, 2 F, H]` in FP8: the gate projection, then the up projection.
        w13_scale: `[E, ceil(2 F / 128), ceil(H / 128)]`.
        w2: `[E, H, F]` in FP8: the down projection.
        w2_scale: `[E, ceil(H / 128), ceil(F / 128)]`.
        expert_map: For each id, its index into the weights, or -1.
        scale_offset: For a shard that cuts the blocks along F, where it starts in its first block.
            The gate, the up projection and `w2` then each have `ceil((scale_offset + F) / 128)`
            scales along F.
        w13_bias: `[E, 2 F]`.
        w2_bias: `[E, H]`.
        limit: Caps `gate`, and the magnitude of `up`.
        power_of_two: Rounds the scales of the tokens and of the hidden values up to powers of two.
        out: `[T, H]`, which may be `x`. It is allocated, with the dtype of `x`, if left out.
        num_sms: The most SMs to use.
        batch_invariant: Makes the bits of each token independent of the other tokens.
    """
    layer = Layer(
        x, topk_ids, topk_weights, w2, w2_scale, w13, w13_scale, w2_bias, w13_bias, expert_map
    )
    call = bind(*layer, out)
    options = scale_offset, alpha, beta, limit, power_of_two, num_sms, batch_invariant
    plan = OP.plan(call, layer, options)
    if call.has_dlpack:
        layer = Layer(*map(view_of, layer))
    if out is None:
        out = _results(layer.x)
    if layer.x.shape[0]:
        _launch(layer, out, plan)
    return out


def _results(x: Any) -> Any:
    return empty(x, x.shape, dtype_name(x.dtype))


def _plan(
    call: Call,
    arguments: Sequence[Any],
    scale_offset: Any,
    alpha: Any,
    beta: Any,
    limit: Any,
    power_of_two: Any,
    num_sms: Any,
    batch_invariant: Any,
) -> Plan:
    check(_layer, call)
    num_sms = checked_sms(num_sms)
    layer = Layer(*call.arguments[:-1])
    _check_scales(layer, scale_offset)
    _check_activation(alpha, beta, limit)
    (tokens, top), (experts, h, f) = layer.topk_ids.shape, layer.w2.shape
    if top == 0:
        raise ArgumentError(f"`topk_ids` is empty: it has shape {[tokens, top]}")
    if 0 in (experts, h, f):
        raise ArgumentError(f"`w2` is empty: it has shape {[experts, h, f]}")
    if tokens * top >= 2**30:
        raise ArgumentError("`topk_ids` must have fewer than 2^30 elements")
    activation = float(alpha), float(beta), None if limit is None else float(limit)
    offset = None if scale_offset is None else int(scale_offset)
    rounds = switch(power_of_two, "power_of_two")
    first: dict[str, Any] = {"ACTIVATION": activation, "OFFSET": offset, "POWER_OF_TWO": rounds}
    pairs, is_mapped = tokens * top, layer.expert_map.kind != "none"
    # A pair that is alone reads its weights again if another token has the same expert.
    is_sparse = tokens <= 1 or pairs <= min(experts // 8, _MOST_PAIRS_ALONE)
    invariant = switch(batch_invariant, "batch_invariant")
    if tokens == 0 or (is_sparse and not (is_mapped or invariant) and top <= _MOST_CHOICES_ALONE):
        return Plan("by pairs", cdiv(top, 8) * 8, pairs, first, Launcher(num_sms))
    usual = cdiv(pairs * experts, max(experts, layer.expert_map.shape[0] if is_mapped else 0))
    rows = e4m3[2, h], f32[2, cdiv(h, 128)], i32[2]
    weights = layer.w13, layer.w13_scale, layer.w13_bias
    hidden = e4m3[2, 128, f], f32[2, 128, cdiv(f, 128)]
    options: dict[str, Any] = {
        "schedule": replace(FIRST, split_k=1) if invariant else None,
        "num_sms": num_sms,
    }
    height = swiglu.choose(*rows, *weights, i32[2, 4], *hidden, usual, **options, **first)["BM"]
    is_sorted = height >= 64 and f > _MOST_GATHERED_WIDTH
    way: Literal["sorted", "gathered"] = "sorted" if is_sorted else "gathered"
    return Plan(way, height, usual, first, Launcher(num_sms), invariant)


def _check_scales(layer: Layer, offset: Any) -> None:
    f = layer.w2.shape[2]
    if offset is None:
        along_w2, along_w13, reason = cdiv(f, 128), cdiv(2 * f, 128), "without a `scale_offset`"
    else:
        if count_in("scale_offset", offset, 0, 127) % 32:
            raise ArgumentError(
                "`scale_offset` must be a multiple of 32, as the tensor cores sum that many "
                f"elements at a time, not {offset}"
            )
        along_w2, reason = cdiv(offset + f, 128), f"for `scale_offset` {offset}"
        along_w13 = 2 * along_w2
    for name, dimension, count in (("w2_scale", 2, along_w2), ("w13_scale", 1, along_w13)):
        shape = list(getattr(layer, name).shape)
        wanted = [*shape[:dimension], count, *shape[dimension + 1 :]]
        if shape != wanted:
            raise ArgumentError(f"`{name}` must have shape {wanted} {reason}, not {shape}")


def _check_activation(alpha: Any, beta: Any, limit: Any) -> None:
    for name, value in (("alpha", alpha), ("beta", beta), ("limit", 1 if limit is None else limit)):
        if not isinstance(value, numbers.Real) or not abs(float(value)) < 3e38:
            raise ArgumentError(f"`{name}` must be a finite number, not {value!r}")
    if limit is not None and limit <= 0:
        raise ArgumentError(f"`limit` must be positive, not {limit!r}")


def _rows(like: Any, count: int, width: int, dtype: str) -> Any:
    """Scratch rows with a pitch that TMA can take."""
    return scratch(like, (count, width), dtype, (cdiv(width, 16) * 16, 1))


def _quantised_tiles(like: Any, count: int, height: int, width: int) -> tuple[Any, Any]:
    """Values and scales, laid out so that TMA can take both."""
    pitch, blocks = cdiv(width, 16) * 16, cdiv(width, 128)
    return (
        scratch(like, (count, height, width), "e4m3", (height * pitch, pitch, 1)),
        scratch(like, (count, height, blocks), "f32", (height * blocks, 1, height)),
    )


def _launch(layer: Layer, out: Any, plan: Plan) -> None:
    x = layer.x
    count, h = x.shape
    tokens = _rows(x, count, h, "e4m3"), scratch(x, (count, cdiv(h, 128)), "f32")
    run = _launch_by_pairs if plan.tokens == "by pairs" else _launch_by_experts
    run(layer, tokens, out, plan)


def _launch_by_pairs(layer: Layer, tokens: Any, out: Any, plan: Plan) -> None:
    ids = layer.topk_ids
    hidden = _quantised_tiles(layer.x, math.prod(ids.shape), plan.height, layer.w2.shape[2])
    plan.launch(
        routing.quantise_tokens,
        layer.x,
        *tokens,
        TILE=(1, 1024),
        POWER_OF_TWO=plan.first["POWER_OF_TWO"],
        schedule=_QUANTISING,
    )
    plan.launch(
        swiglu_of_pairs,
        *(*tokens, ids, layer.w13, layer.w13_scale, layer.w13_bias, *hidden),
        **plan.first,
    )
    plan.launch(
        down_of_pairs,
        *(*hidden, ids, layer.topk_weights, layer.w2, layer.w2_scale, layer.w2_bias, out),
        **plan.second,
    )


def _launch_by_experts(layer: Layer, tokens: Any, out: Any, plan: Plan) -> None:
    pairs, (_, h, f) = math.prod(layer.topk_ids.shape), layer.w2.shape
    places, tiles, rows = _route(layer, tokens, plan)
    hidden = _quantised_tiles(layer.x, tiles.shape[0] - 1, plan.height, f)
    results = _rows(layer.x, pairs, h, "bf16")
    plan.launch(
        swiglu,
        *(*rows, layer.w13, layer.w13_scale, layer.w13_bias, tiles, *hidden, plan.usual_pairs),
        BM=plan.height,
        batch_invariant=plan.batch_invariant,
        **plan.first,
    )
    plan.launch(
        down,
        *(*hidden, layer.w2, layer.w2_scale, layer.w2_bias, tiles, results, plan.usual_pairs),
        batch_invariant=plan.batch_invariant,
        **plan.second,
    )
    plan.launch(
        routing.combine,
        *(results, places, layer.topk_weights, out),
        TILE=(1, 1024),
        schedule=_COMBINING,
    )


def _route(layer: Layer, tokens: Any, plan: Plan) -> tuple[Any, Any, Any]:
    """Fills `tokens`. Returns each pair's place, the table, and the rows that `swiglu` reads."""
    x, ids, experts = layer.x, layer.topk_ids, layer.w2.shape[0]
    pairs, h, height = math.prod(ids.shape), x.shape[1], plan.height
    places, sources = scratch(x, ids.shape, "i32"), scratch(x, (pairs,), "i32")
    tiles = scratch(x, (most_tiles(pairs, experts, height) + 1, 4), "i32")
    if pairs <= _FEW_PAIRS:
        plan.launch(
            routing.route_few,
            *(x, *tokens, ids, layer.expert_map, places, sources, tiles),
            BM=height,
            PAIRS=32 if pairs <= 32 else _FEW_PAIRS,
            TILE=(2, 1024),
            POWER_OF_TWO=plan.first["POWER_OF_TWO"],
            E=experts,
        )
        return places, tiles, (*tokens, sources)
    below, firsts = (_rows(x, experts + 1, cdiv(pairs, _CHUNK), "i32") for _ in range(2))
    ranks, offsets = scratch(x, ids.shape, "i32"), scratch(x, (experts + 1,), "i32")
    plan.launch(
        routing.count_pairs,
        *(x, *tokens, ids, layer.expert_map, below, ranks),
        CHUNK=_CHUNK,
        TILE=(4, 1024),
        POWER_OF_TWO=plan.first["POWER_OF_TWO"],
        schedule=_COUNTING,
        E=experts,
    )
    plan.launch(routing.sum_chunks, below, offsets, firsts, E=experts)
    plan.launch(
        routing.place_pairs,
        *(ids, layer.expert_map, offsets, firsts, ranks, places, sources, tiles),
        BM=height,
        CHUNK=_CHUNK,
        E=experts,
    )
    if plan.tokens == "gathered":
        return places, tiles, (*tokens, sources)
    # TMA is slow on rows outside a tensor, so the last tile gets room to run over.
    count = cdiv(pairs + height, 8) * 8
    rows = _rows(x, count, h, "e4m3"), scratch(x, (count, cdiv(h, 128)), "f32", (1, count))
    plan.launch(
        routing.sort_tokens,
        *(*tokens, sources, offsets, *rows),
        TILE=(16, 1024),
        schedule=_SORTING,
        E=experts,
    )
    return places, tiles, (*rows, None)


OP = Op(moe, _plan, _results)
