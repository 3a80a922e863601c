"""Block-scaled products in which each group of rows has weights of its own."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from collections.abc import Iterator
from typing import Any

import gemmc as g

from .tiling import Table, integer, read_tile, rows_of

R = g.Size("R", dynamic=True)
G, N, K = g.Size("G"), g.Size("N"), g.Size("K")
fp8 = g.e4m3 | g.e5m2
scale = g.f32 | g.bf16 | g.e8m0
real = g.bf16 | g.f16 | g.f32


def items(tiles: Any, bounds: Any, height: int, columns: Any, counted: bool) -> Iterator[Any]:
    """Each group, rows and columns to compute. With no table, one CTA takes all a group's rows."""
    if tiles is not None:
        for number, n in g.work(tiles[0, 0], columns):
            yield *read_tile(tiles, number, height), n
    else:
        for group, n in g.work(G, columns):
            start, stop = rows_of(bounds, group, R, counted=counted)
            for m in g.steps(stop, height, start=start):
                yield group, m, n


@g.kernel
def grouped(
    a: fp8[R, K],
    a_scale: scale[R, g.cdiv(K, 128)],
    b: fp8[G, N, K],
    b_scale: scale[G, g.cdiv(N, 128), g.cdiv(K, 128)],
    bias: real[G, N] | None,
    offsets: integer[G + 1] | None,
    tiles: Table | None,
    out: real[R, N],
    *,
    BM: int,
    BN: int,
) -> None:
    """The groups' rows lie one after another."""
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for group, m, n in items(tiles, offsets, BM, g.blocks(N, BN), counted=False):
        acc = g.accumulator(m, n)
        for k in g.steps(K, 128):
            acc += g.dot(x[m, k], w[group, n, k].T)
        out[m, n] = acc if bias is None else acc + bias[group, n]


@g.kernel
def masked(
    a: fp8[G, R, K],
    a_scale: scale[G, R, g.cdiv(K, 128)],
    b: fp8[G, N, K],
    b_scale: scale[G, g.cdiv(N, 128), g.cdiv(K, 128)],
    bias: real[G, N] | None,
    counts: integer[G] | None,
    tiles: Table | None,
    out: real[G, R, N],
    *,
    BM: int,
    BN: int,
) -> None:
    """Each group has room for R rows, and uses the first few."""
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for group, m, n in items(tiles, counts, BM, g.blocks(N, BN), counted=True):
        # Spelling out that tiles start at multiples of BM lets TMA carry `a_scale`.
        m = g.span(m.start // BM * BM, BM, stop=m.stop)
        acc = g.accumulator(m, n)
        for k in g.steps(K, 128):
            acc += g.dot(x[group, m, k], w[group, n, k].T)
        out[group, m, n] = acc if bias is None else acc + bias[group, n]
