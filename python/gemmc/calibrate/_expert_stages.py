"""The stages of an expert layer that have dots, each as a kernel that can be timed alone."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from typing import Any

import gemmc as g

from ..ops._grouped.tiling import usual_tiles
from ..ops._moe import pairs
from ..ops._moe import swiglu as tiled
from ..ops._moe.layer import DEPTHS, HEIGHTS, WIDTHS
from ..ops._moe.routing import TOP, E, H, T
from ..ops._moe.swiglu import Activation, F, Projection

Q, R, S = (g.Size(name, dynamic=True) for name in "QRS")
ROWS, WF = g.Size("ROWS"), g.Size("WF")
Tokens, TokenScales = g.e4m3[T, H], g.f32[T, g.cdiv(H, 128)]
Hidden, HiddenScales = g.e4m3[Q, ROWS, F], g.f32[Q, ROWS, g.cdiv(F, 128)]
First, FirstScales = g.e4m3[E, 2 * F, H], g.f32[E, WF, g.cdiv(H, 128)]
Second, SecondScales = g.constant(g.e4m3[E, H, F]), g.constant(g.f32[E, g.cdiv(H, 128), WF])
Ids = g.constant(g.i32[T, TOP])
# The schedule and the constant tensors are those that the compiler works out for the whole layer.
_BEFORE_DOWN = g.Schedule(launch_after_wait=True)


@g.kernel(schedule=_BEFORE_DOWN)
def swiglu(
    a: Tokens,
    a_scale: TokenScales,
    sources: g.i32[R] | None,
    b: First,
    b_scale: FirstScales,
    bias: g.f32[E, 2 * F] | None,
    tiles: g.i32[S, 4],
    out: Hidden,
    out_scale: HiddenScales,
    usual_pairs: g.i32,
    *,
    BM: Any = HEIGHTS,
) -> None:
    g.expect(T, usual_pairs)
    if sources is not None:
        g.expect(R, usual_pairs)
    first, hidden = Projection(b, b_scale, bias, None), (out, out_scale)
    tiled.swiglu((a, a_scale), sources, first, Activation(), tiles, hidden, usual_pairs, BM)


@g.kernel
def down(
    a: Hidden,
    a_scale: HiddenScales,
    b: Second,
    b_scale: SecondScales,
    bias: g.f32[E, H] | None,
    tiles: g.constant(g.i32[S, 4]),
    out: g.bf16[R, H],
    usual_pairs: g.i32,
    *,
    BN: Any = WIDTHS,
) -> None:
    g.expect(Q, usual_tiles(usual_pairs, E, int(ROWS)))
    g.expect(R, usual_pairs)
    tiled.down((a, a_scale), Projection(b, b_scale, bias, None), tiles, out, usual_pairs, BN)


@g.kernel(schedule=_BEFORE_DOWN)
def swiglu_of_pairs(
    a: Tokens,
    a_scale: TokenScales,
    ids: Ids,
    b: g.constant(First),
    b_scale: g.constant(FirstScales),
    bias: g.f32[E, 2 * F] | None,
    out: Hidden,
    out_scale: HiddenScales,
) -> None:
    first = Projection(b, b_scale, bias, None)
    pairs.swiglu_of_pairs((a, a_scale), ids, first, Activation(), (out, out_scale))


@g.kernel
def down_of_pairs(
    a: Hidden,
    a_scale: HiddenScales,
    ids: Ids,
    weights: g.constant(g.f32[T, TOP]),
    b: Second,
    b_scale: SecondScales,
    bias: g.f32[E, H] | None,
    out: g.bf16[T, H],
    *,
    BK: Any = DEPTHS,
) -> None:
    pairs.down_of_pairs((a, a_scale), ids, weights, Projection(b, b_scale, bias, None), out, BK)
