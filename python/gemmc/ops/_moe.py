"""A whole mixture-of-experts layer."""

# The annotations of `_layer` are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import math
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

from .._errors import ArgumentError
from .._runtime import bind, dtype_name, empty
from ..kernels import routing
from ..kernels.grouped import fp8, grouped, real, scale
from ..kernels.routing import ALL, TOP, E, H, T
from ..kernels.swiglu import F, swiglu
from ..kernels.tiling import integer, tiles_from_bounds
from ..lang import _target
from ..lang._kernel import remember
from ..lang._schedule import Schedule
from ..lang._signature import Signature
from ..lang._sizes import cdiv
from ._group_tilings import first_that_fits
from ._grouped import check, most_tiles, recall
from ._moe_tilings import Tiling, for_experts

# One kernel routes up to this many pairs of token and expert, by comparing each with each.
_FEW_PAIRS = 128
_FEW_CHOICES = 16
_CHUNK = 128
_ROUTE_WIDTH = 2048
_COMBINE_WIDTH = 1024
_STREAMING = Schedule(warpgroups=1, ctas_per_sm=6)

_tilings: dict[Hashable, tuple[Tiling, Tiling]] = {}


@Signature
def _layer(
    x: real[T, H],
    topk_ids: integer[T, TOP],
    topk_weights: real[T, TOP],
    w2: fp8[E, H, F],
    w2_scale: scale[E, cdiv(H, 128), cdiv(F, 128)],
    w13: fp8[E, 2 * F, H],
    w13_scale: scale[E, cdiv(2 * F, 128), cdiv(H, 128)],
    w2_bias: real[E, H] | None,
    w13_bias: real[E, 2 * F] | None,
    expert_map: integer[ALL] | None,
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
    w13_bias: Any = None,
    w2_bias: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    out: Any = None,
    num_sms: int | None = None,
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
        w13_bias: `[E, 2 F]`.
        w2_bias: `[E, H]`.
        limit: Caps `gate`, and the magnitude of `up`.
        out: `[T, H]`, which may be `x`. It is allocated, with the dtype of `x`, if left out.
        num_sms: The most SMs to use.
    """
    layer = Layer(
        x, topk_ids, topk_weights, w2, w2_scale, w13, w13_scale, w2_bias, w13_bias, expert_map
    )
    call = bind(*layer, out)
    key = (call.key, alpha, beta, limit, num_sms, _target.active.get())
    known = recall(_tilings, key)
    if known is None:
        sms = check(_layer, call, num_sms)
        _check_activation(alpha, beta, limit)
        for name, tensor in (("topk_ids", topk_ids), ("w2", w2)):
            if 0 in tensor.shape[name == "topk_ids" :]:
                raise ArgumentError(f"`{name}` is empty: it has shape {list(tensor.shape)}")
        if math.prod(topk_ids.shape) >= 2**30:
            raise ArgumentError("`topk_ids` must have fewer than 2^30 elements")
    if out is None:
        out = empty(x, x.shape, dtype_name(x.dtype))
    if x.shape[0] == 0:
        return out
    activation = float(alpha), float(beta), None if limit is None else float(limit)

    def run(tilings: tuple[Tiling, Tiling]) -> None:
        launch(layer, out, *tilings, activation, num_sms)

    if known is not None:
        run(known)
        return out
    experts, h, f = w2.shape
    # A rank can expect its share of the pairs.
    everywhere = experts if expert_map is None else max(experts, expert_map.shape[0])
    pairs = cdiv(math.prod(topk_ids.shape) * experts, everywhere)
    choices = for_experts(pairs, experts, h, f, sms)
    remember(_tilings, key, first_that_fits("moe", choices, run))
    return out


def _check_activation(alpha: Any, beta: Any, limit: Any) -> None:
    for name, value in (("alpha", alpha), ("beta", beta), ("limit", 1 if limit is None else limit)):
        if not isinstance(value, numbers.Real) or not abs(float(value)) < 3e38:
            raise ArgumentError(f"`{name}` must be a finite number, not {value!r}")
    if limit is not None and limit <= 0:
        raise ArgumentError(f"`limit` must be positive, not {limit!r}")


def _rows(like: Any, count: int, width: int, dtype: str) -> Any:
    """Scratch rows with a pitch that TMA can take."""
    return empty(like, (count, width), dtype, (cdiv(width, 16) * 16, 1))


def _quantised_rows(like: Any, count: int, width: int) -> tuple[Any, Any]:
    scales = empty(like, (count, cdiv(width, 128)), "f32", (1, cdiv(count, 4) * 4))
    return _rows(like, count, width, "e4m3"), scales


def route(layer: Layer, tiling: Tiling, num_sms: int | None) -> tuple[Any, Any, tuple[Any, ...]]:
    """Each pair's place, the table of tiles, and the tokens' values, scales and sources."""
    x, ids, experts = layer.x, layer.topk_ids, layer.w2.shape[0]
    pairs, h, height = math.prod(ids.shape), x.shape[1], tiling.bm
    places = empty(x, ids.shape, "i32")
    tiles = empty(x, (most_tiles(pairs, experts, height) + 1, 3), "i32")
    if tiling.gathers:
        tokens = *_quantised_rows(x, x.shape[0], h), empty(x, (pairs,), "i32")
    else:
        tokens = *_quantised_rows(x, pairs, h), None
    common: dict[str, Any] = {"E": experts, "num_sms": num_sms}
    if pairs <= _FEW_PAIRS and ids.shape[1] <= _FEW_CHOICES:
        routing.route_few(
            *(x, ids, layer.expert_map, places, tiles, *tokens),
            BM=height,
            BH=1024,
            PAIRS=32 if pairs <= 32 else _FEW_PAIRS,
            **common,
        )
        return places, tiles, tokens
    chunks = cdiv(pairs, _CHUNK)
    below, firsts = (_rows(x, experts + 1, chunks, "i32") for _ in range(2))
    ranks, offsets = empty(x, ids.shape, "i32"), empty(x, (experts + 1,), "i32")
    routing.count_pairs(ids, layer.expert_map, below, ranks, CHUNK=_CHUNK, **common)
    routing.sum_chunks(below, offsets, firsts, **common)
    tiles_from_bounds(offsets, pairs, tiles, BM=height, COUNTED=False, num_sms=num_sms)
    routing.route_many(
        *(x, ids, layer.expert_map, firsts, ranks, places, *tokens),
        BH=_ROUTE_WIDTH,
        CHUNK=_CHUNK,
        schedule=_STREAMING,
        **common,
    )
    return places, tiles, tokens


def launch(
    layer: Layer,
    out: Any,
    first: Tiling,
    second: Tiling,
    activation: tuple[float, float, float | None],
    num_sms: int | None,
) -> None:
    pairs, (_, h, f) = math.prod(layer.topk_ids.shape), layer.w2.shape
    places, tiles, tokens = route(layer, first, num_sms)
    hidden, results = _quantised_rows(out, pairs, f), _rows(out, pairs, h, "bf16")
    swiglu(
        *(*tokens, layer.w13, layer.w13_scale, layer.w13_bias, tiles, *hidden),
        BM=first.bm,
        ACTIVATION=activation,
        schedule=first.schedule,
        num_sms=num_sms,
    )
    grouped(
        *(*hidden, layer.w2, layer.w2_scale, layer.w2_bias, None, tiles, results),
        BM=second.bm,
        BN=second.bn,
        schedule=second.schedule,
        num_sms=num_sms,
    )
    routing.combine(
        results,
        places,
        layer.topk_weights,
        out,
        BH=_COMBINE_WIDTH,
        schedule=_STREAMING,
        num_sms=num_sms,
    )
