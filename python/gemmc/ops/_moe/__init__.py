"""A whole mixture-of-experts layer.

The kernel is one DSL function of several stages:

- `layer.py` has that function, which calls the rest.
- `routing.py` quantises the tokens, sorts the pairs of token and expert by histograms and running
  sums, and sums the results.
- `swiglu.py` has the gate and up projections with SwiGLU and requantisation, and the down
  projection.
- `pairs.py` has both products for a token or a few, with no sorting.
- `rebasing.py` reads MXFP4 experts as FP8.
"""

# The annotations in `_signature` are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ...lang._dtypes import BY_NAME, e4m3
from ...lang._schedule import Schedule, count_in
from ...lang._signature import Signature
from ...lang._sizes import Size, cdiv
from ...runtime import Call, bind, device_of, dtype_name, empty
from .._grouped.grouped import fp8, real, scale
from .._grouped.tiling import integer
from .._op import NOTHING, Launchable, Op, as_matrix, checked_sms, prepare
from .._options import switch
from .._weight import Format, Tensors, Weight, checked_activations
from . import layer as kernels
from .routing import ALL, TOP, E, H, T
from .swiglu import FUNCTIONS, Activation, F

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
    x_scale: Any = None
    w2_zeros: Any = None
    w2_late: Any = None
    w13_zeros: Any = None
    w13_late: Any = None


@functools.cache
def _signature(is_gated: bool) -> Signature:
    """What a call must look like. A Weight stands in as FP8 of its shape, with no scales."""
    rows = 2 * F if is_gated else F

    def moe(
        x: (real | e4m3)[T, H],
        topk_ids: integer[T, TOP],
        topk_weights: real[T, TOP],
        w2: fp8[E, H, F],
        w2_scale: scale[E, cdiv(H, 128), Size("blocks of F")] | None,
        w13: fp8[E, rows, H],
        w13_scale: scale[E, Size("blocks of 2 F"), cdiv(H, 128)] | None,
        w2_bias: real[E, H] | None,
        w13_bias: real[E, rows] | None,
        expert_map: integer[ALL] | None,
        out: real[T, H],
        x_scale: scale[T, cdiv(H, 128)] | None,
    ) -> None: ...

    return Signature(moe)


