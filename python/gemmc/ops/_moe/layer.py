"""An expert layer as one function, whose `work` loops are in the files beside this."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any, Literal

import gemmc as g

from .._grouped.grouped import fp8, real, scale
from .._grouped.tiling import integer
from . import routing
from .pairs import down_of_pairs, swiglu_of_pairs
from .routing import ALL, TOP, E, H, T
from .swiglu import Activation, F, Projection, down, make_hidden, swiglu

# How many scales the weights have along F, which depends on OFFSET.
W2, W13 = g.Size("blocks of F"), g.Size("blocks of 2 F")

Tokens = Literal["by pairs", "gathered", "sorted"]
"""Whether each pair is multiplied alone, or else how an expert's tokens come together."""

HEIGHTS, WIDTHS, DEPTHS = g.auto(8, 16, 32, 48, 64, 128), g.auto(64, 128, 256), g.auto(128, 256)


@g.kernel
def moe(
    x: real[T, H],
    topk_ids: integer[T, TOP],
    topk_weights: real[T, TOP],
    w2: fp8[E, H, F],
    w2_scale: scale[E, g.cdiv(H, 128), W2],
    w13: fp8[E, 2 * F, H],
    w13_scale: scale[E, W13, g.cdiv(H, 128)],
    w2_bias: real[E, H] | None,
    w13_bias: real[E, 2 * F] | None,
    expert_map: integer[ALL] | None,
    out: real[T, H],
    *,
    TOKENS: Tokens,
    FEW_PAIRS: int | None,
    ACTIVATION: Activation,
    OFFSET: int | None,
    BM: Any = None,
    BN: Any = None,
    BK: Any = None,
) -> None:
    """With FEW_PAIRS, there are at most that many. Pairs alone need BK, and tiles BM and BN."""
    first = Projection(w13, w13_scale, w13_bias, OFFSET)
    second = Projection(w2, w2_scale, w2_bias, OFFSET)
    tokens = g.scratch(g.e4m3[T, H], "tokens"), g.scratch(g.f32[T, g.cdiv(H, 128)], "token_scales")
    quantiser = routing.Quantiser(x, tokens, ACTIVATION.power_of_two)

    if TOKENS == "by pairs":
        for item in g.work(quantiser.count(1)):
            quantiser.run(item, 1)
        hidden = make_hidden(T * TOP, g.cdiv(TOP, 8) * 8)
        swiglu_of_pairs(tokens, topk_ids, first, ACTIVATION, hidden)
        down_of_pairs(hidden, topk_ids, topk_weights, second, out, BK)
        return

    routes = routing.make_routes(BM)
    if FEW_PAIRS:
        routing.route_few(quantiser, topk_ids, expert_map, routes, BM, FEW_PAIRS)
    else:
        routing.route_many(quantiser, topk_ids, expert_map, routes, BM)
    rows = routing.sort_tokens(tokens, routes, BM) if TOKENS == "sorted" else tokens
    sources = None if TOKENS == "sorted" else routes.sources
    # Some of the pairs may belong to other ranks' experts.
    usual = T * TOP if expert_map is None else g.cdiv(T * TOP * E, max(int(E), int(ALL)))
    hidden = make_hidden(routes.tiles.shape[0] - 1, BM)
    swiglu(rows, sources, first, ACTIVATION, routes.tiles, hidden, usual, BM)
    results = g.scratch(g.bf16[T * TOP, H], "results")
    down(hidden, second, routes.tiles, results, usual, BN)
    routing.combine(results, routes.places, topk_weights, out)
