"""A whole mixture-of-experts layer."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ...lang._schedule import Schedule, count_in
from ...lang._sizes import cdiv
from ...runtime import Call, bind, dtype_name, empty
from .._op import NOTHING, Launchable, Op, as_matrix, check, checked_sms, prepare
from .._options import switch
from . import layer as kernels
from .swiglu import Activation

# One item routes up to so many pairs of token and expert, by comparing each with each.
FEW_PAIRS = (32, 128)
# Up to this many pairs, and this many choices for each token, are multiplied one by one.
_MOST_PAIRS_ALONE, _MOST_CHOICES_ALONE = 32, 16
# Each block of the hidden width gathers its rows anew. Above this width, a sorted copy is cheaper.
_MOST_GATHERED_WIDTH = 1024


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
    out: Any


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
    if out is None:
        out = _results(as_matrix(x))
    weights = w2, w2_scale, w13, w13_scale, w2_bias, w13_bias
    call = bind(*(arguments := (x, topk_ids, topk_weights, *weights, expert_map, out)))
    options = scale_offset, alpha, beta, limit, power_of_two, num_sms, batch_invariant
    OP.plan(call, arguments, options).launch(call, num_sms)
    return out


def _results(x: Any) -> Any:
    return empty(x, x.shape, dtype_name(x.dtype, "x"))


def _plan(call: Call, arguments: Sequence[Any], *options: Any) -> Launchable:
    check(kernels.moe._signature, call)
    layer = Layer(*call.arguments)
    keywords = checked_options(layer, *options)
    if layer.x.shape[0] == 0:
        return NOTHING
    keywords = with_method(layer, keywords)
    return prepare(kernels.moe, call, arguments, keywords, keywords.pop("num_sms"))


def checked_options(
    layer: Layer,
    scale_offset: Any,
    alpha: Any,
    beta: Any,
    limit: Any,
    power_of_two: Any,
    num_sms: Any,
    batch_invariant: Any,
) -> dict[str, Any]:
    """The kernel's keywords that do not depend on the count of tokens. `layer` describes a call."""
    _check_scales(layer, scale_offset)
    _check_activation(alpha, beta, limit)
    tokens, top = layer.topk_ids.shape
    if top == 0:
        raise ArgumentError(f"`topk_ids` is empty: it has shape {[tokens, top]}")
    if 0 in layer.w2.shape:
        raise ArgumentError(f"`w2` is empty: it has shape {list(layer.w2.shape)}")
    if tokens * top >= 2**30:
        raise ArgumentError("`topk_ids` must have fewer than 2^30 elements")
    rounds, bound = switch(power_of_two, "power_of_two"), None if limit is None else float(limit)
    return {
        "ACTIVATION": Activation(float(alpha), float(beta), bound, rounds),
        "OFFSET": None if scale_offset is None else int(scale_offset),
        "num_sms": checked_sms(num_sms),
        "batch_invariant": switch(batch_invariant, "batch_invariant"),
    }


def most_tokens_alone(layer: Layer, keywords: dict[str, Any]) -> int:
    """Up to how many tokens each pair is multiplied alone.

    A pair that is alone reads its weights again if another token has the same expert.
    """
    top, experts = layer.topk_ids.shape[1], layer.w2.shape[0]
    if layer.expert_map.kind != "none" or keywords["batch_invariant"] or top > _MOST_CHOICES_ALONE:
        return 0
    return int(max(min(experts // 8, _MOST_PAIRS_ALONE) // top, 1))


def for_choosing_height(keywords: dict[str, Any]) -> dict[str, Any]:
    """Keywords under which the kernel's choice of BM is that of the first product alone."""
    fixed = {"TOKENS": "gathered", "FEW_PAIRS": FEW_PAIRS[0], "BM": kernels.HEIGHTS, "BN": 128}
    schedule = Schedule(split_k=1) if keywords["batch_invariant"] else None
    return keywords | fixed | {"batch_invariant": False, "schedule": schedule}


def with_method(layer: Layer, keywords: dict[str, Any]) -> dict[str, Any]:
    """`keywords`, and those that say how to route and multiply the call's tokens."""
    tokens, top = layer.topk_ids.shape
    if tokens <= most_tokens_alone(layer, keywords):
        return keywords | {"TOKENS": "by pairs", "FEW_PAIRS": None, "BK": kernels.DEPTHS}
    # The height decides whether there is a stage that sorts, so it is chosen first.
    height = kernels.moe.choose(*layer, **for_choosing_height(keywords))["BM"]
    few = next((most for most in FEW_PAIRS if tokens * top <= most), None)
    is_sorted = not few and height > 64 and layer.w2.shape[2] > _MOST_GATHERED_WIDTH
    method = "sorted" if is_sorted else "gathered"
    return keywords | {"TOKENS": method, "FEW_PAIRS": few, "BM": height, "BN": kernels.WIDTHS}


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


OP = Op(moe, _plan, _results)