def moe(
    x: Any,
    topk_ids: Any,
    topk_weights: Any,
    w13: Any,
    w13_scale: Any = None,
    w2: Any = None,
    w2_scale: Any = None,
    *,
    x_scale: Any = None,
    activations: str | None = None,
    activation: str | Callable[..., Any] = "silu",
    gated: bool = True,
    interleaved: bool = False,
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
    """The weighted sum, for each token, of its experts' networks.

    By default an expert computes `gate * sigmoid(alpha * gate) * (up + beta)`, and projects that
    down. `w13` and `w2` are E4M3 or E5M2 tensors with scales in FP32, BF16 or E8M0, or else both
    are a `Weight`. Indices are int32 or int64. `alpha`, `beta` and `limit` are compiled in.

    With FP8 tensors and the defaults, however the tokens are routed, scratch memory is at most
    about `T * (H + k * (3 * H + F))` bytes, and `128 * F` more for each expert.

    Args:
        x: `[T, H]`, the tokens, in BF16, FP16 or FP32.
        topk_ids: `[T, k]`, each token's experts. One that is not here, such as -1, adds nothing,
            whatever its weight.
        topk_weights: `[T, k]`.
        w13: `[E, 2 F, H]` in FP8: the gate projection, then the up projection.
        w13_scale: `[E, ceil(2 F / 128), ceil(H / 128)]`. Its blocks run on from the gate into the
            up projection.
        w2: `[E, H, F]` in FP8: the down projection.
        w2_scale: `[E, ceil(H / 128), ceil(F / 128)]`.
        x_scale: `[T, ceil(H / 128)]`, if `x` is already in E4M3. The result is then BF16.
        activations: "fp8" quantises the tokens and the hidden values. "bf16" keeps 16 bits: FP16
            tokens stay FP16, and FP32 ones are rounded to BF16. Left out, it is "fp8" if `x` or
            both weights are.
        activation: Of the gate: "silu", "gelu", "gelu_tanh", "relu" or "relu2". Or a DSL function
            that gives the hidden values from the tiles `gate` and `up`, or from one if not `gated`.
            `torch.compile` takes only the names.
        gated: If false, `w13` has only F rows, whose activations are the hidden values.
        interleaved: The rows of `w13` and its bias alternate between gate and up, as in gpt-oss.
        expert_map: For each id, its index into the weights, or -1 if another rank has it.
        scale_offset: For a shard that cuts the blocks along F, where it starts in its first block:
            0, 32, 64 or 96. The gate, the up projection and `w2` then each have
            `ceil((scale_offset + F) / 128)` scales along F. It is refused with a `Weight`.
        w13_bias: `[E, 2 F]` in BF16, FP16 or FP32.
        w2_bias: `[E, H]`, in one of the same dtypes.
        limit: Caps `gate`, and the magnitude of `up`.
        power_of_two: Rounds the scales of the tokens and of the hidden values up to powers of two,
            as models trained with UE8M0 scales expect.
        out: `[T, H]` in BF16, FP16 or FP32, which may be `x`. It is allocated, with the dtype of
            `x`, if left out.
        num_sms: The most SMs to use.
        batch_invariant: Makes the bits of each token independent of the other tokens. The weights
            and the activations must be both FP8 or both 16-bit.
    """
    if out is None:
        out = _results(as_matrix(x))
    first, second, forms = Tensors(w13, w13_scale), Tensors(w2, w2_scale), None
    if isinstance(w13, Weight) or isinstance(w2, Weight):
        are_both = isinstance(w13, Weight) and isinstance(w2, Weight)
        if not are_both or w13_scale is not None or w2_scale is not None:
            raise ArgumentError(
                "a Weight has its own scales; call `moe(x, ids, weights, w13=Weight(...), "
                "w2=Weight(...))`, with one for each"
            )
        first, second, forms = w13._tensors, w2._tensors, (w13._format, w2._format)
    weights = *second[:2], *first[:2], w2_bias, w13_bias
    others = x_scale, *second[2:], *first[2:]
    call = bind(*(arguments := (x, topk_ids, topk_weights, *weights, expert_map, out, *others)))
    kind = forms, activations, activation, gated, interleaved
    options = scale_offset, alpha, beta, limit, power_of_two, num_sms, batch_invariant
    OP.plan(call, (w13, w2, *arguments), (*kind, *options)).launch(call, num_sms)
    return out


def _results(x: Any) -> Any:
    dtype = dtype_name(x.dtype, "x")
    return empty(x, x.shape, "bf16" if dtype == "e4m3" else dtype)


def _plan(
    call: Call,
    given: Sequence[Any],
    forms: tuple[Format, Format] | None,
    activations: Any,
    function: Any,
    gated: Any,
    interleaved: Any,
    *options: Any,
) -> Launchable:
    w13, w2, *arguments = given
    layer = shaped = Layer(*call.arguments)
    if forms:
        absent = bind(None).arguments[0]
        shaped = layer._replace(w13=w13._stand_in(layer.w13), w2=w2._stand_in(layer.w2))
        shaped = shaped._replace(w13_scale=absent, w2_scale=absent)
    signature = _signature(switch(gated, "gated"))
    signature.specialise(shaped[: len(signature.names)], {})
    device_of(call, Layer._fields)
    if not forms and "none" in (layer.w13_scale.kind, layer.w2_scale.kind):
        raise ArgumentError(
            "FP8 tensors need both `w13_scale` and `w2_scale`; or give each as a Weight"
        )
    keywords = checked_options(shaped, *options)
    keywords["ACTIVATION"] = _with_function(keywords, function, gated, interleaved)
    dtype = _multiplied_dtype(layer, forms, activations, keywords["ACTIVATION"].power_of_two)
    for weight in (w13, w2) if forms else ():
        weight._check_rows(dtype, "activations")
        weight._check_invariance(keywords["batch_invariant"], dtype)
    if keywords["batch_invariant"] and not forms and dtype != "e4m3":
        raise ArgumentError("`batch_invariant` with FP8 weights needs `activations='fp8'`")
    if layer.x.shape[0] == 0:
        return NOTHING
    keywords = with_method(layer, keywords | {"FORMATS": forms, "DTYPE": BY_NAME[dtype]})
    return prepare(kernels.moe, call, arguments, keywords, keywords.pop("num_sms"))


def _multiplied_dtype(
    layer: Layer, forms: tuple[Format, Format] | None, activations: Any, power_of_two: bool
) -> str:
    """The dtype of the tokens and of the hidden values, as they meet the weights."""
    is_quantised = layer.x.dtype == "e4m3"
    if is_quantised != (layer.x_scale.kind != "none"):
        raise ArgumentError("`x` must have dtype e4m3 if, and only if, it comes with an `x_scale`")
    if activations is None:
        activations = "fp8" if is_quantised or all(f.name == "fp8" for f in forms or ()) else "bf16"
    if checked_activations(activations) == "fp8":
        return "e4m3"
    if is_quantised or power_of_two:
        raise ArgumentError("`x_scale` and `power_of_two` are for `activations='fp8'`")
    return "f16" if layer.x.dtype == "f16" else "bf16"


def _with_function(
    keywords: dict[str, Any], function: Any, gated: Any, interleaved: Any
) -> Activation:
    known: Activation = keywords["ACTIVATION"]
    if not callable(function) and not (isinstance(function, str) and function in FUNCTIONS):
        names = ", ".join(map(repr, FUNCTIONS))
        raise ArgumentError(f"`activation` must be a function or one of {names}, not {function!r}")
    if function != "silu" and known.alpha != 1:
        raise ArgumentError("`alpha` is for the activation 'silu'")
    if callable(function) and (known.beta or known.limit):
        raise ArgumentError("`beta` and `limit` do not apply to a function; write them into it")
    if not gated and (known.beta or interleaved):
        raise ArgumentError("`beta` and `interleaved` are for experts that are `gated`")
    if switch(interleaved, "interleaved") and keywords["OFFSET"] is not None:
        raise ArgumentError("`scale_offset` is for a gate's rows and then an up projection's")
    return known._replace(
        function=function, gates="interleaved" if interleaved else "first" if gated else None
    )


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
    if layer.w2_scale.kind != "none":
        _check_scales(layer, scale_offset)
    elif scale_offset is not None:
        raise ArgumentError("`scale_offset` is for tensors of FP8, and not for a Weight")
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
        "F": layer.w2.shape[2],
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
    heights = kernels.REBASED_HEIGHTS if keywords.get("REBASE") else kernels.HEIGHTS
    fixed = {"TOKENS": "gathered", "FEW_PAIRS": FEW_PAIRS[0], "BM": heights, "BN": 128}
    schedule = Schedule(split_k=1) if keywords["batch_invariant"] else None
    return keywords | fixed | {"batch_invariant": False, "schedule": schedule}


def _pays_to_rebase(layer: Layer, keywords: dict[str, Any]) -> bool:
    """It saves promotions, whose count grows with each expert's rows, and adds four stages."""
    names = {form.name for form in keywords.get("FORMATS") or ()}
    if names != {"mxfp4"} or keywords["DTYPE"] is not e4m3:
        return False
    experts = (layer.w2 if layer.expert_map.kind == "none" else layer.expert_map).shape[0]
    is_large = math.prod(layer.w13.shape) >= 2**26
    return bool(math.prod(layer.topk_ids.shape) >= (16 if is_large else 48) * experts)


def with_method(layer: Layer, keywords: dict[str, Any]) -> dict[str, Any]:
    """`keywords`, and those that say how to route and multiply the call's tokens."""
    tokens, top = layer.topk_ids.shape
    if tokens <= most_tokens_alone(layer, keywords):
        return keywords | {"TOKENS": "by pairs", "FEW_PAIRS": None, "BK": kernels.DEPTHS}
    # The height decides whether there is a stage that sorts, so it is chosen first.
    keywords = keywords | {"REBASE": _pays_to_rebase(layer, keywords)}
    height = kernels.moe.choose(*layer, **for_choosing_height(keywords))["BM"]
    few = next((most for most in FEW_PAIRS if tokens * top <= most), None)
    is_sorted = not few and height > 64 and keywords["F"] > _MOST_GATHERED_WIDTH
    method = "sorted" if is_sorted else "gathered"
    return keywords | {"TOKENS": method, "FEW_PAIRS": few, "BM": height, "BN": kernels.WIDTHS}


def _check_scales(layer: Layer, offset: Any) -> None:
    f = layer.w2.shape[2]
    if offset is None:
        along_w2, along_w13, reason = (
            cdiv(f, 128),
            cdiv(layer.w13.shape[1], 128),
            "without a `scale_offset`",
        )
    else:
        if count_in("scale_offset", offset, 0, 127) % 32:
            raise ArgumentError(
                "`scale_offset` must be a multiple of 32, as the tensor cores sum that many "
                f"elements at a time, not {offset}"
            )
        along_w2, reason = cdiv(offset + f, 128), f"for `scale_offset` {offset}"
        along_w13 = along_w2 * (2 if layer.w13.shape[1] > f else 1)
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
