"""Block-scaled products in which each group of rows has weights of its own."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from collections.abc import Iterator
from typing import Any

import gemmc as g

from .tiling import Banded, banded, integer, rows_of, unlisted

R = g.Size("R", dynamic=True)
G, N, K = g.Size("G"), g.Size("N"), g.Size("K")
fp8 = g.e4m3 | g.e5m2
scale = g.f32 | g.bf16 | g.e8m0
real = g.bf16 | g.f16 | g.f32


def items(
    tiles: Any, bounds: Any, counted: bool, height: int, block: int, peers: int | None
) -> Iterator[Any]:
    """Each group, rows and columns to compute. With no `peers`, a CTA takes a whole group."""

    def rows(group: Any) -> tuple[Any, Any]:
        return rows_of(bounds, group, R, counted=counted)

    if peers is None:
        for group, n in g.work(G, g.blocks(N, block)):
            start, stop = rows(group)
            for m in g.steps(stop, height, start=start):
                yield group, m, n
    elif tiles is None:
        yield from unlisted(rows, int(G), height, int(N), block, peers)
    else:
        yield from banded(tiles, height, int(N), block, peers)


@g.kernel
def grouped(
    a: fp8[R, K],
    a_scale: scale[R, g.cdiv(K, 128)],
    b: fp8[G, N, K],
    b_scale: scale[G, g.cdiv(N, 128), g.cdiv(K, 128)],
    bias: real[G, N] | None,
    offsets: integer[G + 1] | None,
    tiles: Banded | None,
    out: real[R, N],
    *,
    BM: int,
    BN: int,
    PEERS: int | None,
) -> None:
    """The groups' rows lie one after another."""
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for group, m, n in items(tiles, offsets, False, BM, BN, PEERS):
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
    tiles: Banded | None,
    out: real[G, R, N],
    *,
    BM: int,
    BN: int,
    PEERS: int | None,
) -> None:
    """Each group has room for R rows, and uses the first few."""
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for group, m, n in items(tiles, counts, True, BM, BN, PEERS):
        # Spelling out that tiles start at multiples of BM lets TMA carry `a_scale`.
        m = g.span(m.start // BM * BM, BM, stop=m.stop)
        acc = g.accumulator(m, n)
        for k in g.steps(K, 128):
            acc += g.dot(x[group, m, k], w[group, n, k].T)
        out[group, m, n] = acc if bias is None else acc + bias[group, n]
