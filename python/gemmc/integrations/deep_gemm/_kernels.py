"""The kernels that DeepGEMM's interface needs and `gemmc.ops` lacks."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from collections.abc import Iterable
from typing import Any

import gemmc as g

from ...ops._grouped.tiling import Table, integer, read_tile

M, B, P, TOKENS = (g.Size(name, dynamic=True) for name in ("M", "B", "P", "TOKENS"))
G, N, K, COLUMNS = g.Size("G"), g.Size("N"), g.Size("K"), g.Size("COLUMNS")
fp8 = g.e4m3 | g.e5m2
result = g.bf16 | g.f32
_LIGHT = g.Schedule(warpgroups=1, ctas_per_sm=8)


def _sum(a: Any, rows: tuple[Any, ...], b: Any, columns: tuple[Any, ...], ks: Iterable[Any]) -> Any:
    acc = g.accumulator(rows[-1], columns[-1])
    for k in ks:
        acc += g.dot(a[(*rows, k)], b[(*columns, k)].T)
    return acc


@g.kernel
def bf16_any_depth(
    a: g.bf16[M, TOKENS],
    b: g.bf16[N, TOKENS],
    d: result[M, N],
    *,
    BM: int,
    BN: int,
    BK: int,
    ACCUMULATE: bool,
) -> None:
    for m, n in g.work(g.blocks(M, BM), g.blocks(N, BN)):
        acc = _sum(a, (m,), b, (n,), g.steps(TOKENS, BK))
        d[m, n] = acc + d[m, n] if ACCUMULATE else acc


@g.kernel
def bf16_contiguous(
    a: g.bf16[M, K], b: g.bf16[G, N, K], d: result[M, N], tiles: Table, *, BM: int, BN: int, BK: int
) -> None:
    for number, n in g.work(tiles[0, 0], g.blocks(N, BN)):
        group, m = read_tile(tiles, number, BM)
        d[m, n] = _sum(a, (m,), b, (group, n), g.steps(K, BK))


@g.kernel
def bf16_masked(
    a: g.bf16[G, M, K],
    b: g.bf16[G, N, K],
    d: result[G, M, N],
    tiles: Table,
    *,
    BM: int,
    BN: int,
    BK: int,
) -> None:
    for number, n in g.work(tiles[0, 0], g.blocks(N, BN)):
        group, m = read_tile(tiles, number, BM)
        d[group, m, n] = _sum(a, (group, m), b, (group, n), g.steps(K, BK))


@g.kernel
def skip_head_mid(
    a: fp8[M, K],
    a_scale: g.f32[M, g.cdiv(K, 128)],
    b: fp8[N, K],
    b_scale: g.f32[g.cdiv(N, 128), g.cdiv(K, 128)],
    d: result[M, COLUMNS],
    *,
    SPLITS: tuple[int, int, int],
    BM: int,
    BN: int,
) -> None:
    """BN divides both parts of a head, so no tile straddles a gap."""
    left, mid, right = SPLITS
    x, w = g.scaled(a, a_scale, (1, 128)), g.scaled(b, b_scale, (128, 128))
    for m, n in g.work(g.blocks(M, BM), g.blocks(N, BN)):
        gaps = (n.start + right) // (left + right)
        d[m, g.span(n.start + gaps * mid, BN)] = _sum(x, (m,), w, (n,), g.steps(K, 128))


@g.kernel
def partial_batch_sums(
    a: g.bf16[B, M, K], b: g.bf16[B, N, K], sums: g.f32[P, M, N], *, BM: int, BN: int, BK: int
) -> None:
    """Each of P parts sums the products of its share of the batch."""
    for part, m, n in g.work(P, g.blocks(M, BM), g.blocks(N, BN)):
        share, acc = g.cdiv(B, P), g.accumulator(m, n)
        for i in g.steps(g.minimum((part + 1) * share, B), start=part * share):
            for k in g.steps(K, BK):
                acc += g.dot(a[i, m, k], b[i, n, k].T)
        sums[part, m, n] = acc


@g.kernel(schedule=_LIGHT)
def add_parts(sums: g.f32[P, M, N], d: result[M, N], *, ACCUMULATE: bool) -> None:
    for m, n in g.work(g.blocks(M, 4), g.blocks(N, 128)):
        acc = g.accumulator(m, n)
        for part in g.steps(P):
            acc += sums[part, m, n]
        d[m, n] = acc + d[m, n] if ACCUMULATE else acc


@g.kernel(schedule=_LIGHT)
def ids_from_ends(ends: g.i32[G], ids: g.i32[M], *, ALIGNMENT: int) -> None:
    """A row gets its group, or -1 in the gap after a group, or G past the last gap."""
    for rows in g.work(g.blocks(M, 128)):
        ended, left = g.var(g.full(rows, 0)), g.var(g.full(rows, 0))
        for group in g.steps(G):
            end = g.clamp(ends[group], 0, M)
            ended += g.where(end <= rows.indices, 1, 0)
            left += g.where(g.cdiv(end, ALIGNMENT) * ALIGNMENT <= rows.indices, 1, 0)
        ids[rows] = g.where(ended == left, ended, -1)


@g.kernel(schedule=_LIGHT)
def zero_padding(ids: integer[M], d: (result | g.f16)[M, N]) -> None:
    """Padding trails its group, so a block of rows whose last is no padding has none."""
    for rows in g.work(g.blocks(M, 16)):
        stop = g.minimum(rows.start + rows.size, M)
        with g.when(ids[stop - 1] < 0):
            for row in g.steps(stop, start=rows.start):
                with g.when(ids[row] < 0):
                    for n in g.steps(N, 1024):
                        d[row, n] = 0.0
