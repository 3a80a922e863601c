"""An expert layer as one function, whose `work` loops are in the files beside this."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any, Literal

import gemmc as g

from .._grouped.grouped import real, scale
from .._grouped.tiling import integer
from .._weight import Format, annotate, best_order
from . import routing
from .pairs import down_of_pairs, swiglu_of_pairs
from .rebasing import rebase
from .routing import ALL, TOP, E, H, T
from .swiglu import Activation, Projection, down, make_hidden, result_dtype, swiglu

W2, W13 = annotate("w2", E), annotate("w13", E)

Tokens = Literal["by pairs", "gathered", "sorted"]
"""Whether each pair is multiplied alone, or else how an expert's tokens come together."""

HEIGHTS, WIDTHS, DEPTHS = g.auto(8, 16, 32, 48, 64, 128), g.auto(64, 128, 256), g.auto(128, 256)
# Weights that are unpacked for each tile leave no registers for 128 rows.
REBASED_HEIGHTS = g.auto(16, 32, 48, 64, 80, 96)


@g.kernel
def moe(
    x: (real | g.e4m3)[T, H],
    topk_ids: integer[T, TOP],
    topk_weights: real[T, TOP],
    w2: W2.values,
    w2_scale: W2.scales,
    w13: W13.values,
    w13_scale: W13.scales,
    w2_bias: real[E, H] | None,
    w13_bias: real[E, g.Size("rows of w13")] | None,
    expert_map: integer[ALL] | None,
    out: real[T, H],
    x_scale: scale[T, g.cdiv(H, 128)] | None = None,
    w2_zeros: W2.zeros = None,
    w2_late: W2.late = None,
    w13_zeros: W13.zeros = None,
    w13_late: W13.late = None,
    *,
    F: int,
    TOKENS: Tokens,
    FEW_PAIRS: int | None,
    ACTIVATION: Activation,
    OFFSET: int | None,
    FORMATS: tuple[Format, Format] | None = None,
    DTYPE: g.DType = g.e4m3,
    REBASE: bool = False,
    BM: Any = None,
    BN: Any = None,
    BK: Any = None,
) -> None:
    """With FEW_PAIRS, there are at most that many. Pairs alone need BK, and tiles BM and BN.

    FORMATS are those of `w13` and `w2`, and DTYPE is that of their activations. REBASE
    reads MXFP4 as FP8, which pays for tall tiles.
    """
    forms = FORMATS or (Format(), Format())
    first = Projection(w13, w13_scale, w13_bias, OFFSET, w13_zeros, w13_late, forms[0])
    second = Projection(w2, w2_scale, w2_bias, OFFSET, w2_zeros, w2_late, forms[1])
    first = first._replace(order=best_order(forms[0], H, DTYPE))
    second = second._replace(order=best_order(forms[1], F, DTYPE))
    ACTIVATION = ACTIVATION._replace(order=second.order)
    tokens = routing.make_rows(DTYPE, (T, H), "tokens", "token_scales")
    quantiser = routing.Quantiser(x, tokens, ACTIVATION.power_of_two, x_scale, first.order)

    if TOKENS == "by pairs":
        for item in g.work(quantiser.count(1)):
            quantiser.run(item, 1)
        hidden = make_hidden(DTYPE, T * TOP, g.cdiv(TOP, 8) * 8)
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
    hidden = make_hidden(DTYPE, routes.tiles.shape[0] - 1, BM)
    results = g.scratch(result_dtype(hidden)[T * TOP, H], "results")
    turns = rebase(first, second, routes.tiles, BM) if REBASE else [(first, second, routes.tiles)]
    for up_weights, down_weights, tiles in turns:
        swiglu(rows, sources, up_weights, ACTIVATION, tiles, hidden, usual, BM)
        down(hidden, down_weights, tiles, results, usual, BN)
    routing.combine(results, routes.places, topk_weights, out)
